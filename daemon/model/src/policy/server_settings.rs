//! `engine.settings`: PostgreSQL's own settings, put as it spells them.

use std::collections::{BTreeMap, BTreeSet};

use super::key::{Layer, Spelling};
use super::spelling::{switch_word, whole};
use super::values::Size;
use super::yaml::{Node, Value};
use super::{Facts, Result};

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

pub(crate) fn merge(
    settings: &mut BTreeMap<String, String>,
    Layer { node, facts, origins }: Layer,
) -> Result<()> {
    let Some(node) = node.get("settings") else { return Ok(()) };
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
        origins.note(format!("engine.settings.{name}"), &entry.node.at);
        match entry.node.value {
            Value::Null => settings.remove(&name),
            _ => settings.insert(name.clone(), setting_value(&name, &entry.node, facts)?),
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
        return node.value(|text| Ok(Size::scalar(text)?.on(facts)?.to_string()));
    }
    if matches!(node.value, Value::Scalar { quoted: true, .. }) {
        return Ok(text);
    }
    Ok(match (switch_word(&text), whole(&text)) {
        (Some(true), _) => "on".into(),
        (Some(false), _) => "off".into(),
        (_, Some(number)) if text.contains("e+") => number.to_string(),
        _ => text,
    })
}

/// In the names of the server's settings that can hold a password, or a command with one. The dot
/// is in those of extensions, whose meaning we do not know.
const SECRET_MARKS: [&str; 6] = ["conninfo", "command", "pass", "key", "secret", "."];

/// Whether the value of this dotted key must stay out of the log and the history.
pub fn may_hold_a_secret(key: &str) -> bool {
    let key = match crate::ClusterName::split_key(key) {
        Some((_, Some(inside))) => inside.to_lowercase(),
        Some((_, None)) => return true,
        None => key.to_lowercase(),
    };
    match key.strip_prefix("engine.settings.") {
        Some(name) => SECRET_MARKS.iter().any(|mark| name.contains(mark)),
        None => matches!(&*key, "engine" | "engine.settings" | "clusters"),
    }
}
