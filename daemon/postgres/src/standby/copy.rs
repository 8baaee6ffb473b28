//! The standby's data directory: making it, and knowing when it is ours to throw away.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sys::signal::{Signal, killpg};
use nix::sys::statvfs::statvfs;
use numasteer_linux::steering::process::Process;
use numasteer_linux::{Context, durable};
use numasteer_model::Bytes;
use serde::{Deserialize, Serialize};

use super::config::{LIMITS, Limits};
use super::{Primary, readers};
use crate::discover::Postmaster;
use crate::service::{self, Service, Started};
use crate::{Error, Result, launch, vacancy};

const RECORD: &str = "standby.json";
const RECORD_VERSION: u32 = 1;
/// What is left free on a file system that the primary does not use.
const RESERVE: Bytes = Bytes::mib(16);

/// Written before the first byte of a copy, and only for a directory that was empty.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Record {
    data_dir: PathBuf,
    system_id: i64,
    copier: Option<Process>,
}

pub struct Copy {
    pub data_dir: PathBuf,
    state_dir: PathBuf,
    record: Option<Record>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Empty,
    Copying,
    /// A copy of ours that broke off.
    Partial,
    Whole,
    /// We did not make it, or it has been promoted since.
    Foreign,
}

impl Copy {
    pub fn open(data_dir: &Path, state_dir: &Path) -> Result<Self> {
        let record = recorded(state_dir)?.filter(|record| record.data_dir == data_dir);
        Ok(Self { data_dir: data_dir.into(), state_dir: state_dir.into(), record })
    }

    /// The copy that this cluster has had, wherever the policy would put one now.
    pub fn last(state_dir: &Path) -> Result<Option<Self>> {
        recorded(state_dir)?.map(|record| Self::open(&record.data_dir, state_dir)).transpose()
    }

    /// pg_basebackup writes the label first, the control file last of the data, and the manifest
    /// once all is on disk. A server that starts there renames the label.
    pub fn state(&self) -> State {
        let has = |name: &str| self.data_dir.join(name).symlink_metadata().is_ok();
        let is_empty = match fs::read_dir(&self.data_dir) {
            Ok(mut entries) => entries.next().is_none(),
            Err(why) => why.kind() == std::io::ErrorKind::NotFound,
        };
        match &self.record {
            Some(Record { copier: Some(copier), .. }) if copier.is_alive() => State::Copying,
            _ if is_empty => State::Empty,
            None => State::Foreign,
            _ if has("global/pg_control") && has("standby.signal") => State::Whole,
            _ if has("backup_label") && has("backup_manifest") => State::Whole,
            _ if has("backup_label") || !has("global/pg_control") => State::Partial,
            _ => State::Foreign,
        }
    }

    /// Whether the WAL has had a tablespace made, which it can never get past.
    pub fn has_met_tablespace(why_it_died: &str) -> bool {
        why_it_died.contains("pg_tblspc/") && why_it_died.contains("Tablespace/CREATE")
    }

    pub fn is_of(&self, primary: &Primary) -> bool {
        self.record.as_ref().is_some_and(|record| record.system_id == primary.system_id)
    }

    /// Fails unless `more` can be written, and the primary still has room for its WAL then.
    pub fn check_room(&self, primary: &Primary, more: Bytes) -> Result<()> {
        let dir = self.data_dir.ancestors().find(|dir| dir.exists()).unwrap_or(&self.data_dir);
        let device = |dir: &Path| fs::metadata(dir).ok().map(|about| about.dev());
        let theirs = &primary.server.data_dir;
        let is_shared = [theirs, &theirs.join("pg_wal")].iter().any(|it| device(it) == device(dir));
        let reserve = if is_shared { primary.max_wal_size } else { RESERVE };
        let about = statvfs(dir).at(dir)?;
        let free = Bytes(about.blocks_available().saturating_mul(about.fragment_size()));
        if free >= more + reserve {
            return Ok(());
        }
        let whose = if is_shared { ", the primary's max_wal_size," } else { "" };
        let copy = (more > Bytes::ZERO).then(|| format!(" a copy takes {},", more.human()));
        let (dir, free, reserve) = (dir.display(), free.human(), reserve.human());
        Err(Error::Refused(format!(
            "not enough space: {dir} has {free} free,{} and {reserve}{whose} must stay so",
            copy.unwrap_or_default()
        )))
    }

    /// Starts pg_basebackup on an empty directory. It outlives the daemon.
    pub fn begin(&mut self, primary: &Primary) -> Result<Started> {
        let (owner, theirs) = (&primary.server.owner, &primary.server.data_dir);
        let real = |dir: &Path| dir.ancestors().find_map(|dir| dir.canonicalize().ok());
        if real(&self.data_dir).zip(real(theirs)).is_some_and(|(it, theirs)| it.starts_with(theirs))
        {
            return Err(Error::Refused("engine.data_dir is inside the primary's".into()));
        }
        self.check_room(primary, primary.size()?)?;
        if !self.data_dir.exists() {
            service::create_dir(owner, &self.data_dir)?;
        }
        self.as_owner(primary, &["chmod", "700", "--"], &[""])?;
        let data_dir = self.data_dir.clone();
        let mut record = Record { data_dir, system_id: primary.system_id, copier: None };
        self.store(record.clone())?;
        let options = ["--wal-method=stream", "--checkpoint=fast", "--no-password", "--dbname"];
        let copier = Service {
            name: "numasteer-copy".into(),
            description: "A copy of PostgreSQL for numasteer's standby".into(),
            account: owner.clone(),
            program: primary.server.bin_dir.join("pg_basebackup"),
            arguments: (options.map(Into::into).into_iter())
                .chain([
                    primary.source(&[]).into(),
                    "--pgdata".into(),
                    self.data_dir.clone().into(),
                ])
                .collect(),
            properties: vec!["IOSchedulingPriority=7".into(), "Nice=10".into()],
            log_file: self.state_dir.join("engine.log"),
        };
        let started = copier.start()?;
        record.copier = started.process;
        self.store(record).inspect_err(|_| started.process.iter().for_each(kill_group))?;
        Ok(started)
    }

