//! Starting a program that outlives the daemon.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};

use nix::fcntl::OFlag;
use nix::unistd::Uid;
use numasteer_linux::Context;
use numasteer_linux::steering::process::Process;
use numasteer_linux::steering::{cgroup_masks, identity};
use numasteer_model::Pid;

use crate::account::Account;
use crate::error::output_of;
use crate::{Error, Result};

const DELEGATE_ALL_BUT_CPUSET: &str = "Delegate=cpu io memory pids";

/// A transient service under systemd, and a detached process elsewhere. It is never a scope,
/// which would inherit the daemon's sandbox.
#[derive(Clone, Debug)]
pub struct Service {
    /// The unit's name without `.service`. If that is in use, a number is added.
    pub name: String,
    pub description: String,
    pub account: Account,
    pub program: PathBuf,
    pub arguments: Vec<OsString>,
    /// Unit properties such as `KillMode=mixed`; they hold only under systemd.
    pub properties: Vec<String>,
    /// Takes its output where there is no journal.
    pub log_file: PathBuf,
}

/// A service that was started; it may have died since.
#[derive(Clone, Debug)]
pub struct Started {
    /// `None` if it was gone at once.
    pub process: Option<Process>,
    log: Log,
}

#[derive(Clone, Debug)]
enum Log {
    Journal { unit: String, since_unix_time: u64 },
    File { path: PathBuf, from: u64 },
}

pub fn under_systemd() -> bool {
    Uid::effective().is_root() && Path::new("/run/systemd/system").is_dir()
}

/// Creates `dir` for the user, also where the daemon's own sandbox is read-only.
pub fn create_dir(account: &Account, dir: &Path) -> Result<()> {
    let created = account.create_dir(dir, 0o755);
    if created.is_ok() || !under_systemd() {
        return created;
    }
    let run = |user, words: &[&str]| {
        let words = words.iter().map(OsStr::new).chain(["--".as_ref(), dir.as_os_str()]);
        run_unconfined(user, &words.collect::<Vec<_>>())
    };
    // Where the user could swap the new directory for a link, the user makes it.
    run(Some(account), &["mkdir", "--mode=755"]).or_else(|_| {
        run(None, &["mkdir", "--mode=755"])?;
        run(None, &["chown", "--no-dereference", &format!("+{}:+{}", account.uid, account.gid)])
    })
}

/// Runs a command to its end as `user`, wherever that user may write.
pub fn run_as(user: &Account, command: &[&OsStr]) -> Result<()> {
    match command {
        [program, arguments @ ..] if !under_systemd() => {
            output_of(user.command(program).args(arguments)).map(drop)
        }
        _ => run_unconfined(Some(user), command),
    }
}

/// Has systemd run a command to its end, outside the daemon's sandbox; as root without a `user`.
pub(crate) fn run_unconfined(user: Option<&Account>, command: &[&OsStr]) -> Result<()> {
    let mut run = Command::new("systemd-run");
    run.args(["--quiet", "--collect", "--service-type=oneshot"]);
    run.args(user.map(|user| format!("--uid={}", user.name)));
    let ran = output_of(run.arg("--").args(command.iter().map(|word| unexpanded(word))));
    ran.map(drop).map_err(|why| {
        Error::Refused(format!("{} failed: {why}", command.join(" ".as_ref()).display()))
    })
}

impl Service {
    pub fn start(&self) -> Result<Started> {
        if !self.account.is_current() && !Uid::effective().is_root() {
            let user = &self.account.name;
            return Err(Error::Refused(format!("only root can start a program as {user}")));
        }
        if under_systemd() { self.start_unit() } else { self.start_detached() }
    }

    fn start_unit(&self) -> Result<Started> {
        /// Two clusters that start at once must not choose one name.
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let unit = self.free_unit_name()?;
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
        let (kind, properties) = fitted(&self.properties, knows_oom_policy(&unit)?);
        let mut run = Command::new("systemd-run");
        run.args(["--quiet", "--collect", "--service-type", kind, "--unit", &unit]);
        run.args(["--description", &self.description, "--uid", &self.account.name]);
        for property in properties {
            let spares_masks = property == "Delegate=yes" && cgroup_masks::cpusets_wipe_masks();
            let property = if spares_masks { DELEGATE_ALL_BUT_CPUSET } else { property };
            run.arg(format!("--property={property}"));
        }
        run.arg("--").arg(&self.program).args(self.arguments.iter().map(|text| unexpanded(text)));
        output_of(&mut run)?;
        let main = unit_property(&unit, "MainPID")?.parse().ok().filter(|&pid| pid != 0);
        Ok(Started {
            process: main.and_then(|pid| Process::find(Pid(pid)).ok()),
            log: Log::Journal { unit, since_unix_time: now.as_secs() },
        })
    }

