//! The decision: confine, partition, follow packets or interleave where that gains something, and
//! else nothing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::allocate::{Allocator, Remembered};
use super::change::{Action, Change, ChangeKind, Reason};
use super::confine::{self, Confinement, NewPools};
use super::crossing::{Crossing, pays};
use super::evidence::{Evidence, Member};
use super::groups::{self, Group};
use super::guard::{Guard, Reading};
use super::homes::{Homes, Usage};
use super::members;
use super::pages::{PagePlan, UnownedPages};
use super::partition::{self, Partitioning};
use super::plan::{PacketPlan, Plan};
use super::setting::Setting;
use super::situation::Situation;
use super::spreading::{self, Spreading};
use super::streak::Streak;
use super::tenants;
use super::widen::Loans;
use super::with_packets::{self, Following};
use crate::policy::{Assign, Selection, Strategy};
use crate::status::Shape;
use crate::tunables::TUNABLES;
use crate::{Bytes, NodeSet, Pid, PoolId, PoolSet};

/// The choices that the guard can take back.
#[derive(Clone, Debug, Default)]
struct Arrangement {
    /// The pools in use.
    active: Arc<PoolSet>,
    /// Whether we, rather than the policy, have chosen to give groups their own nodes.
    partitioned: bool,
    /// Whether backends are held where their packets arrive. Never with `partitioned`.
    with_packets: bool,
    /// Whether spreading the pages that have no home has been found to pay.
    spreads: bool,
    reason: Reason,
}

impl Arrangement {
    fn on(pools: PoolSet, reason: Reason) -> Self {
        Self { active: Arc::new(pools), reason, ..Self::default() }
    }
}

#[derive(Clone, Debug)]
struct Undo {
    action: Action,
    arrangement: Arrangement,
    homes: Vec<(Pid, Option<Arc<PoolSet>>)>,
}

/// All that is carried from one decision to the next.
#[derive(Clone, Debug, Default)]
pub struct Planner {
    setting: Option<Setting>,
    evidence: Evidence,
    arrangement: Arrangement,
    confinement: Confinement,
    partitioning: Partitioning,
    following: Following,
    /// The same for more pools than are in use.
    widening: Following,
    /// When packets were last seen that had better come to their backends.
    wanted_packets_at: Option<Duration>,
    spreading: Spreading,
    unbalanced: Streak,
    resting_until: Duration,
    remembered: Remembered,
    loans: Loans,
    homes: Homes,
    guard: Guard<Undo>,
    changes: Vec<Change>,
    is_out_of_reach: bool,
}

/// What the host tells one cluster among several.
#[derive(Clone, Debug, Default)]
pub(crate) struct Allotment {
    /// Set in the second in which it is given other nodes.
    pub new_pools: Option<NewPools>,
    /// Whether that is being waited for, so that a move now would be made in vain.
    pub is_near: bool,
    /// The CPUs that other clusters want on the nodes to which they are held.
    pub others: BTreeMap<PoolId, f64>,
}

/// What a cluster tells the host.
#[derive(Clone, Debug)]
pub(crate) struct ClusterDemand {
    pub pools: PoolSet,
    /// Whether the policy leaves the choice of nodes to us.
    pub is_movable: bool,
    /// Whether most of its work runs anywhere, whatever we pin.
    pub is_out_of_reach: bool,
    /// False while the guard judges a change, or rests after one.
    pub takes_trials: bool,
}

impl Planner {
    /// The share of the usual pace at which pages may move. The guard lowers it.
    pub fn pace(&self) -> f64 {
        self.guard.pace()
    }

    /// Whether it needs fresh figures each second.
    pub(crate) fn is_deciding(&self) -> bool {
        let may_partition = self.arrangement.with_packets && self.partitioning.is_near();
        self.guard.is_judging()
            || self.following.is_near()
            || may_partition
            || self.arrangement.with_packets && self.evidence.card.has_moved_a_queue
    }

    /// As of the last decision, unless that was under another setting.
    pub(crate) fn standing(&self, setting: &Setting, now: Duration) -> ClusterDemand {
        let is_current = self.setting.as_ref() == Some(setting);
        let active = PoolSet::clone(&self.arrangement.active);
        ClusterDemand {
            pools: if is_current { active } else { setting.all_pools() },
            is_movable: is_current && pins(setting) && confines(setting),
            is_out_of_reach: self.is_out_of_reach,
            takes_trials: self.guard.allows(now),
        }
    }

