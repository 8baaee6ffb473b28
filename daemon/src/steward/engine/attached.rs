//! Following a cluster that another manager starts and stops.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use numasteer_model::status::EngineState;
use numasteer_postgres::discover::{self, Postmaster};

use super::{Sighting, refreshed};

/// How long a cluster that we found by ourselves is waited for, before another may take its place.
const LOYALTY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Attached {
    named: Option<PathBuf>,
    server: Option<Postmaster>,
    last_seen: Option<(PathBuf, Instant)>,
}

impl Attached {
    pub fn look(&mut self, named: Option<&Path>) -> Sighting {
        if self.named.as_deref() != named {
            *self = Self { named: named.map(PathBuf::from), ..Self::default() };
        }
        let recent = self.last_seen.take_if(|(_, at)| at.elapsed() < LOYALTY);
        let data_dir = named.or(recent.as_ref().map(|(dir, _)| dir.as_path()));
        let found = match self.server.take().and_then(refreshed) {
            None => discover::attachable(data_dir),
            alive => Ok(alive),
        };
        let sighting = match (found, data_dir) {
            (Ok(Some(server)), _) => Sighting::of(server),
            (Ok(None), Some(dir)) => Sighting::without_server(
                EngineState::Stopped,
                format!("waiting for a server in {}", dir.display()),
            ),
            (Ok(None), None) => {
                Sighting::without_server(EngineState::Stopped, "waiting for a cluster to start")
            }
            (Err(why), _) => Sighting::without_server(EngineState::Failed, why),
        };
        self.server = sighting.server.clone();
        self.last_seen =
            self.server.as_ref().map(|server| (server.data_dir.clone(), Instant::now())).or(recent);
        sighting
    }
}
