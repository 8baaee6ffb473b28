//! The whole status.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_json::{Map, Value};

use super::cluster::ClusterStatus;
use super::sections::Sections;
use crate::Pid;
use crate::host::status::HostStatus;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, remote = "Self")]
pub struct Status {
    /// The daemon's release.
    pub version: String,
    pub daemon_pid: Option<Pid>,
    pub state_dir: PathBuf,
    /// The running policy: an absolute path or a shipped name.
    pub policy_source: String,
    /// Values given with `set`, as YAML text by dotted key.
    pub overrides: BTreeMap<String, String>,
    pub host: HostStatus,
    /// Why the policy files, as they are now, are not the running policy.
    pub last_reload_error: Option<String>,
    /// Whether the policy has `clusters`.
    pub has_clusters: bool,
    /// A request about one cluster lists only that one.
    pub clusters: Vec<ClusterStatus>,
    /// The nodes, the pause and the limitations of a daemon that has no cluster.
    #[serde(skip)]
    pub no_cluster: ClusterStatus,
    #[serde(flatten)]
    pub sections: Sections,
}

impl Status {
    /// The cluster that a command means if it names none.
    pub fn first(&self) -> &ClusterStatus {
        self.clusters.first().unwrap_or(&self.no_cluster)
    }

    pub fn first_mut(&mut self) -> &mut ClusterStatus {
        self.clusters.first_mut().unwrap_or(&mut self.no_cluster)
    }
}

/// The top level of the JSON repeats these fields of the first cluster.
const REPEATED: [&str; 21] = [
    "accesses",
    "engine",
    "limitations",
    "moved_bytes",
    "nodes",
    "paused",
    "pins",
    "placement",
    "poolers",
    "pools",
    "private_local_share",
    "private_local_share_reason",
    "regions",
    "relations",
    "remote_share",
    "remote_share_all",
    "remote_share_floor",
    "remote_share_floor_reason",
    "remote_share_reason",
    "segment",
    "tenants",
];

fn take_repeated(fields: &mut Map<String, Value>) -> Map<String, Value> {
    REPEATED.iter().filter_map(|name| fields.remove_entry(*name)).collect()
}

impl Serialize for Status {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Json<'a> {
            #[serde(flatten, serialize_with = "Status::serialize")]
            status: &'a Status,
            #[serde(flatten)]
            repeated: Map<String, Value>,
        }
        let mut first = serde_json::to_value(self.first()).map_err(ser::Error::custom)?;
        let repeated = first.as_object_mut().map(take_repeated).unwrap_or_default();
        Json { status: self, repeated }.serialize(serializer)
    }
}

impl<'a> Deserialize<'a> for Status {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        let mut status = Status::deserialize(deserializer)?;
        let repeated = take_repeated(&mut status.sections.0);
        if status.clusters.is_empty() {
            status.no_cluster =
                serde_json::from_value(repeated.into()).map_err(de::Error::custom)?;
        }
        Ok(status)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_json_repeats_the_first_cluster_and_reads_back_the_same() {
        let cluster =
            ClusterStatus { paused: true, remote_share: Some(0.25), ..Default::default() };
        let mut with_cluster = Status { clusters: vec![cluster.clone()], ..Status::default() };
        with_cluster.sections.set("neighbours", &[1]);
        with_cluster.clusters[0].sections.set("new", &2);
        for status in [with_cluster, Status { no_cluster: cluster, ..Status::default() }] {
            let json = serde_json::to_value(&status).unwrap();
            assert_eq!((&json["paused"], &json["remote_share"]), (&true.into(), &0.25.into()));
            assert_eq!(serde_json::from_value::<Status>(json).unwrap(), status);
        }
    }
}
