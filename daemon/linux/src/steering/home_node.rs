//! Keeping the daemon's own threads and memory on one node: the first that it may use.

use numasteer_model::{CpuSet, NodeId, Pid};

use super::mempolicy::nodes_of;
use super::private_pages::{self, PageMap};
use super::{affinity, limits};
use crate::Result;
use crate::root::Root;

const THIS_THREAD: Pid = Pid(0);
const NODES: &str = "sys/devices/system/node";

/// Holds the calling thread there, and all that it starts from now on. Returns the CPUs that it had,
/// unless those were all on one node already.
pub fn stay() -> Result<Option<CpuSet>> {
    let allowed = affinity::get(THIS_THREAD)?;
    let part = first_part(&allowed).map(|(_, cpus)| cpus).filter(|cpus| *cpus != allowed);
    part.map(|cpus| affinity::set(THIS_THREAD, &cpus).map(|()| allowed)).transpose()
}

/// Lets the calling thread run on `cpus` again.
pub fn leave(cpus: &CpuSet) -> Result<()> {
    affinity::set(THIS_THREAD, cpus)
}

/// Brings this process's own pages there, unless the operator has given it a memory policy.
pub fn gather_memory() -> Result<()> {
    let (us, allowed) = (Pid(std::process::id()), affinity::get(THIS_THREAD)?);
    let Some((home, _)) = first_part(&allowed) else { return Ok(()) };
    if Root::live().numbered(NODES, "node").len() < 2 || limits::policy_nodes(us)?.is_some() {
        return Ok(());
    }
    let map = PageMap::open(us)?;
    for stretch in private_pages::stretches(us)? {
        let pages = map.own_pages(&stretch)?;
        let found = pages.iter().zip(nodes_of(us, &pages)?);
        let astray = found.filter(|(_, node)| node.is_some_and(|node| node != home));
        let moves = Vec::from_iter(astray.map(|(page, _)| (*page, home)));
        if !moves.is_empty() {
            private_pages::migrate(us, &moves)?;
        }
    }
    Ok(())
}

fn first_part(allowed: &CpuSet) -> Option<(NodeId, CpuSet)> {
    let root = Root::live();
    let with_cpus = |id| Some((NodeId(id), root.parse(&format!("{NODES}/node{id}/cpulist"))?));
    first_among(allowed, root.numbered(NODES, "node").into_iter().filter_map(with_cpus))
}

fn first_among(
    allowed: &CpuSet,
    nodes: impl Iterator<Item = (NodeId, CpuSet)>,
) -> Option<(NodeId, CpuSet)> {
    nodes.map(|(id, cpus)| (id, cpus.intersection(allowed))).find(|(_, part)| !part.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_stays_within_the_cpus_that_the_operator_gave_it() {
        let part = |allowed: &str| {
            let nodes = (0..).map(NodeId).zip(["", "0-3", "4-7"].map(|it| it.parse().unwrap()));
            let (node, cpus) = first_among(&allowed.parse().unwrap(), nodes).unwrap();
            format!("{cpus} on {node}")
        };
        assert_eq!(["0-7", "2-5", "5-6"].map(part), ["0-3 on 1", "2-3 on 1", "5-6 on 2"]);
    }
}
