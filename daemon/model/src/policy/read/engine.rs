//! The keys of `engine`.

use std::collections::BTreeSet;

use crate::Bytes;
use crate::policy::fields::{Field, Reading};
use crate::policy::schema::Form;
use crate::policy::values::{switch_word, whole};
use crate::policy::yaml::Node;
use crate::policy::{EnginePolicy, Facts, Result};

const MODES: &[&str] = &["launch", "attach", "none"];

/// Server settings that are amounts of memory, where our wider choice of units is translated.
const MEMORY_SETTINGS: &[&str] = &[
    "autovacuum_work_mem",
    "effective_cache_size",
    "huge_page_size",
    "logical_decoding_work_mem",
    "maintenance_work_mem",
    "max_slot_wal_keep_size",
    "max_stack_depth",
    "max_wal_size",
    "min_dynamic_shared_memory",
    "min_wal_size",
    "shared_buffers",
    "temp_buffers",
    "temp_file_limit",
    "wal_buffers",
    "wal_keep_size",
    "work_mem",
];

pub const FIELDS: &[Field<EnginePolicy>] = &[
    Field {
        key: "mode",
        doc: "Launch PostgreSQL, attach to one that another manager runs, or neither.",
        form: Form::Choice(MODES),
        read: |engine, node, _| node.or_default(|n| n.keyword(MODES)).map(|v| engine.mode = v),
    },
    Field {
        key: "data_dir",
        doc: "The cluster. Launching without one creates a private cluster in the state directory.",
        form: Form::Text,
        read: |engine, node, _| node.unless_null(Node::path).map(|v| engine.data_dir = v),
    },
    Field {
        key: "bin_dir",
        doc: "The directory of PostgreSQL's programs; by default the cluster's version, or the newest.",
        form: Form::Text,
        read: |engine, node, _| node.unless_null(Node::path).map(|v| engine.bin_dir = v),
    },
    Field {
        key: "user",
        doc: "The system user that runs the server; by default the cluster's owner, or postgres.",
        form: Form::Scalar,
        read: |engine, node, _| node.unless_null(Node::name).map(|v| engine.user = v),
    },
    Field {
        key: "sql_user",
        doc: "The role for numasteer's own queries; by default the system user's name.",
        form: Form::Scalar,
        read: |engine, node, _| node.unless_null(Node::name).map(|v| engine.sql_user = v),
    },
    Field {
        key: "port",
        doc: "The server's port.",
        form: Form::Number,
        read: |engine, node, _| node.unless_null(Node::port).map(|v| engine.port = v),
    },
    Field {
        key: "socket_dir",
        doc: "The directory of the server's Unix socket.",
        form: Form::Text,
        read: |engine, node, _| node.unless_null(Node::path).map(|v| engine.socket_dir = v),
    },
    Field {
        key: "settings",
        doc: "Passed to a launched server; its own files are never edited.",
        form: Form::Map,
        read: settings,
    },
    Field {
        key: "prewarm",
        doc: "Databases loaded into the buffers at launch, one after another.",
        form: Form::Values,
        read: |engine, node, _| node.names().map(|v| engine.prewarm = v),
    },
];

fn settings(engine: &mut EnginePolicy, node: &Node, reading: &mut Reading) -> Result<()> {
    let mut seen = BTreeSet::new();
    for entry in node.entries()? {
        let name = entry.key.to_ascii_lowercase();
        if !is_setting_name(&name) {
            let why = format!("`{}` is not the name of a PostgreSQL setting", entry.key);
            return Err(entry.key_at.error(why));
        }
        if !seen.insert(name.clone()) {
            return Err(entry.key_at.error(format!("duplicate key `{name}`, in another case")));
        }
        reading.origins.note(format!("engine.settings.{name}"), &entry.node.at);
        match entry.node.unless_null(|node| setting_value(&name, node, reading.facts))? {
            Some(value) => engine.settings.insert(name, value),
            None => engine.settings.remove(&name),
        };
    }
    Ok(())
}

fn is_setting_name(name: &str) -> bool {
    name.split('.').all(|part| {
        part.starts_with(|c: char| c.is_ascii_lowercase() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    })
}

fn setting_value(name: &str, node: &Node, facts: &Facts) -> Result<String> {
    let text = node.joined(", ")?;
    let has_unit = text.trim_end().ends_with(|c: char| c.is_ascii_alphabetic() || c == '%');
    if MEMORY_SETTINGS.contains(&name) && has_unit {
        return node.size(facts).map(|size: Bytes| size.to_string());
    }
    if node.is_quoted() {
        return Ok(text);
    }
    Ok(match (switch_word(&text), whole(&text)) {
        (Some(true), _) => "on".into(),
        (Some(false), _) => "off".into(),
        (_, Some(number)) if text.contains("e+") => number.to_string(),
        _ => text,
    })
}
