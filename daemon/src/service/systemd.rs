//! Readiness, the status line and the watchdog. Outside systemd none of it does anything.

use std::time::Duration;

use numasteer_model::status::{EngineState, HostState, Status};
use sd_notify::NotifyState;

pub struct Notifier {
    watchdog: Option<Duration>,
    line: String,
}

impl Notifier {
    pub fn ready() -> Self {
        send(NotifyState::Ready);
        Self { watchdog: sd_notify::watchdog_enabled(), line: String::new() }
    }

    /// The watchdog is fed only while no controller is stuck. One that is would hold backends
    /// in pools that nobody widens, and being killed frees them.
    pub fn report(&mut self, status: &Status, silence: Duration) {
        if self.watchdog.is_some_and(|limit| silence < limit / 2) {
            send(NotifyState::Watchdog);
        }
        let line = status_line(status);
        if line != self.line {
            send(NotifyState::Status(&line));
            self.line = line;
        }
    }

    pub fn stopping(&self) {
        send(NotifyState::Stopping);
    }
}

fn send(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        log::debug!("cannot notify systemd: {error}");
    }
}

/// Holds no text of a user's, which could add a line to the notification.
fn status_line(status: &Status) -> String {
    let Status { has_clusters, clusters, .. } = status;
    let first = status.first();
    let running = clusters.iter().filter(|it| it.engine.state == EngineState::Running);
    let engine = match first.engine.state {
        _ if *has_clusters => format!("{} of {} clusters running", running.count(), clusters.len()),
        EngineState::None => "no engine".into(),
        state => format!("engine {state:?}").to_lowercase(),
    };
    let remote = first
        .remote_share
        .filter(|_| clusters.len() < 2)
        .map(|share| format!("{:.0}% remote", share * 100.0));
    let flags = [
        (status.first().paused || clusters.iter().any(|it| it.paused), "paused"),
        (status.host.state == HostState::Failed, "host settings not applied"),
        (status.host.state == HostState::RolledBack, "host rolled back"),
        (!status.host.drift.is_empty(), "host settings drifted"),
        (status.last_reload_error.is_some(), "policy files refused"),
        (clusters.iter().any(|it| !it.engine.pending_restart.is_empty()), "engine restart pending"),
    ];
    let raised = flags.into_iter().filter(|(is_raised, _)| *is_raised).map(|(_, text)| text.into());
    [engine].into_iter().chain(remote).chain(raised).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_status_line_gives_a_share_only_when_there_is_one() {
        let mut status = Status::default();
        status.first_mut().paused = true;
        status.first_mut().engine.state = EngineState::Running;
        assert_eq!(status_line(&status), "engine running, paused");
        status.first_mut().remote_share = Some(0.031);
        assert_eq!(status_line(&status), "engine running, 3% remote, paused");
    }
}
