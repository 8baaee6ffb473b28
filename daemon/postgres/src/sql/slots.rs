//! Leaving the server's last connection slots to its clients.
//!
//! Any session counts against `max_connections`, a superuser's too. So before one that can wait,
//! the server's clients are counted without it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use numasteer_linux::steering::process::{self, Process};
use numasteer_model::activity::Connections;
use postgres::Client;

use super::endpoint::Endpoint;
use super::login::Session;
use crate::title::{self, Kind};
use crate::{Error, Result};

/// With fewer slots free for ordinary roles, a server is crowded.
const FEW: u32 = 3;
/// A pool that has come near the limit is likely to again.
const CROWDED_FOR: Duration = Duration::from_secs(60);
/// Helpers are mostly the oldest children, and workers the youngest. So many titles are read at each
/// end of the list, and every child between is taken for a client.
const TITLES_READ: usize = 32;

const LIMITS: &str = "
    SELECT current_setting('max_connections')::int,
           current_setting('superuser_reserved_connections')::int
           + coalesce(current_setting('reserved_connections', true)::int, 0)";

static SERVERS: Mutex<BTreeMap<(PathBuf, u16), Server>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy)]
struct Server {
    postmaster: Process,
    limits: Connections,
    crowded_at: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// It is not asked while the server is crowded, or has lately been.
    Routine,
    /// It is asked once, and nothing works without the answer. It may take a reserved slot, but not
    /// the last ordinary one.
    Needed,
}

/// With no client counted.
pub fn limits(client: &mut Client) -> Result<Connections> {
    let row = client.query_typed_one(LIMITS, &[])?;
    let count = |at: usize| row.try_get(at).map(i32::unsigned_abs);
    Ok(Connections { clients: 0, most: count(0)?, reserved: count(1)? })
}

impl Endpoint {
    /// Like [`Self::ask`], unless the session might take a slot that a client needs.
    pub fn ask_if_room(&self, database: Option<&[u8]>, urgency: Urgency) -> Result<Session> {
        let Some(connections) = self.connections() else { return self.ask_and_learn(database) };
        let has_room = match urgency {
            Urgency::Routine => connections.free() >= FEW && !self.is_crowded(),
            Urgency::Needed => connections.free() != 1 && connections.clients < connections.most,
        };
        if !has_room {
            let why = "the server is short of connection slots, which are left to its clients";
            return Err(Error::Refused(why.into()));
        }
        self.ask(database)
    }

    /// Like [`Self::ask`], and [`Self::connections`] works from then on.
    pub fn ask_and_learn(&self, database: Option<&[u8]>) -> Result<Session> {
        let mut session = self.ask(database)?;
        let postmaster = session.server.and_then(|pid| Process::find(pid).ok());
        if let Some(postmaster) = postmaster
            && self.with_server(|server| server.postmaster) != Some(postmaster)
        {
            let server =
                Server { postmaster, limits: limits(&mut session.client)?, crowded_at: None };
            let mut servers = SERVERS.lock().unwrap_or_else(PoisonError::into_inner);
            servers.retain(|_, known| known.postmaster.is_alive());
            servers.insert((self.socket_dir.clone(), self.port), server);
        }
        Ok(session)
    }

    /// Counted without SQL, our own sessions too. It errs on the high side.
    pub fn connections(&self) -> Option<Connections> {
        let Server { postmaster, limits, .. } = self.with_server(|server| *server)?;
        let children = process::children(postmaster.pid).ok().filter(|_| postmaster.is_alive())?;
        let is_no_client = |pid: &&_| {
            let kind = process::title(**pid).ok().and_then(|title| title::kind_of(&title));
            kind.is_some_and(|kind| kind != Kind::Client)
        };
        let (oldest, later) = children.split_at(TITLES_READ.min(children.len()));
        let ends = oldest.iter().chain(later.iter().rev().take(TITLES_READ));
        let others = ends.filter(is_no_client).count();
        Some(Connections { clients: (children.len() - others) as u32, ..limits })
    }

    /// For whoever counts the clients often.
    pub fn note_connections(&self, connections: Connections) {
        if connections.free() < FEW {
            self.with_server(|server| server.crowded_at = Some(Instant::now()));
        }
    }

    /// Whether few slots were free in the last minute.
    pub fn is_crowded(&self) -> bool {
        let crowded_at = self.with_server(|server| server.crowded_at).flatten();
        crowded_at.is_some_and(|at| at.elapsed() < CROWDED_FOR)
    }

    fn with_server<R>(&self, work: impl FnOnce(&mut Server) -> R) -> Option<R> {
        let mut servers = SERVERS.lock().unwrap_or_else(PoisonError::into_inner);
        servers.get_mut(&(self.socket_dir.clone(), self.port)).map(work)
    }
}
