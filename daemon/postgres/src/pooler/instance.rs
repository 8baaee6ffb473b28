//! One node's PgBouncer process.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use numasteer_linux::steering::affinity;
use numasteer_linux::steering::process::{self, Process};
use numasteer_model::{CpuSet, NodeId, Pid};

use super::config::Config;
use super::console::Console;
use super::files::{self, Readers};
use super::program::PgBouncer;
use crate::service::Service;
use crate::sql::Endpoint;
use crate::{Error, Result};

const START_PATIENCE: Duration = Duration::from_secs(20);
const STOP_PATIENCE: Duration = Duration::from_secs(2);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(30);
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
    node: NodeId,
    config_file: PathBuf,
    process: Option<Process>,
    console: Option<Console>,
    back_off: Duration,
    not_before: Instant,
    died: bool,
    pub restarts: u32,
    /// Why it does not run, or does not run as it should.
    pub trouble: Option<String>,
}

impl Instance {
    pub fn new(dir: &Path, node: NodeId) -> Self {
        Self {
            node,
            config_file: dir.join(format!("node{node}.ini")),
            process: None,
            console: None,
            back_off: Duration::ZERO,
            not_before: Instant::now(),
            died: false,
            restarts: 0,
            trouble: None,
        }
    }

    /// The poolers that an earlier daemon left running, known by their settings files.
    pub fn adopt_all(dir: &Path) -> BTreeMap<NodeId, Self> {
        let Ok(owner) = fs::metadata(dir.join(files::USERS)).map(|about| about.uid()) else {
            return BTreeMap::new();
        };
        let same_dir = |other: &Path| fs::canonicalize(other).ok() == fs::canonicalize(dir).ok();
        let adopt = |pid: Pid| {
            let process = Process::find(pid).ok()?;
            let file = PathBuf::from(process::arguments(pid).ok()?.pop()?);
            let node = NodeId(file.file_stem()?.to_str()?.strip_prefix("node")?.parse().ok()?);
            (process::owner(pid).ok()?.as_raw() == owner && same_dir(file.parent()?))
                .then(|| (node, Self { process: Some(process), ..Self::new(dir, node) }))
        };
        process::eldest_named(&["pgbouncer"]).into_iter().filter_map(adopt).collect()
    }

    pub fn pid(&self) -> Option<Pid> {
        self.process.map(|process| process.pid)
    }

    pub fn notice_death(&mut self) {
        if self.process.take_if(|process| !process.is_alive()).is_some() {
            log::warn!("the pooler of node {} died", self.node);
            (self.console, self.died) = (None, true);
            self.trouble = Some("it died; another start follows".into());
        }
    }

    pub fn is_due_to_start(&self) -> bool {
        self.process.is_none() && Instant::now() >= self.not_before
    }

    /// Gives it new settings. It is stopped if it cannot take them while it runs.
    pub fn configure(&mut self, config: &Config) -> Result<()> {
        let fixed = format!("{}\n", config.fixed);
        if !fs::read_to_string(&self.config_file).is_ok_and(|old| old.starts_with(&fixed)) {
            self.stop();
            self.not_before = Instant::now();
        }
        let text = format!("{}{}", config.fixed, config.reloadable);
        files::write(&self.config_file, &text, Readers::Everyone)?;
        self.reload()
    }

    pub fn reload(&self) -> Result<()> {
        Ok(self.process.map_or(Ok(()), |process| process.signal(Signal::SIGHUP))?)
    }

    /// `own` is the pooler's own socket and account.
    pub fn start(&mut self, program: &PgBouncer, own: &Endpoint) {
        // One that ran for a while is started again at once; one that keeps dying, ever later.
        let was_steady = self.not_before.elapsed() > LONGEST_BACK_OFF;
        let doubled = if was_steady { Duration::ZERO } else { self.back_off * 2 };
        self.back_off = doubled.clamp(Duration::from_secs(1), LONGEST_BACK_OFF);
        self.trouble = self.launch(program, own).err().map(|error| error.to_string());
        self.not_before = Instant::now() + self.back_off;
        match &self.trouble {
            Some(why) => log::warn!("the pooler of node {} did not start: {why}", self.node),
            None => {
                log::info!("started the pooler of node {} on port {}", self.node, own.port);
                self.restarts += u32::from(std::mem::take(&mut self.died));
            }
        }
    }

    fn launch(&mut self, program: &PgBouncer, own: &Endpoint) -> Result<()> {
        let service = Service {
            name: format!("numasteer-pooler-node{}", self.node),
            description: format!("PgBouncer for node {}, launched by numasteer", self.node),
            account: own.account.clone(),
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
        while let Err(error) = self.console(own) {
            if !started.is_alive() || Instant::now() > deadline {
                self.stop();
                let words = started.last_words();
                return Err(if words.is_empty() { error } else { Error::Refused(words) });
            }
            std::thread::sleep(GLANCE);
        }
        Ok(())
    }

    fn console(&mut self, own: &Endpoint) -> Result<&mut Console> {
        let pid = self.pid().ok_or_else(|| Error::Refused("it ended at once".into()))?;
        let socket = own.socket_dir.join(format!(".s.PGSQL.{}", own.port));
        let open = || Console::open(&socket, &own.account, pid);
        let console = self.console.take().map_or_else(open, Ok)?;
        Ok(self.console.insert(console))
    }

    /// `None` if it does not answer.
    pub fn backends(&mut self, own: &Endpoint) -> Option<Vec<Pid>> {
        let backends = self.console(own).ok()?.backends().ok();
        self.console.take_if(|_| backends.is_none());
        backends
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
