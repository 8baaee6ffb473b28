//! Asking PostgreSQL about its next start, in a throwaway directory.
//!
//! `postgres -C` takes the lock of the directory that it is given, and deletes a lock file that
//! it thinks is stale. So it never gets a real one: only copies of the few files that it reads.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::fcntl::OFlag;
use numasteer_linux::Context;
use numasteer_model::Bytes;
use tempfile::TempDir;

use crate::account::Account;
use crate::error::output_of;
use crate::install::{Installation, OLDEST_MAJOR};
use crate::settings::{NextStart, Settings, argument};
use crate::{Error, Result};

/// Where scratch directories are made instead of /tmp, which the daemon's unit cannot write.
const PARENT_VARIABLE: &str = "NUMASTEER_SCRATCH_DIR";

/// The size of WAL segments, which bounds `wal_buffers`, is in the control file.
const CONTROL_FILE: &str = "global/pg_control";
const ALTER_SYSTEM_FILE: &str = "postgresql.auto.conf";

const TLS_FILES: [&str; 6] = [
    "ssl_cert_file",
    "ssl_key_file",
    "ssl_ca_file",
    "ssl_crl_file",
    "ssl_crl_dir",
    "ssl_dh_params_file",
];

pub struct Scratch {
    dir: TempDir,
    account: Account,
    installation: Installation,
    settings: Settings,
}

