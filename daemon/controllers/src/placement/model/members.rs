//! Putting each backend in one of its group's pools.

use std::collections::BTreeMap;

use super::evidence::{Evidence, Member};
use super::groups::Group;
use super::situation::Situation;
use crate::policy::Strategy;
use crate::tunables::TUNABLES;
use crate::{PoolId, PoolSet};

struct Pressures(BTreeMap<PoolId, (f64, f64)>);

/// The backends that are `placed_apart` keep their pools, and are not counted. Those that `stay` get
/// a pool even where that brings them no nearer to their data.
pub fn assign(
    situation: &Situation,
    evidence: &mut Evidence,
    groups: &[Group],
    placed_apart: impl Fn(&Member) -> bool,
    stay: impl Fn(&Member) -> bool,
) {
    let pools = situation.setting.pools.iter();
    let mut pressures =
        Pressures(pools.map(|pool| (pool.id, (0.0, pool.cpus.len() as f64))).collect());
    for group in groups {
        for &at in &group.members {
            let member = &mut evidence.members[at];
            if placed_apart(member) {
                member.home = None;
                continue;
            }
            member.home = group.keeps_home.then(|| group.pools.clone());
            let is_held = roaming(situation, member, group, stay(member)).is_none();
            member.pool = member.pool.filter(|&pool| is_held && group.pools.contains(pool));
            pressures.add(member.pool, weight(member));
            if let Some(pools) = roaming(situation, member, group, stay(member)) {
                let part = weight(member) / pools.len() as f64;
                pools.iter().for_each(|pool| pressures.add(Some(pool), part));
            }
        }
    }
    // Groups with no choice come first, so that the others fill in around them.
    let mut by_choice: Vec<&Group> = groups.iter().collect();
    by_choice.sort_by_key(|group| group.pools.len());
    for group in by_choice {
        for &at in &group.members {
            let member = &mut evidence.members[at];
            if !placed_apart(member)
                && roaming(situation, member, group, stay(member)).is_none()
                && let Some(pool) = pressures.better_pool(situation, member, &group.pools)
            {
                pressures.add(member.pool, -weight(member));
                pressures.add(Some(pool), weight(member));
                (member.pool, member.in_pool_since) = (Some(pool), situation.now);
            }
        }
    }
}

/// The pools in which a backend runs with no pin of ours, if it does. In a group that has every
/// pool, a pin would bring it no nearer to its data; the policy may ask for one all the same.
fn roaming<'a>(
    situation: &Situation,
    member: &'a Member,
    group: &'a Group,
    stays: bool,
) -> Option<&'a PoolSet> {
    let setting = situation.setting;
    let asked_for = setting.directed() || setting.placement.strategy == Strategy::Interleave;
    let gains_nothing = !asked_for && !stays && group.pools.len() == setting.pools.len();
    member.by_hand.as_ref().or(gains_nothing.then_some(&group.pools))
}

fn weight(member: &Member) -> f64 {
    member.demand.max(TUNABLES.backends.least_demand)
}

impl Pressures {
    fn better_pool(
        &self,
        situation: &Situation,
        member: &Member,
        pools: &PoolSet,
    ) -> Option<PoolId> {
        let present = member.pool.map(|pool| self.with(pool, 0.0));
        let may_leave = member.demand > 10.0 * TUNABLES.backends.least_demand
            && situation.now >= member.in_pool_since + TUNABLES.backends.shortest_stay;
        if present.is_some_and(|pressure| pressure < TUNABLES.backends.busy || !may_leave) {
            return None;
        }
        let away = |pool: PoolId| member.born_on != Some(situation.setting.node_of_pool(pool));
        let (coolest, after) =
            (pools.iter().map(|pool| (pool, self.with(pool, weight(member)))))
                .min_by(|a, b| a.1.total_cmp(&b.1).then(away(a.0).cmp(&away(b.0))))?;
        present
            .is_none_or(|pressure| after < TUNABLES.backends.worth_moving * pressure)
            .then_some(coolest)
    }

    fn with(&self, pool: PoolId, more: f64) -> f64 {
        self.0.get(&pool).map_or(f64::INFINITY, |(demand, cpus)| (demand + more) / cpus)
    }

    fn add(&mut self, pool: Option<PoolId>, more: f64) {
        if let Some((demand, _)) = pool.and_then(|pool| self.0.get_mut(&pool)) {
            *demand += more;
        }
    }
}
