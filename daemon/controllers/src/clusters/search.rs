//! Looking for servers, for a policy that does not say where they are.

use std::path::Path;

use numasteer_linux::steering::process::Process;
use numasteer_postgres::discover;
use numasteer_postgres::lineup::{self, Known, Sighting};

pub struct Search {
    pub known: Known,
    /// Only strangers are looked at again: a unit that is starting can look like anybody's.
    running: Vec<(Process, Sighting)>,
}

impl Search {
    pub fn new(state_dir: &Path) -> Self {
        Self { known: Known::load(state_dir), running: Vec::new() }
    }

    pub fn look(&mut self, state_dir: &Path) {
        self.running.retain(|(process, sighting)| sighting.is_vouched && process.is_alive());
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
