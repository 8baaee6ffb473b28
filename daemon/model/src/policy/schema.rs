//! The JSON Schema of a policy file, generated from the tables that the reader uses.
//!
//! It serves editors. It admits each spelling that the reader does, so it checks keys and
//! shapes, and leaves values to `numasteerctl check`.

use schemars::{Schema, json_schema};
use serde_json::{Map, Value, json};

use super::fields::Field;
use super::read::{self, SECTIONS};
use crate::host::catalog::{self, Kind};

const SCALAR: [&str; 4] = ["string", "number", "boolean", "null"];

#[derive(Clone, Copy)]
pub(super) enum Form {
    Text,
    Number,
    Scalar,
    /// One value, or a list of them.
    Values,
    /// Keys of the user's choosing.
    Map,
    Choice(&'static [&'static str]),
    Built(fn() -> Value),
}

pub fn json_schema() -> Schema {
    let mut conditional = section(SECTIONS);
    conditional["properties"]["if"] = section(read::conditions::FIELDS);
    conditional["required"] = json!(["if"]);
    let mut properties = properties(SECTIONS);
    properties.extend([
        ("version".into(), json!({"description": "The format of this file.", "enum": [1, "1"]})),
        described(
            "extends",
            "Shipped policies or files that this one builds on.",
            Form::Values.schema(),
        ),
        described(
            "when",
            "Sections that count only on hosts where `if` holds.",
            list_of(conditional),
        ),
    ]);
    json_schema!({
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "numasteer policy",
        "type": "object",
        "properties": properties,
        "patternProperties": {"^x-": {"description": "Ignored; a place for YAML anchors."}},
        "additionalProperties": false,
    })
}

impl Form {
    fn schema(self) -> Value {
        match self {
            Self::Text => json!({"type": ["string", "null"]}),
            Self::Number => json!({"type": ["integer", "string", "null"]}),
            Self::Scalar => json!({"type": SCALAR}),
            Self::Values => or_scalar(list_of(json!({"type": SCALAR}))),
            Self::Map => json!({"type": ["object", "null"]}),
            Self::Choice(choices) => json!({"type": SCALAR, "examples": choices}),
            Self::Built(build) => build(),
        }
    }
}

fn described(key: &str, doc: &str, mut schema: Value) -> (String, Value) {
    schema["description"] = doc.into();
    (key.into(), schema)
}

fn properties<T>(fields: &[Field<T>]) -> Map<String, Value> {
    fields.iter().map(|field| described(field.key, field.doc, field.form.schema())).collect()
}

fn object(properties: impl Into<Value>) -> Value {
    json!({"type": ["object", "null"], "properties": properties.into(), "additionalProperties": false})
}

pub(super) fn section<T>(fields: &[Field<T>]) -> Value {
    object(properties(fields))
}

pub(super) fn list_of(item: Value) -> Value {
    json!({"type": ["array", "null"], "items": item})
}

pub(super) fn or_scalar(mut schema: Value) -> Value {
    let types = [schema["type"][0].take()].into_iter().chain(SCALAR.map(Value::from));
    schema["type"] = types.collect();
    schema
}

pub(super) fn bounds() -> Value {
    or_scalar(object(json!({"at_least": {}, "at_most": {}})))
}

pub(super) fn host() -> Value {
    let mut properties = properties(read::host::FIELDS);
    properties.extend(catalog::SETTINGS.iter().map(|setting| {
        let schema = match setting.kind {
            Kind::Choice(choices) => Form::Choice(choices).schema(),
            Kind::Cpus => Form::Values.schema(),
            kind if kind.is_ordered() => or_scalar(object(json!({"at_least": {}}))),
            _ => Form::Scalar.schema(),
        };
        described(setting.key, setting.why, schema)
    }));
    object(properties)
}
