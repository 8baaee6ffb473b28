//! The names given to clusters that were found running, kept so that each keeps its name, and so
//! that huge pages can be sized for them before they start.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use numasteer_linux::durable;
use numasteer_model::ClusterName;
use numasteer_model::policy::MOST_CLUSTERS;
use serde::{Deserialize, Serialize};

use crate::{Result, vouch};

const FILE: &str = "clusters.json";
const VERSION: u32 = 1;
/// So that they cannot leave no room for the others.
const MOST_STRANGERS: usize = MOST_CLUSTERS / 2;
/// In seconds: how long one that has stopped is still listed, and how long it is remembered.
const LISTED_FOR: u64 = 60;
const REMEMBERED_FOR: u64 = 7 * 86_400;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Known {
    pub(super) clusters: BTreeMap<ClusterName, Entry>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Entry {
    pub data_dir: PathBuf,
    pub port: u16,
    /// Since 1970. Counting in days keeps the file from being written more often.
    seen_on_day: u64,
    /// Earlier releases did not record it.
    #[serde(default)]
    vouched: Option<bool>,
    #[serde(skip)]
    seen_at: Option<u64>,
}

/// A server that runs now.
#[derive(Clone, Debug)]
pub struct Sighting {
    /// The name of its container or unit.
    pub origin: Option<String>,
    pub data_dir: PathBuf,
    pub port: u16,
    pub is_vouched: bool,
}

impl Known {
    /// What cannot be read is found again.
    pub fn load(state_dir: &Path) -> Self {
        let loaded = durable::load(&state_dir.join(FILE), VERSION);
        loaded.inspect_err(|why| log::warn!("{why}")).ok().flatten().unwrap_or_default()
    }

    pub fn store(&self, state_dir: &Path) -> Result<()> {
        Ok(durable::store(&state_dir.join(FILE), VERSION, self)?)
    }

    pub fn differs_on_disk(&self, other: &Self) -> bool {
        let stored = |it: &Entry| (it.data_dir.clone(), it.port, it.seen_on_day, it.vouched);
        !self.clusters.keys().eq(other.clusters.keys())
            || !self.clusters.values().map(stored).eq(other.clusters.values().map(stored))
    }

    /// `now` is in seconds since 1970. `exists` says whether a directory still holds a cluster.
    pub fn update(&mut self, mut running: Vec<Sighting>, now: u64, exists: impl Fn(&Path) -> bool) {
        running.sort_by_key(|it| (!it.is_vouched, it.port, it.data_dir.clone()));
        let runs = |entry: &Entry| running.iter().any(|it| it.data_dir == entry.data_dir);
        self.clusters.retain(|_, entry| {
            let is_recent =
                now < entry.seen_on_day.saturating_mul(86_400).saturating_add(REMEMBERED_FOR);
            runs(entry) || entry.is_listed(now) || is_recent && exists(&entry.data_dir)
        });
        for Sighting { origin, data_dir, port, is_vouched } in running.iter().cloned() {
            let known = self.clusters.iter().find(|(_, entry)| entry.data_dir == data_dir);
            let name = known.map(|(name, _)| name.clone()).or_else(|| {
                let dir_name = || Some(data_dir.file_name()?.to_string_lossy().into_owned());
                let stem = ClusterName::like(&origin.clone().or_else(dir_name).unwrap_or_default());
                // A container that is made anew, or a unit after an upgrade, is still that cluster.
                let is_free = |name: &ClusterName| {
                    self.clusters.get(name).is_none_or(|it| {
                        let may_inherit = is_vouched || !it.is_vouched();
                        origin.is_some() && it.port == port && !runs(it) && may_inherit
                    })
                };
                let numbers = [port.into()].into_iter().chain(2..=MOST_CLUSTERS);
                let others = numbers.filter_map(|number| format!("{stem}-{number}").parse().ok());
                [stem.clone()].into_iter().chain(others).find(is_free)
            });
            let strangers = || self.clusters.values().filter(|it| !it.is_vouched()).count();
            let has_room = |name: &_| {
                self.clusters.contains_key(name)
                    || self.clusters.len() < MOST_CLUSTERS
                        && (is_vouched || strangers() < MOST_STRANGERS)
            };
            if let Some(name) = name.filter(has_room) {
                let entry = Entry {
                    data_dir,
                    port,
                    seen_on_day: now / 86_400,
                    vouched: Some(is_vouched),
                    seen_at: Some(now),
                };
                self.clusters.insert(name, entry);
            }
        }
    }
}

impl Entry {
    pub fn is_vouched(&self) -> bool {
        vouch::by_record(self.vouched, &self.data_dir)
    }

    pub fn is_listed(&self, now: u64) -> bool {
        self.seen_at.is_some_and(|at| now.abs_diff(at) <= LISTED_FOR)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn sighting(origin: Option<&str>, data_dir: &str, port: u16) -> Sighting {
        Sighting {
            origin: origin.map(String::from),
            data_dir: data_dir.into(),
            port,
            is_vouched: true,
        }
    }

    fn names(known: &Known) -> Vec<String> {
        known
            .clusters
            .iter()
            .map(|(name, it)| format!("{name}={}", it.data_dir.display()))
            .collect()
    }

    #[test]
    fn names_differ_and_stay_with_their_clusters() {
        let (a, b) = (sighting(None, "/a/data", 5432), sighting(None, "/b/data", 5433));
        let mut known = Known::default();
        known.update(vec![b.clone(), a.clone()], 100, |_| true);
        assert_eq!(names(&known), ["data=/a/data", "data-5433=/b/data"]);
        known.update(vec![b, sighting(None, "/c/data", 5432)], 200, |_| true);
        assert_eq!(names(&known), ["data=/a/data", "data-5432=/c/data", "data-5433=/b/data"]);
    }

    #[test]
    fn a_container_that_is_made_anew_keeps_its_name() {
        let mut known = Known::default();
        known.update(vec![sighting(Some("shop.db"), "/proc/7/cwd", 5432)], 100, |_| false);
        known.update(vec![sighting(Some("shop.db"), "/proc/9/cwd", 5432)], 102, |_| false);
        assert_eq!(names(&known), ["shop-db=/proc/9/cwd"]);
    }

    #[test]
    fn strangers_take_neither_anothers_name_nor_all_the_room() {
        let stranger =
            |dir: &str, port| Sighting { is_vouched: false, ..sighting(Some("shop"), dir, port) };
        let mut known = Known::default();
        known.update(vec![stranger("/a", 1), sighting(Some("shop"), "/z", 5432)], 0, |_| true);
        known.update(vec![stranger("/b", 5432)], 100, |_| true);
        assert_eq!(names(&known), ["shop=/z", "shop-1=/a", "shop-5432=/b"]);
        let many = (1000..1300).map(|port| stranger(&format!("/{port}"), port));
        known.update(many.collect(), 101, |_| true);
        known.update(vec![sighting(None, "/srv/late", 1)], 102, |_| true);
        assert!(names(&known).contains(&"late=/srv/late".into()));
    }

    #[test]
    fn one_that_stopped_is_forgotten_after_a_week_or_with_its_files() {
        let left = |now, exists| {
            let mut known = Known::default();
            known.update(vec![sighting(None, "/a", 1)], 0, |_| true);
            known.update(Vec::new(), now, |_| exists);
            known.clusters.len()
        };
        assert_eq!(
            [left(60, false), left(61, false), left(86_400, true), left(REMEMBERED_FOR, true)],
            [1, 0, 1, 0]
        );
    }

    #[test]
    fn a_file_of_format_1_opens() {
        let dir = tempfile::tempdir().unwrap();
        let file = r#"{"version":1,"clusters":{"a":{"data_dir":"/a","port":1,"seen_on_day":2}}}"#;
        std::fs::write(dir.path().join(FILE), file).unwrap();
        assert_eq!(names(&Known::load(dir.path())), ["a=/a"]);
    }
}
