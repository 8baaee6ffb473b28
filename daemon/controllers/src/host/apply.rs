//! One apply: journal first, then write and read back, and undo it all if a write fails.

use std::io::ErrorKind;

use nix::libc;
use numasteer_linux::tuning::{Root, TuningError, pool};
use numasteer_linux::{Error, Result};
use numasteer_model::Bytes;
use numasteer_model::host::Target;
use numasteer_model::host::hugepages::{self, Resize, total};
use numasteer_model::host::journal::{Entry, Journal, PageCounts, PoolEntry, State};
use numasteer_model::host::knob::Knob;
use numasteer_model::host::report::{ApplyReport, Effect, Row};
use numasteer_model::policy::ClusterPolicy;
use numasteer_model::status::EngineNeeds;

use super::journal::{Locked, STALE};
use super::survey::{self, HostReading};
use super::{files, probe};

/// One write can undo or uncover another: SMT brings CPUs, and THP moves `min_free_kbytes`.
const PASSES: usize = 3;

pub(super) struct Apply<'a> {
    root: &'a Root,
    policy: &'a ClusterPolicy,
    needs: &'a EngineNeeds,
    /// The keys to touch, if not all.
    only: Option<&'a [String]>,
    locked: Locked<'a>,
    at_start: Journal,
    undo: Vec<Undo>,
    report: ApplyReport,
}

enum Undo {
    Setting(State),
    Pool(Bytes, PageCounts),
}

impl<'a> Apply<'a> {
    pub fn new(
        root: &'a Root,
        policy: &'a ClusterPolicy,
        needs: &'a EngineNeeds,
        only: Option<&'a [String]>,
        locked: Locked<'a>,
    ) -> Self {
        let notes = locked.was_stale.then(|| STALE.into()).into_iter().collect();
        let report = ApplyReport { notes, ..ApplyReport::default() };
        let at_start = locked.journal.clone();
        Self { root, policy, needs, only, locked, at_start, undo: Vec::new(), report }
    }

    pub fn run(mut self) -> std::result::Result<ApplyReport, TuningError> {
        let survey = HostReading::take(self.root, self.policy, self.needs, &self.locked.journal)?;
        if !survey.refusals.is_empty() {
            return Err(TuningError::Refused(survey.refusals.join("; ")));
        }
        match self.change(&survey) {
            Ok(knobs) => Ok(survey.conclude(self.report, &knobs)),
            Err(error) => Err(TuningError::Failed(self.undo_all(&error))),
        }
    }

    /// Gives the knobs as they are afterwards.
    fn change(&mut self, survey: &HostReading) -> Result<Vec<Knob>> {
        if self.only.is_none() {
            self.restore_dropped(survey)?;
        }
        let mut knobs = survey.knobs.clone();
        for _ in 0..PASSES {
            let writes = self.undo.len();
            self.set_all(&knobs)?;
            if self.undo.len() == writes && survey.dropped.is_empty() {
                break;
            }
            knobs = probe::knobs(self.root, &self.policy.host, self.needs, &self.locked.journal);
        }
        if let Some(knob) = knobs.iter().find(|knob| self.is_due(knob)) {
            return Err(Error::invalid(
                &knob.key,
                "something changes it back as soon as it is set",
            ));
        }
        if let Some(resize) =
            survey.resize().filter(|r| self.is_chosen(&hugepages::key(r.page_size)))
        {
            self.resize(resize)?;
        }
        self.settle(&knobs);
        // The originals are on disk already, so a full disk does not undo the apply.
        if let Err(error) = self.locked.save() {
            self.report
                .notes
                .push(format!("the journal keeps the originals, but was not updated: {error}"));
        }
        Ok(knobs)
    }

    fn is_chosen(&self, key: &str) -> bool {
        self.only.is_none_or(|keys| keys.iter().any(|chosen| chosen == key))
    }

    fn is_due(&self, knob: &Knob) -> bool {
        matches!(knob.row().effect, Effect::Live | Effect::NeedsRestart)
            && self.is_chosen(&knob.key)
            && !self.report.skipped.iter().any(|row| row.key == knob.key)
    }

    fn restore_dropped(&mut self, survey: &HostReading) -> Result<()> {
        for resize in &survey.dropped_pools {
            // Pages in use stay in the pool, and on record: a server that restarts needs them.
            self.intend_pool(resize)?;
            pool::resize(self.root, resize.page_size, &resize.wanted)?;
            self.locked.journal.record_pool(pool_entry(resize, false));
            self.locked.journal.pools.retain(|pool| {
                pool.page_size != resize.page_size || pool.original != resize.wanted
            });
            self.report.changed.extend(resize.rows(survey::DROPPED));
        }
        for (entry, found) in &survey.dropped {
            let row = survey::dropped_row(entry, found);
            if self.write(row, found.clone(), &entry.original)? {
                self.locked.journal.forget(&entry.written.path);
            }
        }
        Ok(())
    }

    fn set_all(&mut self, knobs: &[Knob]) -> Result<()> {
        let mut steps = Vec::new();
        for knob in knobs.iter().filter(|knob| self.is_due(knob)) {
            steps.push((knob, files::state(self.root, &knob.path)?));
        }
        let earlier = self.locked.journal.clone();
        for (knob, before) in &steps {
            self.locked.journal.record(entry(knob, before.clone(), true));
        }
        if !steps.is_empty() {
            self.locked.save()?;
        }
        for (knob, before) in steps {
            let confirmed = entry(knob, before.clone(), false);
            if self.write(knob.row(), before, &confirmed.written)? {
                self.locked.journal.record(confirmed);
            } else if let Some(entry) = earlier.entry(&knob.path) {
                self.locked.journal.record(entry.clone());
            } else {
                self.locked.journal.forget(&knob.path);
            }
        }
        Ok(())
    }

