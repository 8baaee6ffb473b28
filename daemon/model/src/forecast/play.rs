//! One policy, decided on over the observations.

use std::collections::BTreeMap;

use super::landing::Landing;
use super::seen::{Seen, on_buffers};
use crate::observation::{Cluster, Observation};
use crate::placement::decide::{Decider, Desired, DesiredCluster, Limitation, SteeringPolicy};
use crate::placement::{PacketPlan, Touch, default_budget};
use crate::policy::{Policy, PoolsBy, Selection, Strategy};
use crate::recording::{Frame, policy_for};
use crate::status::Shape;
use crate::{Bytes, ClusterName, CpuSet, NodeId, NodeSet, Rate};

/// A daemon waits for a load to outlast the move that it calls for. A forecast takes it that it will.
const AT_ONCE: Rate = Rate(Bytes(u64::MAX));

pub(super) enum Remedy {
    Given(Box<Policy>),
    /// What is in force, with the adaptive strategy and leave to steer packets.
    Nodes,
    /// The same, with pools by cache.
    Caches,
}

pub(super) struct Play {
    remedy: Remedy,
    decider: Decider,
    scores: BTreeMap<ClusterName, Score>,
}

#[derive(Default)]
struct Score {
    /// The samples that would have been remote.
    remote: f64,
    packets: PacketLooks,
    landing: Option<Landing>,
    /// The last outcome of each shape, and for how many observations that shape held.
    outcomes: Vec<(Outcome, u64)>,
}

/// What comes of a policy for one cluster.
pub(super) struct Outlook<'a> {
    pub remedy: &'a Remedy,
    /// The samples that would have been remote.
    pub remote: f64,
    pub packets: PacketLooks,
    /// In the shape that held longest.
    pub outcome: &'a Outcome,
}

/// Looks at backends with clients on other hosts.
#[derive(Clone, Copy, Default)]
pub(super) struct PacketLooks {
    all: f64,
    were_away: f64,
    would_be_away: f64,
}

impl PacketLooks {
    /// The share that were away from their packets, and the share that would be.
    pub fn away(self) -> Option<(f64, f64)> {
        (self.all > 0.0).then(|| (self.were_away / self.all, self.would_be_away / self.all))
    }

    /// `are_brought` says that RFS would take packets to their backends.
    fn add(&mut self, desired: &DesiredCluster, cluster: &Cluster, are_brought: bool) {
        let DesiredCluster { plan, setting, .. } = desired;
        for (pid, seen) in &cluster.connections {
            let arrives_in = setting.pool_of_cpu(seen.arrives_on);
            let was_away = arrives_in != setting.pool_of_cpu(seen.runs_on);
            self.all += 1.0;
            self.were_away += f64::from(was_away);
            self.would_be_away += f64::from(match plan.pools.get(pid) {
                _ if are_brought => false,
                // Packets that are neither followed nor to be brought go after the backend.
                Some(&pool) if plan.packets != PacketPlan::Leave => arrives_in != Some(pool),
                _ => was_away,
            });
        }
    }
}

#[derive(Default)]
pub(super) struct Outcome {
    pub shape: Shape,
    /// The daemon's reason for that shape.
    pub reason: String,
    /// Those that hold its pages.
    pub nodes: NodeSet,
    /// Why the policy cannot act.
    pub obstacle: Option<String>,
    pub limitations: Vec<String>,
    pub moving: Bytes,
    pub move_seconds: f64,
    pub stranded: f64,
    /// Whether backends are held on some of a node's caches.
    pub keeps_caches_apart: bool,
    /// Those that the policy's standbys would take.
    pub standby_nodes: NodeSet,
}

impl Play {
    pub fn new(remedy: Remedy) -> Self {
        Self { remedy, decider: Decider::default(), scores: BTreeMap::new() }
    }

    pub fn decide(&mut self, frame: &Frame) -> (SteeringPolicy, Desired) {
        let policy = self.remedy.policy(frame);
        let hasty = SteeringPolicy { move_budget: Some(AT_ONCE), ..policy.clone() };
        (policy, self.decider.decide(&hasty, &frame.observation))
    }

    pub fn score(&mut self, frame: &Frame, seen: &BTreeMap<ClusterName, Seen>) {
        let ((policy, desired), observation) = (self.decide(frame), &frame.observation);
        let segments = observation.clusters.values().map(|it| it.segment_bytes).sum();
        let budget = policy.move_budget.unwrap_or_else(|| default_budget(segments));
        let are_brought = desired.packets.as_ref().is_some_and(|it| it.brings);
        for (name, desired) in desired.clusters.iter().filter(|(name, _)| seen[name].is_busy()) {
            let score = self.scores.entry(name.clone()).or_default();
            let mut outcome = match (desired, policy.clusters.get(name)) {
                (Err(why), _) => Outcome::hindered(why.message.clone()),
                (_, None) => Outcome::hindered(format!("the policy has no cluster `{name}`")),
                (Ok(desired), Some(asked)) => {
                    score.add(desired, &observation.clusters[name], &seen[name]);
                    score.packets.add(desired, &observation.clusters[name], are_brought);
                    Outcome::of(desired, asked.placement.strategy, score.landing.as_ref())
                }
            };
            outcome.move_seconds = outcome.moving.0 as f64 / budget.0.0.max(1) as f64;
            outcome.standby_nodes = self.remedy.standby_nodes(name, observation);
            let known = score.outcomes.iter().position(|(it, _)| it.shape == outcome.shape);
            let held = known.map_or(0, |at| score.outcomes.remove(at).1);
            score.outcomes.push((outcome, held + 1));
        }
    }

