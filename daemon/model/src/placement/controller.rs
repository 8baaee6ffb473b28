//! The decision: confine, partition or interleave where that gains something, and else nothing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::allocate::{Allocator, Remembered};
use super::confine::{self, Change, Confinement};
use super::evidence::Evidence;
use super::groups::{self, Group};
use super::guard::{Guard, Reading};
use super::homes::{Homes, Usage};
use super::members;
use super::pages::{Homeless, PagePlan};
use super::partition::{self, Partitioning};
use super::plan::{Event, EventKind, Plan};
use super::snapshot::Snapshot;
use super::spreading::{self, Spreading};
use super::streak::{Streak, seconds};
use super::tenants;
use super::widen::Loans;
use super::world::{Setting, World, name_nodes};
use crate::policy::{Assign, Selection, Strategy};
use crate::status::Shape;
use crate::{Bytes, NodeSet, Pid};

const REBALANCE_AFTER: Duration = seconds(8);
const SHORTEST_REST: Duration = seconds(30);

/// The choices that the guard can take back.
#[derive(Clone, Debug, Default)]
struct Arrangement {
    /// The pools in use.
    active: Arc<NodeSet>,
    /// Whether the controller, rather than the policy, has chosen to give groups their own nodes.
    partitioned: bool,
    /// Whether spreading the pages that have no home has been found to pay.
    spreads: bool,
    reason: String,
}

impl Arrangement {
    fn on(pools: NodeSet, reason: String) -> Self {
        Self { active: Arc::new(pools), reason, ..Self::default() }
    }
}

#[derive(Clone, Debug)]
struct Undo {
    action: String,
    arrangement: Arrangement,
    homes: Vec<(Pid, Option<Arc<NodeSet>>)>,
}

/// All that is carried from one decision to the next.
#[derive(Clone, Debug, Default)]
pub struct Controller {
    setting: Option<Setting>,
    evidence: Evidence,
    arrangement: Arrangement,
    confinement: Confinement,
    partitioning: Partitioning,
    spreading: Spreading,
    unbalanced: Streak,
    resting_until: Duration,
    remembered: Remembered,
    loans: Loans,
    homes: Homes,
    guard: Guard<Undo>,
    events: Vec<Event>,
}

impl Controller {
    /// Names the backends whose CPUs the operator has set, each with the nodes that it runs on.
    /// From the next decision on, they are planned around.
    pub fn leave_alone(&mut self, by_hand: BTreeMap<Pid, NodeSet>) {
        self.evidence.by_hand = by_hand;
    }

    /// The share of the usual pace at which pages may move. The guard lowers it.
    pub fn pace(&self) -> f64 {
        self.guard.pace()
    }

    /// `now` is the time since any fixed moment, and never goes back.
    pub fn decide(&mut self, setting: &Setting, snapshot: &Snapshot, now: Duration) -> Plan {
        let world = &World { setting, snapshot, now };
        self.evidence.update(snapshot, now);
        self.follow_setting(world);
        let mut groups = groups::form(setting, &self.evidence);
        let (strategy, pins) = (setting.placement.strategy, pins(setting));
        self.judge_trial(world);
        if pins {
            self.choose_nodes(world);
            self.choose_partitioning(world, &groups);
            self.allocate(world, &mut groups);
            members::assign(world, &mut self.evidence, &groups);
            self.events.extend(self.loans.update(world, &self.evidence, &self.arrangement.active));
        } else {
            groups.iter_mut().for_each(|group| group.nodes = self.arrangement.active.clone());
        }
        self.choose_spreading(world);

        let usage = Usage::of(world, &self.evidence, &groups);
        let (spread, homeless) =
            (setting.memory_of(&self.arrangement.active), self.homeless(setting));
        let pages = match strategy {
            Strategy::Off => None,
            Strategy::Adaptive if pins && self.divides(setting) => {
                Some(self.homes.follow(world, &usage, spread, homeless))
            }
            _ => Some(self.homes.spread(spread, homeless)),
        };
        let shape = self.shape(world, pages.as_deref());
        Plan {
            reason: self.explain(world, shape, &groups),
            shape,
            pools: tenants::pools(world, &self.evidence),
            borrowed: self.loans.borrowed(),
            tenants: tenants::busiest(setting, &self.evidence, &groups),
            reach: pages.as_ref().map_or_else(|| usage.best_reach(world), |it| usage.reach(it)),
            pages,
            events: std::mem::take(&mut self.events),
        }
    }

