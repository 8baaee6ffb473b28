//! Where a server's operator lets it run and keep its memory. Every choice stays inside that.

use crate::idset::{Id, IdSet};
use crate::layout::Layout;
use crate::placement::Setting;
use crate::policy::{ClusterPolicy, PolicyError, Selection};
use crate::topology::{Node, Topology};
use crate::{CpuSet, NodeSet};

#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Bounds {
    /// What its cpuset and its affinity both allow.
    pub cpus: CpuSet,
    /// What its cpuset and its memory policy both allow; `None` where nothing limits it.
    pub memory: Option<NodeSet>,
}

impl Bounds {
    /// The machine as the server may use it. Memory beside CPUs that it may not run on is left
    /// out, unless it is the nearest that the server may have.
    fn narrow(&self, machine: &Topology) -> Topology {
        let mut topology = machine.clone();
        for node in &mut topology.nodes {
            node.allowed_cpus = node.cpus.intersection(&self.cpus);
            node.memory_allowed = self.memory.as_ref().is_none_or(|nodes| nodes.contains(node.id));
        }
        let usable = nodes_where(&topology, |node| node.has_usable_memory());
        let running = nodes_where(&topology, |node| !node.allowed_cpus.is_empty());
        let nearest: NodeSet =
            running.iter().filter_map(|node| topology.nearest(node, usable.iter())).collect();
        for node in &mut topology.nodes {
            node.memory_allowed &= node.cpus.is_empty() || nearest.contains(node.id);
        }
        topology
    }

    /// The nodes that may hold its segment, if those are not the ones that the policy alone gives.
    pub fn memory_nodes(&self, policy: &ClusterPolicy, machine: &Topology) -> Option<NodeSet> {
        let within = |bounds| Some(resolve(policy, machine, bounds).ok()?.0.layout.memory_nodes);
        within(Some(self)).filter(|nodes| Some(nodes) != within(None).as_ref())
    }

    /// For `status`, if they keep the server from any part of the machine.
    pub fn describe(&self, machine: &Topology) -> Option<String> {
        let with_memory = nodes_where(machine, |node| node.has_usable_memory());
        let memory = self.memory.as_ref().filter(|nodes| !with_memory.is_subset(nodes));
        let cpus = Some(&self.cpus).filter(|cpus| !machine.online_cpus().is_subset(cpus));
        let limits = [
            cpus.map(|cpus| format!("CPUs {cpus}")),
            memory.map(|nodes| format!("the memory of nodes {nodes}")),
        ];
        let limits: Vec<String> = limits.into_iter().flatten().collect();
        (!limits.is_empty()).then(|| {
            format!("the operator limits the server to {}, and so do we", limits.join(" and "))
        })
    }
}

/// The policy on the part of the machine that is left to the server. Where the two cannot both
/// hold, the policy gives way, as little as it can, and the second value says how.
pub fn resolve(
    policy: &ClusterPolicy,
    machine: &Topology,
    bounds: Option<&Bounds>,
) -> Result<(Setting, Option<String>), PolicyError> {
    let topology = bounds.map_or_else(|| machine.clone(), |bounds| bounds.narrow(machine));
    let (layout, compromise) = match Layout::resolve(policy, &topology) {
        Ok(layout) => (layout, None),
        Err(why) => {
            let layout = Layout::resolve(&giving_way(policy, &topology), &topology);
            let what = format!("the policy uses the CPUs and nodes that are left: {}", why.message);
            (layout.map_err(|_| why)?, Some(what))
        }
    };
    Ok((Setting::new(policy, layout, topology), compromise))
}

