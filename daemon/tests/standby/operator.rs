//! Random sequences of what operators do. No file that we did not make is lost, no acknowledged
//! commit is lost, and no reader sees a row that the primary does not have.
//!
//! `NUMASTEER_TEST_SEED` and `NUMASTEER_TEST_STEPS` choose another sequence, or a longer one.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use nix::sys::signal::Signal;
use numasteer_testkit::wait_until;
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::pair::{Pair, signal_family};
use crate::small_disk::fill;

#[derive(Clone, Copy, Debug)]
enum Step {
    Promote,
    RestorePrimary,
    RestoreOverCopy,
    ReuseDirectory,
    SaveDumpInCopy,
    RemoveAndAdd,
    KillPrimary,
    KillStandby,
    KillGuard,
    KillDaemon,
    FillDisk,
    RecycleWal,
    ClearDirectory,
}

const STEPS: [Step; 15] = [
    Step::Promote,
    Step::RestorePrimary,
    Step::RestoreOverCopy,
    Step::ReuseDirectory,
    Step::SaveDumpInCopy,
    Step::RemoveAndAdd,
    Step::KillPrimary,
    Step::KillStandby,
    Step::KillGuard,
    Step::KillDaemon,
    Step::FillDisk,
    Step::FillDisk,
    Step::RecycleWal,
    Step::ClearDirectory,
    Step::ClearDirectory,
];

struct Operator {
    pair: Pair,
    /// The rows that the primary has acknowledged, and those in its backup.
    rows: BTreeSet<u32>,
    backed_up: BTreeSet<u32>,
    /// Files that must stay, with their birth times.
    precious: BTreeMap<PathBuf, SystemTime>,
    reads: String,
}

impl Operator {
    fn take(&mut self, step: Step) {
        let (pair, control) = (&mut self.pair, "global/pg_control");
        match step {
            Step::Promote => {
                if pair.read_through(&pair.direct(), "SELECT pg_promote()").is_some() {
                    pair.read_through(&pair.direct(), "CREATE TABLE only_here ()").unwrap();
                    self.keep(control);
                    self.pair.stop_standby();
                }
            }
            Step::RestorePrimary => {
                let has_more =
                    self.rows_through(&self.pair.direct()) > Some(self.backed_up.clone());
                self.pair.restore_primary();
                self.rows = self.backed_up.clone();
                if has_more {
                    self.keep(control);
                }
            }
            Step::RestoreOverCopy => {
                self.replace_files("cp -a backup/. $COPY; touch $COPY/standby.signal");
                self.keep(control);
            }
            Step::ReuseDirectory => {
                self.replace_files("echo dump >$COPY/dump.sql");
                self.keep("dump.sql");
            }
            Step::SaveDumpInCopy => {
                pair.shell("echo dump >$COPY/saved.sql");
                self.keep("saved.sql");
            }
            Step::ClearDirectory => self.replace_files(""),
            Step::RemoveAndAdd => {
                pair.set_standby(false);
                self.wait_for_no_standby();
                self.pair.set_standby(true);
            }
            Step::KillPrimary => {
                pair.primary.kill();
                pair.primary.start();
            }
            Step::KillStandby => {
                pair.standby().iter().for_each(|it| signal_family(it.pid, Signal::SIGKILL));
            }
            Step::KillGuard => pair.guard().iter().for_each(|it| drop(it.signal(Signal::SIGKILL))),
            Step::KillDaemon => {
                pair.site.stop(Signal::SIGKILL);
                self.commit();
                self.pair.site.start();
            }
            Step::FillDisk => {
                let filler = pair.site.path("filler");
                fill(&filler, 40);
                self.wait_for_no_standby();
                self.commit();
                self.settle();
                fs::remove_file(filler).unwrap();
            }
            Step::RecycleWal => {
                pair.site.try_ctl(&["engine", "stop", "--cluster", "reads"]);
                pair.recycle_wal();
            }
        }
    }

    /// With the standby out of the policy, empties its directory and runs `script`.
    fn replace_files(&mut self, script: &str) {
        self.pair.set_standby(false);
        self.wait_for_no_standby();
        self.precious.clear();
        self.pair.shell(&format!("find $COPY -mindepth 1 -delete; {script}"));
        self.pair.set_standby(true);
    }

    fn wait_for_no_standby(&self) {
        wait_until("the standby has ended", || {
            self.pair.standby().is_none() && self.pair.guard().is_none()
        });
    }

    fn keep(&mut self, name: &str) {
        let path = self.pair.copy.join(name);
        self.precious.insert(path.clone(), born(&path).expect("a file that must be kept is gone"));
    }

    fn commit(&mut self) {
        self.pair.commit();
        self.rows.insert(self.pair.commits);
    }

    fn rows_through(&self, connection: &str) -> Option<BTreeSet<u32>> {
        let ids = self.pair.read_through(connection, "SELECT id FROM ledger")?;
        Some(ids.lines().map(|id| id.parse().unwrap()).collect())
    }

    fn check(&self) {
        for (path, at) in &self.precious {
            assert_eq!(born(path), Some(*at), "{} was lost", path.display());
        }
        let primary = format!("host={}", self.pair.home().display());
        assert_eq!(self.rows_through(&primary).as_ref(), Some(&self.rows));
        let seen = self.rows_through(&self.reads).unwrap_or_default();
        assert!(seen.is_subset(&self.rows), "a reader saw {seen:?}, of {:?}", self.rows);
    }

    /// Checks again and again, until the standby has every row or has been given up.
    fn settle(&self) {
        wait_until("the standby serves, or says why it does not", || {
            self.check();
            self.pair.site.try_ctl(&["engine", "start", "--cluster", "reads"]);
            let standby = &self.pair.site.status()["clusters"][1];
            let reason = standby["standby"]["reason"].as_str().unwrap_or_default();
            let has_given_up = standby["engine"]["state"] == "failed"
                && ["left alone", "is kept", "not enough space"]
                    .iter()
                    .any(|it| reason.contains(it));
            let rows = self.rows_through(&self.pair.direct());
            assert!(!has_given_up || rows.is_none(), "it runs, although {reason}");
            has_given_up
                || standby["standby"]["takes_readers"] == true && rows.as_ref() == Some(&self.rows)
        });
        self.check();
    }
}

fn born(path: &Path) -> Option<SystemTime> {
    fs::metadata(path).and_then(|about| about.created()).ok()
}

pub fn nothing_is_lost_and_no_reader_is_misled() {
    let number = |name, default| std::env::var(name).map_or(default, |it| it.parse().unwrap());
    let (seed, length): (u64, u64) =
        (number("NUMASTEER_TEST_SEED", 1), number("NUMASTEER_TEST_STEPS", 8));
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4));
    let mut pair = Pair::prepare(Some(700), "");
    pair.back_up_primary();
    let mut pair = pair.start();
    let reads = pair.serving()["standby"]["reads"].as_str().unwrap().into();
    let mut operator = Operator {
        rows: BTreeSet::from([pair.commits]),
        backed_up: BTreeSet::new(),
        precious: BTreeMap::new(),
        reads,
        pair,
    };
    for _ in 0..length {
        // A directory that is left alone would otherwise stay so for most of a run.
        let is_idle = operator.pair.standby().is_none() && random.next_u32().is_multiple_of(3);
        let chosen = STEPS[random.next_u32() as usize % STEPS.len()];
        let step = if is_idle { Step::ClearDirectory } else { chosen };
        println!("seed {seed}: {step:?}");
        operator.take(step);
        operator.check();
        operator.commit();
        operator.settle();
    }
}
