//! A daemon that runs only for one command.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, bail};
use numasteer_linux::durable;
use numasteer_model::policy::EngineMode;
use numasteer_model::protocol::{EngineAction, HostState, Request, Status};
use serde_json::Value;

use super::interrupt::{Interrupt, Supervised};
use crate::live::client;

pub const IDLE_POLICY: &str = "version: 1\nplacement: {strategy: off}\n";
const START_PATIENCE: Duration = Duration::from_secs(60);

pub struct OwnDaemon {
    /// Its state directory. The place is fixed, so that its undo journal is found after a crash.
    dir: PathBuf,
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
        (DirBuilder::new().recursive(true).mode(0o755).create(&dir))
            .with_context(|| format!("{}; run as root, or give --state-dir", dir.display()))?;
        let (policy, log_file) = (dir.join("idle.yaml"), dir.join("daemon.log"));
        durable::write(&policy, policy_text.as_bytes())?;
        let log = File::create(&log_file)?;
        let mut command = numasteerd(&dir);
        command.arg("--policy").arg(policy).args(no_host.then_some("--no-host"));
        command.env_remove("NOTIFY_SOCKET").stdout(log.try_clone()?).stderr(log);

        let mut process = Supervised::spawn(&mut command)?;
        let answer = interrupt.wait_for(START_PATIENCE, || {
            if process.0.try_wait()?.is_some() {
                bail!("numasteerd did not start: {}", fs::read_to_string(&log_file)?.trim());
            }
            client::call_if_running::<Status>(&socket, &Request::Status)
        })?;
        answer.context("numasteerd does not answer")?;
        Ok(Self { dir, process })
    }

    pub fn socket(&self) -> PathBuf {
        socket_in(&self.dir)
    }

    /// Tries every step whatever became of the others, and keeps its files unless all went well.
    pub fn undo(mut self) -> anyhow::Result<()> {
        let socket = self.socket();
        let ask = |request| client::call::<Value>(&socket, &request).map(drop);
        let steps = match client::call::<Status>(&socket, &Request::Status) {
            Ok(status) => vec![
                (status.report.engine.mode == EngineMode::Launch)
                    .then(|| ask(Request::Engine { action: EngineAction::Stop })),
                (status.host.state != HostState::Unmanaged).then(|| ask(Request::Rollback)),
            ],
            Err(error) => vec![Some(Err(error))],
        };
        self.process.stop();
        let outcomes = steps.into_iter().flatten().chain([self.release()]);
        outcomes.collect::<anyhow::Result<()>>().with_context(|| {
            format!("not undone; run `numasteerctl --state-dir {} rollback`", self.dir.display())
        })?;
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
