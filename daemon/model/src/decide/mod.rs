//! From an [`Observation`] to what is [`Desired`]: the host gives each cluster its nodes, and then
//! each cluster's controller places its own tenants.

mod allot;
mod desired;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::allot::{Allotter, Claim};
pub use self::desired::{Desired, DesiredCluster, Limitation, Pins, Pool};
use crate::bounds::{self, Bounds};
use crate::observation::{Cluster, Host, Observation};
use crate::placement::{Allotment, Controller, Plan, SamplingPace, Setting, default_budget};
use crate::policy::{PlacementPolicy, Policy, PolicyError, PoolsPolicy, Strategy};
use crate::topology::Topology;
use crate::tunables::TUNABLES;
use crate::{ClusterName, Rate};

/// The part of a policy that bears on decisions.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SteeringPolicy {
    /// A cluster that is absent is only watched.
    pub clusters: BTreeMap<ClusterName, ClusterPolicy>,
    /// For all clusters together. Unstated, it grows with their segments.
    pub move_budget: Option<Rate>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ClusterPolicy {
    pub pools: PoolsPolicy,
    pub placement: PlacementPolicy,
}

/// All that is carried from one decision to the next.
#[derive(Default)]
pub struct Decider {
    clusters: BTreeMap<ClusterName, Memory>,
    allotter: Allotter,
}

#[derive(Default)]
struct Memory {
    resolved: Option<(Inputs, Resolved)>,
    controller: Controller,
    sampling: SamplingPace,
    seen_at: Duration,
}

#[derive(PartialEq)]
struct Inputs {
    policy: ClusterPolicy,
    topology: Arc<Topology>,
    bounds: Bounds,
}

#[derive(Clone)]
struct Resolved {
    setting: Arc<Setting>,
    limitations: Vec<Limitation>,
}

impl SteeringPolicy {
    pub fn new<'a>(
        defaults: &Policy,
        clusters: impl IntoIterator<Item = (&'a ClusterName, &'a Policy)>,
    ) -> Self {
        let part = |(name, policy): (&ClusterName, &Policy)| {
            let (pools, placement) = (policy.pools.clone(), policy.placement.clone());
            (name.clone(), ClusterPolicy { pools, placement })
        };
        Self {
            clusters: clusters.into_iter().map(part).collect(),
            move_budget: defaults.states_move_budget().then_some(defaults.placement.move_budget),
        }
    }

    fn of(&self, cluster: &ClusterName, move_budget: Rate) -> ClusterPolicy {
        let mut policy = self.clusters.get(cluster).cloned().unwrap_or_else(|| ClusterPolicy {
            placement: PlacementPolicy { strategy: Strategy::Off, ..PlacementPolicy::default() },
            ..ClusterPolicy::default()
        });
        policy.placement.move_budget = move_budget;
        policy
    }
}

impl Decider {
    pub fn decide(&mut self, policy: &SteeringPolicy, observation: &Observation) -> Desired {
        let Observation { at: now, host, clusters, .. } = observation;
        let segments = clusters.values().map(|cluster| cluster.segment_bytes).sum();
        let move_budget = policy.move_budget.unwrap_or_else(|| default_budget(segments));
        self.clusters.retain(|_, memory| *now < memory.seen_at + TUNABLES.host.forget_after);
        let mut resolve = |(name, cluster): (&ClusterName, &Cluster)| {
            let memory = self.clusters.entry(name.clone()).or_default();
            memory.seen_at = *now;
            memory.resolve(policy.of(name, move_budget), host, cluster)
        };
        let resolved: Vec<_> = clusters.iter().map(&mut resolve).collect();

        let claims = clusters.iter().zip(&resolved).filter_map(|((name, cluster), resolved)| {
            let setting = &*resolved.as_ref().ok()?.setting;
            let mut standing = self.clusters.get(name)?.controller.standing(setting, *now);
            if cluster.is_paused {
                (standing.nodes, standing.is_movable) = (setting.pool_nodes(), false);
            }
            Some(Claim { name, cluster, setting, standing })
        });
        let allotments = self.allotter.allot(claims.collect(), host, *now);

        let decide = |((name, cluster), resolved): ((&ClusterName, _), Result<_, _>)| {
            let memory = self.clusters.entry(name.clone()).or_default();
            let decide = |it| memory.decide(it, allotments.get(name), host, cluster, *now);
            (name.clone(), resolved.map(decide))
        };
        Desired { clusters: clusters.iter().zip(resolved).map(decide).collect(), move_budget }
    }
}

