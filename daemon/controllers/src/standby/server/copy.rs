//! The standby's data directory: making it, and knowing when it is ours to throw away.
//!
//! It is deleted only if it is the very copy that we made, was never promoted, has no file of
//! anybody else's, and holds nothing that the running primary lacks.

use std::ffi::OsStr;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;
use numasteer_linux::steering::process::Process;
use numasteer_model::standby::lineage::Doubt;
use numasteer_postgres::discover::Postmaster;
use numasteer_postgres::lock_file::read_untrusted;
use numasteer_postgres::vacancy::{self, Signature};
use numasteer_postgres::{Error, Result, launch, service};

use super::config::Limits;
use super::contents::{self, Entry, LABEL, MANIFEST, Progress, VERSION};
use super::inherited::LIMITS;
use super::record::{CONTROL, Identity, Record, Run, SIGNAL, Seal};
use super::{Disks, Primary, guard, readers, wal};

/// The command line of the last server that ran there.
const OPTIONS: &str = "postmaster.opts";

pub struct Copy {
    pub data_dir: PathBuf,
    state_dir: PathBuf,
    record: Option<Record>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Empty,
    /// pg_basebackup is at work or broke off, or a deletion did.
    Partial,
    /// pg_basebackup has finished, and [`Copy::seal`] has yet to be called.
    Copied,
    Complete,
    Promoted,
    /// Something other than our copy is there.
    Foreign,
}

impl Copy {
    pub fn open(data_dir: &Path, state_dir: &Path) -> Result<Self> {
        let record = Record::load(state_dir)?.filter(|record| record.data_dir == data_dir);
        Ok(Self { data_dir: data_dir.into(), state_dir: state_dir.into(), record })
    }

    /// The copy that this cluster has had, wherever the policy would put one now.
    pub fn last(state_dir: &Path) -> Result<Option<Self>> {
        Ok(Record::load(state_dir)?.map(|record| Self {
            data_dir: record.data_dir.clone(),
            state_dir: state_dir.into(),
            record: Some(record),
        }))
    }

    pub fn state(&self) -> State {
        let is_empty = match fs::read_dir(&self.data_dir) {
            Ok(mut entries) => entries.next().is_none(),
            Err(why) => why.kind() == ErrorKind::NotFound,
        };
        let record = match &self.record {
            _ if is_empty => return State::Empty,
            None => return State::Foreign,
            Some(record) => record,
        };
        match (record.directory, record.seal) {
            (None, _) if self.unguarded_copier().is_some() => State::Partial,
            (None, _) if self.has(SIGNAL) && self.has(CONTROL) && self.last_ran_as_ours() => {
                State::Complete
            }
            (directory, _) if directory != Identity::of(&self.data_dir) => State::Foreign,
            (_, Some(seal)) if Some(seal) == Seal::of(&self.data_dir) => {
                if self.has(VERSION) {
                    State::Complete
                } else {
                    State::Partial
                }
            }
            (_, Some(seal)) if Some(seal.control) == Identity::of(&self.data_dir.join(CONTROL)) => {
                State::Promoted
            }
            (_, Some(_)) => State::Foreign,
            (_, None) if self.has(OPTIONS) => State::Foreign,
            (_, None) if !self.has_our_label() => match self.text_of(LABEL).is_empty() {
                true if !self.has(VERSION) => State::Partial,
                _ => State::Foreign,
            },
            // pg_basebackup names the manifest once all is on disk.
            (_, None) if self.has(MANIFEST) && self.has(VERSION) => State::Copied,
            (_, None) => State::Partial,
        }
    }

    /// Whether the WAL has had a tablespace made, which it can never get past.
    pub fn has_met_tablespace(why_it_died: &str) -> bool {
        why_it_died.contains("pg_tblspc/") && why_it_died.contains("Tablespace/CREATE")
    }

    pub fn is_of(&self, primary: &Primary) -> bool {
        self.record.as_ref().is_some_and(|record| record.system_id == primary.system_id)
    }

    /// The running primary that is known to have all that the copy has.
    pub fn source(&self) -> Option<Process> {
        self.record.as_ref()?.source.as_ref().filter(|it| it.is_alive()).map(|it| it.process)
    }

    /// Compares its WAL with that of a primary that has restarted. If there is no doubt, that
    /// primary is its [`source`](Self::source) from now on.
    pub fn compare(&mut self, primary: &Primary) -> Result<Option<Doubt>> {
        let doubt = wal::doubt(&self.data_dir, primary)?;
        if doubt.is_none() {
            let source = Some(Run::of(primary.server.process)?);
            self.amend(|record| record.source = source)?;
        }
        Ok(doubt)
    }