    /// With an `allotment`, the host chooses the pools.
    pub fn decide(
        &mut self,
        allotment: Option<&Allotment>,
        situation: &Situation,
    ) -> (Plan, Vec<Change>) {
        let setting = situation.setting;
        self.evidence.update(situation);
        self.is_out_of_reach = setting.placement.strategy == Strategy::Adaptive
            && confine::mostly_out_of_reach(situation, &self.evidence);
        self.follow_setting(situation);
        let mut groups = groups::form(setting, &self.evidence);
        let (strategy, pins) = (setting.placement.strategy, pins(setting));
        self.judge_trial(situation);
        if pins {
            let crossing = Crossing::estimate(situation, &self.evidence);
            self.choose_pools(situation, allotment, crossing.as_ref());
            if !allotment.is_some_and(|it| it.is_near) {
                self.choose_shape(situation, &groups, crossing.as_ref());
            }
            self.allocate(situation, &mut groups);
            self.assign(situation, &groups);
            self.lend(situation, allotment);
        } else {
            groups.iter_mut().for_each(|group| group.pools = self.arrangement.active.clone());
        }
        self.choose_spreading(situation, allotment.is_some_and(|it| it.is_near));

        let usage = Usage::of(situation, &self.evidence, &groups);
        let (spread, homeless) =
            (setting.memory_of(&self.arrangement.active), self.homeless(setting));
        let pages = match strategy {
            Strategy::Off => None,
            Strategy::Adaptive if pins && self.divides(setting) => {
                Some(self.homes.follow(situation, &usage, spread, homeless))
            }
            _ => Some(self.homes.spread(spread, homeless)),
        };
        let shape = self.shape(situation, pages.as_deref());
        let plan = Plan {
            active: self.arrangement.active.clone(),
            packets: self.plan_packets(situation),
            away_from_packets: self.evidence.away_from_packets(),
            reason: self.explain(situation, shape, &groups),
            shape,
            pools: tenants::pools(situation, &self.evidence),
            borrowed: self.loans.borrowed(),
            tenants: tenants::busiest(setting, &self.evidence, &groups),
            reach: pages.as_ref().map_or_else(|| usage.best_reach(situation), |it| usage.reach(it)),
            pages,
        };
        (plan, std::mem::take(&mut self.changes))
    }

    /// A new strategy, grouping or set of nodes starts afresh, keeping only the evidence.
    /// After other changes, tenants keep their homes.
    fn follow_setting(&mut self, situation: &Situation) {
        let setting = situation.setting;
        if self.setting.as_ref() == Some(setting) {
            return;
        }
        let outline = |setting: &Setting| {
            let places = (setting.all_pools(), setting.layout.memory_nodes.clone());
            (setting.placement.strategy, setting.pool_policy.assign, pins(setting), places)
        };
        let earlier = self.setting.replace(setting.clone());
        self.guard.cancel();
        self.changes.extend(tenants::new_rules(earlier.as_ref(), setting));
        if earlier.as_ref().map(outline) == Some(outline(setting)) {
            return;
        }
        let mut evidence = std::mem::take(&mut self.evidence);
        for member in &mut evidence.members {
            (member.home, member.pool) = (None, member.pool.filter(|_| pins(setting)));
        }
        let changes = std::mem::take(&mut self.changes);
        *self = Self { setting: self.setting.take(), evidence, changes, ..Self::default() };
        let (action, reason, active): (fn(NodeSet) -> Action, _, _) =
            match setting.placement.strategy {
                Strategy::Confine if pins(setting) => (
                    |nodes| Action::Confine((&nodes).into()),
                    Reason::Policy,
                    confine::fewest(situation, self.evidence.demand(), None),
                ),
                Strategy::Adaptive => (Action::Watch, Reason::NoGainYet, setting.all_pools()),
                _ => (Action::Interleave, Reason::Policy, setting.all_pools()),
            };
        if setting.placement.strategy != Strategy::Off && setting.topology.nodes.len() > 1 {
            self.changes.push(Change::firm(action(setting.memory_of(&active)), reason.clone()));
        }
        self.arrangement = Arrangement::on(active, reason);
    }

    fn judge_trial(&mut self, situation: &Situation) {
        let busy_backends = self.evidence.busy_members() as f64;
        let reading =
            Reading { tps: situation.cluster.tps, load: self.evidence.load(), busy_backends };
        let Some((undo, reason)) =
            self.guard.observe(reading, situation.cluster.is_settled, situation.now)
        else {
            return;
        };
        // Pages that the trial gathered are spread again.
        let gathered = (&self.arrangement.active, self.arrangement.partitioned)
            != (&undo.arrangement.active, undo.arrangement.partitioned);
        self.arrangement = undo.arrangement;
        self.arrangement.spreads |= gathered;
        if self.arrangement.with_packets {
            self.evidence.members.iter_mut().for_each(|member| member.pool = None);
        }
        for (pid, home) in undo.homes {
            if let Some(at) = self.evidence.index_of(pid) {
                self.evidence.members[at].home = home;
            }
        }
        let action = Action::Undo(Box::new(undo.action));
        self.changes.push(Change { action, reason, kind: ChangeKind::Undo });
    }

