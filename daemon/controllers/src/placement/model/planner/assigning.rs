//! Within an arrangement: each group's pools, each backend's, loans, and what becomes of packets.

use std::sync::Arc;

use super::{Allotment, Arrangement, Planner};
use crate::placement::allocate::Allocator;
use crate::placement::change::{Action, Change, Reason};
use crate::placement::evidence::Member;
use crate::placement::groups::Group;
use crate::placement::plan::PacketPlan;
use crate::placement::situation::Situation;
use crate::placement::{members, staying, tenants, with_packets};
use crate::tunables::TUNABLES;
use crate::{Bytes, PoolSet};

impl Planner {
    pub(super) fn allocate(&mut self, situation: &Situation, groups: &mut [Group]) {
        let active = self.arrangement.active.clone();
        let divides = self.divides(situation.setting);
        for group in groups.iter_mut() {
            let anchor = group.anchor.filter(|&pool| divides && active.contains(pool));
            let pools_on = |node| situation.setting.pools_on(node).map(|pool| pool.id).collect();
            let fixed = group.fixed_node().map(pools_on).or(anchor.map(PoolSet::single));
            group.pools = fixed.map_or(active.clone(), Arc::new);
            group.keeps_home = divides && group.is_movable();
        }
        if !divides {
            return;
        }
        let mut allocator = Allocator::new(situation, &self.evidence, &active);
        let newcomers = allocator.settle(groups, &self.remembered);
        if !newcomers.is_empty() && situation.setting.pools.len() > 1 {
            let homes = tenants::homes(situation.setting, &self.evidence, groups, &newcomers);
            self.changes.push(Change::firm(Action::Assign(homes), Reason::EvensOut));
        }

        let may_move = self.guard.allows(situation.now) && situation.now >= self.resting_until;
        let moves = if may_move { allocator.rebalance(groups) } else { Vec::new() };
        if self.unbalanced.lasts(
            !moves.is_empty(),
            situation.now,
            TUNABLES.rebalancing.rebalance_after,
        ) {
            let bytes: Bytes = moves.iter().map(|(at, _)| allocator.size_of(&groups[*at])).sum();
            self.resting_until = situation.now
                + TUNABLES.rebalancing.shortest_rest.max(4 * situation.setting.time_to_move(bytes));
            moves.iter().for_each(|(at, pools)| groups[*at].pools = pools.clone());
            let moved: Vec<usize> = moves.iter().map(|(at, _)| *at).collect();
            let homes = tenants::homes(situation.setting, &self.evidence, groups, &moved);
            self.put_on_trial(situation, Action::Move(homes), Reason::Uneven);
        }
        self.remembered.record(groups, &self.evidence);
    }

    pub(super) fn assign(&mut self, situation: &Situation, groups: &[Group]) {
        let Arrangement { active, with_packets: follows, stays, .. } = &self.arrangement;
        let has_packets =
            |it: &Member| *follows && with_packets::home(it, active, situation.now).is_some();
        if *stays {
            staying::seat(&mut self.evidence.members);
        }
        let stay = |it: &Member| *stays && it.flow.is_some();
        members::assign(situation, &mut self.evidence, groups, has_packets, stay);
        if *follows {
            with_packets::assign(
                situation,
                &mut self.following,
                &mut self.evidence.members,
                active,
            );
        }
    }

    pub(super) fn plan_packets(&mut self, situation: &Situation) -> PacketPlan {
        let (Situation { setting, cluster, now, .. }, tunables) = (situation, &TUNABLES.packets);
        let is_held = |member: &Member| member.pool.is_some() || setting.layout.limits_cpus;
        let held = self.evidence.busy_flows().filter(|(member, _)| is_held(member));
        let packets: f64 = held.map(|(_, flow)| flow.packets).sum();
        // Packets that are being brought are not away any more.
        let least = if self.wanted_packets_at.is_some() { 0.0 } else { tunables.poolers_away };
        if self.evidence.card.hashes && packets >= tunables.fewest
            || cluster.poolers_away.is_some_and(|away| away >= least)
        {
            self.wanted_packets_at = Some(*now);
        }
        let follows = self.arrangement.with_packets;
        self.wanted_packets_at.take_if(|at| follows || *now > *at + tunables.keep_bringing);
        match self.wanted_packets_at {
            _ if follows => PacketPlan::Follow,
            Some(_) => PacketPlan::Bring,
            None => PacketPlan::Leave,
        }
    }

    /// Alone, a confined server widens at once. Beside others it first borrows their idle CPUs.
    pub(super) fn lend(&mut self, situation: &Situation, allotment: Option<&Allotment>) {
        let active = &self.arrangement.active;
        let lenders = allotment.map_or(PoolSet::clone(active), |_| situation.setting.all_pools());
        let wanted = |pool| allotment.and_then(|it| it.others.get(&pool)).copied().unwrap_or(0.0);
        let lenders = lenders.iter().map(|pool| (pool, wanted(pool)));
        self.changes.extend(self.loans.update(situation, &self.evidence, active, lenders));
    }
}
