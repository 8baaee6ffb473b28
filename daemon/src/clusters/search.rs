//! Looking for servers, for a policy that does not say where they are.

use std::path::Path;

use numasteer_linux::steering::process::Process;
use numasteer_postgres::discover;
use numasteer_postgres::lineup::{self, Known, Sighting};

pub struct Search {
    pub known: Known,
    /// Nothing about a server that matters here changes while it runs.
    running: Vec<(Process, Sighting)>,
}

impl Search {
    pub fn new(state_dir: &Path) -> Self {
        Self { known: Known::load(state_dir), running: Vec::new() }
    }

    pub fn look(&mut self, state_dir: &Path) {
        self.running.retain(|(process, _)| process.is_alive());
        let found = discover::clusters_but(|pid| self.running.iter().any(|(it, _)| it.pid == pid));
        let sightings = found.iter().filter_map(|it| Some((it.process, lineup::sighting_of(it)?)));
        self.running.extend(sightings);
        let before = self.known.clone();
        self.known.note(self.running.iter().map(|(_, sighting)| sighting.clone()).collect());
        if self.known.differs_on_disk(&before) {
            self.known.store(state_dir).unwrap_or_else(|why| log::warn!("{why}"));
        }
    }
}
