//! The record of what is changed on a running server, and how to take it back.

use std::path::{Path, PathBuf};

use numasteer_linux::ledger::{self, Cause};
use numasteer_linux::steering::affinity;
use numasteer_linux::steering::cpuset::Delegated;
use numasteer_linux::steering::maps::Segment;
use numasteer_linux::steering::process::{self, Process};
use numasteer_linux::{Error, Result};
use numasteer_model::{CpuSet, NodeSet, Pid};
use numasteer_postgres::launch;
use numasteer_postgres::title::{self, Kind};
use serde::{Deserialize, Serialize};

use super::held_client::HeldClient;
use super::masks::Masks;
use super::unpin;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Record {
    postmaster: Process,
    /// The mask that its operator gave it, if that is narrower than its cpuset.
    original_cpus: Option<CpuSet>,
    #[serde(flatten)]
    changed: Changed,
    /// Format 1 says only which kinds of process were pinned.
    #[serde(default, skip_serializing)]
    backends: bool,
    #[serde(default, skip_serializing)]
    helpers: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Changed {
    pub masks: Masks,
    /// The cpusets inside a launched engine's unit.
    pub cpusets: bool,
    pub segment_policy: bool,
    pub clients: Vec<HeldClient>,
    /// Clients that were freed while some CPU was offline. See [`Masks::cut_short`].
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub cut_short_clients: Vec<HeldClient>,
}

pub struct Undo {
    state_dir: PathBuf,
    record: Record,
    /// Why what an earlier daemon changed could not be taken back. Nothing more is changed then.
    blocked: Option<String>,
    is_unwritable: bool,
}

impl Undo {
    /// Takes back whatever an earlier daemon has left, so that the originals read true.
    pub fn open(state_dir: &Path, postmaster: Process) -> Self {
        let left =
            release(state_dir, Cause::Start).and_then(|()| ledger::read::<Record>(state_dir));
        let blocked = left.as_ref().err().map(ToString::to_string);
        let left = left.ok().flatten().filter(|it| it.postmaster == postmaster);
        let record = left.unwrap_or_else(|| Record::new(postmaster));
        Self { state_dir: state_dir.into(), record, blocked, is_unwritable: false }
    }

    pub fn postmaster(&self) -> Pid {
        self.record.postmaster.pid
    }

    pub fn original_cpus(&self) -> Option<&CpuSet> {
        self.record.original_cpus.as_ref()
    }

    /// Call this only while nothing is pinned. It is stored with the first pin.
    pub fn set_original_cpus(&mut self, cpus: Option<CpuSet>) {
        if cpus.is_none() || cpus != self.record.changed.masks.cut_short {
            self.record.original_cpus = cpus;
        }
    }

    pub fn changed(&self) -> &Changed {
        &self.record.changed
    }

    /// Whether the last attempt to write the record failed.
    pub fn is_unwritable(&self) -> bool {
        self.is_unwritable
    }

    /// Call this before making the change, and make none if it fails.
    pub fn declare(&mut self, change: impl FnOnce(&mut Changed)) -> Result<()> {
        let mut record = self.record.clone();
        change(&mut record.changed);
        if record == self.record {
            return Ok(());
        }
        if let Some(why) = &self.blocked {
            return Err(Error::invalid("an earlier daemon's changes cannot be taken back", why));
        }
        let written = ledger::write(&self.state_dir, &record);
        self.is_unwritable = written.is_err();
        written?;
        self.record = record;
        Ok(())
    }

    /// Gives every process that has a mask of ours its original CPUs.
    pub fn free_cpus(&mut self) -> Result<()> {
        self.record.unpin()?;
        let freed = self.record.freed();
        self.retract(|changed| {
            *changed = Changed { segment_policy: changed.segment_policy, ..freed.clone() }
        });
        Ok(())
    }

    pub fn reset_segment_policy(&mut self) -> Result<()> {
        if self.record.changed.segment_policy {
            self.record.reset_segment_policy()?;
            self.retract(|changed| changed.segment_policy = false);
        }
        Ok(())
    }

    pub fn restore(&self, pid: Pid) -> Result<()> {
        unpin::restore(pid, self.original_cpus())
    }

    /// If this cannot be written, the file only claims more than is true.
    fn retract(&mut self, change: impl Fn(&mut Changed)) {
        if self.declare(&change).is_err() {
            change(&mut self.record.changed);
        }
    }
}

impl ledger::Record for Record {
    const FILE: &str = "imprint.json";
    const VERSION: u32 = 2;

    fn restore(self) -> Result<Option<Self>> {
        let record = if self.postmaster.is_alive() { migrated(self)? } else { self };
        record.unpin().and(record.reset_segment_policy())?;
        let changed = record.freed();
        Ok((changed != Changed::default()).then(|| Self {
            changed,
            original_cpus: record.original_cpus,
            ..Self::new(record.postmaster)
        }))
    }
}

impl Changed {
    fn all_clients(&self) -> impl Iterator<Item = &HeldClient> {
        self.clients.iter().chain(&self.cut_short_clients)
    }
}

impl Record {
    fn new(postmaster: Process) -> Self {
        let changed = Changed::default();
        Self { postmaster, original_cpus: None, changed, backends: false, helpers: false }
    }

    /// What is still changed once its processes have been freed.
    fn freed(&self) -> Changed {
        let is_cut_short = !self.changed.masks.is_empty()
            && self.postmaster.is_alive()
            && affinity::is_any_cpu_offline();
        let cut_short = affinity::get(self.postmaster.pid).ok().filter(|_| is_cut_short);
        Changed {
            masks: Masks { cut_short, ..Masks::default() },
            cut_short_clients: self.changed.all_clients().flat_map(HeldClient::cut_short).collect(),
            ..Changed::default()
        }
    }

    fn unpin(&self) -> Result<()> {
        let Self { postmaster, changed, .. } = self;
        changed.all_clients().for_each(HeldClient::free);
        if !postmaster.is_alive() {
            return Ok(());
        }
        if changed.cpusets
            && let Some(unit) = Delegated::of(postmaster.pid, launch::UNIT)
        {
            return unit.widen_all();
        }
        if changed.masks.is_empty() {
            return Ok(());
        }
        unpin::unpin(*postmaster, &changed.masks, self.original_cpus.as_ref())
    }

    fn reset_segment_policy(&self) -> Result<()> {
        if self.changed.segment_policy
            && self.postmaster.is_alive()
            && let Some(segment) = Segment::find_if_any(self.postmaster.pid)?
        {
            segment.interleave_new_pages(&NodeSet::new())?;
        }
        Ok(())
    }
}

/// Under format 1, whatever mask a process of a pinned kind has is taken for ours.
fn migrated(mut record: Record) -> Result<Record> {
    if !(record.backends || record.helpers) {
        return Ok(record);
    }
    let postmaster = record.postmaster.pid;
    let is_helper =
        |pid| process::title(pid).is_ok_and(|title| title::kind_of(&title) == Some(Kind::Helper));
    let pinned: Vec<(Process, CpuSet)> = (process::children(postmaster)?.into_iter())
        .filter(|&pid| record.helpers || !is_helper(pid))
        .filter_map(|pid| Process::find(pid).ok().zip(affinity::get(pid).ok()))
        .collect();
    record.changed.masks.set_pins(pinned.iter().map(|(process, cpus)| (*process, cpus)));
    record.changed.masks.limit = record.helpers.then(|| affinity::get(postmaster)).transpose()?;
    record.changed.cpusets = true;
    Ok(record)
}

pub fn release(state_dir: &Path, cause: Cause) -> Result<()> {
    ledger::release::<Record>(state_dir, cause)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use numasteer_linux::steering::process::boot_id;

    use super::*;

    const FORMAT_1: &str = include_str!("../../../tests/fixtures/imprint-v1.json");

    fn path(state_dir: &Path) -> PathBuf {
        state_dir.join("imprint.json")
    }

    #[test]
    fn a_record_of_format_1_opens() {
        let record: Record = serde_json::from_str(FORMAT_1).unwrap();
        assert_eq!(record.original_cpus, "2-3".parse().ok());
        assert!(record.backends && !record.helpers && record.changed.segment_policy);
    }

    /// Pins a stand-in for the postmaster after `record`, and has the next daemon start.
    fn is_freed_after(record: impl FnOnce(&Path, Process, &CpuSet)) -> bool {
        let state = tempfile::tempdir().unwrap();
        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let server = Process::find(Pid(child.id())).unwrap();
        let original = affinity::get(server.pid).unwrap();
        let one = CpuSet::single(original.first().unwrap());
        record(state.path(), server, &one);
        affinity::set(server.pid, &one).unwrap();
        let next = Undo::open(state.path(), server);
        let freed = affinity::get(server.pid).unwrap();
        child.kill().and_then(|()| child.wait()).unwrap();
        next.blocked.is_none() && original.is_subset(&freed)
    }

    #[test]
    fn the_next_daemon_frees_what_a_crashed_one_pinned() {
        assert!(is_freed_after(|state, server, cpus| {
            let mut undo = Undo::open(state, server);
            undo.declare(|changed| changed.masks.limit = Some(cpus.clone())).unwrap();
        }));
    }

    #[test]
    fn the_next_daemon_frees_a_client_that_an_offline_cpu_cut_short() {
        assert!(is_freed_after(|state, process, cpus| {
            let client = HeldClient { process, cpus: cpus.clone() };
            let mut undo = Undo::open(state, process);
            undo.declare(|changed| changed.cut_short_clients = vec![client]).unwrap();
        }));
    }

    #[test]
    fn a_server_whose_segment_has_gone_has_no_policy_to_take_back() {
        assert!(is_freed_after(|state, server, cpus| {
            let mut undo = Undo::open(state, server);
            undo.declare(|changed| changed.masks.limit = Some(cpus.clone())).unwrap();
            undo.declare(|changed| changed.segment_policy = true).unwrap();
        }));
    }

    #[test]
    fn the_next_daemon_frees_under_format_1_too() {
        assert!(is_freed_after(|state, server, _| {
            let mut record: serde_json::Value = serde_json::from_str(FORMAT_1).unwrap();
            record["boot_id"] = boot_id().unwrap().into();
            record["postmaster"] = serde_json::to_value(server).unwrap();
            record["original_cpus"] = serde_json::Value::Null;
            (record["helpers"], record["segment_policy"]) = (true.into(), false.into());
            fs::write(path(state), record.to_string()).unwrap();
        }));
    }

    #[test]
    fn a_record_that_a_crash_of_the_host_tore_blocks_nothing() {
        let (state, us) = (tempfile::tempdir().unwrap(), Pid(std::process::id()));
        let torn = fs::File::create(path(state.path())).unwrap();
        let open = || Undo::open(state.path(), Process::find(us).unwrap());
        assert!(open().declare(|changed| changed.cpusets = true).is_err());
        torn.set_modified(std::time::UNIX_EPOCH).unwrap();
        assert_eq!(open().blocked, None);
    }
}
