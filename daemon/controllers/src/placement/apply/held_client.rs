//! One client program that is held on some CPUs.

use numasteer_linux::Result;
use numasteer_linux::steering::affinity;
use numasteer_linux::steering::limits::Cpuset;
use numasteer_linux::steering::process::{self, Process};
use numasteer_model::{CpuSet, Pid};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeldClient {
    pub process: Process,
    pub cpus: CpuSet,
}

impl HeldClient {
    pub fn of(pid: Pid, cpus: &CpuSet) -> Result<Option<Self>> {
        let (process, allowed) = (Process::find(pid)?, Cpuset::of(pid)?.cpus);
        let may = affinity::get(pid)? == allowed && cpus.is_subset(&allowed) && *cpus != allowed;
        Ok(may.then(|| Self { process, cpus: cpus.clone() }))
    }

    /// Whether the kernel has it on our CPUs now.
    pub fn is_confirmed(&self) -> bool {
        affinity::get(self.process.pid).is_ok_and(|seen| seen == self.cpus)
    }

    pub fn pin(&self) {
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

    /// What [`Self::free`] has left it with, if it must be freed again once every CPU is online.
    pub fn cut_short(&self) -> Option<Self> {
        let Self { process, .. } = *self;
        if !process.is_alive() || !affinity::is_any_cpu_offline() {
            return None;
        }
        let cpus = affinity::get(process.pid).ok()?;
        (cpus == Cpuset::of(process.pid).ok()?.cpus).then_some(Self { process, cpus })
    }
}

fn threads_on(pid: Pid, cpus: &CpuSet) -> Vec<Pid> {
    let threads = process::threads(pid).into_iter().flatten();
    threads.filter(|&thread| affinity::get(thread).is_ok_and(|seen| seen == *cpus)).collect()
}
