//! The kernel settings under `host`: the catalogue's, and any sysctl or sysfs file.

use std::collections::BTreeMap;

use schemars::{Schema, SchemaGenerator, json_schema};

use crate::CpuId;
use crate::host::catalog::{self, Kind};
use crate::host::{Target, Wanted};
use crate::policy::key::{Layer, SCALAR, Spelling, or_scalar, unknown_key};
use crate::policy::spelling::{MISSING, Parsed, choice, ids, is_word, number, switch_word, whole};
use crate::policy::values::Size;
use crate::policy::yaml::{Entry, Node, Value};
use crate::policy::{Facts, Origins, Result};

/// The `host` section of one file.
struct Merger<'a> {
    settings: &'a mut BTreeMap<Target, Wanted>,
    origins: &'a mut Origins,
    facts: &'a Facts,
    /// What this file has set so far, and on which line.
    set_here: BTreeMap<Target, (Option<Wanted>, usize)>,
}

/// `schema` is the section's, and names its keys.
pub(crate) fn merge(
    settings: &mut BTreeMap<Target, Wanted>,
    Layer { node: host, facts, origins }: Layer,
    schema: &Schema,
) -> Result<()> {
    let mut layer = Merger { settings, origins, facts, set_here: BTreeMap::new() };
    let keys = schema.get("properties").and_then(|keys| keys.as_object());
    let known = || keys.into_iter().flatten().map(|(key, _)| key.as_str());
    for entry in host.entries()? {
        match (&*entry.key, catalog::by_key(&entry.key)) {
            (_, Some(setting)) => layer.set(setting.target(), entry)?,
            ("sysctl", _) => layer.set_all(&entry.node, Target::sysctl)?,
            ("sysfs", _) => layer.set_all(&entry.node, Target::sysfs)?,
            (key, _) if known().any(|known| known == key) => {}
            _ => return Err(unknown_key("host", entry, known())),
        }
    }
    Ok(())
}

pub(crate) fn add_to_schema(host: &mut Schema) {
    host.insert("additionalProperties".into(), false.into());
    let Some(keys) = host.get_mut("properties").and_then(|keys| keys.as_object_mut()) else {
        return;
    };
    for setting in catalog::SETTINGS {
        let mut schema = match setting.kind {
            Kind::Choice(choices) => json_schema!({"type": SCALAR, "examples": choices}),
            Kind::Cpus => Vec::<String>::schema(&mut SchemaGenerator::default()),
            kind if kind.is_ordered() => or_scalar(json_schema!({
                "type": ["object"], "properties": {"at_least": {}}, "additionalProperties": false,
            })),
            _ => json_schema!({"type": SCALAR}),
        };
        schema.insert("description".into(), setting.why.into());
        keys.insert(setting.key.into(), schema.into());
    }
}

impl Merger<'_> {
    fn set_all(&mut self, node: &Node, target: fn(&str) -> Parsed<Target>) -> Result<()> {
        node.entries()?.iter().try_for_each(|entry| {
            self.set(target(&entry.key).map_err(|why| entry.key_at.error(why))?, entry)
        })
    }

    fn set(&mut self, target: Target, entry: &Entry) -> Result<()> {
        let is_given = !matches!(entry.node.value, Value::Null);
        let wanted =
            is_given.then(|| wanted(target.kind(), &entry.node, self.facts)).transpose()?;
        let here = (wanted.clone(), entry.key_at.line);
        if let Some((_, line)) =
            self.set_here.insert(target.clone(), here).filter(|e| e.0 != wanted)
        {
            let why = format!("duplicate key: line {line} gives {target} another value");
            return Err(entry.key_at.error(why));
        }
        self.origins.note(target.to_string(), &entry.key_at);
        let Some(wanted) = wanted else {
            self.settings.remove(&target);
            return Ok(());
        };
        // Of a pair such as dirty_bytes and dirty_ratio the kernel keeps one, and zeroes the other.
        if let Some(twin) = target.twin() {
            let twin_here = self.set_here.get(&twin).and_then(|(wanted, _)| wanted.as_ref());
            match (wanted.is_zero(), twin_here.map(Wanted::is_zero)) {
                (true, Some(false)) => return Ok(()),
                (false, Some(false)) => {
                    let why = format!("{target} and {twin} cancel each other; keep one");
                    return Err(entry.key_at.error(why));
                }
                _ => self.settings.remove(&twin),
            };
        }
        self.settings.insert(target, wanted);
        Ok(())
    }
}

fn wanted(kind: Kind, node: &Node, facts: &Facts) -> Result<Wanted> {
    if !matches!(node.value, Value::Map(_)) {
        return value(kind, node, facts).map(Wanted::Exactly);
    }
    match node.entries()? {
        [entry] if &*entry.key == "at_least" => {
            let floor = value(kind, &entry.node, facts)?.parse().ok().filter(|_| kind.is_ordered());
            floor
                .map(Wanted::AtLeast)
                .ok_or_else(|| entry.node.at.error("`at_least` needs a number"))
        }
        [entry] => Err(unknown_key("host", entry, ["at_least"].into_iter())),
        _ => Err(node.at.error("expected a value, or {at_least: N}")),
    }
}

/// The value as the kernel spells it.
fn value(kind: Kind, node: &Node, facts: &Facts) -> Result<String> {
    let text = node.joined(" ")?.split_whitespace().collect::<Vec<_>>().join(" ");
    Ok(match kind {
        Kind::Switch => u8::from(node.value(bool::scalar)?).to_string(),
        Kind::Number { most } => match switch_word(&text) {
            Some(on) if !on || most <= 3 => u8::from(on).to_string(),
            _ => node.value(|text| number::<u64>(text, 0, most))?.to_string(),
        },
        Kind::Size { unit } => match whole(&text) {
            Some(number) => number.to_string(),
            None => (node.value(|text| Size::scalar(text)?.on(facts))?.0 / unit).to_string(),
        },
        Kind::Choice(choices) => node.value(|text| choice(text, choices))?.into(),
        Kind::Numbered(names) => match switch_word(&text).map(u64::from).or(whole(&text)) {
            Some(number) if names.iter().any(|(_, most)| number <= *most) => number.to_string(),
            _ => {
                let choices: Vec<&str> = names.iter().map(|(name, _)| *name).collect();
                let chosen = node.value(|text| choice(text, &choices))?;
                names.iter().filter(|(name, _)| *name == chosen).map(|n| n.1.to_string()).collect()
            }
        },
        Kind::Word if text.is_empty() => return Err(node.at.error(MISSING)),
        Kind::Word => text.to_ascii_lowercase(),
        Kind::Microseconds => match whole(text.to_ascii_lowercase().trim_end_matches("us")) {
            // The kernel takes 0 for no limit, and `n/a` for no latency at all.
            Some(0) => "n/a".into(),
            Some(limit) if limit < i32::MAX as u64 => limit.to_string(),
            _ if is_word(&text, "unlimited") => "0".into(),
            _ => return Err(node.at.error(format!("`{text}` is not a latency such as 10us"))),
        },
        Kind::Cpus => {
            ids::<CpuId>(&node.joined(",")?).map_err(|why| node.at.error(why))?.to_string()
        }
        Kind::Any => match (switch_word(&text), whole(&text)) {
            (Some(on), _) => if on { "on" } else { "off" }.into(),
            (_, Some(number)) if text.contains(['.', '_', '+']) => number.to_string(),
            _ => text,
        },
    })
}