    /// A new strategy, grouping or set of nodes starts afresh, keeping only the evidence.
    /// After other changes, tenants keep their homes.
    fn follow_setting(&mut self, world: &World) {
        let setting = world.setting;
        if self.setting.as_ref() == Some(setting) {
            return;
        }
        let outline = |setting: &Setting| {
            let nodes = (setting.pool_nodes(), setting.layout.memory_nodes.clone());
            (setting.placement.strategy, setting.pools.assign, pins(setting), nodes)
        };
        let earlier = self.setting.replace(setting.clone());
        self.guard.cancel();
        self.events.extend(tenants::new_rules(earlier.as_ref(), setting));
        if earlier.as_ref().map(outline) == Some(outline(setting)) {
            return;
        }
        let mut evidence = std::mem::take(&mut self.evidence);
        for member in &mut evidence.members {
            (member.home, member.pool) = (None, member.pool.filter(|_| pins(setting)));
        }
        let events = std::mem::take(&mut self.events);
        *self = Self { setting: self.setting.take(), evidence, events, ..Self::default() };
        let (verb, reason, active) = match setting.placement.strategy {
            Strategy::Confine if pins(setting) => {
                ("confine to", "the policy says so", confine::fewest(world, self.evidence.demand()))
            }
            Strategy::Adaptive => {
                ("watch", "nothing moves until a gain is expected", setting.pool_nodes())
            }
            _ => ("interleave over", "the policy says so", setting.pool_nodes()),
        };
        if setting.placement.strategy != Strategy::Off && setting.topology.nodes.len() > 1 {
            let action = format!("{verb} {}", name_nodes(&setting.memory_of(&active)));
            self.events.push(Event::firm(action, reason.into()));
        }
        self.arrangement = Arrangement::on(active, reason.into());
    }

    fn judge_trial(&mut self, world: &World) {
        let busy_backends = self.evidence.busy_members() as f64;
        let reading =
            Reading { tps: world.snapshot.tps, load: self.evidence.load(), busy_backends };
        let Some((undo, reason)) = self.guard.observe(reading, world.snapshot.settled, world.now)
        else {
            return;
        };
        // Pages that the trial gathered are spread again.
        let gathered = (&self.arrangement.active, self.arrangement.partitioned)
            != (&undo.arrangement.active, undo.arrangement.partitioned);
        self.arrangement = undo.arrangement;
        self.arrangement.spreads |= gathered;
        for (pid, home) in undo.homes {
            if let Some(at) = self.evidence.index_of(pid) {
                self.evidence.members[at].home = home;
            }
        }
        self.events.push(Event {
            action: format!("undo: {}", undo.action),
            reason,
            kind: EventKind::Undo,
        });
    }

    /// Call this before making the change.
    fn put_on_trial(&mut self, world: &World, action: String, reason: String) {
        let homes =
            self.evidence.members.iter().map(|member| (member.pid, member.home.clone())).collect();
        let undo = Undo { action: action.clone(), arrangement: self.arrangement.clone(), homes };
        self.guard.watch(undo, world.now, world.setting.time_to_move(world.snapshot.segment_bytes));
        self.events.push(Event { action, reason, kind: EventKind::Trial });
    }

    fn choose_nodes(&mut self, world: &World) {
        let (setting, active) = (world.setting, self.arrangement.active.clone());
        let confines = match setting.placement.strategy {
            Strategy::Confine => true,
            Strategy::Adaptive => !setting.directed(),
            Strategy::Interleave | Strategy::Off => false,
        };
        let wider = if confines {
            self.confinement.widen(world, &self.evidence, &active)
        } else {
            let reason = "the policy now says where backends go".into();
            Some(Change { nodes: setting.pool_nodes(), reason }).filter(|all| all.nodes != *active)
        };
        let Change { nodes, reason } = if let Some(wider) = wider {
            self.guard.cancel();
            self.events.push(Event::firm(
                format!("widen to {}", name_nodes(&wider.nodes)),
                wider.reason.clone(),
            ));
            wider
        } else if confines
            && self.guard.allows(world.now)
            && let Some(narrower) = self.confinement.narrow(world, &self.evidence, &active)
        {
            self.put_on_trial(
                world,
                format!("confine to {}", name_nodes(&narrower.nodes)),
                narrower.reason.clone(),
            );
            narrower
        } else {
            return;
        };
        self.arrangement = Arrangement::on(nodes, reason);
    }

    fn choose_partitioning(&mut self, world: &World, groups: &[Group]) {
        let setting = world.setting;
        let ours_to_choose =
            setting.placement.strategy == Strategy::Adaptive && !setting.directed();
        if !ours_to_choose || self.arrangement.active.len() < 2 || !self.guard.allows(world.now) {
            return;
        }
        let nodes = name_nodes(&self.arrangement.active);
        if self.arrangement.partitioned {
            let Some(reason) = self.partitioning.stop(world, &self.evidence, groups) else {
                return;
            };
            self.events.push(Event::firm(format!("end the partition over {nodes}"), reason));
            self.arrangement.partitioned = false;
        } else if let Some(reason) = self.partitioning.start(world, &self.evidence, groups) {
            self.put_on_trial(world, format!("partition over {nodes}"), reason.clone());
            let active = self.arrangement.active.clone();
            self.arrangement = Arrangement { active, partitioned: true, spreads: false, reason };
        }
    }