    /// Call this before making the change.
    fn put_on_trial(&mut self, situation: &Situation, action: Action, reason: Reason) {
        let homes =
            self.evidence.members.iter().map(|member| (member.pid, member.home.clone())).collect();
        let undo = Undo { action: action.clone(), arrangement: self.arrangement.clone(), homes };
        self.guard.watch(
            undo,
            situation.now,
            situation.setting.time_to_move(situation.cluster.segment_bytes),
        );
        self.changes.push(Change { action, reason, kind: ChangeKind::Trial });
    }

    fn choose_pools(
        &mut self,
        situation: &Situation,
        allotment: Option<&Allotment>,
        crossing: Option<&Crossing>,
    ) {
        let (setting, active) = (situation.setting, self.arrangement.active.clone());
        let may_narrow = self.guard.allows(situation.now);
        let chosen = if !confines(setting) {
            Some(NewPools { pools: setting.all_pools(), reason: Reason::PolicyPlacesBackends })
        } else if let Some(allotment) = allotment {
            self.confinement = Confinement::default();
            allotment.new_pools.clone()
        } else if let Some(wider) = self.confinement.widen(situation, &self.evidence, &active) {
            Some(wider)
        } else if let Some(wider) = self.widen_for_packets(situation, crossing) {
            Some(wider)
        } else {
            may_narrow
                .then(|| self.confinement.narrow(situation, &self.evidence, &active, crossing))
                .flatten()
        };
        let Some(NewPools { pools, reason }) = chosen.filter(|it| it.pools != *active) else {
            return;
        };
        if active.is_subset(&pools) {
            self.guard.cancel();
            self.changes.push(Change::firm(Action::Widen(pools.clone()), reason.clone()));
        } else if may_narrow {
            self.put_on_trial(situation, Action::Confine(pools.clone()), reason.clone());
        } else {
            return;
        }
        self.arrangement = Arrangement::on(pools, reason);
    }

    /// A confined server's packets may cost more than all that confining saves.
    fn widen_for_packets(
        &mut self,
        situation: &Situation,
        crossing: Option<&Crossing>,
    ) -> Option<NewPools> {
        let (pools, active) = (situation.setting.all_pools(), &self.arrangement.active);
        if situation.setting.placement.strategy != Strategy::Adaptive || **active == pools {
            return None;
        }
        let present =
            |it: &Crossing| it.confined(active).min(it.with_packets(active).unwrap_or(f64::MAX));
        let timing = (situation.now, TUNABLES.packets.change_after);
        let reason = self.widening.start(crossing, &pools, present, timing)?;
        Some(NewPools { pools, reason })
    }

    fn assign(&mut self, situation: &Situation, groups: &[Group]) {
        let Arrangement { active, with_packets: follows, .. } = &self.arrangement;
        let has_packets =
            |it: &Member| *follows && with_packets::home(it, active, situation.now).is_some();
        members::assign(situation, &mut self.evidence, groups, has_packets);
        if *follows {
            with_packets::assign(situation, &mut self.evidence.members, active);
        }
    }

