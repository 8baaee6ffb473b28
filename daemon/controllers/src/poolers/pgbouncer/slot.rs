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
            && must_be_kept(&mut session, loaded_at, engine)
        {
            return Ok(Some(session));
        }
        let unasked = self.looked_at.filter(|_| are_rules_known).map(|at| at.elapsed());
        let may_wait = unasked.is_some_and(|time| time < LONGEST_UNASKED);
        if let Some(connections) = engine.connections().filter(|_| retry_until.is_none()) {
            engine.note_connections(connections);
            let is_too_soon = unasked.is_some_and(|time| time < WHILE_CROWDED)
                && engine.is_crowded()
                && !is_in_reserve(connections);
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
    pub fn end_look(&mut self, mut session: Session, loaded_at: i64, engine: &Endpoint) {
        // The count without SQL errs on the high side.
        let is_kept =
            engine.connections().filter(|all| others_are_in_reserve(*all)).is_some_and(|all| {
                let exact =
                    count_clients(&mut session).map(|(_, clients)| Connections { clients, ..all });
                exact.is_ok_and(others_are_in_reserve)
            });
        self.held = is_kept.then_some((session, loaded_at));
        self.looked_at = Some(Instant::now());
    }

    /// As soon as the session is no longer worth a slot.
    pub fn give_way(&mut self, engine: &Endpoint) {
        self.held.take_if(|_| !engine.connections().is_some_and(others_are_in_reserve));
    }
}

fn is_in_reserve(all: Connections) -> bool {
    all.clients > all.most.saturating_sub(all.reserved)
}

/// For a count that has our own session.
fn others_are_in_reserve(all: Connections) -> bool {
    is_in_reserve(Connections { clients: all.clients.saturating_sub(1), ..all })
}

/// A new session wherever there is room for one, since `DROP DATABASE` waits only 5 s for ours to
/// end. After a reload it has to be new: an old one gives the time at which it noticed the reload.
fn must_be_kept(session: &mut Session, first_loaded_at: i64, engine: &Endpoint) -> bool {
    let counted = count_clients(session).ok().zip(engine.connections());
    counted.is_some_and(|((loaded_at, clients), all)| {
        clients + 1 >= all.most && loaded_at == first_loaded_at
    })
}

/// With the time of the reload that the session has noticed.
fn count_clients(session: &mut Session) -> Result<(i64, u32)> {
    let query = format!(
        "SELECT {LOADED_AT}, count(*)::int
           FROM pg_stat_get_activity(NULL) WHERE backend_type = 'client backend'"
    );
    let row = session.client.query_typed_one(&query, &[])?;
    Ok((row.try_get(0)?, row.try_get::<_, i32>(1)?.unsigned_abs()))
}
