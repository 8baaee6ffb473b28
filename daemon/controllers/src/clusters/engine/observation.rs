//! What one look at the engine found.

use numasteer_model::status::EngineState;
use numasteer_postgres::discover::{Phase, Postmaster};

#[derive(Default)]
pub struct EngineObservation {
    pub state: EngineState,
    pub detail: Option<String>,
    pub server: Option<Postmaster>,
    pub restarts: u32,
    pub pending_restart: Vec<String>,
    pub limitations: Vec<String>,
}

impl EngineObservation {
    pub fn of(server: Postmaster) -> Self {
        let state = match server.phase {
            Phase::Starting => EngineState::Starting,
            Phase::Ready => EngineState::Running,
            Phase::Stopping => EngineState::Stopping,
        };
        Self { state, server: Some(server), ..Self::default() }
    }

    pub fn without_server(state: EngineState, detail: impl ToString) -> Self {
        Self { state, detail: Some(detail.to_string()), ..Self::default() }
    }
}

/// A known server as it is now. Its lock file may be mid-rewrite, or gone just before it is.
pub fn refreshed(known: Postmaster) -> Option<Postmaster> {
    if known.is_still_ready() {
        return Some(known);
    }
    let now =
        Postmaster::of(&known.data_dir).ok().flatten().filter(|now| now.process == known.process);
    now.or_else(|| known.process.is_alive().then_some(known))
}