impl Memory {
    fn resolve(
        &mut self,
        policy: ClusterPolicy,
        host: &Host,
        cluster: &Cluster,
    ) -> Result<Resolved, PolicyError> {
        let inputs =
            Inputs { policy, topology: host.topology.clone(), bounds: cluster.bounds.clone() };
        let mut resolved = match &self.resolved {
            Some((known, resolved)) if *known == inputs => resolved.clone(),
            _ => {
                let resolved = Resolved::from(&inputs)?;
                self.resolved.insert((inputs, resolved)).1.clone()
            }
        };
        let setting = &resolved.setting;
        if setting.topology.nodes.len() > 1 && setting.placement.strategy != Strategy::Off {
            // Using only the nodes that we reach would crowd the server into our own limits.
            let beyond = (host.reachable_memory.as_ref())
                .map(|ours| setting.layout.memory_nodes.difference(ours))
                .filter(|beyond| !beyond.is_empty());
            // Confining workers without their memory would do harm.
            if beyond.is_some() || !cluster.can_move_pages {
                Arc::make_mut(&mut resolved.setting).placement.strategy = Strategy::Off;
            }
            resolved.limitations.extend(beyond.map(Limitation::OwnCpuset));
        }
        Ok(resolved)
    }

    fn decide(
        &mut self,
        Resolved { setting, mut limitations }: Resolved,
        allotment: Option<&Allotment>,
        host: &Host,
        cluster: &Cluster,
        now: Duration,
    ) -> DesiredCluster {
        let snapshot = cluster.snapshot(host, &setting);
        let nodes_of = |cpus: &crate::CpuSet| {
            cpus.iter().filter_map(|cpu| host.topology.node_of(cpu)).collect()
        };
        let by_hand = cluster.by_hand.iter().map(|(&pid, cpus)| (pid, nodes_of(cpus)));
        self.controller.leave_alone(by_hand.collect());
        let (plan, changes) = match cluster.is_paused {
            true => (Plan::default(), Vec::new()),
            false => self.controller.decide_beside(allotment, &setting, &snapshot, now),
        };
        self.sampling.observe(&snapshot, !changes.is_empty(), now);
        let halt = match plan.pages.as_ref().filter(|_| setting.topology.nodes.len() > 1) {
            Some(_) if host.is_short_of_memory => Some(Limitation::ShortOfMemory),
            Some(_) if self.controller.pace() == 0.0 => Some(Limitation::GuardHoldsPages),
            _ => None,
        };
        let pace = if halt.is_some() { 0.0 } else { self.controller.pace() };
        limitations.extend(halt);
        DesiredCluster {
            pins: if cluster.is_paused { Pins::default() } else { Pins::of(&plan, &setting) },
            sampling: self.sampling.pace(),
            setting,
            plan,
            pace,
            changes,
            limitations,
        }
    }
}

impl Resolved {
    fn from(Inputs { policy, topology, bounds }: &Inputs) -> Result<Self, PolicyError> {
        let ClusterPolicy { pools, placement } = policy.clone();
        let policy = Policy { pools, placement, ..Policy::default() };
        let (setting, compromise) = bounds::resolve(&policy, topology, Some(bounds))?;
        let limitations = [
            bounds.describe(topology).map(Limitation::OperatorsLimits),
            compromise.map(Limitation::PolicyGivesWay),
            setting.layout.no_pinning.clone().map(Limitation::NoPinning),
        ];
        Ok(Self {
            setting: setting.into(),
            limitations: limitations.into_iter().flatten().collect(),
        })
    }
}
