//! The keeper's session. It must not take a slot that a client needs, and yet the rules have to be
//! followed on a server that is full.

use std::time::{Duration, Instant};

use numasteer_model::activity::Connections;
use numasteer_postgres::Result;
use numasteer_postgres::sql::{Endpoint, Session};
use postgres::error::SqlState;

use super::facts::LOADED_AT;

/// Between looks at a server that is short of slots, since each takes one for a moment.
const WHILE_CROWDED: Duration = Duration::from_secs(10);
/// For this long the known rules stand for a server that has no slot to be asked through.
const LONGEST_UNASKED: Duration = Duration::from_secs(30);
/// The slot that we gave up is free only once its backend has exited.
const RETRY_FOR: Duration = Duration::from_secs(1);
const RETRY_EVERY: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Slot {
    /// With the reload that it saw at its first look.
    held: Option<(Session, i64)>,
    looked_at: Option<Instant>,
}

impl Slot {
    /// `None` if the look is to wait, which it may only while the rules are known.
    pub fn session(&mut self, engine: &Endpoint, are_rules_known: bool) -> Result<Option<Session>> {
        let retry_until = self.held.is_some().then(|| Instant::now() + RETRY_FOR);
        if let Some((mut session, loaded_at)) = self.held.take()
            && must_be_kept(&mut session, loaded_at).unwrap_or(false)
        {
            return Ok(Some(session));
        }
        let unasked = self.looked_at.filter(|_| are_rules_known).map(|at| at.elapsed());
        let may_wait = unasked.is_some_and(|time| time < LONGEST_UNASKED);
        if let Some(connections) = engine.connections().filter(|_| retry_until.is_none()) {
            engine.note_connections(connections);
            let is_too_soon = unasked.is_some_and(|time| time < WHILE_CROWDED)
                && engine.is_crowded()
                && !is_in_reserve(connections.clients, connections);
            let is_full = connections.free() == 1 || connections.clients >= connections.most;
            if is_too_soon || is_full && may_wait {
                return Ok(None);
            }
        }
        loop {
            let outcome = engine.ask_and_learn(None);
            let code = outcome.as_ref().err().and_then(|error| error.sql_state());
            let is_full = code == Some(&SqlState::TOO_MANY_CONNECTIONS);
            if is_full && retry_until.is_some_and(|until| Instant::now() < until) {
                std::thread::sleep(RETRY_EVERY);
            } else if is_full && may_wait {
                return Ok(None);
            } else {
                return outcome.map(Some);
            }
        }
    }

    /// After a look. The session is kept only once superusers have begun to take the reserved
    /// slots: no ordinary role could have ours then, and there may be none at the next look.
    pub fn end_look(&mut self, session: Session, loaded_at: i64, engine: &Endpoint) {
        let is_kept = (engine.connections())
            .is_some_and(|all| is_in_reserve(all.clients.saturating_sub(1), all));
        self.held = is_kept.then_some((session, loaded_at));
        self.looked_at = Some(Instant::now());
    }

    /// As soon as the session is no longer worth a slot.
    pub fn give_way(&mut self, engine: &Endpoint) {
        let is_needed = |all: Connections| is_in_reserve(all.clients.saturating_sub(1), all);
        self.held.take_if(|_| !engine.connections().is_some_and(is_needed));
    }
}

fn is_in_reserve(clients: u32, limits: Connections) -> bool {
    clients > limits.most.saturating_sub(limits.reserved)
}

/// A new session wherever there is room for one, since `DROP DATABASE` waits only 5 s for ours to
/// end. After a reload it has to be new: an old one gives the time at which it noticed the reload.
fn must_be_kept(session: &mut Session, first_loaded_at: i64) -> Result<bool> {
    let query = format!(
        "SELECT {LOADED_AT}, count(*) + 1 >= current_setting('max_connections')::int
           FROM pg_stat_get_activity(NULL) WHERE backend_type = 'client backend'"
    );
    let row = session.client.query_typed_one(&query, &[])?;
    let (loaded_at, is_full): (i64, bool) = (row.try_get(0)?, row.try_get(1)?);
    Ok(is_full && loaded_at == first_loaded_at)
}