    fn plan_packets(&mut self, situation: &Situation) -> PacketPlan {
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
    fn lend(&mut self, situation: &Situation, allotment: Option<&Allotment>) {
        let active = &self.arrangement.active;
        let lenders = allotment.map_or(PoolSet::clone(active), |_| situation.setting.all_pools());
        let wanted = |pool| allotment.and_then(|it| it.others.get(&pool)).copied().unwrap_or(0.0);
        let lenders = lenders.iter().map(|pool| (pool, wanted(pool)));
        self.changes.extend(self.loans.update(situation, &self.evidence, active, lenders));
    }

    /// Among leaving backends alone, partitioning and following packets, on the pools in use.
    fn choose_shape(
        &mut self,
        situation: &Situation,
        groups: &[Group],
        crossing: Option<&Crossing>,
    ) {
        let (setting, now) = (situation.setting, situation.now);
        let ours_to_choose =
            setting.placement.strategy == Strategy::Adaptive && !setting.directed();
        if !ours_to_choose || self.arrangement.active.len() < 2 {
            self.arrangement.with_packets = false;
            self.following = Following::default();
            return;
        } else if !self.guard.allows(now) {
            return;
        }
        let Arrangement { active, partitioned, with_packets, .. } = self.arrangement.clone();
        let pools = PoolSet::clone(&active);
        let ended = match () {
            () if partitioned => (self.partitioning.stop(situation, &self.evidence, groups))
                .map(|reason| Change::firm(Action::EndPartition(pools.clone()), reason)),
            () if with_packets => (self.following.stop(crossing, &pools, now))
                .map(|reason| Change::firm(Action::LeavePackets(pools.clone()), reason)),
            () => None,
        };
        if let Some(change) = ended {
            self.changes.push(change);
            self.arrangement.partitioned = false;
            self.arrangement.with_packets = false;
            return;
        }

        // Following packets moves no page, so a partition has to be clearly cheaper.
        let beats_packets = |it: &Crossing| {
            it.with_packets(&pools).is_none_or(|lines| pays(it.partitioned(&pools), lines))
        };
        let is_cheapest = crossing.map_or(!with_packets, |it| {
            let follows = with_packets
                || it.with_packets(&pools).is_some_and(|lines| pays(lines, it.as_seen(&pools)));
            if follows { beats_packets(it) } else { it.partitioned(&pools) < it.as_seen(&pools) }
        });
        let after =
            |first| if partitioned || with_packets { TUNABLES.packets.change_after } else { first };
        let timing = (is_cheapest, after(TUNABLES.partitioning.start_after));
        if !partitioned
            && let Some(reason) = self.partitioning.start(situation, &self.evidence, groups, timing)
        {
            self.put_on_trial(situation, Action::Partition(pools), reason.clone());
            self.following = Following::default();
            self.arrangement =
                Arrangement { active, partitioned: true, reason, ..Arrangement::default() };
            return;
        }
        let awaits_partition = !partitioned && self.partitioning.is_near();
        let crossing = crossing.filter(|_| !with_packets && !awaits_partition);
        let present =
            |it: &Crossing| if partitioned { it.partitioned(&pools) } else { it.as_seen(&pools) };
        let timing = (now, after(TUNABLES.packets.start_after));
        if let Some(reason) = self.following.start(crossing, &pools, present, timing) {
            self.put_on_trial(situation, Action::FollowPackets(pools), reason.clone());
            self.partitioning = Partitioning::default();
            self.evidence.members.iter_mut().for_each(|member| member.pool = None);
            self.arrangement =
                Arrangement { active, with_packets: true, reason, ..Arrangement::default() };
        }
    }

    fn choose_spreading(&mut self, situation: &Situation, awaits_pools: bool) {
        let may = self.homeless(situation.setting) != UnownedPages::EvenOut
            && self.guard.allows(situation.now)
            && !(awaits_pools || self.confinement.is_near())
            && !self.following.is_near()
            && (self.arrangement.partitioned || !self.partitioning.is_near());
        let (pages, demand) = (self.homes.plan(), self.evidence.demand());
        let demand = demand + situation.cluster.transient_load;
        let Some(reason) = self.spreading.start(situation, pages, demand, may) else { return };
        let action = Action::Interleave(NodeSet::clone(&pages.spread));
        self.put_on_trial(situation, action, reason.clone());
        self.arrangement.spreads = true;
        if !self.arrangement.partitioned && !self.arrangement.with_packets {
            self.arrangement.reason = reason;
        }
    }

    fn homeless(&self, setting: &Setting) -> UnownedPages {
        let confined = self.arrangement.active.len() < setting.pools.len();
        if confined || self.arrangement.spreads || setting.placement.strategy != Strategy::Adaptive
        {
            UnownedPages::EvenOut
        } else if setting.placement.nodes == Selection::All {
            UnownedPages::Stay
        } else {
            UnownedPages::LeaveOtherNodes
        }
    }

    /// Whether groups get nodes of their own.
    fn divides(&self, setting: &Setting) -> bool {
        let adaptive = setting.placement.strategy == Strategy::Adaptive;
        self.arrangement.partitioned
            || setting.pool_policy.assign != Assign::Auto
            || adaptive && setting.directed()
    }

    fn allocate(&mut self, situation: &Situation, groups: &mut [Group]) {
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

    fn shape(&self, situation: &Situation, pages: Option<&PagePlan>) -> Shape {
        let setting = situation.setting;
        match pages {
            None => Shape::Unmanaged,
            Some(_) if self.arrangement.with_packets => Shape::WithPackets,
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

    fn explain(&self, situation: &Situation, shape: Shape, groups: &[Group]) -> String {
        let setting = situation.setting;
        let by_node = !setting.has_cache_pools();
        let reason = match (shape, setting.placement.strategy) {
            (_, Strategy::Off) => "the policy leaves pages where they are",
            _ if by_node && setting.topology.nodes.len() == 1 => "this machine has one node",
            _ if by_node && setting.layout.memory_nodes.len() == 1 => {
                "the server may use one node's memory"
            }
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

fn confines(setting: &Setting) -> bool {
    match setting.placement.strategy {
        Strategy::Confine => true,
        Strategy::Adaptive => !setting.directed(),
        Strategy::Interleave | Strategy::Off => false,
    }
}

/// With `strategy: off`, backends are pinned only where `pools` asks for it.
fn pins(setting: &Setting) -> bool {
    setting.layout.no_pinning.is_none()
        && (setting.placement.strategy != Strategy::Off || setting.directed())
}
