//! The daemon's end of the standby's guard. Asking for its report is what keeps it alive.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use numasteer_linux::steering::process::Process;
use numasteer_postgres::account::Account;
use numasteer_postgres::service::{Service, Started};
use numasteer_postgres::vacancy::Signature;

use crate::standby::guard_process::{Ending, Orders, Report, Task};
use crate::standby::server::{Copy, Primary, guard};

/// A guard that is silent for this long is killed, which ends its standby too.
const SILENCE: Duration = Duration::from_secs(15);

#[derive(Clone, Debug)]
pub enum GuardState {
    Absent,
    Starting,
    Active(Report),
    Ending(Ending),
}

pub struct Guard {
    state_dir: PathBuf,
    /// Until it first answers.
    started: Option<Started>,
    process: Option<Process>,
    answered_at: Instant,
    pub duty: GuardState,
}

impl Guard {
    pub fn new(state_dir: &Path) -> Self {
        Self {
            state_dir: state_dir.into(),
            started: None,
            process: None,
            answered_at: Instant::now(),
            duty: GuardState::Absent,
        }
    }

    /// Brings `duty` up to date.
    pub fn ask(&mut self) {
        let connection = guard::connect(&self.state_dir);
        let known = self.process.filter(Process::is_alive);
        self.process = connection.as_ref().map(|(process, _)| *process).or(known);
        let report = connection.and_then(|(_, stream)| {
            let mut json = Vec::new();
            stream.take(1 << 16).read_to_end(&mut json).ok()?;
            serde_json::from_slice::<Report>(&json).ok()
        });
        match (report, self.process, &self.started) {
            (Some(report), ..) => {
                (self.answered_at, self.started) = (Instant::now(), None);
                self.duty = match (report.ending.clone(), &self.duty) {
                    (Some(ending), _) => GuardState::Ending(ending),
                    (None, GuardState::Ending(ending)) if known.is_some() => {
                        GuardState::Ending(ending.clone())
                    }
                    (None, _) if report.is_ready => GuardState::Active(report),
                    (None, _) => GuardState::Starting,
                };
            }
            (None, Some(process), _) if self.answered_at.elapsed() > SILENCE => {
                process.signal(Signal::SIGKILL).unwrap_or_else(|why| log::warn!("{why}"));
            }
            (None, Some(_), _) if matches!(self.duty, GuardState::Absent) => {
                self.duty = GuardState::Starting
            }
            (None, Some(_), _) => {}
            (None, None, Some(started)) if started.is_alive() => {}
            (None, None, Some(started)) => {
                let why = format!("its guard did not start: {}", started.last_words());
                (self.started, self.duty) = (None, GuardState::Ending(Ending::Failed(why)));
            }
            (None, None, None) => {
                (self.answered_at, self.duty) = (Instant::now(), GuardState::Absent)
            }
        }
    }

    pub fn report(&self) -> Option<&Report> {
        if let GuardState::Active(report) = &self.duty { Some(report) } else { None }
    }

    pub fn is_absent(&self) -> bool {
        matches!(self.duty, GuardState::Absent)
    }

    pub fn start(&mut self, task: Task, primary: &Primary) -> anyhow::Result<()> {
        primary.server.owner.create_dir(&guard::dir(&self.state_dir), 0o700)?;
        let mut arguments = Orders::new(task, primary).command(&self.state_dir)?;
        let service = Service {
            name: "numasteer-standby-guard".into(),
            description: "The guard of numasteer's standby".into(),
            account: Account::current()?,
            program: arguments.remove(0).into(),
            arguments,
            properties: Vec::new(),
            log_file: self.state_dir.join("engine.log"),
        };
        self.started = Some(service.start()?);
        (self.answered_at, self.duty) = (Instant::now(), GuardState::Starting);
        Ok(())
    }

    /// Has it stop the standby, unless that is promoted, and end.
    pub fn dismiss(&mut self) {
        if let Some(process) = self.process {
            process.signal(Signal::SIGTERM).unwrap_or_else(|why| log::warn!("{why}"));
            if !matches!(self.duty, GuardState::Ending(_)) {
                self.duty = GuardState::Ending(Ending::Dismissed);
            }
        }
    }

    /// Deletes the copy, or says why it is kept.
    pub fn discard(
        &self,
        copy: &Copy,
        primary: &Primary,
        last_server: Option<Signature>,
    ) -> anyhow::Result<()> {
        copy.check_disposable(&primary.server.data_dir, last_server)?;
        let orders = Orders::new(Task::Discard { last_server }, primary);
        Ok(guard::run_outside(&orders.command(&self.state_dir)?)?)
    }
}
