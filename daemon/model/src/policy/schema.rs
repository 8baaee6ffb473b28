//! The JSON Schema of a policy file, from the types that the reader fills.
//!
//! It serves editors. It admits each spelling that the reader does, so it checks keys and
//! shapes, and leaves values to `numasteerctl check`.

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema};
use serde_json::json;

use super::conditions::Condition;
use super::draft::Sections;
use super::key::{Section, Spelling};

pub fn json_schema() -> Schema {
    let generator = &mut SchemaSettings::default().with(|it| it.inline_subschemas = true).into();
    let mut conditional = Section::<Sections>::schema(generator).to_value();
    conditional["properties"]["if"] = Section::<Condition>::schema(generator).into();
    conditional["required"] = json!(["if"]);
    let mut properties = Sections::json_schema(generator).to_value()["properties"].take();
    properties["version"] = json!({"description": "The format of this file.", "enum": [1, "1"]});
    properties["extends"] = Vec::<String>::schema(generator).into();
    properties["extends"]["description"] =
        "Shipped policies or files that this one builds on.".into();
    properties["when"] = json!({
        "description": "Sections that count only on hosts where `if` holds.",
        "type": ["array", "null"],
        "items": conditional,
    });
    schemars::json_schema!({
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "numasteer policy",
        "type": "object",
        "properties": properties,
        "patternProperties": {"^x-": {"description": "Ignored; a place for YAML anchors."}},
        "additionalProperties": false,
    })
}
