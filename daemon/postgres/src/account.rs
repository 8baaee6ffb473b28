//! The system user that PostgreSQL and its programs run as.

use std::ffi::{CString, OsStr};
use std::fs::{self, DirBuilder};
use std::io::Read;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::unistd::{Gid, Uid, User, getgrouplist};
use numasteer_linux::Context;
use numasteer_linux::steering::{container, identity};
use numasteer_model::Pid;
use numasteer_model::policy::EnginePolicy;

use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq)]
pub struct Account {
    pub name: String,
    pub uid: Uid,
    pub gid: Gid,
    pub home: PathBuf,
}

impl From<User> for Account {
    fn from(user: User) -> Self {
        Self { name: user.name, uid: user.uid, gid: user.gid, home: user.dir }
    }
}

impl Account {
    pub fn current() -> Result<Self> {
        Self::with_uid(Uid::effective())
    }

    pub fn named(name: &str) -> Result<Self> {
        let user = User::from_name(name).doing(format_args!("looking up user {name:?}"))?;
        user.map(Self::from).ok_or_else(|| Error::Refused(format!("there is no user {name:?}")))
    }

    pub fn with_uid(uid: Uid) -> Result<Self> {
        let user = User::from_uid(uid).doing(format_args!("looking up user {uid}"))?;
        user.map(Self::from).ok_or_else(|| Error::Refused(format!("no user has the id {uid}")))
    }

    /// The user of a process. In a container its name is the container's, and this host may have
    /// another user with that id, or none.
    pub(crate) fn of_process(pid: Pid, uid: Uid) -> Result<Self> {
        let on_host = Self::with_uid(uid);
        if on_host.is_ok() && container::shares_our_root(pid) {
            return on_host;
        }
        let mut users = Vec::new();
        if let Ok(file) = container::open_file(pid, Path::new("/etc/passwd")) {
            let _ = file.take(1 << 20).read_to_end(&mut users);
        }
        let unnamed = Self::unnamed(uid, container::names(pid)?.group);
        let entry = container::own_uid(pid, uid)
            .and_then(|own| entry_in(&String::from_utf8_lossy(&users), own));
        let (name, home) = entry.unwrap_or((unnamed.name, unnamed.home));
        Ok(Self { name, home, ..unnamed })
    }

    /// A user with no entry of its own. Images call theirs `postgres`, and so its role.
    pub fn unnamed(uid: Uid, gid: Gid) -> Self {
        Self { name: "postgres".into(), uid, gid, home: "/".into() }
    }

    /// `engine.user`, or the cluster's owner, or ourselves; for root, `postgres`.
    pub fn for_engine(engine: &EnginePolicy) -> Result<Self> {
        let us = Uid::effective();
        let account = match (&engine.user, &engine.data_dir) {
            (Some(name), _) => Self::named(name)?,
            (None, Some(dir)) => Self::with_uid(Uid::from_raw(fs::metadata(dir).at(dir)?.uid()))?,
            (None, None) if us.is_root() => Self::named("postgres")?,
            (None, None) => Self::current()?,
        };
        if account.uid.is_root() {
            return Err(Error::Refused("PostgreSQL does not run as root: set engine.user".into()));
        }
        Ok(account)
    }

    pub fn is_current(&self) -> bool {
        self.uid == Uid::effective()
    }

    /// A command that runs as this user, in `/`, with none of our environment but the locale.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let kept = |name: &OsStr| {
            name.to_str().is_some_and(|name| {
                matches!(name, "PATH" | "LANG" | "TZ") || name.starts_with("LC_")
            })
        };
        let mut command = Command::new(program);
        command
            .current_dir("/")
            .env_clear()
            .envs(std::env::vars_os().filter(|(name, _)| kept(name)));
        command.env("HOME", &self.home).env("USER", &self.name).env("LOGNAME", &self.name);
        if !self.is_current() {
            identity::run_as(&mut command, self.uid, self.gid, self.groups());
        }
        command
    }

    /// Runs `work` with no more rights than this user has. Without root it runs as ourselves.
    pub fn acting<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Result<T> {
        if self.is_current() || !Uid::effective().is_root() {
            return Ok(work());
        }
        Ok(identity::on_thread_as(self.uid, self.gid, work)?)
    }

    /// Creates `dir` for this user. One that exists is left exactly as it is.
    pub fn create_dir(&self, dir: &Path, mode: u32) -> Result<()> {
        if fs::symlink_metadata(dir).is_ok() {
            return Ok(());
        }
        // Where the user could swap the new directory for a link, the user makes it.
        let create = || {
            DirBuilder::new().mode(mode).create(dir)?;
            fs::set_permissions(dir, fs::Permissions::from_mode(mode))
        };
        if self.acting(create)?.is_err() {
            create().at(dir)?;
            lchown(dir, Some(self.uid.as_raw()), Some(self.gid.as_raw())).at(dir)?;
        }
        Ok(())
    }

    /// A container's user does not get the groups of its namesake on this host.
    fn groups(&self) -> Vec<Gid> {
        let is_on_host = Self::named(&self.name).is_ok_and(|namesake| namesake.uid == self.uid);
        let name = CString::new(&*self.name).ok().filter(|_| is_on_host);
        name.and_then(|name| getgrouplist(&name, self.gid).ok()).unwrap_or_else(|| vec![self.gid])
    }
}

/// The user's name and home.
fn entry_in(passwd: &str, uid: Uid) -> Option<(String, PathBuf)> {
    passwd.lines().find_map(|line| {
        let [name, _, id, _, _, home, ..] = line.split(':').collect::<Vec<_>>()[..] else {
            return None;
        };
        (id.parse() == Ok(uid.as_raw())).then(|| (name.into(), home.into()))
    })
}
