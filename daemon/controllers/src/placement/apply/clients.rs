//! Holding the programs that the policy names on the CPUs of their backends.
//!
//! Only a process that runs anywhere in its cpuset is touched. Any other mask is its owner's.

use std::collections::BTreeMap;

use numasteer_linux::Result;
use numasteer_linux::steering::affinity;
use numasteer_linux::steering::limits::Cpuset;
use numasteer_linux::steering::process::{self, Process};
use numasteer_model::{CpuSet, Pid};
use serde::{Deserialize, Serialize};

use super::undo::Undo;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeldClient {
    pub process: Process,
    pub cpus: CpuSet,
}

/// Brings the record, and then the kernel, to what is `wanted`.
pub fn hold(wanted: &BTreeMap<Pid, CpuSet>, undo: &mut Undo) -> Result<()> {
    let is_wanted = |held: &HeldClient| wanted.get(&held.process.pid) == Some(&held.cpus);
    let (mut kept, leaving): (Vec<_>, Vec<_>) =
        undo.changed().clients.iter().cloned().partition(is_wanted);
    leaving.iter().for_each(HeldClient::free);
    let is_new = |(pid, _): &(&Pid, _)| kept.iter().all(|held| held.process.pid != **pid);
    let joining: Vec<HeldClient> = (wanted.iter().filter(is_new))
        .filter_map(|(&pid, cpus)| HeldClient::of(pid, cpus).ok().flatten())
        .collect();
    kept.extend(joining.clone());
    undo.declare(|changed| changed.clients = kept)?;
    joining.iter().for_each(HeldClient::pin);
    Ok(())
}

impl HeldClient {
    fn of(pid: Pid, cpus: &CpuSet) -> Result<Option<Self>> {
        let (process, allowed) = (Process::find(pid)?, Cpuset::of(pid)?.cpus);
        let may = affinity::get(pid)? == allowed && cpus.is_subset(&allowed) && *cpus != allowed;
        Ok(may.then(|| Self { process, cpus: cpus.clone() }))
    }

    /// Whether the kernel has it on our CPUs now.
    pub fn is_confirmed(&self) -> bool {
        affinity::get(self.process.pid).is_ok_and(|seen| seen == self.cpus)
    }

    fn pin(&self) {
        let Ok(free) = affinity::get(self.process.pid) else { return };
        for thread in threads_on(self.process.pid, &free) {
            let _ended_meanwhile = affinity::set(thread, &self.cpus);
        }
    }

    /// Its new threads and the programs that it has started have inherited the mask.
    pub fn free(&self) {
        let mut family = Vec::from_iter(self.process.is_alive().then_some(self.process.pid));
        while let Some(pid) = family.pop() {
            for thread in threads_on(pid, &self.cpus) {
                let _ended_meanwhile = affinity::clear(thread);
            }
            family.extend(process::children(pid).unwrap_or_default());
        }
    }
}

fn threads_on(pid: Pid, cpus: &CpuSet) -> Vec<Pid> {
    let threads = process::threads(pid).into_iter().flatten();
    threads.filter(|&thread| affinity::get(thread).is_ok_and(|seen| seen == *cpus)).collect()
}
