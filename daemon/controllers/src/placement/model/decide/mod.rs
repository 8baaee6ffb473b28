//! From an [`Observation`] to what is [`Desired`]: the host gives each cluster its nodes, and then
//! each cluster's planner places its own tenants.

mod allot;
mod clients;
mod desired;
mod packets;
mod policy;
mod standbys;
mod writers;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use self::allot::{Allotter, Claim};
pub use self::desired::{Desired, DesiredCluster, Limitation, PinnedPool, Pins};
pub use self::policy::{ClusterSteering, SteeringPolicy};
use self::writers::Writers;
use crate::bounds::{self, Bounds};
use crate::observation::{Cluster, Host, Observation};
use crate::placement::{
    Allotment, PagePlan, Plan, Planner, SamplingPace, Setting, Situation, default_budget,
};
use crate::policy::{ClusterPolicy, PolicyError, PoolsBy, Selection, Strategy};
use crate::topology::{Cache, Topology};
use crate::tunables::TUNABLES;
use crate::{ClusterName, NodeSet, PoolId, PoolSet, Rate};

/// All that is carried from one decision to the next.
#[derive(Default)]
pub struct Decider {
    clusters: BTreeMap<ClusterName, Memory>,
    allotter: Allotter,
}

#[derive(Default)]
struct Memory {
    resolved: Option<(Inputs, Resolved)>,
    planner: Planner,
    sampling: SamplingPace,
    writers: Writers,
    seen_at: Duration,
}

#[derive(PartialEq)]
struct Inputs {
    policy: ClusterSteering,
    topology: Arc<Topology>,
    caches: Arc<[Cache]>,
    bounds: Bounds,
}

#[derive(Clone)]
struct Resolved {
    setting: Arc<Setting>,
    limitations: Vec<Limitation>,
}

impl Decider {
    pub fn decide(&mut self, policy: &SteeringPolicy, observation: &Observation) -> Desired {
        let Observation { at: now, host, clusters, .. } = observation;
        let vouched = clusters.values().filter(|cluster| !cluster.is_stranger);
        let segments = vouched.map(|cluster| cluster.segment_bytes).sum();
        let move_budget = policy.move_budget.unwrap_or_else(|| default_budget(segments));
        self.clusters.retain(|_, memory| *now < memory.seen_at + TUNABLES.host.forget_after);
        let (resolved, standby_nodes) = self.resolve(policy, observation, move_budget);

        let claims = clusters.iter().filter_map(|(name, cluster)| {
            let setting = &*resolved[name].as_ref().ok()?.setting;
            let mut standing = self.clusters.get(name)?.planner.standing(setting, *now);
            if cluster.is_paused {
                (standing.pools, standing.is_movable) = (setting.all_pools(), false);
            }
            let left = standby_nodes.get(name).map(|theirs| {
                let is_ours = |pool: &PoolId| !theirs.contains(setting.node_of_pool(*pool));
                setting.all_pools().iter().filter(is_ours).collect::<PoolSet>()
            });
            let beside_standby = left.filter(|pools| !pools.is_empty());
            Some(Claim { name, cluster, setting, standing, beside_standby })
        });
        let allotments = self.allotter.allot(claims.collect(), host, *now);

        let decide = |((name, cluster), resolved): ((&ClusterName, _), Result<_, _>)| {
            let memory = self.clusters.entry(name.clone()).or_default();
            let decide = |it| memory.decide(it, allotments.get(name), host, cluster, *now);
            (name.clone(), resolved.map(decide))
        };
        let clusters = clusters.iter().zip(resolved.into_values()).map(decide).collect();
        let packets = packets::request(&clusters, observation);
        Desired { clusters, move_budget, packets }
    }

    /// Each cluster's setting, and for each primary the nodes of its standbys that run.
    fn resolve(
        &mut self,
        policy: &SteeringPolicy,
        Observation { at: now, host, clusters, .. }: &Observation,
        move_budget: Rate,
    ) -> (BTreeMap<ClusterName, Result<Resolved, PolicyError>>, BTreeMap<ClusterName, NodeSet>)
    {
        let (mut all, mut standby_nodes) = (BTreeMap::new(), BTreeMap::<_, NodeSet>::new());
        let (primaries, standbys): (Vec<_>, Vec<_>) =
            clusters.iter().partition(|(name, _)| policy.primary_of(name).is_none());
        for (name, cluster) in primaries.into_iter().chain(standbys) {
            let (mut own, primary) = (policy.of(name, move_budget), policy.primary_of(name));
            let mut lacks_node = false;
            if let Some(primary) = primary.filter(|_| own.leaves_nodes_open()) {
                let usable = Resolved::from(&Inputs::new(own.clone(), host, cluster));
                let usable = usable.map(|it| it.nodes()).unwrap_or_default();
                // A primary that is down is remembered, so that its standby stays where it is.
                let known = self.clusters.get(primary).and_then(|it| it.resolved.as_ref());
                let theirs = known.map_or(usable.clone(), |(_, resolved)| resolved.nodes());
                let taken = standby_nodes.get(primary).cloned().unwrap_or_default();
                match standbys::node_for(&usable, &theirs, &taken) {
                    Some(node) => own.pools.nodes = Selection::Only(NodeSet::single(node)),
                    None => lacks_node = true,
                }
            }
            let memory = self.clusters.entry(name.clone()).or_default();
            memory.seen_at = *now;
            let mut resolved = memory.resolve(own, host, cluster);
            match (&mut resolved, primary) {
                (Ok(it), _) if lacks_node => it.limitations.push(Limitation::NoNodeForStandby),
                (Ok(it), Some(primary)) => {
                    let nodes = standby_nodes.entry(primary.clone()).or_default();
                    *nodes = nodes.union(&it.nodes());
                }
                _ => {}
            }
            all.insert(name.clone(), resolved);
        }
        (all, standby_nodes)
    }
}