    /// `None` for a cluster that never worked.
    pub fn outlook(&self, cluster: &ClusterName) -> Option<Outlook<'_>> {
        let Score { remote, packets, outcomes, .. } = self.scores.get(cluster)?;
        let (outcome, _) = outcomes.iter().max_by_key(|(_, held)| *held)?;
        Some(Outlook { remedy: &self.remedy, remote: *remote, packets: *packets, outcome })
    }
}

impl Remedy {
    fn policy(&self, Frame { observation, policy, .. }: &Frame) -> SteeringPolicy {
        let mut policy = match self {
            Self::Given(policies) => policy_for(policies, observation),
            _ => policy.clone(),
        };
        for name in observation.clusters.keys() {
            if let Self::Nodes | Self::Caches = self {
                let own = policy.clusters.entry(name.clone()).or_default();
                own.placement.strategy = Strategy::Adaptive;
                own.placement.steer_packets = true;
                if let Self::Caches = self {
                    own.pools.by = PoolsBy::Cache;
                }
            }
            let taken = self.standby_nodes(name, observation);
            if let Some(own) = policy.clusters.get_mut(name).filter(|_| !taken.is_empty()) {
                let left = Selection::Only(nodes_with_cpus(observation).difference(&taken));
                (own.pools.nodes, own.placement.nodes) = (left.clone(), left);
            }
        }
        policy
    }

    /// The standbys that do not run yet take the last nodes, and never all of them.
    fn standby_nodes(&self, primary: &ClusterName, observation: &Observation) -> NodeSet {
        let Self::Given(policies) = self else { return NodeSet::new() };
        let awaited = policies.named.iter().filter(|(name, policy)| {
            policy.engine.standby_of.as_ref() == Some(primary)
                && !observation.clusters.contains_key(name)
        });
        let nodes = nodes_with_cpus(observation);
        nodes.iter().rev().take(awaited.count().min(nodes.len().saturating_sub(1))).collect()
    }
}

fn nodes_with_cpus(observation: &Observation) -> NodeSet {
    let nodes = observation.host.topology.nodes.iter();
    nodes.filter(|node| !node.cpus.is_empty()).map(|node| node.id).collect()
}

impl Score {
    fn add(&mut self, desired: &DesiredCluster, cluster: &Cluster, seen: &Seen) {
        let DesiredCluster { plan, pins, setting, .. } = desired;
        self.landing = plan.pages.as_ref().map(|pages| {
            let known = self.landing.take().filter(|known| known.holds_for(pages, seen));
            known.unwrap_or_else(|| Landing::of(pages, cluster, seen))
        });
        let by_node = |cpus: &CpuSet| -> Vec<(NodeId, f64)> {
            let share = |own: &CpuSet| own.intersection(cpus).len() as f64 / cpus.len() as f64;
            let shares = setting.topology.nodes.iter().map(|node| (node.id, share(&node.cpus)));
            shares.filter(|(_, share)| *share > 0.0).collect()
        };
        let pools: BTreeMap<_, _> =
            pins.pools.iter().map(|(id, it)| (id, by_node(&it.cpus))).collect();
        let limit = pins.limit.as_ref().map(by_node);
        for (&Touch { pid, cpu_node, memory_node, .. }, subject) in on_buffers(cluster) {
            let pool = pins.members.get(&pid).and_then(|pool| pools.get(pool));
            let held = pool.or(limit.as_ref()).filter(|_| !cluster.by_hand.contains_key(&pid));
            let as_it_was = [(cpu_node, 1.0)];
            let local = |&(node, share): &(NodeId, f64)| match &self.landing {
                Some(landing) => share * landing.chance_on(node, subject, memory_node),
                None => share * f64::from(node == memory_node),
            };
            let runs_on = held.map_or(&as_it_was[..], Vec::as_slice);
            self.remote += (1.0 - runs_on.iter().map(local).sum::<f64>()).max(0.0);
        }
    }
}

impl Outcome {
    fn hindered(why: String) -> Self {
        Self { obstacle: Some(why), ..Self::default() }
    }

    fn of(desired: &DesiredCluster, asked: Strategy, landing: Option<&Landing>) -> Self {
        let DesiredCluster { plan, pins, setting, limitations, .. } = desired;
        let lasting = limitations.iter().filter(|it| **it != Limitation::GuardHoldsPages);
        Self {
            shape: plan.shape,
            reason: plan.reason.clone(),
            nodes: plan.pages.as_ref().map(|it| NodeSet::clone(&it.spread)).unwrap_or_default(),
            obstacle: (setting.placement.strategy != asked).then(|| {
                "its pages cannot be found or moved from here, which takes root".to_owned()
            }),
            limitations: lasting.map(ToString::to_string).collect(),
            moving: landing.map(|it| it.moving).unwrap_or_default(),
            stranded: landing.map_or(0.0, Landing::stranded),
            keeps_caches_apart: setting.has_cache_pools()
                && !pins.members.is_empty()
                && matches!(plan.shape, Shape::Partitioned | Shape::Confined | Shape::WithPackets),
            ..Self::default()
        }
    }
}