    fn free_unit_name(&self) -> Result<String> {
        for number in 1..100 {
            let suffix = if number == 1 { String::new() } else { format!("-{number}") };
            let unit = format!("{}{suffix}.service", self.name);
            // A predecessor that has just ended takes systemd a moment to clear away.
            for _ in 0..50 {
                if unit_property(&unit, "LoadState")? == "not-found" {
                    return Ok(unit);
                }
                if unit_property(&unit, "MainPID")? != "0" {
                    break;
                }
                std::thread::sleep(std::time::Duration::from_millis(100));
            }
        }
        Err(Error::Refused(format!("every unit name from {}.service on is in use", self.name)))
    }

    fn start_detached(&self) -> Result<Started> {
        let path = &self.log_file;
        let mut options = File::options();
        options.append(true).create(true).mode(0o600).custom_flags(OFlag::O_NOFOLLOW.bits());
        let log = options.open(path).at(path)?;
        let from = log.metadata().at(path)?.len();
        let mut command = self.account.command(&self.program);
        command.args(&self.arguments).stdin(Stdio::null());
        command.stdout(log.try_clone().at(path)?).stderr(log);
        identity::detach(&mut command);
        identity::raise_limits(&mut command);
        let mut child = command.spawn().at(&self.program)?;
        let process = Process::find(Pid(child.id())).ok();
        // Unreaped, a dead server would keep its pid, and its lock file would block the next.
        std::thread::spawn(move || child.wait());
        Ok(Started { process, log: Log::File { path: path.clone(), from } })
    }
}

impl Started {
    pub fn is_alive(&self) -> bool {
        self.process.is_some_and(|process| process.is_alive())
    }

    /// The end of what it has printed, to say why it died.
    pub fn last_words(&self) -> String {
        const LINES: usize = 8;
        let text = match &self.log {
            Log::Journal { unit, since_unix_time } => {
                let _ = output_of(Command::new("journalctl").arg("--sync"));
                let mut journal = Command::new("journalctl");
                journal.args(["--quiet", "--output=cat", "--lines=12", "--unit", unit]);
                output_of(journal.arg(format!("--since=@{since_unix_time}"))).ok()
            }
            Log::File { path, from } => tail(path, *from).ok(),
        };
        let text = text.unwrap_or_default();
        let lines: Vec<&str> = text.lines().collect();
        lines[lines.len().saturating_sub(LINES)..].join(" | ")
    }
}

fn tail(path: &Path, from: u64) -> std::io::Result<String> {
    const LONGEST: u64 = 4096;
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(from.max(fs::metadata(path)?.len().saturating_sub(LONGEST))))?;
    let mut bytes = Vec::new();
    file.take(LONGEST).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// A unit that does not exist still shows every property that systemd has.
fn knows_oom_policy(unit: &str) -> Result<bool> {
    Ok(!output_of(Command::new("systemctl").args(["show", "--all", "--property=OOMPolicy", unit]))?
        .is_empty())
}

/// The service type and the properties. A systemd without `OOMPolicy`, such as RHEL 8's, would refuse
/// it, never stops a unit for one process's OOM kill anyway, and may lack the type `exec` too.
fn fitted(properties: &[String], knows_oom_policy: bool) -> (&'static str, Vec<&String>) {
    let known = properties.iter().filter(|it| knows_oom_policy || !it.starts_with("OOMPolicy="));
    (if knows_oom_policy { "exec" } else { "simple" }, known.collect())
}

fn unit_property(unit: &str, property: &str) -> Result<String> {
    output_of(Command::new("systemctl").args(["show", "--value", "--property", property, unit]))
}

/// systemd expands `$NAME` in a command line, and reads `$$` as one dollar sign.
fn unexpanded(argument: &OsStr) -> OsString {
    let doubled = |&byte: &u8| std::iter::repeat_n(byte, if byte == b'$' { 2 } else { 1 });
    OsString::from_vec(argument.as_bytes().iter().flat_map(doubled).collect())
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_old_systemd_is_given_nothing_that_it_would_refuse() {
        let properties = ["KillMode=mixed", "OOMPolicy=continue"].map(String::from);
        assert_eq!(super::fitted(&properties, false), ("simple", vec![&properties[0]]));
        assert_eq!(super::fitted(&properties, true), ("exec", properties.iter().collect()));
    }

    #[test]
    fn dollar_signs_reach_the_program() {
        assert_eq!(super::unexpanded("search_path=\"$user\"".as_ref()), "search_path=\"$$user\"");
    }
}
