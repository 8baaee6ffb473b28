//! What `apply` does to a running daemon besides tuning the host: it replaces its whole policy.

use numasteer_linux::tuning::policy_files::{Loader, Writers};
use numasteer_model::policy::ClusterPolicy;
use numasteer_model::protocol::Request;
use numasteer_model::status::Status;

use super::session::Session;
use crate::live::client;

/// What the operator should know before `source` replaces the daemon's policy. Nothing if no
/// daemon runs.
pub fn consequences(session: &Session, source: &str) -> Vec<String> {
    if !session.root.is_live() {
        return Vec::new();
    }
    match client::call_if_running(&session.options.socket, &Request::Status) {
        Ok(Some(status)) => beside(&status, session, source),
        Ok(None) => Vec::new(),
        Err(why) => vec![format!("what this drops from the daemon's policy is unknown: {why:#}")],
    }
}

fn beside(status: &Status, session: &Session, source: &str) -> Vec<String> {
    let load = |source| {
        let mut loader = Loader::new(status.overrides.clone(), Writers::Anyone);
        loader.load(source, &session.root).map(|it| it.policy)
    };
    // A pipe cannot be read twice, and the daemon takes none.
    if std::fs::metadata(source).is_ok_and(|file| !file.is_file() && !file.is_dir()) {
        return Vec::new();
    }
    let next = match load(source) {
        Ok(next) => next,
        Err(why) => return vec![format!("the daemon would refuse it: {why}")],
    };
    // The files may have changed since the daemon read them; of its engine it speaks itself.
    let (mut running, unread) = match load(&status.policy_source) {
        Ok(running) => (running, None),
        Err(_) => (ClusterPolicy::default().into(), Some(&status.policy_source)),
    };
    if !running.has_clusters {
        running.defaults.engine.mode = status.first().engine.mode;
        running = running.defaults.into();
    }
    let mut notes: Vec<String> =
        next.drops_from(&running).iter().map(|loss| format!("{source} {loss}")).collect();
    notes.extend(unread.map(|old| format!("{old} cannot be loaded now, so more may be dropped")));
    if !status.overrides.is_empty() {
        let keys: Vec<&str> = status.overrides.keys().map(String::as_str).collect();
        notes
            .push(format!("overrides stay on top until `numasteerctl reset`: {}", keys.join(", ")));
    }
    notes.extend(
        status.first().paused.then(|| "steering stays paused until `numasteerctl resume`".into()),
    );
    notes
}
