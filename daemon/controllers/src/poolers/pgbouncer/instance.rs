//! One PgBouncer process.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use numasteer_linux::Context;
use numasteer_linux::steering::affinity;
use numasteer_linux::steering::process::lifeline::Lifeline;
use numasteer_linux::steering::process::{self, Process};
use numasteer_model::back_off::BackOff;
use numasteer_model::poolers::limits;
use numasteer_model::{CpuSet, NodeId, Pid};
use numasteer_postgres::account::Account;
use numasteer_postgres::service::Service;
use numasteer_postgres::{Error, Result};

use super::config::{Config, MOST_PROCESSES, ONE_OF};
use super::console::Console;
use super::files::{self, Readers};
use super::program::PgBouncer;
use super::sizing::Sizer;

const START_PATIENCE: Duration = Duration::from_secs(20);
const STOP_PATIENCE: Duration = Duration::from_secs(2);
const BACK_OFF: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));
const POLL: Duration = Duration::from_millis(20);

/// PgBouncer needs a descriptor for each client, and does not raise its own limit.
const WITH_ALL_DESCRIPTORS: &str = r#"ulimit -n "$(ulimit -Hn)"; exec "$0" "$@""#;

const UNIT_PROPERTIES: [&str; 4] = [
    "SyslogIdentifier=pgbouncer",
    "NoNewPrivileges=yes",
    // From 1.23 on, SIGTERM waits for every client to leave.
    "TimeoutStopSec=5",
    "After=network.target",
];

pub struct Instance {
    pub node: NodeId,
    /// Its place among its node's processes.
    pub index: usize,
    config_file: PathBuf,
    pub process: Option<Process>,
    lifeline: Option<Lifeline>,
    console: Option<Console>,
    /// When its console stopped answering, and its CPU time then.
    silent_since: Option<(Instant, Duration)>,
    backends: Vec<Pid>,
    sizer: Option<Sizer>,
    back_off: BackOff,
    /// The start of the time that `back_off` counts in.
    created: Instant,
    /// Whether its next start is a restart.
    pub died: bool,
    pub restarts: u32,
    /// Why it does not run, or does not run as it should.
    pub trouble: Option<String>,
}

impl Instance {
    pub fn new(dir: &Path, node: NodeId, index: usize) -> Self {
        Self {
            node,
            index,
            config_file: dir.join(format!("{}.ini", name(node, index))),
            process: None,
            lifeline: None,
            console: None,
            silent_since: None,
            backends: Vec::new(),
            sizer: None,
            back_off: BackOff::default(),
            created: Instant::now(),
            died: false,
            restarts: 0,
            trouble: None,
        }
    }

    /// The poolers that run already, known by their settings files.
    pub fn adopt_all(dir: &Path) -> Vec<Self> {
        let Ok(owner) = fs::metadata(dir.join(files::USERS)).map(|about| about.uid()) else {
            return Vec::new();
        };
        let same_dir = |other: &Path| fs::canonicalize(other).ok() == fs::canonicalize(dir).ok();
        let adopt = |pid: Pid| {
            let process = Process::find(pid).ok()?;
            let file = PathBuf::from(process::arguments(pid).ok()?.pop()?);
            let stem = file.file_stem()?.to_str()?;
            let node = NodeId(stem.strip_prefix("node")?.split('_').next()?.parse().ok()?);
            let index = (0..MOST_PROCESSES).find(|&index| name(node, index) == stem)?;
            (process::owner(pid).ok()?.as_raw() == owner && same_dir(file.parent()?))
                .then(|| Self { process: Some(process), ..Self::new(dir, node, index) })
        };
        process::eldest_named(&["pgbouncer"]).into_iter().filter_map(adopt).collect()
    }

    pub fn pid(&self) -> Option<Pid> {
        self.process.map(|process| process.pid)
    }

    /// How many processes share its port.
    pub fn one_of(&self) -> usize {
        self.written(ONE_OF).and_then(|it| it.parse().ok()).unwrap_or(1).min(MOST_PROCESSES)
    }

    /// The rest of the line that starts so in its settings file.
    fn written(&self, start: &str) -> Option<String> {
        let text = fs::read_to_string(&self.config_file).ok()?;
        text.lines().find_map(|line| line.strip_prefix(start)).map(String::from)
    }

    /// From now on it dies if this process does.
    pub fn tie(&mut self) -> Result<()> {
        self.lifeline = self.process.map(Lifeline::to).transpose()?;
        Ok(())
    }

    pub fn notice_death(&mut self) {
        let Some(process) = self.process else { return };
        let is_hung = self
            .silent_since
            .is_some_and(|(since, ran)| limits::is_hung(since.elapsed(), cpu_time(process) > ran));
        let what = match process.is_alive() {
            false => "died",
            true if is_hung => "hung",
            true => return,
        };
        log::warn!("the pooler of node {} {what}", self.node);
        self.stop();
        self.died = true;
        self.trouble = Some(format!("it {what}; another start follows"));
    }

    pub fn is_silent(&self) -> bool {
        self.silent_since.is_some()
    }

    pub fn is_due_to_start(&self) -> bool {
        self.process.is_none() && self.back_off.allows(self.created.elapsed())
    }

    /// Whether it can change to these settings while it runs.
    pub fn can_take(&self, config: &Config) -> bool {
        let fixed = format!("{}\n", config.fixed);
        fs::read_to_string(&self.config_file).is_ok_and(|old| old.starts_with(&fixed))
    }

