//! Holding the programs that the policy names on the CPUs of their backends.
//!
//! Only a process that runs anywhere in its cpuset is touched. Any other mask is its owner's.

use std::collections::BTreeMap;

use numasteer_linux::Result;
use numasteer_model::{CpuSet, Pid};

use super::held_client::HeldClient;
use super::undo::Undo;

/// Brings the record, and then the kernel, to what is `wanted`.
pub fn hold(wanted: &BTreeMap<Pid, CpuSet>, undo: &mut Undo) -> Result<()> {
    let is_wanted = |held: &HeldClient| wanted.get(&held.process.pid) == Some(&held.cpus);
    let (mut kept, mut leaving): (Vec<_>, Vec<_>) =
        undo.changed().clients.iter().cloned().partition(is_wanted);
    leaving.extend(undo.changed().cut_short_clients.iter().cloned());
    leaving.iter().for_each(HeldClient::free);
    let is_new = |(pid, _): &(&Pid, _)| kept.iter().all(|held| held.process.pid != **pid);
    let joining: Vec<HeldClient> = (wanted.iter().filter(is_new))
        .filter_map(|(&pid, cpus)| HeldClient::of(pid, cpus).ok().flatten())
        .collect();
    kept.extend(joining.clone());
    leaving.retain(|left| kept.iter().all(|held| held.process != left.process));
    let cut_short = leaving.iter().flat_map(HeldClient::cut_short).collect();
    undo.declare(|changed| (changed.clients, changed.cut_short_clients) = (kept, cut_short))?;
    joining.iter().for_each(HeldClient::pin);
    Ok(())
}
