//! The keeper's session. It is held from one look to the next, so that the rules can still be
//! read when clients have taken every other slot of the server.

use std::time::{Duration, Instant};

use numasteer_postgres::Result;
use numasteer_postgres::sql::{Endpoint, Session};
use postgres::error::SqlState;

use super::facts::LOADED_AT;

/// The slot that we gave up is free only once its backend has exited.
const RETRY_FOR: Duration = Duration::from_secs(1);
const RETRY_EVERY: Duration = Duration::from_millis(50);

pub struct Slot {
    pub session: Session,
    /// The reload that the session saw at its first look.
    pub loaded_at: i64,
}

/// A new session wherever there is room for one, since `DROP DATABASE` waits only 5 s for ours to
/// end. After a reload it has to be new: an old one gives the time at which it noticed the reload.
pub fn session(held: Option<Slot>, engine: &Endpoint) -> Result<Session> {
    let retry_until = held.is_some().then(|| Instant::now() + RETRY_FOR);
    if let Some(mut held) = held
        && held.must_be_kept().unwrap_or(false)
    {
        return Ok(held.session);
    }
    loop {
        match engine.ask(None) {
            Err(error)
                if error.sql_state() == Some(&SqlState::TOO_MANY_CONNECTIONS)
                    && retry_until.is_some_and(|until| Instant::now() < until) =>
            {
                std::thread::sleep(RETRY_EVERY);
            }
            outcome => return outcome,
        }
    }
}

impl Slot {
    fn must_be_kept(&mut self) -> Result<bool> {
        let query = format!(
            "SELECT {LOADED_AT}, count(*) + 1 >= current_setting('max_connections')::int
               FROM pg_stat_get_activity(NULL) WHERE backend_type = 'client backend'"
        );
        let row = self.session.client.query_typed_one(&query, &[])?;
        let (loaded_at, is_full): (i64, bool) = (row.try_get(0)?, row.try_get(1)?);
        Ok(is_full && loaded_at == self.loaded_at)
    }
}
