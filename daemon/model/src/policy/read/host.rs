//! The keys of `host`: the catalogue's settings, and the few that are more than one value.

use std::collections::BTreeMap;

use crate::Bytes;
use crate::host::catalog::{self, Kind};
use crate::host::{Target, Wanted};
use crate::policy::fields::{Field, Reading, field, keys, unknown_key};
use crate::policy::schema::{self, Form};
use crate::policy::values::{switch, switch_word, whole};
use crate::policy::yaml::{Entry, Node};
use crate::policy::{Facts, HostPolicy, HugePages, HugePool, Result, Selection};

const DRIFT: &[&str] = &["report", "correct"];

/// The `host` section of one file.
pub struct Layer {
    host: HostPolicy,
    /// What this file has set so far, and on which line.
    set_here: BTreeMap<Target, (Option<Wanted>, usize)>,
}

pub const FIELDS: &[Field<Layer>] = &[
    Field {
        key: "hugepages",
        doc: "The huge page pool: `auto` (what the engine needs), `off`, or a size.",
        form: Form::Built(|| schema::or_scalar(schema::section(HUGE_POOL))),
        read: |layer, node, reading| hugepages(&mut layer.host, node, reading),
    },
    Field {
        key: "sysctl",
        doc: "Any sysctl, named as for sysctl(8).",
        form: Form::Map,
        read: |layer, node, reading| layer.set_all(node, Target::sysctl, reading),
    },
    Field {
        key: "sysfs",
        doc: "Files under /sys; `*` matches within one part of a path.",
        form: Form::Map,
        read: |layer, node, reading| layer.set_all(node, Target::sysfs, reading),
    },
    Field {
        key: "disks",
        doc: "The disks that get the disk settings: `data` (those under the data directory), `all`, or names.",
        form: Form::Values,
        read: |layer, node, _| node.or_default(disks).map(|v| layer.host.disks = v),
    },
    Field {
        key: "drift",
        doc: "Whether the daemon only reports a setting that something else changed, or corrects it.",
        form: Form::Choice(DRIFT),
        read: |layer, node, _| node.or_default(|n| n.keyword(DRIFT)).map(|v| layer.host.drift = v),
    },
];

const HUGE_POOL: &[Field<HugePool>] = &[
    Field {
        key: "size",
        doc: "`auto`, a size, or a share of memory; the total over all nodes.",
        form: Form::Scalar,
        read: |pool, node, reading| {
            node.or_default(|n| pool_size(n, reading.facts)).map(|v| pool.size = v)
        },
    },
    Field {
        key: "page_size",
        doc: "Such as 2MB or 1GB; by default the kernel's default huge page size.",
        form: Form::Scalar,
        read: |pool, node, reading| {
            node.unless_null(|n| n.size(reading.facts)).map(|v| pool.page_size = v)
        },
    },
    Field {
        key: "nodes",
        doc: "The nodes that share the pool equally; `all` follows `placement.nodes`.",
        form: Form::Values,
        read: |pool, node, _| node.selection().map(|v| pool.nodes = v),
    },
];

pub fn read(host: &mut HostPolicy, node: &Node, reading: &mut Reading) -> Result<()> {
    let mut layer = Layer { host: std::mem::take(host), set_here: BTreeMap::new() };
    for entry in node.entries()? {
        if let Some(field) = field(FIELDS, entry) {
            reading.entry("host", field, &mut layer, entry)?;
        } else if let Some(setting) = catalog::by_key(&entry.key) {
            layer.set(setting.target(), entry, reading)?;
        } else {
            let named = catalog::SETTINGS.iter().map(|setting| setting.key);
            return Err(unknown_key("host", entry, named.chain(keys(FIELDS))));
        }
    }
    *host = layer.host;
    Ok(())
}

impl Layer {
    fn set_all(
        &mut self,
        node: &Node,
        target: fn(&str) -> std::result::Result<Target, String>,
        reading: &mut Reading,
    ) -> Result<()> {
        node.entries()?.iter().try_for_each(|entry| {
            self.set(target(&entry.key).map_err(|why| entry.key_at.error(why))?, entry, reading)
        })
    }