    /// Whether it was written; a setting that the host forbids is skipped.
    fn write(&mut self, row: Row, before: State, wanted: &State) -> Result<bool> {
        let outcome = files::put(self.root, wanted);
        let Some(why) = outcome.as_ref().err().and_then(|error| self.excuse(&wanted.path, error))
        else {
            self.undo.push(Undo::Setting(before));
            let what = format!("setting {} to {}", row.key, wanted.value);
            outcome.map_err(|error| Error { what, cause: error.cause })?;
            if !self.report.changed.iter().any(|changed| changed.key == row.key) {
                self.report.changed.push(row);
            }
            return Ok(true);
        };
        self.report.skipped.push(row.because(Effect::Unsupported, why));
        Ok(false)
    }

    fn excuse(&mut self, path: &str, error: &Error) -> Option<String> {
        let is_interrupt = path.starts_with("proc/irq/");
        if is_interrupt && matches!(error.cause.raw_os_error(), Some(libc::EIO | libc::EPERM)) {
            self.locked.journal.immovable.insert(path.into());
            return Some(probe::IMMOVABLE.into());
        }
        let gone = (error.kind() == ErrorKind::NotFound).then(|| format!("/{path} has gone"));
        files::missing_permission(self.root, path, error).or(gone)
    }

    fn intend_pool(&mut self, resize: &Resize) -> Result<()> {
        self.locked.journal.record_pool(pool_entry(resize, true));
        self.locked.save()?;
        self.undo.push(Undo::Pool(resize.page_size, resize.current.clone()));
        Ok(())
    }

    fn resize(&mut self, resize: &Resize) -> Result<()> {
        let page_size = resize.page_size;
        if !resize.is_change() {
            if self.locked.journal.pool(page_size).is_some_and(|entry| entry.pending) {
                self.locked.journal.record_pool(pool_entry(resize, false));
            }
            return Ok(());
        }
        self.intend_pool(resize)?;
        let Err(error) = pool::resize(self.root, page_size, &resize.wanted) else {
            self.locked.journal.record_pool(pool_entry(resize, false));
            let rows = resize.rows(hugepages::WHY).into_iter();
            self.report.changed.extend(rows.filter(|row| row.effect != Effect::Unchanged));
            return Ok(());
        };
        let path = pool::file(self.root, page_size, None, "nr_hugepages");
        let untouched = pool::read(self.root, page_size).pages == resize.current;
        let why = files::missing_permission(self.root, &path, &error)
            .filter(|_| untouched)
            .ok_or(error)?;
        self.report.skipped.push(survey::whole_pool_row(resize).because(Effect::Unsupported, why));
        self.locked.journal.forget_pool(page_size);
        self.locked.journal.pools.extend(self.at_start.pool(page_size).cloned());
        Ok(())
    }

    /// Confirms what a killed apply had written, and forgets what is no longer ours to undo.
    fn settle(&mut self, knobs: &[Knob]) {
        let (root, policy) = (self.root, self.policy);
        let journal = &mut self.locked.journal;
        journal.settings.retain_mut(|entry| {
            let Ok(found) = files::state(root, &entry.written.path) else { return true };
            entry.pending &= !found.is(&entry.written);
            let is_ours = entry.accounts_for(&found) && !found.is(&entry.original);
            is_ours || survey::is_kept(entry, policy, knobs)
        });
        if !policy.host.settings.contains_key(&Target::Irqs) {
            journal.immovable.clear();
        }
    }

    /// Says what failed, and how the undoing went.
    fn undo_all(mut self, cause: &Error) -> String {
        let revert = |step: &Undo| match step {
            Undo::Setting(before) => match files::state(self.root, &before.path) {
                Ok(found) if found.is(before) => Ok(()),
                _ => files::put(self.root, before),
            },
            Undo::Pool(page_size, before) => pool::resize(self.root, *page_size, before),
        };
        // What the policy dropped is about to be set again, and must be on record first.
        let journal = &mut self.locked.journal;
        for entry in &self.at_start.settings {
            if journal.entry(&entry.written.path).is_none() {
                journal.record(entry.clone());
            }
        }
        for entry in &self.at_start.pools {
            journal.record_pool(PoolEntry { pending: true, ..entry.clone() });
        }
        let _ = self.locked.save();
        let stubborn: Vec<&Undo> =
            self.undo.iter().rev().filter(|step| revert(step).is_err()).collect();
        let failures = stubborn.into_iter().filter_map(|step| revert(step).err());
        let failures: Vec<String> = failures.map(|error| error.to_string()).collect();
        if !failures.is_empty() {
            return format!(
                "{cause}; undoing failed too ({}), so run `rollback`",
                failures.join("; ")
            );
        }
        self.locked.journal = self.at_start;
        // A journal that stays behind still holds the right originals.
        let _ = self.locked.save();
        format!("{cause}; every earlier write of this apply was undone")
    }
}

fn entry(knob: &Knob, original: State, pending: bool) -> Entry {
    let written = State { path: knob.path.clone(), value: knob.wanted.value() };
    Entry { key: knob.key.clone(), target: knob.target.to_string(), original, written, pending }
}

fn pool_entry(resize: &Resize, pending: bool) -> PoolEntry {
    let Resize { page_size, current, wanted, .. } = resize;
    PoolEntry {
        page_size: *page_size,
        original: current.clone(),
        written_total: total(wanted),
        pending,
    }
}