    fn choose_spreading(&mut self, world: &World) {
        let may = self.homeless(world.setting) != Homeless::EvenOut
            && self.guard.allows(world.now)
            && !self.confinement.is_near()
            && (self.arrangement.partitioned || !self.partitioning.is_near());
        let (pages, demand) = (self.homes.plan(), self.evidence.demand());
        let demand = demand + world.snapshot.transient_load;
        let Some(reason) = self.spreading.start(world, pages, demand, may) else { return };
        let action = format!("interleave over {}", name_nodes(&pages.spread));
        self.put_on_trial(world, action, reason.clone());
        self.arrangement.spreads = true;
        if !self.arrangement.partitioned {
            self.arrangement.reason = reason;
        }
    }

    fn homeless(&self, setting: &Setting) -> Homeless {
        let confined = self.arrangement.active.len() < setting.layout.pools.len();
        if confined || self.arrangement.spreads || setting.placement.strategy != Strategy::Adaptive
        {
            Homeless::EvenOut
        } else if setting.placement.nodes == Selection::All {
            Homeless::Stay
        } else {
            Homeless::LeaveOtherNodes
        }
    }

    /// Whether groups get nodes of their own.
    fn divides(&self, setting: &Setting) -> bool {
        let adaptive = setting.placement.strategy == Strategy::Adaptive;
        self.arrangement.partitioned
            || setting.pools.assign != Assign::Auto
            || adaptive && setting.directed()
    }

    fn allocate(&mut self, world: &World, groups: &mut [Group]) {
        let active = self.arrangement.active.clone();
        let divides = self.divides(world.setting);
        for group in groups.iter_mut() {
            let anchor = group.anchor.filter(|&node| divides && active.contains(node));
            let fixed = group.fixed_node().or(anchor);
            group.nodes = fixed.map_or(active.clone(), |node| Arc::new(NodeSet::single(node)));
            group.keeps_home = divides && group.is_movable();
        }
        if !divides {
            return;
        }
        let mut allocator = Allocator::new(world, &self.evidence, &active);
        let newcomers = allocator.settle(groups, &self.remembered);
        self.events.extend(tenants::placed(world.setting, &self.evidence, groups, &newcomers));

        let may_move = self.guard.allows(world.now) && world.now >= self.resting_until;
        let moves = if may_move { allocator.rebalance(groups) } else { Vec::new() };
        if self.unbalanced.lasts(!moves.is_empty(), world.now, REBALANCE_AFTER) {
            let bytes: Bytes = moves.iter().map(|(at, _)| allocator.size_of(&groups[*at])).sum();
            self.resting_until =
                world.now + SHORTEST_REST.max(4 * world.setting.time_to_move(bytes));
            moves.iter().for_each(|(at, nodes)| groups[*at].nodes = nodes.clone());
            let moved: Vec<usize> = moves.iter().map(|(at, _)| *at).collect();
            let action =
                format!("move {}", tenants::listed(world.setting, &self.evidence, groups, &moved));
            self.put_on_trial(world, action, "the load on the pools has stayed uneven".into());
        }
        self.remembered.record(groups, &self.evidence);
    }

    fn shape(&self, world: &World, pages: Option<&PagePlan>) -> Shape {
        let setting = world.setting;
        match pages {
            None => Shape::Unmanaged,
            Some(pages) if pages.has_homes() || self.arrangement.partitioned => Shape::Partitioned,
            Some(pages)
                if pages.moves_nothing() && !spreading::lies_evenly(world, &pages.spread) =>
            {
                Shape::Unmanaged
            }
            Some(pages) if pages.spread.len() == 1 => Shape::Confined,
            Some(_) if self.arrangement.active.len() < setting.layout.pools.len() => {
                Shape::Confined
            }
            Some(_) => Shape::Interleaved,
        }
    }

    fn explain(&self, world: &World, shape: Shape, groups: &[Group]) -> String {
        let setting = world.setting;
        let reason = match (shape, setting.placement.strategy) {
            (_, Strategy::Off) => "the policy leaves pages where they are",
            _ if setting.topology.nodes.len() == 1 => "this machine has one node",
            _ if setting.layout.memory_nodes.len() == 1 => "the server may use one node's memory",
            (Shape::Partitioned, _) if setting.directed() => {
                "data follows the backends that the policy places"
            }
            (Shape::Interleaved | Shape::Unmanaged, Strategy::Adaptive)
                if self.guard.backing_off(world.now) =>
            {
                "the last change hurt and was undone"
            }
            (Shape::Interleaved | Shape::Unmanaged, Strategy::Adaptive) => {
                partition::why_not(&self.evidence, groups)
            }
            _ => &self.arrangement.reason,
        };
        reason.into()
    }
}

/// With `strategy: off`, backends are pinned only where `pools` asks for it.
fn pins(setting: &Setting) -> bool {
    setting.layout.no_pinning.is_none()
        && (setting.placement.strategy != Strategy::Off || setting.directed())
}