    pub fn stop_copying(&self) {
        self.record.iter().flat_map(|record| &record.copier).for_each(kill_group);
    }

    /// Makes a whole copy fit to start. It may be done again.
    pub fn finish(&self, primary: &Primary) -> Result<()> {
        self.as_owner(primary, &["truncate", "--size=0", "--"], &["postgresql.auto.conf"])?;
        // Replaying CREATE TABLESPACE would have it write into the primary's own files. Unable to
        // make the link, it stops instead.
        self.as_owner(primary, &["chmod", "500", "--"], &["pg_tblspc"])?;
        self.as_owner(primary, &["touch", "--"], &["standby.signal"])
    }

    /// Empties the directory, if it holds a copy of ours that nothing is using.
    pub fn discard(
        &self,
        primary: &Primary,
        last_server: Option<vacancy::Signature>,
    ) -> Result<()> {
        if !matches!(self.state(), State::Partial | State::Whole) {
            return Ok(());
        }
        vacancy::check(&self.data_dir, last_server)?;
        // From here on it is partial, however far the rest gets.
        self.as_owner(primary, &["rm", "-f", "--"], &["backup_manifest", "global/pg_control"])?;
        let dir = self.data_dir.join("").into_os_string();
        let rest = ["-xdev", "-mindepth", "1", "-delete"].map(OsStr::new);
        service::run_as(&primary.server.owner, &[&["find".as_ref(), &*dir][..], &rest].concat())
    }

    /// The limits of the primary as of the WAL that the copy has replayed.
    pub fn limits(&self, primary: &Primary) -> Limits {
        let control = launch::control_data(&primary.server, &self.data_dir);
        let value = |label| control.get(&format!("{label} setting"))?.parse().ok();
        LIMITS.iter().filter_map(|&(name, label)| Some((name, value(label)?))).collect()
    }

    /// Root never writes where the database user could have put a link.
    fn as_owner(&self, primary: &Primary, words: &[&str], files: &[&str]) -> Result<()> {
        let files: Vec<PathBuf> = files.iter().map(|name| self.data_dir.join(name)).collect();
        let command = words.iter().map(OsStr::new).chain(files.iter().map(|it| it.as_os_str()));
        service::run_as(&primary.server.owner, &command.collect::<Vec<_>>())
    }

    fn store(&mut self, record: Record) -> Result<()> {
        durable::store(&self.state_dir.join(RECORD), RECORD_VERSION, &record)?;
        self.record = Some(record);
        Ok(())
    }
}

/// Ends the standby of the cluster with this state directory, if it has one, and so its slot.
/// Its files stay. A copy that has been promoted is somebody's primary now, and goes on.
pub fn retire(state_dir: &Path) -> Result<()> {
    readers::withdraw(state_dir)?;
    let Some(copy) = Copy::last(state_dir)? else { return Ok(()) };
    copy.stop_copying();
    match Postmaster::of(&copy.data_dir)? {
        Some(server) if copy.state() == State::Whole && launch::is_ours(&server) => {
            Ok(server.process.signal(Signal::SIGINT)?)
        }
        _ => Ok(()),
    }
}

fn recorded(state_dir: &Path) -> Result<Option<Record>> {
    Ok(durable::load(&state_dir.join(RECORD), RECORD_VERSION)?)
}

/// pg_basebackup has a child that streams WAL, and leads a session of its own.
fn kill_group(leader: &Process) {
    if leader.is_alive() {
        let _ended_meanwhile =
            killpg(nix::unistd::Pid::from_raw(leader.pid.0 as i32), Signal::SIGKILL);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn state_with(is_recorded: bool, files: &[&str]) -> State {
        let dir = tempfile::tempdir().unwrap();
        for file in files.iter().map(|name| dir.path().join(name)) {
            fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(&file, "")).unwrap();
        }
        let data_dir = dir.path().to_owned();
        let record = Record { data_dir: data_dir.clone(), system_id: 1, copier: None };
        Copy { data_dir, state_dir: PathBuf::new(), record: is_recorded.then_some(record) }.state()
    }

    #[test]
    fn only_a_copy_of_ours_that_was_never_promoted_may_be_thrown_away() {
        const CONTROL: &str = "global/pg_control";
        assert_eq!(state_with(false, &[]), State::Empty);
        assert_eq!(state_with(false, &[CONTROL, "standby.signal"]), State::Foreign);
        assert_eq!(state_with(true, &[CONTROL, "backup_manifest"]), State::Foreign);
        assert_eq!(state_with(true, &[CONTROL, "backup_label"]), State::Partial);
        assert_eq!(state_with(true, &["standby.signal", "base/1/1"]), State::Partial);
        assert_eq!(state_with(true, &[CONTROL, "backup_label", "backup_manifest"]), State::Whole);
        assert_eq!(state_with(true, &[CONTROL, "standby.signal"]), State::Whole);
    }
}
