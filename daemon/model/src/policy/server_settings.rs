//! `engine.settings`: PostgreSQL's own settings, put as it spells them.

use std::collections::BTreeSet;

use super::key::Spelling;
use super::spelling::{Size, switch, switch_word, whole};
use super::yaml::{Node, Value};
use super::{Facts, HugePages, Policy, PolicyError, Result};
use crate::Bytes;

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

pub(super) fn lay(policy: &mut Policy, node: &Node, facts: &Facts) -> Result<()> {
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
        policy.origins.note(format!("engine.settings.{name}"), &entry.node.at);
        let settings = &mut policy.engine.settings;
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

/// `host.hugepages` sets two of them too.
pub(super) fn agree_on_huge_pages(policy: &mut Policy) -> Result<()> {
    let Policy { host, engine, origins, .. } = policy;
    let Some(hugepages) = &mut host.hugepages else { return Ok(()) };
    let contradiction = |name: &str, value: &str| -> PolicyError {
        let why = format!("`{name}: {value}` contradicts `host.hugepages`, which sets it");
        origins.error(&format!("engine.settings.{name}"), why)
    };
    let wanted = *hugepages != HugePages::Off;
    if let Some(value) = engine.settings.get("huge_pages").filter(|v| switch(v) != Some(wanted)) {
        return Err(contradiction("huge_pages", value));
    }
    if let (HugePages::Pool(pool), Some(value)) = (hugepages, engine.settings.get("huge_page_size"))
    {
        // PostgreSQL reads a bare number as kilobytes, and 0 as the default size.
        let size = value.parse::<u32>().map(|kb| Bytes::kib(kb.into())).or(value.parse()).ok();
        let size = size.filter(|size| *size != Bytes::ZERO);
        if pool.page_size.is_some() && pool.page_size != size {
            return Err(contradiction("huge_page_size", value));
        }
        pool.page_size = size;
    }
    Ok(())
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
