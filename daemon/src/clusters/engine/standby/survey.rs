//! When the primary is asked about itself: each session there is a fork beside its real work.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use numasteer_postgres::discover::Postmaster;
use numasteer_postgres::standby::Primary;

/// While the standby is not well, or the primary has yet to load a file that has changed.
const SOON: Duration = Duration::from_secs(5);
const SELDOM: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Survey {
    known: Option<(Result<Arc<Primary>, String>, Instant)>,
    /// When the primary's configuration files were last written.
    written: Option<SystemTime>,
}

impl Survey {
    /// Returns whether the standby's settings have to be worked out again.
    pub fn follow(&mut self, server: Option<Postmaster>, is_well: bool) -> bool {
        let Some(server) = server else {
            self.known = None;
            return false;
        };
        let earlier = self.primary().ok().filter(|known| known.server.process == server.process);
        let written = earlier.as_ref().and_then(|known| last_write(known.files.iter()));
        let is_edited = std::mem::replace(&mut self.written, written) != written;
        let is_settled =
            is_well && earlier.as_ref().is_some_and(|it| written <= Some(it.loaded_at));
        let age = self.taken_at().map_or(Duration::MAX, |at| at.elapsed());
        let is_replaced = earlier.is_none() && self.primary().is_ok();
        if !(is_edited || is_replaced || age >= if is_settled { SELDOM } else { SOON }) {
            return false;
        }
        let found = Primary::survey(&server).map(Arc::new).map_err(|why| why.to_string());
        // A primary that is out of connections for a moment still needs its disk watched.
        let found = found.or_else(|why| earlier.clone().ok_or(why));
        let is_reloaded = found.as_ref().is_ok_and(|now| {
            earlier.is_none_or(|earlier| earlier.loaded_at != now.loaded_at) || !is_well
        });
        self.known = Some((found, Instant::now()));
        is_reloaded
    }

    pub fn primary(&self) -> Result<Arc<Primary>, String> {
        self.known.as_ref().map_or(Err("the primary is not running".into()), |(it, _)| it.clone())
    }

    pub fn taken_at(&self) -> Option<Instant> {
        self.known.as_ref().map(|(_, at)| *at)
    }
}

fn last_write<'a>(files: impl Iterator<Item = &'a PathBuf>) -> Option<SystemTime> {
    files.filter_map(|file| file.metadata().and_then(|about| about.modified()).ok()).max()
}
