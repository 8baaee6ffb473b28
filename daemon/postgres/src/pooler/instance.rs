//! One PgBouncer process.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use numasteer_linux::Context;
use numasteer_linux::steering::affinity;
use numasteer_linux::steering::process::{self, Process};
use numasteer_model::back_off::BackOff;
use numasteer_model::{CpuSet, NodeId, Pid};

use super::config::{Config, MOST_PROCESSES, ONE_OF};
use super::console::Console;
use super::files::{self, Readers};
use super::program::PgBouncer;
use super::sizing::{self, Sizer};
use crate::account::Account;
use crate::service::Service;
use crate::{Error, Result};

const START_PATIENCE: Duration = Duration::from_secs(20);
const STOP_PATIENCE: Duration = Duration::from_secs(2);
const BACK_OFF: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));
const GLANCE: Duration = Duration::from_millis(20);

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
    process: Option<Process>,
    console: Option<Console>,
    backends: Vec<Pid>,
    sizer: Option<Sizer>,
    back_off: BackOff,
    /// The start of the time that `back_off` counts in.
    created: Instant,
    died: bool,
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
            console: None,
            backends: Vec::new(),
            sizer: None,
            back_off: BackOff::default(),
            created: Instant::now(),
            died: false,
            restarts: 0,
            trouble: None,
        }
    }

    /// The poolers that an earlier daemon left running, known by their settings files.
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

    pub fn notice_death(&mut self) {
        if self.process.take_if(|process| !process.is_alive()).is_some() {
            log::warn!("the pooler of node {} died", self.node);
            (self.console, self.died) = (None, true);
            self.trouble = Some("it died; another start follows".into());
        }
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

    /// Follows the knee of the load on `cpus`, or without them goes back to its file's size.
    /// Returns the server connections that each database may have, unless the policy gives that.
    pub fn size_for(&mut self, cpus: Option<&CpuSet>) -> Option<u32> {
        self.console().ok()?;
        let (sizer, console) = self.sizer.as_mut().zip(self.console.as_mut())?;
        let outcome = match cpus {
            Some(cpus) => sizer.tend(console, cpus),
            None => sizer.reset(console),
        };
        self.console.take_if(|_| outcome.is_err());
        outcome.ok().map(|()| sizer.size)
    }

    /// For a process that some daemon may have given more than its file does.
    pub fn restore_size(&mut self) -> Result<()> {
        let size = self.written("max_db_connections = ").and_then(|it| it.parse().ok());
        let Some(size) = size.filter(|size| *size > 0 && self.process.is_some()) else {
            return Ok(());
        };
        Ok(sizing::set_size(self.console()?, size).doing("setting the pooler's size")?)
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
        self.process = started.process;
        let deadline = Instant::now() + START_PATIENCE;
        while let Err(error) = self.console() {
            if !started.is_alive() || Instant::now() > deadline {
                self.stop();
                let words = started.last_words();
                return Err(if words.is_empty() { error } else { Error::Refused(words) });
            }
            std::thread::sleep(GLANCE);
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
        match self.console().ok().and_then(|console| console.backends().ok()) {
            Some(backends) => self.backends = backends,
            None if self.process.is_none() => self.backends.clear(),
            None => self.console = None,
        }
        self.backends.clone()
    }

    /// Holds it on `cpus`, or frees it.
    pub fn pin(&self, cpus: Option<&CpuSet>) -> Result<()> {
        let Some(Process { pid, .. }) = self.process.filter(Process::is_alive) else {
            return Ok(());
        };
        match cpus {
            Some(cpus) if affinity::get(pid)? == *cpus => Ok(()),
            Some(cpus) => Ok(affinity::set(pid, cpus)?),
            None => Ok(affinity::clear(pid)?),
        }
    }

    pub fn stop(&mut self) {
        self.console = None;
        let Some(process) = self.process.take().filter(Process::is_alive) else { return };
        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            if let Err(error) = process.signal(signal) {
                log::error!("the pooler of node {}: {error}", self.node);
            }
            let deadline = Instant::now() + STOP_PATIENCE;
            while process.is_alive() && Instant::now() < deadline {
                std::thread::sleep(GLANCE);
            }
        }
        log::info!("stopped the pooler of node {}", self.node);
    }
}

/// Of its files and its unit.
fn name(node: NodeId, index: usize) -> String {
    if index == 0 { format!("node{node}") } else { format!("node{node}_{}", index + 1) }
}