impl Memory {
    fn resolve(
        &mut self,
        policy: ClusterSteering,
        host: &Host,
        cluster: &Cluster,
    ) -> Result<Resolved, PolicyError> {
        let inputs = Inputs::new(policy, host, cluster);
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
        let situation = Situation { setting: &setting, host, cluster, now };
        let (mut plan, changes) = match cluster.is_paused {
            true => (Plan::default(), Vec::new()),
            false => self.planner.decide(allotment, &situation),
        };
        self.place_wal(&mut plan, &setting, cluster);
        // Its descriptors and locks were made on one node, before the segment had a policy. Every
        // backend will use them, and they are never cheaper to move than now.
        if let Some(pages) =
            plan.pages.as_mut().filter(|it| cluster.is_starting && it.moves_nothing())
        {
            *pages = Arc::new(PagePlan::spread_over(NodeSet::clone(&pages.spread)));
        }
        let is_deciding = !changes.is_empty() || self.planner.is_deciding();
        let has_one_place = setting.topology.nodes.len() == 1 && setting.pools.len() == 1;
        self.sampling.observe(cluster, has_one_place, is_deciding, now);
        let halt = match plan.pages.as_ref().filter(|_| setting.topology.nodes.len() > 1) {
            Some(_) if host.is_short_of_memory => Some(Limitation::ShortOfMemory),
            Some(_) if self.planner.pace() == 0.0 => Some(Limitation::GuardHoldsPages),
            _ => None,
        };
        let pace = if halt.is_some() { 0.0 } else { self.planner.pace() };
        limitations.extend(halt);
        let pins = if cluster.is_paused { Pins::default() } else { Pins::of(&plan, &setting) };
        DesiredCluster {
            clients: clients::cpus(cluster, &pins),
            pins,
            sampling: self.sampling.pace(),
            sample_share: self.sampling.share(),
            is_steady: self.sampling.is_steady(),
            setting,
            plan,
            pace,
            changes,
            limitations,
        }
    }

    /// The WAL's buffers and helpers go to the writers, where data follows backends at all.
    fn place_wal(&mut self, plan: &mut Plan, setting: &Setting, cluster: &Cluster) {
        let pool = self.writers.pool(cluster, plan).and_then(|pool| setting.pool(pool));
        let adapts = setting.placement.strategy == Strategy::Adaptive;
        let Some((pool, pages)) = pool.filter(|_| adapts).zip(plan.pages.as_mut()) else { return };
        if pages.has_homes() {
            Arc::make_mut(pages).wal = Some(Arc::new(NodeSet::single(pool.memory_node)));
        }
        plan.pools.extend(cluster.wal_helpers.iter().map(|&helper| (helper, pool.id)));
    }
}

impl Inputs {
    fn new(policy: ClusterSteering, host: &Host, cluster: &Cluster) -> Self {
        let (topology, caches) = (host.topology.clone(), host.caches.clone());
        Self { policy, topology, caches, bounds: cluster.bounds.clone() }
    }
}

impl Resolved {
    fn nodes(&self) -> NodeSet {
        self.setting.nodes_of_pools(&self.setting.all_pools())
    }

    fn from(Inputs { policy, topology, caches, bounds }: &Inputs) -> Result<Self, PolicyError> {
        let ClusterSteering { pools, placement, standby_of } = policy.clone();
        let mut policy = ClusterPolicy { pools, placement, ..ClusterPolicy::default() };
        let (mut setting, mut compromise) = bounds::resolve(&policy, topology, Some(bounds))?;
        // A copy is worth having only if its memory is beside its CPUs.
        if standby_of.is_some() && policy.placement.nodes == Selection::All {
            let nearest = setting.pools.iter().map(|pool| pool.memory_node);
            policy.placement.nodes = Selection::Only(nearest.collect());
            (setting, compromise) = bounds::resolve(&policy, topology, Some(bounds))?;
        }
        if policy.pools.by == PoolsBy::Cache {
            setting.divide_by(caches);
        }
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
