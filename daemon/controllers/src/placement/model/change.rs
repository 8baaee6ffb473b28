//! A change of plan, its reason, and the words for both.

use std::fmt;
use std::time::Duration;

use super::Backends;
use crate::{NodeId, NodeSet, PoolId, PoolSet};

#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    pub action: Action,
    pub reason: Reason,
    pub kind: ChangeKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChangeKind {
    /// The policy or a lack of CPU calls for it, so it stands.
    Firm,
    /// The guard watches it.
    Trial,
    /// It takes back the last trial.
    Undo,
}

/// Tenants by name, each with its pools.
type Homes = Vec<(String, PoolSet)>;

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Watch(NodeSet),
    Interleave(NodeSet),
    Confine(PoolSet),
    Widen(PoolSet),
    Partition(PoolSet),
    EndPartition(PoolSet),
    FollowPackets(PoolSet),
    LeavePackets(PoolSet),
    Assign(Homes),
    Move(Homes),
    Borrow { pool: PoolId, from: PoolSet },
    GiveBack { pool: PoolId, to: PoolSet },
    Undo(Box<Action>),
}

/// Loads are in CPUs, and shares run from 0 to 1.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Reason {
    #[default]
    NoGainYet,
    Policy,
    Rule,
    PolicyPlacesBackends,
    LoadFits {
        demand: f64,
        capacity: f64,
    },
    LoadExceeds {
        demand: f64,
        capacity: f64,
    },
    SegmentExceeds,
    OutOfReach,
    /// Beside other clusters, which want `others`.
    ShareOfHost {
        demand: f64,
        others: f64,
    },
    Separable {
        remote: f64,
        tenants: usize,
    },
    ShareCaches {
        tenants: usize,
    },
    Inseparable,
    /// By the cost model, this share of the lines that cross would not.
    PacketsCross {
        saving: f64,
    },
    PacketsGainNothing,
    BackendsWander,
    NotFull,
    PacketsStay,
    BesideStandby,
    Nearer {
        remote: f64,
        expected: f64,
    },
    Lopsided {
        served: f64,
    },
    EvensOut,
    Uneven,
    Waited {
        waiting: f64,
        idle: f64,
    },
    FitsAgain,
    NeededBack,
    /// Each pair is from before and after the trial.
    Harm {
        tps: Option<(f64, f64)>,
        waiting: (f64, f64),
        pause: Duration,
    },
}

impl Change {
    pub(super) fn firm(action: Action, reason: Reason) -> Self {
        Self { action, reason, kind: ChangeKind::Firm }
    }
}

impl Action {
    pub(super) fn by_rule(backends: Backends, node: NodeId) -> Self {
        Self::Assign(vec![(backends.to_string(), PoolSet::single(PoolId::Node(node)))])
    }
}

/// "shop to node 0, billing to node 1".
fn listed(homes: &Homes) -> String {
    const MOST_NAMED: usize = 8;
    let first = homes.iter().take(MOST_NAMED);
    let first = first.map(|(tenant, pools)| format!("{tenant} to {pools}"));
    let rest = (homes.len() > MOST_NAMED).then(|| format!("and {} more", homes.len() - MOST_NAMED));
    first.chain(rest).collect::<Vec<_>>().join(", ")
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Watch(nodes) => write!(f, "watch {}", PoolSet::from(nodes)),
            Self::Interleave(nodes) => write!(f, "interleave over {}", PoolSet::from(nodes)),
            Self::Confine(pools) => write!(f, "confine to {pools}"),
            Self::Widen(pools) => write!(f, "widen to {pools}"),
            Self::Partition(pools) => write!(f, "partition over {pools}"),
            Self::EndPartition(pools) => write!(f, "end the partition over {pools}"),
            Self::FollowPackets(pools) => write!(f, "hold backends with their packets on {pools}"),
            Self::LeavePackets(pools) => write!(f, "let backends run anywhere on {pools}"),
            Self::Assign(homes) => write!(f, "assign {}", listed(homes)),
            Self::Move(homes) => write!(f, "move {}", listed(homes)),
            Self::Borrow { pool, from } => {
                write!(f, "widen the pool of {} to {from}", PoolSet::single(*pool))
            }
            Self::GiveBack { pool, to } => {
                write!(f, "take the pool of {} off {to}", PoolSet::single(*pool))
            }
            Self::Undo(action) => write!(f, "undo: {action}"),
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let percent = |share: &f64| format!("{:.0}%", 100.0 * share);
        f.write_str(&match self {
            Self::NoGainYet => "nothing moves until a gain is expected".into(),
            Self::Policy => "the policy says so".into(),
            Self::Rule => "a rule says so".into(),
            Self::PolicyPlacesBackends => "the policy now says where backends go".into(),
            Self::LoadFits { demand, capacity } => {
                format!("the load of {demand:.2} CPUs fits on {capacity}, and so does the segment")
            }
            Self::LoadExceeds { demand, capacity } => {
                format!("backends want {demand:.1} CPUs of the {capacity} that they have")
            }
            Self::SegmentExceeds => "the segment no longer fits".into(),
            Self::OutOfReach => {
                "most work is done by connections too short to pin, or pinned by hand".into()
            }
            Self::ShareOfHost { demand, others } => format!(
                "that is its share of the host: it wants {demand:.1} CPUs, and the other clusters \
                 {others:.1}"
            ),
            Self::Separable { remote, tenants } => format!(
                "{} of accesses were remote, and {tenants} groups of backends use different data",
                percent(remote)
            ),
            Self::ShareCaches { tenants } => {
                format!("{tenants} groups of backends use different data, and all use every cache")
            }
            Self::BesideStandby => "its standby has the other nodes".into(),
            Self::Inseparable => "all busy backends use the same data".into(),
            Self::PacketsCross { saving } => format!(
                "the card keeps each connection's packets in one place, and an estimated {} less \
                 crosses with its backend there",
                percent(saving)
            ),
            Self::PacketsGainNothing => {
                "packets now follow their backends, or arrive in too few places".into()
            }
            Self::BackendsWander => {
                "packets follow their backends, which kept changing nodes though all are full".into()
            }
            Self::NotFull => "its backends no longer fill every node".into(),
            Self::PacketsStay => "packets no longer follow their backends".into(),
            Self::Nearer { remote, expected } => {
                let (now, then) = (percent(remote), percent(expected));
                format!("{now} of accesses were remote, and there {then} would be")
            }
            Self::Lopsided { served } => {
                format!("one node's memory served {} of the accesses from all nodes", percent(served))
            }
            Self::EvensOut => "that evens out the CPU load, nearest to the pages in use".into(),
            Self::Uneven => "the load on the pools has stayed uneven".into(),
            Self::Waited { waiting, idle } => {
                format!("its workers waited for {waiting:.1} CPUs while {idle:.1} were idle there")
            }
            Self::FitsAgain => "its own CPUs are enough again".into(),
            Self::NeededBack => "the workers there need those CPUs".into(),
            Self::Harm { tps, waiting: (waited, waits), pause } => {
                let fall = tps.map_or("backends ran less".into(), |(was, is)| {
                    format!("throughput fell from {was:.0} to {is:.0} tps")
                });
                let pause = pause.as_secs();
                format!("{fall}, and CPU wait went from {waited:.1} to {waits:.1}; no new try for {pause} s")
            }
        })
    }
}