    /// Gives it new settings. It is stopped if it cannot take them while it runs.
    pub fn configure(&mut self, config: &Config) -> Result<()> {
        let can_take = self.can_take(config);
        let text = format!("{}{}", config.fixed, config.reloadable);
        files::write(&self.config_file, text.as_bytes(), Readers::Everyone)?;
        let kept =
            self.sizer.take().filter(|it| can_take && config.room.is_some_and(|room| it.has(room)));
        self.sizer = kept.or(config.room.map(Sizer::new));
        if !can_take {
            self.stop();
            self.back_off = BackOff::default();
        }
        self.reload()
    }

    /// Changes a setting until the next [`Self::reload`], with no file written.
    pub fn set(&mut self, name: &str, value: u32) -> Result<()> {
        if self.process.is_none() {
            return Ok(());
        }
        let outcome = self.console()?.set(name, value);
        self.console.take_if(|_| outcome.is_err());
        Ok(outcome.doing(format_args!("setting the pooler's {name}"))?)
    }

    /// Sizes its pools by the load on `cpus`.
    pub fn resize_pools(&mut self, cpus: &CpuSet, is_paused: bool) {
        if let Some((sizer, console)) = self.sizer.as_mut().zip(self.console.as_mut())
            && sizer.tend(console, cpus, is_paused).is_err()
        {
            self.console = None;
        }
    }

    /// The backends that each database and role may have, unless the policy gives that.
    pub fn pool_size(&self) -> Option<u32> {
        self.process.and(self.sizer.as_ref()).map(|sizer| sizer.size)
    }

    pub fn reload(&self) -> Result<()> {
        Ok(self.process.map_or(Ok(()), |process| process.signal(Signal::SIGHUP))?)
    }

    pub fn start(&mut self, program: &PgBouncer, account: &Account) {
        // One that ran for a while is started again at once; one that keeps dying, ever later.
        if self.back_off.allows(self.created.elapsed().saturating_sub(BACK_OFF.1)) {
            self.back_off = BackOff::default();
        }
        self.trouble = self.launch(program, account).err().map(|error| error.to_string());
        self.back_off.fail(self.created.elapsed(), BACK_OFF);
        match &self.trouble {
            Some(why) => log::warn!("the pooler of node {} did not start: {why}", self.node),
            None => {
                let port = self.written("listen_port = ").unwrap_or_default();
                log::info!("started the pooler of node {} on port {port}", self.node);
                self.restarts += u32::from(std::mem::take(&mut self.died));
            }
        }
    }

    fn launch(&mut self, program: &PgBouncer, account: &Account) -> Result<()> {
        let service = Service {
            name: format!("numasteer-pooler-{}", name(self.node, self.index)),
            description: format!("PgBouncer for node {}, launched by numasteer", self.node),
            account: account.clone(),
            program: "/bin/sh".into(),
            arguments: vec![
                "-c".into(),
                WITH_ALL_DESCRIPTORS.into(),
                program.path.clone().into(),
                self.config_file.clone().into(),
            ],
            properties: UNIT_PROPERTIES.map(String::from).into(),
            log_file: self.config_file.with_extension("log"),
        };
        let started = service.start()?;
        self.process = started.process.filter(Process::is_alive);
        if let Err(error) = self.tie()
            && started.is_alive()
        {
            self.stop();
            return Err(error);
        }
        let deadline = Instant::now() + START_PATIENCE;
        while let Err(error) = self.console() {
            if !started.is_alive() || Instant::now() > deadline {
                self.stop();
                let words = started.last_words();
                return Err(if words.is_empty() { error } else { Error::Refused(words) });
            }
            std::thread::sleep(POLL);
        }
        Ok(())
    }

    fn console(&mut self) -> Result<&mut Console> {
        let pid = self.pid().ok_or_else(|| Error::Refused("it ended at once".into()))?;
        let console = match self.console.take() {
            Some(console) => console,
            None => {
                let [dir, port] = ["unix_socket_dir = ", "listen_port = "]
                    .map(|it| self.written(it).unwrap_or_default());
                let account = Account::with_uid(process::owner(pid)?)?;
                Console::open(&Path::new(&dir).join(format!(".s.PGSQL.{port}")), &account, pid)?
            }
        };
        Ok(self.console.insert(console))
    }

    /// If it does not answer, those that it had before.
    pub fn backends(&mut self) -> Vec<Pid> {
        let Some(process) = self.process else { return Vec::new() };
        let answer = self.console().and_then(|it| Ok(it.backends().doing("asking the pooler")?));
        // A socket that somebody has deleted is no reason to drop its clients.
        let has_timed_out =
            matches!(&answer, Err(Error::System(error)) if error.kind() == ErrorKind::WouldBlock);
        let since = self.silent_since.unwrap_or_else(|| (Instant::now(), cpu_time(process)));
        self.silent_since = has_timed_out.then_some(since);
        match answer {
            Ok(backends) => self.backends = backends,
            Err(_) => self.console = None,
        }
        self.backends.clone()
    }

    pub fn unpin(&self) -> Result<()> {
        Ok(self.process.filter(Process::is_alive).map_or(Ok(()), |it| affinity::clear(it.pid))?)
    }

    pub fn stop(&mut self) {
        (self.console, self.silent_since) = (None, None);
        self.backends.clear();
        let Some(process) = self.process.take().filter(Process::is_alive) else { return };
        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            if let Err(error) = process.signal(signal) {
                log::error!("the pooler of node {}: {error}", self.node);
            }
            let deadline = Instant::now() + STOP_PATIENCE;
            while process.is_alive() && Instant::now() < deadline {
                std::thread::sleep(POLL);
            }
        }
        log::info!("stopped the pooler of node {}", self.node);
    }
}

fn cpu_time(process: Process) -> Duration {
    process::cpu_times(process.pid).unwrap_or_default().ran
}

/// Of its files and its unit.
fn name(node: NodeId, index: usize) -> String {
    if index == 0 { format!("node{node}") } else { format!("node{node}_{}", index + 1) }
}
