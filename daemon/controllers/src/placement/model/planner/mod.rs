//! The decision: confine, partition, follow packets or interleave where that gains something, and
//! else nothing.

mod assigning;
mod choosing;
mod describing;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::allocate::Remembered;
use super::change::{Action, Change, ChangeKind, Reason};
use super::confine::{self, Confinement, NewPools};
use super::crossing::Crossing;
use super::evidence::Evidence;
use super::guard::{Guard, Reading};
use super::homes::{Homes, Usage};
use super::pages::UnownedPages;
use super::partition::Partitioning;
use super::plan::Plan;
use super::setting::Setting;
use super::situation::Situation;
use super::spreading::Spreading;
use super::staying::Staying;
use super::streak::Streak;
use super::widen::Loans;
use super::with_packets::Following;
use super::{groups, tenants};
use crate::policy::{Assign, Selection, Strategy};
use crate::{NodeSet, Pid, PoolId, PoolSet};

/// The choices that the guard can take back.
#[derive(Clone, Debug, Default)]
struct Arrangement {
    /// The pools in use.
    active: Arc<PoolSet>,
    /// Whether we, rather than the policy, have chosen to give groups their own nodes.
    partitioned: bool,
    /// Whether backends are held where their packets arrive. Never with `partitioned`.
    with_packets: bool,
    /// Whether they are held where they are, since packets follow them. Never with either of those.
    stays: bool,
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
    staying: Staying,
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
            || self.staying.is_near()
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
            self.choose_staying(situation, crossing.is_some() && allotment.is_none());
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
