//! The part of a policy that bears on decisions. Recordings hold it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::policy::{ClusterPolicy, PlacementPolicy, PoolsBy, PoolsPolicy, Selection, Strategy};
use crate::{ClusterName, Rate};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SteeringPolicy {
    /// A cluster that is absent is only watched.
    pub clusters: BTreeMap<ClusterName, ClusterSteering>,
    /// For all clusters together. Unstated, it grows with their segments.
    pub move_budget: Option<Rate>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Recorded", into = "Recorded")]
pub struct ClusterSteering {
    pub pools: PoolsPolicy,
    pub placement: PlacementPolicy,
    pub standby_of: Option<ClusterName>,
}

/// Version 1 of a recording keeps three keys apart, under `options`.
#[derive(Serialize, Deserialize)]
struct Recorded {
    pools: PoolsPolicy,
    placement: PlacementPolicy,
    #[serde(default)]
    options: RecordedOptions,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct RecordedOptions {
    pools_by: PoolsBy,
    clients: Vec<String>,
    standby_of: Option<ClusterName>,
}

impl From<Recorded> for ClusterSteering {
    fn from(Recorded { pools, placement, options }: Recorded) -> Self {
        let RecordedOptions { pools_by, clients, standby_of } = options;
        Self { pools: PoolsPolicy { by: pools_by, clients, ..pools }, placement, standby_of }
    }
}

impl From<ClusterSteering> for Recorded {
    fn from(ClusterSteering { pools, placement, standby_of }: ClusterSteering) -> Self {
        let options =
            RecordedOptions { pools_by: pools.by, clients: pools.clients.clone(), standby_of };
        Self { pools, placement, options }
    }
}

impl SteeringPolicy {
    pub fn new<'a>(
        defaults: &ClusterPolicy,
        clusters: impl IntoIterator<Item = (&'a ClusterName, &'a ClusterPolicy)>,
    ) -> Self {
        let part = |(name, policy): (&ClusterName, &ClusterPolicy)| {
            let steering = ClusterSteering {
                pools: policy.pools.clone(),
                placement: policy.placement.clone(),
                standby_of: policy.engine.standby_of.clone(),
            };
            (name.clone(), steering)
        };
        Self {
            clusters: clusters.into_iter().map(part).collect(),
            move_budget: defaults.states_move_budget().then_some(defaults.placement.move_budget),
        }
    }

    pub(super) fn primary_of(&self, cluster: &ClusterName) -> Option<&ClusterName> {
        self.clusters.get(cluster)?.standby_of.as_ref()
    }

    pub(super) fn of(&self, cluster: &ClusterName, move_budget: Rate) -> ClusterSteering {
        let mut policy = self.clusters.get(cluster).cloned().unwrap_or_else(|| ClusterSteering {
            placement: PlacementPolicy { strategy: Strategy::Off, ..PlacementPolicy::default() },
            ..ClusterSteering::default()
        });
        policy.placement.move_budget = move_budget;
        policy
    }
}

impl ClusterSteering {
    pub(super) fn leaves_nodes_open(&self) -> bool {
        self.placement.strategy != Strategy::Off
            && (&self.pools.nodes, &self.pools.cpus) == (&Selection::All, &Selection::All)
    }
}