impl Scratch {
    /// A cluster that `initdb` makes in the directory that it is given.
    pub fn of_new_cluster(
        owner: &Account,
        installation: &Installation,
        settings: Settings,
        initdb: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Self> {
        let scratch = Self::empty(owner, installation, settings)?;
        scratch.hand_over(&[])?;
        initdb(scratch.dir.path())?;
        Ok(scratch)
    }

    /// A stand-in for the cluster in `data_dir`, started with `settings` on its command line.
    pub fn of_cluster(
        owner: &Account,
        installation: &Installation,
        mut settings: Settings,
        data_dir: &Path,
    ) -> Result<Self> {
        let usual = || data_dir.join("postgresql.conf").display().to_string();
        settings.entry("config_file".into()).or_insert_with(usual);
        let scratch = Self::empty(owner, installation, settings)?;
        let dir = scratch.dir.path();
        fs::create_dir(dir.join("global")).at(dir)?;
        fs::write(dir.join("PG_VERSION"), format!("{}\n", installation.major)).at(dir)?;
        for name in [CONTROL_FILE, ALTER_SYSTEM_FILE] {
            let source = data_dir.join(name);
            let content = match owner.acting(|| read_steadily(&source))? {
                Err(error) if error.kind() == ErrorKind::NotFound && name != CONTROL_FILE => vec![],
                read => read.at(&source)?,
            };
            fs::write(dir.join(name), content).at(dir)?;
        }
        scratch.hand_over(&["PG_VERSION", CONTROL_FILE, ALTER_SYSTEM_FILE, "global"])?;
        Ok(scratch)
    }

    fn empty(owner: &Account, installation: &Installation, settings: Settings) -> Result<Self> {
        let parent = std::env::var_os(PARENT_VARIABLE).map_or("/tmp".into(), PathBuf::from);
        let mut builder = tempfile::Builder::new();
        builder.prefix("numasteer.").permissions(PermissionsExt::from_mode(0o700));
        let us = Account::current();
        Ok(Self {
            dir: builder.tempdir_in(&parent).at(&parent)?,
            account: us.ok().filter(|us| !us.uid.is_root()).unwrap_or_else(|| owner.clone()),
            installation: installation.clone(),
            settings,
        })
    }

    /// The directory goes last: from then on its owner could plant links in it.
    fn hand_over(&self, names: &[&str]) -> Result<()> {
        let dir = self.dir.path();
        for path in names.iter().map(|name| dir.join(name)).chain([dir.into()]) {
            lchown(&path, Some(self.account.uid.as_raw()), None).at(&path)?;
        }
        Ok(())
    }

    /// Overrides the configuration from now on.
    pub fn set(&mut self, name: &str, value: &str) {
        self.settings.insert(name.into(), value.into());
    }

    pub fn ask(&self, setting: &str) -> Result<String> {
        output_of(self.server().args(["-C", setting]))
    }

    pub fn next_start(&self) -> Result<NextStart> {
        let page_size = match self.installation.major {
            14.. => self.number("huge_page_size")?,
            _ => 0,
        };
        Ok(NextStart {
            size: self.size(&[("ssl", "off")])?,
            huge_pages: self.ask("huge_pages")?,
            is_system_v: self.ask("shared_memory_type")? == "sysv",
            page_size: (page_size > 0).then_some(Bytes::kib(page_size)),
        })
    }

    /// Has the server load the certificates that it would find from `data_dir`, unless that
    /// takes a passphrase.
    pub fn check_tls(&mut self, data_dir: &Path) -> Result<()> {
        if self.ask("ssl")? != "on" || !self.ask("ssl_passphrase_command")?.is_empty() {
            return Ok(());
        }
        for name in TLS_FILES {
            let file = self.ask(name)?;
            if !file.is_empty() {
                self.set(name, &data_dir.join(file).display().to_string());
            }
        }
        self.size(&[]).map(drop)
    }

    fn size(&self, overrides: &[(&str, &str)]) -> Result<Bytes> {
        let mut server = self.server();
        server.args(overrides.iter().flat_map(|(name, value)| argument(name, value)));
        if self.installation.major < OLDEST_MAJOR {
            return size_from_log(server);
        }
        let megabytes = output_of(server.args(["-C", "shared_memory_size"]))?;
        parse_number("shared_memory_size", &megabytes).map(Bytes::mib)
    }

    fn number(&self, setting: &str) -> Result<u64> {
        parse_number(setting, &self.ask(setting)?)
    }

    fn server(&self) -> Command {
        let mut command = self.account.command(self.installation.program("postgres"));
        command.arg("-D").arg(self.dir.path());
        let settings = self.settings.iter().filter(|(name, _)| !is_data_directory(name));
        command.args(settings.flat_map(|(name, value)| argument(name, value)));
        // Last, and on the command line, so that no file can name the real directory instead.
        let mut here = OsString::from("data_directory=");
        here.push(self.dir.path());
        command.arg("-c").arg(here);
        command
    }
}

fn is_data_directory(setting: &str) -> bool {
    setting.replace('-', "_").eq_ignore_ascii_case("data_directory")
}

fn parse_number(setting: &str, text: &str) -> Result<u64> {
    text.parse().map_err(|_| Error::Refused(format!("PostgreSQL gave {text:?} as its {setting}")))
}

/// Before version 15 the size is only logged, just before the segment is made. The server is
/// given a kind of segment that it then refuses to make, and no socket to go on with.
fn size_from_log(mut server: Command) -> Result<Bytes> {
    let dead_end = [
        ("log_min_messages", "debug3"),
        ("log_destination", "stderr"),
        ("huge_pages", "on"),
        ("shared_memory_type", "sysv"),
        ("listen_addresses", ""),
        ("unix_socket_directories", ""),
    ];
    server.args(dead_end.iter().flat_map(|(name, value)| argument(name, value)));
    let output = server.stdin(Stdio::null()).output().at(server.get_program())?;
    let log = String::from_utf8_lossy(&output.stderr);
    let size = log.split_once("IpcMemoryCreate(size=").and_then(|(_, rest)| rest.split_once(')'));
    let Some((bytes, _)) = size else {
        let fatal = log.lines().find(|line| line.contains("FATAL")).or(log.lines().last());
        return Err(Error::Refused(format!("PostgreSQL gave no size: {}", fatal.unwrap_or(""))));
    };
    parse_number("segment size", bytes).map(Bytes)
}

/// A running server rewrites its control file in place, so one read may be torn.
fn read_steadily(path: &Path) -> std::io::Result<Vec<u8>> {
    const LONGEST: u64 = 16 << 20;
    let read = || {
        let flags = OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
        let file = File::options().read(true).custom_flags(flags.bits()).open(path)?;
        if !file.metadata().map(|about| about.is_file() && about.len() <= LONGEST)? {
            return Err(std::io::Error::other("not a plain file of at most 16 MB"));
        }
        let mut content = Vec::new();
        file.take(LONGEST).read_to_end(&mut content).map(|_| content)
    };
    let mut content = read()?;
    for _ in 0..10 {
        if std::mem::replace(&mut content, read()?) == content {
            break;
        }
    }
    Ok(content)
}
