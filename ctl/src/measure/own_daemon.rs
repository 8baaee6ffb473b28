//! A daemon that runs only for one command.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, bail};
use numasteer_linux::durable;
use numasteer_model::policy::EngineMode;
use numasteer_model::protocol::{EngineAction, Envelope, Request};
use numasteer_model::status::{HostState, Status};
use numasteer_postgres::discover::running_clusters;
use serde_json::Value;

use super::interrupt::{Interrupt, Supervised};
use super::progress::warn;
use crate::failure::BadInput;
use crate::live::client;

pub const IDLE_POLICY: &str = "version: 1\nplacement: {strategy: off}\nmemory: {huge_pages: off}\n";
const START_PATIENCE: Duration = Duration::from_secs(60);

const POLICY_FILE: &str = "idle.yaml";

pub struct OwnDaemon {
    /// Its state directory. The place is fixed, so that its undo journal is found after a crash.
    dir: PathBuf,
    /// Only a directory that this very command made is removed: anything may be in an older one.
    has_made_dir: bool,
    process: Supervised,
}

impl OwnDaemon {
    pub fn start(
        dir: PathBuf,
        policy_text: &str,
        no_host: bool,
        interrupt: &Interrupt,
    ) -> anyhow::Result<Self> {
        let socket = socket_in(&dir);
        if let Some(other) = client::call_if_running::<Status>(&socket, &Request::Status)? {
            let pid = other.daemon_pid.map(|pid| format!(" (process {pid})")).unwrap_or_default();
            bail!("another comparison's daemon{pid} runs in {}", dir.display());
        }
        let has_made_dir = make_dir(&dir)
            .with_context(|| format!("{}; run as root, or give --state-dir", dir.display()))?;
        let (policy, log_file) = (dir.join(POLICY_FILE), dir.join("daemon.log"));
        if !has_made_dir && !policy.exists() && fs::read_dir(&dir)?.next().is_some() {
            let dir = dir.display();
            bail!(BadInput(format!("{dir} has files that are not ours: give another --state-dir")));
        }
        durable::write(&policy, policy_text.as_bytes())?;
        let log = File::create(&log_file)?;
        let mut command = numasteerd(&dir);
        command.arg("--policy").arg(policy).args(no_host.then_some("--no-host"));
        command.env_remove("NOTIFY_SOCKET").stdout(log.try_clone()?).stderr(log);

        let mut daemon = Self { dir, has_made_dir, process: Supervised::spawn(&mut command)? };
        let answer = interrupt.wait_for(START_PATIENCE, || {
            if daemon.process.0.try_wait()?.is_some() {
                bail!("numasteerd did not start: {}", fs::read_to_string(&log_file)?.trim());
            }
            client::call_if_running::<Status>(&socket, &Request::Status)
        });
        match answer.and_then(|answer| answer.context("numasteerd does not answer")) {
            Ok(_) => Ok(daemon),
            Err(error) => {
                // Its first policy changes nothing, so there is nothing to undo.
                daemon.process.stop();
                daemon.remove_dir().and(Err(error))
            }
        }
    }

    pub fn socket(&self) -> PathBuf {
        socket_in(&self.dir)
    }

    /// Tries every step whatever became of the others, and keeps its files unless all went well.
    pub fn undo(mut self) -> anyhow::Result<()> {
        let socket = self.socket();
        let ask = |cluster, request| {
            let answer = client::send::<Value>(&socket, &Envelope { cluster, request })?;
            answer.map(drop).ok_or_else(|| client::not_running(&socket))
        };
        let mut steps = Vec::new();
        match client::call::<Status>(&socket, &Request::Status) {
            Ok(status) => {
                for it in
                    status.clusters.into_iter().filter(|it| it.engine.mode == EngineMode::Launch)
                {
                    steps.push(ask(Some(it.name), Request::Engine { action: EngineAction::Stop }));
                }
                if status.host.state != HostState::Unmanaged {
                    steps.push(ask(None, Request::Rollback));
                }
            }
            Err(error) => steps.push(Err(error)),
        }
        self.process.stop();
        let outcomes = steps.into_iter().chain([self.release()]);
        outcomes.collect::<anyhow::Result<()>>().with_context(|| {
            format!("not undone; run `numasteerctl --state-dir {} rollback`", self.dir.display())
        })?;
        self.remove_dir()
    }

    fn remove_dir(&self) -> anyhow::Result<()> {
        let kept_because = if !self.has_made_dir {
            Some("it was there before")
        } else if self.dir.join("journal.json").exists() {
            Some("its journal.json has changes that are still to be rolled back")
        } else if running_clusters().iter().any(|server| server.data_dir.starts_with(&self.dir)) {
            Some("a server still runs in it")
        } else {
            None
        };
        if let Some(why) = kept_because {
            warn(&format!("{} is kept, since {why}", self.dir.display()));
            return Ok(());
        }
        fs::remove_dir_all(&self.dir).with_context(|| self.dir.display().to_string())
    }

    fn release(&self) -> anyhow::Result<()> {
        let output = numasteerd(&self.dir).args(["--release", "--reset-segment"]).output()?;
        if !output.status.success() {
            bail!("freeing the backends: {}", String::from_utf8_lossy(&output.stderr).trim());
        }
        Ok(())
    }
}

/// Returns false if it exists already.
fn make_dir(dir: &Path) -> io::Result<bool> {
    DirBuilder::new().recursive(true).mode(0o755).create(dir.parent().unwrap_or(dir))?;
    match DirBuilder::new().mode(0o755).create(dir) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
        made => made.map(|()| true),
    }
}

fn socket_in(dir: &Path) -> PathBuf {
    dir.join("control.sock")
}

/// The one that came with this program, wherever the package or Cargo put it.
fn numasteerd(dir: &Path) -> Command {
    let us = std::env::current_exe().unwrap_or_default();
    let places = [us.with_file_name("numasteerd"), us.with_file_name("../sbin/numasteerd")];
    let program = places.into_iter().find(|path| path.is_file()).unwrap_or("numasteerd".into());
    let mut command = Command::new(program);
    command.arg("--state-dir").arg(dir).arg("--socket").arg(socket_in(dir));
    command
}
