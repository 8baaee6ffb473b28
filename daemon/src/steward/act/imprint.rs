//! The durable record of what is changed on a running server, and how to take it back.

use std::fs;
use std::path::{Path, PathBuf};

use numasteer_linux::steering::cpuset::Delegated;
use numasteer_linux::steering::maps::Segment;
use numasteer_linux::steering::process::{self, Process};
use numasteer_linux::steering::{affinity, load};
use numasteer_linux::{Context, Result, durable};
use numasteer_model::{CpuSet, NodeSet, Pid};
use numasteer_postgres::launch;
use numasteer_postgres::title::{self, Kind};
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Record {
    boot_id: String,
    postmaster: Process,
    /// The CPUs that its own manager allowed it, unless that was all of them.
    original_cpus: Option<CpuSet>,
    #[serde(flatten)]
    changed: Changed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Changed {
    pub backends: bool,
    /// The CPUs of the postmaster and its helpers.
    pub helpers: bool,
    pub segment_policy: bool,
}

pub struct Imprint {
    path: PathBuf,
    record: Record,
}

impl Imprint {
    /// Frees whatever a daemon that crashed has left pinned, so that the originals read true.
    pub fn open(state_dir: &Path, postmaster: Process) -> Result<Self> {
        let earlier =
            Self::stored(state_dir)?.filter(|earlier| earlier.record.postmaster == postmaster);
        if let Some(earlier) = &earlier {
            earlier.unpin()?;
        }
        let cpus = affinity::mask(postmaster.pid)?;
        let original_cpus = Some(cpus)
            .filter(|cpus| load::online_cpus().is_ok_and(|online| !online.is_subset(cpus)));
        // While the earlier record still holds, a full disk need not stop us.
        let changed = earlier.map_or_else(Changed::default, |earlier| {
            match earlier.record.original_cpus == original_cpus {
                true => earlier.record.changed,
                false => Changed {
                    segment_policy: earlier.record.changed.segment_policy,
                    ..Changed::default()
                },
            }
        });
        Ok(Self {
            path: path(state_dir),
            record: Record { boot_id: boot_id()?, postmaster, original_cpus, changed },
        })
    }

    pub fn postmaster(&self) -> Pid {
        self.record.postmaster.pid
    }

    pub fn original_cpus(&self) -> Option<&CpuSet> {
        self.record.original_cpus.as_ref()
    }

    /// Call this before making the change, and make none if it fails.
    pub fn declare(&mut self, change: impl FnOnce(&mut Changed)) -> Result<()> {
        let mut record = self.record.clone();
        change(&mut record.changed);
        if record != self.record {
            durable::store(&self.path, VERSION, &record)?;
            self.record = record;
        }
        Ok(())
    }

    /// Gives every process that we may have pinned its original CPUs.
    pub fn free_cpus(&mut self) -> Result<()> {
        self.unpin()?;
        // If this cannot be written, the record only claims more than is true.
        let _ = self.declare(|changed| (changed.backends, changed.helpers) = (false, false));
        Ok(())
    }

    pub fn reset_segment_policy(&mut self) -> Result<()> {
        if self.record.changed.segment_policy {
            Segment::find(self.postmaster())?.interleave_new_pages(&NodeSet::new())?;
            let _ = self.declare(|changed| changed.segment_policy = false);
        }
        Ok(())
    }

    pub fn restore(&self, pid: Pid) -> Result<()> {
        match self.original_cpus() {
            Some(cpus) => affinity::set(pid, cpus),
            None => affinity::clear(pid),
        }
    }

    fn unpin(&self) -> Result<()> {
        let Changed { backends, helpers, .. } = self.record.changed;
        if !(backends || helpers) || !self.record.postmaster.is_alive() {
            return Ok(());
        }
        if let Some(unit) = Delegated::of(self.postmaster(), launch::UNIT) {
            return unit.widen_all();
        }
        if helpers {
            self.restore(self.postmaster())?;
        }
        let is_helper = |pid| {
            process::title(pid).is_ok_and(|title| title::kind_of(&title) == Some(Kind::Helper))
        };
        // Twice, because the kernel's list can skip a child while another exits.
        for pid in
            [process::children(self.postmaster())?, process::children(self.postmaster())?].concat()
        {
            if helpers || !is_helper(pid) {
                let _ended_meanwhile = self.restore(pid);
            }
        }
        Ok(())
    }

    /// `None` once the server that it describes is gone.
    fn stored(state_dir: &Path) -> Result<Option<Self>> {
        let (path, boot_id) = (path(state_dir), boot_id()?);
        let record: Option<Record> = durable::load(&path, VERSION)?;
        let current =
            record.filter(|record| record.boot_id == boot_id && record.postmaster.is_alive());
        Ok(current.map(|record| Self { path, record }))
    }
}

pub fn release(state_dir: &Path, reset_segment: bool) -> Result<()> {
    if let Some(mut imprint) = Imprint::stored(state_dir)? {
        imprint.free_cpus()?;
        if !reset_segment {
            return Ok(());
        }
        imprint.reset_segment_policy()?;
    }
    durable::remove(&path(state_dir))
}

fn path(state_dir: &Path) -> PathBuf {
    state_dir.join("imprint.json")
}

fn boot_id() -> Result<String> {
    const PATH: &str = "/proc/sys/kernel/random/boot_id";
    Ok(fs::read_to_string(PATH).at(PATH)?.trim().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_of_format_1_opens() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/imprint-v1.json");
        let record: Record = durable::load(path.as_ref(), VERSION).unwrap().unwrap();
        assert_eq!(record.original_cpus, "2-3".parse().ok());
        assert_eq!(
            record.changed,
            Changed { backends: true, helpers: false, segment_policy: true }
        );
    }

    #[test]
    fn the_next_daemon_frees_what_a_crashed_one_pinned() {
        let state = tempfile::tempdir().unwrap();
        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let server = Process::find(Pid(child.id())).unwrap();
        let original = affinity::get(server.pid).unwrap();
        let mut imprint = Imprint::open(state.path(), server).unwrap();
        imprint.declare(|changed| changed.helpers = true).unwrap();
        affinity::set(server.pid, &CpuSet::single(original.first().unwrap())).unwrap();
        let next = Imprint::open(state.path(), server).unwrap();
        let freed = affinity::get(server.pid).unwrap();
        child.kill().and_then(|()| child.wait()).unwrap();
        assert_eq!((freed, next.original_cpus()), (original, imprint.original_cpus()));
    }
}
