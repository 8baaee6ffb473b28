//! A policy's `pools` and `placement`, resolved against one machine.

use serde::{Deserialize, Serialize};

use crate::policy::{ClusterPolicy, PolicyError, Selection};
use crate::topology::{Node, Topology};
use crate::{Bytes, CpuSet, NodeId, NodeSet};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    /// In node order; never empty once resolved.
    pub pools: Vec<Pool>,
    /// What the postmaster and its helpers may use: every pool's CPUs.
    pub engine_cpus: CpuSet,
    /// Whether the policy keeps the engine off some CPUs that it could otherwise use.
    pub limits_cpus: bool,
    /// The nodes that may hold the shared segment.
    pub memory_nodes: NodeSet,
    /// Why backends must not be pinned on this machine, if so.
    pub no_pinning: Option<String>,
}

/// One node's share of the engine's CPUs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pool {
    pub node: NodeId,
    pub cpus: CpuSet,
    /// The nearest of the layout's `memory_nodes`: the pool's own node, where that has memory.
    pub memory_node: NodeId,
}

impl Layout {
    /// Fails on what this machine cannot satisfy, such as an absent node. CPUs that are only
    /// offline or outside our cpuset are left out.
    pub fn resolve(policy: &ClusterPolicy, topology: &Topology) -> Result<Self, PolicyError> {
        let memory_nodes = match &policy.placement.nodes {
            Selection::All => default_memory_nodes(topology),
            Selection::Only(named) => {
                check_memory_nodes(policy, topology, "placement.nodes", named)?;
                named.clone()
            }
        };
        let mut pools = Vec::new();
        for (node, cpus) in pool_cpus(policy, topology)? {
            let memory_node = topology.nearest(node, memory_nodes.iter());
            let memory_node = memory_node
                .ok_or_else(|| PolicyError::new("no node has memory that numasteer may use"))?;
            pools.push(Pool { node, cpus, memory_node });
        }
        let engine_cpus: CpuSet = pools.iter().flat_map(|pool| pool.cpus.iter()).collect();
        let layout = Self {
            limits_cpus: topology.nodes.iter().any(|n| !n.allowed_cpus.is_subset(&engine_cpus)),
            no_pinning: topology.unreliable.clone(),
            pools,
            engine_cpus,
            memory_nodes,
        };
        layout.check_rules(policy)?;
        layout.check_pooler_ports(policy)?;
        Ok(layout)
    }

    pub fn pool_nodes(&self) -> NodeSet {
        self.pools.iter().map(|pool| pool.node).collect()
    }

    fn check_rules(&self, policy: &ClusterPolicy) -> Result<(), PolicyError> {
        let pools = self.pool_nodes();
        match policy.pools.rules.iter().enumerate().find(|(_, rule)| !pools.contains(rule.node)) {
            Some((index, rule)) => Err(policy.origins.error(
                &format!("pools.rules.{index}.node"),
                format!("node {} has no pool; the pools are on nodes {pools}", rule.node),
            )),
            None => Ok(()),
        }
    }

    fn check_pooler_ports(&self, policy: &ClusterPolicy) -> Result<(), PolicyError> {
        let Some(pooler) = &policy.pools.pooler else { return Ok(()) };
        let (first, count) = (usize::from(pooler.port), self.pools.len());
        let why = match policy.engine.port {
            _ if first + count - 1 > usize::from(u16::MAX) => "run past port 65535".into(),
            Some(port) if (first..first + count).contains(&port.into()) => {
                format!("take the engine's port, {port}")
            }
            _ => return Ok(()),
        };
        let why = format!("the poolers, one for each pool from port {first}, would {why}");
        Err(policy.origins.error("pools.pooler", why))
    }
}

/// Checks that each of the nodes that `key` names can hold memory.
pub(crate) fn check_memory_nodes(
    policy: &ClusterPolicy,
    topology: &Topology,
    key: &str,
    named: &NodeSet,
) -> Result<(), PolicyError> {
    named.iter().try_for_each(|id| {
        let why = match named_node(policy, topology, key, id)? {
            node if node.memory_bytes == Bytes::ZERO => "has no memory now",
            node if !node.memory_allowed => "has memory that this process's cpuset does not allow",
            _ => return Ok(()),
        };
        Err(policy.origins.error(key, format!("{key}: node {id} {why}")))
    })
}

fn named_node<'a>(
    policy: &ClusterPolicy,
    topology: &'a Topology,
    key: &str,
    id: NodeId,
) -> Result<&'a Node, PolicyError> {
    topology.node(id).ok_or_else(|| {
        let present: NodeSet = topology.nodes.iter().map(|node| node.id).collect();
        policy.origins.error(key, format!("{key}: this host has no node {id}; it has {present}"))
    })
}

/// The nearest memory of each node that has CPUs: its own, or else a neighbour's.
fn default_memory_nodes(topology: &Topology) -> NodeSet {
    let usable = topology.nodes.iter().filter(|node| node.has_usable_memory()).map(|node| node.id);
    let served = topology.nodes.iter().filter(|node| {
        !node.allowed_cpus.is_empty() || (node.has_usable_memory() && !node.cpus.is_empty())
    });
    served.filter_map(|node| topology.nearest(node.id, usable.clone())).collect()
}

fn pool_cpus(
    policy: &ClusterPolicy,
    topology: &Topology,
) -> Result<Vec<(NodeId, CpuSet)>, PolicyError> {
    let fail = |key: &str, why: String| policy.origins.error(key, format!("{key}: {why}"));
    if let Selection::Only(named) = &policy.pools.cpus {
        let present = topology.online_cpus().union(&topology.unusable_cpus);
        let absent = named.difference(&present);
        if !absent.is_empty() {
            return Err(fail(
                "pools.cpus",
                format!("this host has no CPU {absent}; it has {present}"),
            ));
        }
    }
    let share = |node: &Node| match &policy.pools.cpus {
        Selection::All => node.allowed_cpus.clone(),
        Selection::Only(named) => node.allowed_cpus.intersection(named),
    };
    let nodes: Vec<&Node> = match &policy.pools.nodes {
        Selection::All => topology.nodes.iter().filter(|node| !share(node).is_empty()).collect(),
        Selection::Only(named) => {
            let nodes = named.iter().map(|id| named_node(policy, topology, "pools.nodes", id));
            nodes.collect::<Result<_, _>>()?
        }
    };
    if nodes.is_empty() {
        return Err(fail("pools.cpus", "none of these CPUs is online and allowed".into()));
    }
    let pool = |node: &Node| {
        let (id, cpus, reserve) = (node.id, share(node), policy.pools.reserve);
        if cpus.is_empty() {
            let why = format!("node {id} has no CPU that is online, allowed and in pools.cpus");
            return Err(fail("pools.nodes", why));
        }
        let cores = node.cores.iter().filter(|core| !core.intersection(&cpus).is_empty());
        let reserved: CpuSet = cores.take(reserve as usize).flat_map(CpuSet::iter).collect();
        if cpus.is_subset(&reserved) {
            return Err(fail("pools.reserve", format!("{reserve} would leave node {id} no core")));
        }
        Ok((id, cpus.difference(&reserved)))
    };
    nodes.into_iter().map(pool).collect()
}
