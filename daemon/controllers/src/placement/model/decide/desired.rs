//! The state that is wanted. Nothing here says how to get there.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::packets::SteeringRequest;
use crate::placement::{Change, Plan, Setting};
use crate::policy::PolicyError;
use crate::status::Pace;
use crate::{ClusterName, CpuSet, NodeId, NodeSet, Pid, PoolId, Rate};

#[derive(Clone, Debug, PartialEq)]
pub struct Desired {
    /// An error says why the policy fits nothing of what is left to that cluster.
    pub clusters: BTreeMap<ClusterName, Result<DesiredCluster, PolicyError>>,
    pub move_budget: Rate,
    /// What the network cards are to do.
    pub packets: Option<SteeringRequest>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DesiredCluster {
    /// The policy within the operator's limits.
    pub setting: Arc<Setting>,
    pub plan: Plan,
    pub pins: Pins,
    /// The processes of `pools.clients` that are to run on their backends' CPUs.
    pub clients: BTreeMap<Pid, CpuSet>,
    /// The share of the budget at which its pages may move now.
    pub pace: f64,
    /// How closely it needs to be watched, unless it is idle.
    pub sampling: Pace,
    /// The share of the full rate of samples that this takes.
    pub sample_share: f64,
    /// Whether no decision is near, so that only changes need to be looked for.
    pub is_steady: bool,
    /// What is new since the last decision.
    pub changes: Vec<Change>,
    pub limitations: Vec<Limitation>,
}

/// The CPUs of a cluster's processes. The default leaves them all alone.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pins {
    /// For the postmaster, and every process that is in no pool.
    pub limit: Option<CpuSet>,
    pub pools: BTreeMap<PoolId, PinnedPool>,
    pub members: BTreeMap<Pid, PoolId>,
}

/// A set of CPUs and its nearest memory.
#[derive(Clone, Debug, PartialEq)]
pub struct PinnedPool {
    /// With those that it has borrowed.
    pub cpus: Arc<CpuSet>,
    /// Where its backends' own memory belongs.
    pub memory: NodeId,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Limitation {
    OperatorsLimits(String),
    PolicyGivesWay(String),
    NoPinning(String),
    OwnCpuset(NodeSet),
    ShortOfMemory,
    GuardHoldsPages,
    NoNodeForStandby,
}

impl Pins {
    pub(super) fn of(plan: &Plan, setting: &Setting) -> Self {
        let Setting { layout, topology, .. } = setting;
        let limit = layout.limits_cpus.then(|| layout.engine_cpus.clone());
        // With one pool, every backend is in it as it is.
        if setting.pools.len() == 1 || plan.pools.is_empty() {
            return Self { limit, ..Self::default() };
        }
        let with_memory = topology.nodes.iter().filter(|node| node.has_usable_memory());
        let pools = setting.pools.iter().map(|own| {
            let lent = |id| plan.borrowed.get(&own.id).is_some_and(|lenders| lenders.contains(id));
            let reach = setting.pools.iter().filter(|it| it.id == own.id || lent(it.id));
            let nearest = topology.nearest(own.node, with_memory.clone().map(|node| node.id));
            let pool = PinnedPool {
                cpus: Arc::new(reach.flat_map(|it| it.cpus.iter()).collect()),
                memory: nearest.unwrap_or(own.memory_node),
            };
            (own.id, pool)
        });
        Self { limit, pools: pools.collect(), members: plan.pools.clone() }
    }

    pub fn is_empty(&self) -> bool {
        self.limit.is_none() && self.members.is_empty()
    }
}

impl fmt::Display for Limitation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OperatorsLimits(what) | Self::PolicyGivesWay(what) => f.write_str(what),
            Self::NoPinning(why) => write!(f, "no backend is pinned: {why}"),
            Self::OwnCpuset(nodes) => write!(
                f,
                "no page moves: the daemon's own cpuset (AllowedMemoryNodes) excludes node {nodes}"
            ),
            Self::ShortOfMemory => {
                f.write_str("the host is short of memory, so no page moves for now")
            }
            Self::NoNodeForStandby => {
                f.write_str("no node is left for this standby, so it saves no traffic")
            }
            Self::GuardHoldsPages => f.write_str(
                "throughput fell while pages moved, so they rest until the guard knows why",
            ),
        }
    }
}
