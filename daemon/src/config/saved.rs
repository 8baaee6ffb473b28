//! What the operator told the daemon, as it is kept in the state directory.
//!
//! None of it may block a start: a file that cannot be read is set aside.

use std::collections::BTreeMap;
use std::path::Path;

use numasteer_controllers::clusters::Pause;
use numasteer_linux::{Result, durable};
use numasteer_model::ClusterName;
use numasteer_model::placement::Backends;
use numasteer_model::policy::Rule;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

pub trait Saved: Serialize + DeserializeOwned + Default + PartialEq {
    const FILE: &str;

    /// Trouble is added to `complaints`.
    fn load(state_dir: &Path, complaints: &mut Vec<String>) -> Self {
        let path = state_dir.join(Self::FILE);
        durable::load(&path, VERSION).map(Option::unwrap_or_default).unwrap_or_else(|error| {
            let aside = durable::keep_aside(&path, "unreadable")
                .and_then(|aside| durable::remove(&path).map(|()| aside));
            let kept = aside.map(|it| format!(", and kept as {}", it.display()));
            complaints.push(format!("{error}; it is ignored{}", kept.unwrap_or_default()));
            Self::default()
        })
    }

    /// The default is no file, so that going back to it works on a full disk too.
    fn save(&self, state_dir: &Path) -> Result<()> {
        let path = state_dir.join(Self::FILE);
        if *self == Self::default() {
            durable::remove(&path)
        } else {
            durable::store(&path, VERSION, self)
        }
    }
}

/// What `set` and `pin` override in the policy files.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Adjustments {
    /// Sorted, a section comes before its keys, which is the order in which they must count.
    pub overrides: BTreeMap<String, String>,
    /// The newest first. These were given under a policy without `clusters`, and hold for all.
    pub pins: Vec<Rule>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub cluster_pins: BTreeMap<ClusterName, Vec<Rule>>,
}

impl Saved for Adjustments {
    const FILE: &str = "overrides.json";
}

impl Adjustments {
    /// Replaces the overrides at and under `key`.
    pub fn set(&mut self, key: &str, value: &str) {
        self.reset(key);
        self.overrides.insert(key.into(), value.into());
    }

    /// Drops the overrides at and under `key`.
    pub fn reset(&mut self, key: &str) {
        let is_under = |other: &str| {
            other.strip_prefix(key).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        self.overrides.retain(|other, _| !is_under(other));
    }

    pub fn pin(&mut self, cluster: Option<&ClusterName>, rule: Rule) {
        let pins =
            cluster.map_or(&mut self.pins, |it| self.cluster_pins.entry(it.clone()).or_default());
        pins.retain(|pin| Backends::from(pin) != Backends::from(&rule));
        pins.insert(0, rule);
    }

    /// Without `backends` every pin goes, and without a `cluster` every cluster's.
    pub fn unpin(&mut self, cluster: Option<&ClusterName>, backends: Option<&Backends>) {
        let stays = |pin: &Rule| backends.is_some_and(|backends| Backends::from(pin) != *backends);
        self.pins.retain(|pin| stays(pin) || cluster.is_some());
        self.cluster_pins.retain(|name, pins| {
            pins.retain(|pin| stays(pin) || cluster.is_some_and(|cluster| cluster != name));
            !pins.is_empty()
        });
    }

    /// In the order in which they count.
    pub fn pins_of(&self, cluster: &ClusterName) -> impl Iterator<Item = &Rule> {
        self.cluster_pins.get(cluster).into_iter().flatten().chain(&self.pins)
    }
}

impl Saved for Pause {
    const FILE: &str = "pause.json";
}

/// What `apply` and `rollback` changed. A clean stop forgets it; the restart that follows a
/// crash, which nobody asked for, carries on with it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LastApply {
    pub boot_id: String,
    /// The daemon's `--policy`.
    pub started_with: String,
    pub source: String,
    pub rolled_back: bool,
}

impl Saved for LastApply {
    const FILE: &str = "session.json";
}

#[cfg(test)]
mod tests {
    use std::fs;

    use numasteer_model::NodeId;

    use super::*;

    fn pin(database: &str, node: u32) -> Rule {
        Rule { database: Some(database.into()), role: None, application: None, node: NodeId(node) }
    }

    #[test]
    fn version_1_files_open() {
        let dir = tempfile::tempdir().unwrap();
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/service-v1");
        for name in [Adjustments::FILE, Pause::FILE, LastApply::FILE] {
            fs::copy(fixtures.join(name), dir.path().join(name)).unwrap();
        }
        let complaints = &mut Vec::new();
        let adjustments = Adjustments::load(dir.path(), complaints);
        assert_eq!(adjustments.overrides["placement.move_budget"], "50MB/s");
        assert_eq!(adjustments.pins, [pin("billing", 1)]);
        assert!(Pause::load(dir.path(), complaints).paused);
        let session = LastApply::load(dir.path(), complaints);
        assert!(session.rolled_back && session.source == "postgres-oltp");
        assert_eq!(*complaints, [""; 0]);
    }

    #[test]
    fn a_section_is_reset_with_its_keys_and_no_others() {
        let mut adjustments = Adjustments::default();
        for key in ["host.hugepages.size", "pools.nodes", "pools.nodesx"] {
            adjustments.set(key, "1");
        }
        adjustments.set("host.hugepages", "off");
        adjustments.reset("pools.nodes");
        assert!(adjustments.overrides.keys().eq(["host.hugepages", "pools.nodesx"]));
    }

    #[test]
    fn pinning_again_moves_the_pin_and_puts_it_first() {
        let mut adjustments = Adjustments::default();
        for rule in [pin("shop", 0), pin("billing", 0), pin("shop", 1)] {
            adjustments.pin(None, rule);
        }
        assert_eq!(adjustments.pins, [pin("shop", 1), pin("billing", 0)]);
    }
}