    fn set(&mut self, target: Target, entry: &Entry, reading: &mut Reading) -> Result<()> {
        let wanted = entry.node.unless_null(|node| wanted(target.kind(), node, reading.facts))?;
        let here = (wanted.clone(), entry.key_at.line);
        if let Some((_, line)) =
            self.set_here.insert(target.clone(), here).filter(|e| e.0 != wanted)
        {
            let why = format!("duplicate key: line {line} gives {target} another value");
            return Err(entry.key_at.error(why));
        }
        reading.origins.note(target.to_string(), &entry.key_at);
        let Some(wanted) = wanted else {
            self.host.settings.remove(&target);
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
                _ => self.host.settings.remove(&twin),
            };
        }
        self.host.settings.insert(target, wanted);
        Ok(())
    }
}

fn wanted(kind: Kind, node: &Node, facts: &Facts) -> Result<Wanted> {
    if !node.is_map() {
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
        Kind::Switch => u8::from(node.switch()?).to_string(),
        Kind::Number { most } => match switch_word(&text) {
            Some(on) if !on || most <= 3 => u8::from(on).to_string(),
            _ => node.number::<u64>(0, most)?.to_string(),
        },
        Kind::Size { unit } => match whole(&text) {
            Some(number) => number.to_string(),
            None => (node.size(facts)?.0 / unit).to_string(),
        },
        Kind::Choice(choices) => node.choice(choices)?.into(),
        Kind::Numbered(names) => match switch_word(&text).map(u64::from).or(whole(&text)) {
            Some(number) if names.iter().any(|(_, most)| number <= *most) => number.to_string(),
            _ => {
                let chosen =
                    node.choice(&names.iter().map(|(name, _)| *name).collect::<Vec<_>>())?;
                names.iter().filter(|(name, _)| *name == chosen).map(|n| n.1.to_string()).collect()
            }
        },
        Kind::Word if text.is_empty() => return Err(node.at.error("a value is missing")),
        Kind::Word => text.to_ascii_lowercase(),
        Kind::Microseconds => match whole(text.to_ascii_lowercase().trim_end_matches("us")) {
            // The kernel takes 0 for no limit, and `n/a` for no latency at all.
            Some(0) => "n/a".into(),
            Some(limit) if limit < i32::MAX as u64 => limit.to_string(),
            _ if node.is_word("unlimited") => "0".into(),
            _ => return Err(node.at.error(format!("`{text}` is not a latency such as 10us"))),
        },
        Kind::Cpus => node.ids::<crate::CpuId>()?.to_string(),
        Kind::Any => match (switch_word(&text), whole(&text)) {
            (Some(on), _) => if on { "on" } else { "off" }.into(),
            (_, Some(number)) if text.contains(['.', '_', '+']) => number.to_string(),
            _ => text,
        },
    })
}

fn hugepages(host: &mut HostPolicy, node: &Node, reading: &mut Reading) -> Result<()> {
    let mut pool = match host.hugepages.take() {
        Some(HugePages::Pool(pool)) if node.is_map() => pool,
        _ => HugePool::default(),
    };
    host.hugepages = node.unless_null(|node| {
        if node.is_off() {
            return Ok(HugePages::Off);
        } else if node.is_map() {
            reading.section("host.hugepages", HUGE_POOL, &mut pool, node)?;
        } else {
            pool.size = pool_size(node, reading.facts)?;
        }
        Ok(HugePages::Pool(pool))
    })?;
    Ok(())
}

fn pool_size(node: &Node, facts: &Facts) -> Result<Option<Bytes>> {
    let text = node.text()?;
    if node.is_word("auto") || switch(text) == Some(true) {
        return Ok(None);
    }
    match node.size(facts) {
        Ok(size) if size >= Bytes::mib(1) => Ok(Some(size)),
        Ok(_) => Err(node.at.error(format!(
            "`{text}` is under 1MB; huge pages are given as a size such as 24GB, not as a count"
        ))),
        Err(error) if text.ends_with('%') => Err(error),
        Err(_) => Err(node.at.error(format!("`{text}` is not auto, off or a size such as 24GB"))),
    }
}

fn disks(node: &Node) -> Result<Option<Selection<Vec<String>>>> {
    if node.is_word("data") || node.is_nothing() {
        return Ok(None);
    } else if node.is_word("all") {
        return Ok(Some(Selection::All));
    }
    let name = |item: &Node| {
        let name = item.name()?.trim_start_matches("/dev/").to_string();
        if name.contains('/') || name.starts_with('.') {
            return Err(item.at.error(format!("`{name}` is not a name in /sys/block")));
        }
        Ok(name)
    };
    node.items().iter().map(name).collect::<Result<_>>().map(|names| Some(Selection::Only(names)))
}