    /// Takes over what a record of format 1 describes. It may run, but is never deleted.
    pub fn adopt(&mut self) -> Result<()> {
        let is_old = self.record.as_ref().is_some_and(|record| record.directory.is_none());
        if !is_old || !matches!(self.state(), State::Complete | State::Partial) {
            return Ok(());
        }
        let (directory, seal) = (Identity::of(&self.data_dir), Seal::of(&self.data_dir));
        self.amend(|record| {
            (record.directory, record.seal, record.is_adopted) = (directory, seal, true);
            record.label = "pg_basebackup base backup".into();
        })
    }

    /// A pg_basebackup that an earlier release started.
    pub fn unguarded_copier(&self) -> Option<Process> {
        self.record.as_ref()?.copier.filter(Process::is_alive)
    }

    /// Claims an empty directory for a copy that fits, and returns the label that it must be given.
    pub fn claim(&mut self, primary: &Primary) -> Result<String> {
        let (owner, theirs) = (&primary.server.owner, &primary.server.data_dir);
        let real = |dir: &Path| dir.ancestors().find_map(|dir| dir.canonicalize().ok());
        if real(&self.data_dir).zip(real(theirs)).is_some_and(|(it, theirs)| it.starts_with(theirs))
        {
            return Err(Error::Refused("engine.data_dir is inside the primary's".into()));
        }
        let disks = Disks::of(&self.data_dir, theirs, &self.state_dir)?;
        if let Some(why) = disks.shortage(primary.size()?, primary.max_wal_size) {
            return Err(Error::Refused(why));
        }
        if !self.data_dir.exists() {
            service::create_dir(owner, &self.data_dir)?;
        }
        // A server whose files were removed under it may still write there.
        vacancy::check(&self.data_dir, None)?;
        self.as_owner(primary, "chmod 700 .")?;
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
        let label = format!("numasteer standby {}", now.as_nanos());
        self.store(Record {
            data_dir: self.data_dir.clone(),
            system_id: primary.system_id,
            directory: Identity::of(&self.data_dir),
            label: label.clone(),
            source: Some(Run::of(primary.server.process)?),
            ..Record::default()
        })?;
        Ok(label)
    }

    /// Makes a finished copy into a standby.
    pub fn seal(&mut self, primary: &Primary) -> Result<()> {
        // Replaying CREATE TABLESPACE would have it write into the primary's own files. Unable to
        // make the link, it stops instead.
        self.as_owner(
            primary,
            ": >postgresql.auto.conf && chmod 500 pg_tblspc && : >standby.signal && \
             sync postgresql.auto.conf pg_tblspc standby.signal .",
        )?;
        let seal = Seal::of(&self.data_dir);
        self.amend(|record| record.seal = seal)
    }

    /// Fails, with the reason, unless [`discard`](Self::discard) would empty the directory.
    pub fn check_disposable(&self, primary_dir: &Path, last: Option<Signature>) -> Result<()> {
        self.disposable_entries(primary_dir, last).map(drop)
    }

    /// Empties the directory. It must be called as the directory's owner.
    pub fn discard(&self, primary_dir: &Path, last: Option<Signature>) -> Result<()> {
        contents::remove(&self.data_dir, self.disposable_entries(primary_dir, last)?)
    }

    fn disposable_entries(
        &self,
        primary_dir: &Path,
        last: Option<Signature>,
    ) -> Result<Vec<Entry>> {
        let keep = |why: &str| Err(Error::Refused(why.into()));
        let record = match (self.state(), &self.record) {
            (State::Empty, _) => return Ok(Vec::new()),
            (State::Partial | State::Copied | State::Complete, Some(record)) => record,
            _ => return keep("it is not numasteer's copy, or has been promoted"),
        };
        match record.directory {
            Some(Identity { born: Some(_), .. }) if !record.is_adopted => {}
            Some(_) if !record.is_adopted => return keep("its file system keeps no birth times"),
            _ => return keep("an earlier release left no proof that it made this copy"),
        }
        if self.has(OPTIONS) && !self.last_ran_as_ours() {
            return keep("somebody else has started a server in it");
        }
        vacancy::check(&self.data_dir, last)?;
        let progress = match record.seal {
            Some(_) => Progress::Complete,
            None if !self.has_our_label() => Progress::Unlabelled,
            None if self.has(MANIFEST) => Progress::Complete,
            None => Progress::Partial(primary_dir),
        };
        let entries = contents::all_ours(&self.data_dir, progress)?;
        if progress == Progress::Complete && self.source().is_none() {
            return keep("the primary has stopped since the two were compared");
        }
        Ok(entries)
    }

