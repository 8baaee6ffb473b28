//! Keeping the daemon's own threads on one node: the first that it may use.

use numasteer_model::{CpuSet, Pid};

use super::affinity;
use crate::Result;
use crate::root::Root;

const THIS_THREAD: Pid = Pid(0);
const NODES: &str = "sys/devices/system/node";

/// Holds the calling thread there, and all that it starts from now on. Returns the CPUs that it had,
/// unless those were all on one node already.
pub fn stay() -> Result<Option<CpuSet>> {
    let allowed = affinity::get(THIS_THREAD)?;
    let part = first_part(&allowed).filter(|cpus| *cpus != allowed);
    part.map(|cpus| affinity::set(THIS_THREAD, &cpus).map(|()| allowed)).transpose()
}

/// Lets the calling thread run on `cpus` again.
pub fn leave(cpus: &CpuSet) -> Result<()> {
    affinity::set(THIS_THREAD, cpus)
}

fn first_part(allowed: &CpuSet) -> Option<CpuSet> {
    let root = Root::live();
    let cpus_of = |id| root.parse(&format!("{NODES}/node{id}/cpulist"));
    first_among(allowed, root.numbered(NODES, "node").into_iter().filter_map(cpus_of))
}

fn first_among(allowed: &CpuSet, nodes: impl Iterator<Item = CpuSet>) -> Option<CpuSet> {
    nodes.map(|cpus| cpus.intersection(allowed)).find(|part| !part.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_stays_within_the_cpus_that_the_operator_gave_it() {
        let part = |allowed: &str| {
            let nodes = ["", "0-3", "4-7"].map(|it| it.parse().unwrap());
            first_among(&allowed.parse().unwrap(), nodes.into_iter()).unwrap().to_string()
        };
        assert_eq!(["0-7", "2-5", "5-6"].map(part), ["0-3", "2-3", "5-6"]);
    }
}
