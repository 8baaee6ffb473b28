//! Following a cluster that another manager starts and stops.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use numasteer_model::status::EngineState;
use numasteer_postgres::attachment::Attachment;
use numasteer_postgres::discover::{Phase, Postmaster};
use numasteer_postgres::vouch;

use super::observation::{EngineObservation, refreshed};
use crate::clusters::cluster::Cluster;

/// How long a cluster whose files are gone is waited for: a standby may be being rebuilt.
const REBUILDING: Duration = Duration::from_secs(60);

pub struct Attached {
    state_dir: PathBuf,
    /// It stays with its server even if the policy stops naming one.
    is_default: bool,
    named: Option<PathBuf>,
    server: Option<Postmaster>,
    attachment: Option<Attachment>,
    last_seen: Instant,
}

impl Attached {
    pub fn new(Cluster { name, state_dir, .. }: &Cluster) -> Self {
        Self {
            state_dir: state_dir.clone(),
            is_default: *name == Default::default(),
            named: None,
            server: None,
            attachment: Attachment::load(state_dir),
            last_seen: Instant::now(),
        }
    }

    pub fn look(&mut self, named: Option<&Path>) -> EngineObservation {
        if self.named.as_deref() != named {
            (self.named, self.server) = (named.map(PathBuf::from), None);
        }
        self.attachment.take_if(|last| self.last_seen.elapsed() > REBUILDING && !last.exists());
        let last = self.attachment.as_ref().filter(|_| named.is_none());
        if last.is_some_and(Attachment::is_displaced) {
            self.server = None;
        }
        let found = match (self.server.take().and_then(refreshed), last) {
            (None, Some(last)) => last.server(),
            (None, None) => vouch::attachable(named),
            (alive, _) => Ok(alive),
        };
        let stopped =
            |detail: String| EngineObservation::without_server(EngineState::Stopped, detail);
        let observed = match (found, named, last) {
            (Ok(Some(server)), ..) => EngineObservation::of(server),
            (Ok(None), Some(dir), _) => {
                stopped(format!("waiting for a server in {}", dir.display()))
            }
            (Ok(None), None, Some(last)) => stopped(format!(
                "waiting for a server in {}; engine.data_dir can name another",
                last.data_dir.display()
            )),
            (Ok(None), None, None) => stopped("waiting for a cluster to start".into()),
            (Err(why), ..) => EngineObservation::without_server(EngineState::Failed, why),
        };
        self.server = observed.server.clone();
        if let Some(server) = observed.server.as_ref().filter(|it| it.phase == Phase::Ready) {
            self.remember(Attachment::to(server));
        }
        observed
    }

    fn remember(&mut self, attachment: Attachment) {
        self.last_seen = Instant::now();
        if self.attachment.as_ref() != Some(&attachment)
            && (self.is_default || self.named.is_none())
        {
            if let Err(why) = attachment.store(&self.state_dir) {
                log::warn!("{why}");
            }
            self.attachment = Some(attachment);
        }
    }
}