fn giving_way(policy: &ClusterPolicy, topology: &Topology) -> ClusterPolicy {
    let mut loose = policy.clone();
    let allowed: CpuSet = topology.nodes.iter().flat_map(|node| node.allowed_cpus.iter()).collect();
    loose.pools.cpus = part_of(&policy.pools.cpus, &allowed);
    let cpus = if let Selection::Only(cpus) = &loose.pools.cpus { cpus } else { &allowed };
    let running = nodes_where(topology, |node| !node.cpus.intersection(cpus).is_empty());
    loose.pools.nodes = part_of(&policy.pools.nodes, &running);
    loose.placement.nodes =
        part_of(&policy.placement.nodes, &nodes_where(topology, |node| node.has_usable_memory()));
    // The controller passes over a rule whose node has no pool.
    loose.pools.rules.clear();
    if Layout::resolve(&loose, topology).is_err() {
        loose.pools.reserve = 0;
    }
    loose
}

/// What is left of a list, or all there is if nothing is.
fn part_of<T: Id>(named: &Selection<IdSet<T>>, left: &IdSet<T>) -> Selection<IdSet<T>> {
    match named {
        Selection::Only(named) if !named.intersection(left).is_empty() => {
            Selection::Only(named.intersection(left))
        }
        _ => Selection::All,
    }
}

fn nodes_where(topology: &Topology, holds: impl Fn(&Node) -> bool) -> NodeSet {
    topology.nodes.iter().filter(|node| holds(node)).map(|node| node.id).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Bytes;

    fn machine() -> Topology {
        Topology::uniform(4, 2, Bytes::gib(4))
    }

    fn bounds(cpus: &str, memory: Option<&str>) -> Bounds {
        Bounds { cpus: cpus.parse().unwrap(), memory: memory.map(|nodes| nodes.parse().unwrap()) }
    }

    /// The engine's CPUs, the segment's nodes, and whether the policy had to give way.
    fn within(policy: &ClusterPolicy, cpus: &str, memory: Option<&str>) -> (String, String, bool) {
        let (setting, compromise) =
            resolve(policy, &machine(), Some(&bounds(cpus, memory))).unwrap();
        let Layout { engine_cpus, memory_nodes, .. } = setting.layout;
        (engine_cpus.to_string(), memory_nodes.to_string(), compromise.is_some())
    }

    #[test]
    fn pages_go_only_where_the_server_may_run_and_keep_memory() {
        let plain = ClusterPolicy::default();
        assert_eq!(within(&plain, "0-7", None), ("0-7".into(), "0-3".into(), false));
        assert_eq!(within(&plain, "0-1", None), ("0-1".into(), "0".into(), false));
        assert_eq!(within(&plain, "0-7", Some("1-2")), ("0-7".into(), "1-2".into(), false));
        assert_eq!(within(&plain, "0-1", Some("3")), ("0-1".into(), "3".into(), false));
    }

    #[test]
    fn a_policy_that_asks_for_more_keeps_what_is_left_of_its_lists() {
        let mut policy = ClusterPolicy::default();
        policy.pools.nodes = Selection::Only("1-2".parse().unwrap());
        policy.pools.reserve = 1;
        policy.placement.nodes = Selection::Only("1-2".parse().unwrap());
        assert_eq!(within(&policy, "0-3", None), ("3".into(), "1".into(), true));
        assert_eq!(within(&policy, "0", None), ("0".into(), "0".into(), true));
    }

    #[test]
    fn a_bound_server_needs_its_huge_pages_on_its_own_nodes() {
        let nodes = |cpus, memory| {
            let nodes = bounds(cpus, memory).memory_nodes(&ClusterPolicy::default(), &machine());
            nodes.map(|nodes| nodes.to_string())
        };
        assert_eq!(nodes("0,2,4,6", Some("0-3")), None);
        assert_eq!(nodes("2-3", None).as_deref(), Some("1"));
        assert_eq!(nodes("0-7", Some("2-3")).as_deref(), Some("2-3"));
    }

    #[test]
    fn only_limits_that_bind_are_described() {
        assert_eq!(bounds("0-7", Some("0-3")).describe(&machine()), None);
        let text = bounds("0,2", Some("1")).describe(&machine()).unwrap();
        assert!(text.contains("CPUs 0,2 and the memory of nodes 1"), "{text}");
    }
}
