//! When the primary is asked about itself: each session there is a fork beside its real work.

use std::sync::Arc;
use std::time::{Duration, Instant};

use numasteer_postgres::discover::Postmaster;

use crate::standby::server::Primary;

/// While the standby is not well.
const SOON: Duration = Duration::from_secs(5);
/// Others may have come to need its slot or its sender.
const SELDOM: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct PrimaryFacts {
    known: Option<(Result<Arc<Primary>, String>, Instant)>,
    /// The guard's count of the primary's reloads, as of what is known.
    reloads: Option<u64>,
    has_failed: bool,
}

impl PrimaryFacts {
    /// Returns true if the primary has been asked anew.
    pub fn follow(
        &mut self,
        server: Option<Postmaster>,
        reloads: Option<u64>,
        is_well: bool,
    ) -> bool {
        let Some(server) = server else {
            self.known = None;
            return false;
        };
        let earlier = self.primary().ok().filter(|known| known.server.process == server.process);
        let is_replaced = earlier.is_none() && self.primary().is_ok();
        let has_reloaded = std::mem::replace(&mut self.reloads, reloads) != reloads;
        let age = self.taken_at().map_or(Duration::MAX, |at| at.elapsed());
        let interval = if is_well && !self.has_failed { SELDOM } else { SOON };
        if !(is_replaced || has_reloaded && reloads.is_some() || age >= interval) {
            return false;
        }
        let found = Primary::primary_facts(&server).map(Arc::new).map_err(|why| why.to_string());
        self.has_failed = found.is_err();
        // A primary that is out of connections for a moment still needs its disk watched.
        self.known = Some((found.or_else(|why| earlier.ok_or(why)), Instant::now()));
        !self.has_failed
    }

    pub fn primary(&self) -> Result<Arc<Primary>, String> {
        self.known.as_ref().map_or(Err("the primary is not running".into()), |(it, _)| it.clone())
    }

    pub fn taken_at(&self) -> Option<Instant> {
        self.known.as_ref().map(|(_, at)| *at)
    }
}
