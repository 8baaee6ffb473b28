//! The shape and the reason that `status` shows for a plan.

use super::Planner;
use crate::placement::change::Reason;
use crate::placement::groups::Group;
use crate::placement::pages::PagePlan;
use crate::placement::situation::Situation;
use crate::placement::{partition, spreading};
use crate::policy::Strategy;
use crate::status::Shape;

impl Planner {
    pub(super) fn shape(&self, situation: &Situation, pages: Option<&PagePlan>) -> Shape {
        let setting = situation.setting;
        match pages {
            None => Shape::Unmanaged,
            Some(_) if self.arrangement.with_packets || self.arrangement.stays => {
                Shape::WithPackets
            }
            Some(pages) if pages.has_homes() || self.arrangement.partitioned => Shape::Partitioned,
            Some(pages)
                if pages.moves_nothing() && !spreading::lies_evenly(situation, &pages.spread) =>
            {
                Shape::Unmanaged
            }
            Some(_) if self.arrangement.active.len() < setting.pools.len() => Shape::Confined,
            Some(pages) if pages.spread.len() == 1 && setting.has_cache_pools() => Shape::Unmanaged,
            Some(pages) if pages.spread.len() == 1 => Shape::Confined,
            Some(_) => Shape::Interleaved,
        }
    }

    pub(super) fn explain(&self, situation: &Situation, shape: Shape, groups: &[Group]) -> String {
        let setting = situation.setting;
        let by_node = !setting.has_cache_pools();
        let reason = match (shape, setting.placement.strategy) {
            (_, Strategy::Off) => "the policy leaves pages where they are",
            _ if by_node && setting.topology.nodes.len() == 1 => "this machine has one node",
            _ if by_node && setting.layout.memory_nodes.len() == 1 => {
                "the server may use one node's memory"
            }
            _ if self.arrangement.stays => return Reason::BackendsWander.to_string(),
            (Shape::Partitioned, _) if setting.directed() => {
                "data follows the backends that the policy places"
            }
            (Shape::Interleaved | Shape::Unmanaged, Strategy::Adaptive)
                if self.guard.backing_off(situation.now) =>
            {
                "the last change hurt and was undone"
            }
            (Shape::Interleaved | Shape::Unmanaged, Strategy::Adaptive) => {
                partition::why_not(&self.evidence, groups)
            }
            _ => return self.arrangement.reason.to_string(),
        };
        reason.into()
    }
}
