//! What is wanted for one cluster.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::pages::{Mixing, PagePlan};
use super::samples::Subject;
use crate::status::Shape;
use crate::{NodeSet, Pid, PoolId, PoolSet};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    pub shape: Shape,
    /// Why this shape.
    pub reason: String,
    /// Each backend's pool. One that is absent runs anywhere.
    pub pools: BTreeMap<Pid, PoolId>,
    /// The other pools whose CPUs a pool may use for now.
    pub borrowed: BTreeMap<PoolId, PoolSet>,
    /// `None` leaves every page where it is.
    pub pages: Option<Arc<PagePlan>>,
    /// The busiest first.
    pub tenants: Vec<Tenant>,
    /// `None` until there are samples.
    pub reach: Option<Reach>,
    /// The pools in use.
    pub active: Arc<PoolSet>,
    pub packets: PacketPlan,
    /// Of the busy backends with clients on other hosts, the share that are away from their packets.
    pub away_from_packets: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PacketPlan {
    #[default]
    Leave,
    /// Backends go to their packets.
    Follow,
    /// Backends or poolers are held elsewhere, so their packets had better come to them.
    Bring,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tenant {
    pub name: String,
    /// What it uses most, given when the name alone does not tell it from another tenant.
    pub told_apart_by: Option<Subject>,
    /// Empty when it is spread over every pool.
    pub pools: PoolSet,
    pub backends: usize,
    pub running: f64,
}

/// The share of all data accesses that will be local once pages are at each of these homes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reach(pub(super) BTreeMap<Arc<NodeSet>, f64>);

impl Reach {
    /// The lowest remote share that moving pages can give, and what holds it up.
    pub fn floor(&self, mixing: &Mixing) -> (f64, String) {
        let unmixed: f64 = self.0.values().sum();
        let local: f64 =
            self.0.iter().map(|(home, local)| local * mixing.share_at_home(home)).sum();
        let (shared, mixed) = (1.0 - unmixed, unmixed - local);
        let reason = if mixed > shared.max(0.01) {
            "pages hold buffers of several tenants, and each page goes to its majority; \
             engine.prewarm loads tenants apart"
        } else if shared > 0.01 {
            "backends on several nodes use the same data"
        } else {
            "all busy data can be next to its backends"
        };
        ((1.0 - local).clamp(0.0, 1.0), reason.into())
    }
}