    /// The server that runs in it as our standby.
    pub fn server(&self) -> Option<Postmaster> {
        let server = Postmaster::of(&self.data_dir).ok()??;
        (self.state() == State::Complete && launch::is_ours(&server)).then_some(server)
    }

    /// The limits of the primary as of the WAL that the copy has replayed.
    pub fn limits(&self, primary: &Primary) -> Limits {
        let control = launch::control_data(&primary.server, &self.data_dir);
        let value = |label| control.get(&format!("{label} setting"))?.parse().ok();
        LIMITS.iter().filter_map(|&(name, label)| Some((name, value(label)?))).collect()
    }

    fn has(&self, name: &str) -> bool {
        self.data_dir.join(name).symlink_metadata().is_ok()
    }

    fn text_of(&self, name: &str) -> String {
        read_untrusted(&self.data_dir.join(name)).map(|(text, _)| text).unwrap_or_default()
    }

    fn has_our_label(&self) -> bool {
        let line = self.record.as_ref().map(|record| format!("\nLABEL: {}\n", record.label));
        line.is_some_and(|line| self.text_of(LABEL).contains(&line))
    }

    fn last_ran_as_ours(&self) -> bool {
        self.text_of(OPTIONS).contains(&format!("\"{}=on\"", launch::STANDBY_MARK))
    }

    /// Root never writes where the database user could have put a link.
    fn as_owner(&self, primary: &Primary, script: &str) -> Result<()> {
        let script = format!("cd \"$0\" && {script}");
        let command = ["sh".as_ref(), "-c".as_ref(), OsStr::new(&script), self.data_dir.as_ref()];
        service::run_as(&primary.server.owner, &command)
    }

    fn amend(&mut self, change: impl FnOnce(&mut Record)) -> Result<()> {
        let Some(mut record) = self.record.clone() else { return Ok(()) };
        change(&mut record);
        self.store(record)
    }

    fn store(&mut self, record: Record) -> Result<()> {
        record.store(&self.state_dir)?;
        self.record = Some(record);
        Ok(())
    }
}

/// Ends the standby of the cluster with this state directory, if it has one, and its guard and slot.
/// Its files stay. A copy that has been promoted is somebody's primary now, and goes on.
pub fn retire(state_dir: &Path) -> Result<()> {
    readers::withdraw(state_dir)?;
    if let Some((guard, _)) = guard::connect(state_dir) {
        guard.signal(Signal::SIGTERM)?;
    }
    let Some(copy) = Copy::last(state_dir)? else { return Ok(()) };
    if let Some(copier) = copy.unguarded_copier() {
        // It leads a process group, with a child that streams WAL.
        let group = nix::unistd::Pid::from_raw(copier.pid.0 as i32);
        let _ended_meanwhile = nix::sys::signal::killpg(group, Signal::SIGKILL);
    }
    copy.server().map_or(Ok(()), |server| Ok(server.process.signal(Signal::SIGINT)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_of_format_1_is_adopted_and_never_licenses_a_deletion() {
        let (state, data) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let record = include_str!("../../../tests/fixtures/standby-v1.json");
        let record = record.replace("/srv/pg/reads", data.path().to_str().unwrap());
        fs::write(state.path().join("standby.json"), record).unwrap();
        let mut copy = Copy::last(state.path()).unwrap().unwrap();
        fs::create_dir(data.path().join("global")).unwrap();
        for name in [VERSION, CONTROL, SIGNAL] {
            fs::write(data.path().join(name), "").unwrap();
            assert_eq!(copy.state(), State::Foreign);
        }
        fs::write(data.path().join(OPTIONS), "postgres \"-c\" \"numasteer.standby=on\"").unwrap();
        for _ in ["as it was stored", "once adopted"] {
            assert_eq!(copy.state(), State::Complete);
            let refusal = copy.discard("/".as_ref(), None).unwrap_err().to_string();
            assert!(refusal.contains("earlier release"), "{refusal}");
            copy.adopt().unwrap();
            copy = Copy::last(state.path()).unwrap().unwrap();
        }
        fs::remove_file(data.path().join(SIGNAL)).unwrap();
        assert_eq!(copy.state(), State::Promoted);
    }
}
