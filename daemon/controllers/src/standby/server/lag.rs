//! How far behind a standby is, from what it says itself. Asking costs the primary nothing.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use numasteer_model::standby::Lsn;
use numasteer_postgres::Result;
use postgres::Client;

use super::config::Limits;
use super::inherited::LIMITS;

#[derive(Clone, Debug, PartialEq)]
pub struct Reading {
    pub at: Instant,
    /// The end of the primary's WAL, as it last said; `None` unless the standby is streaming.
    pub sent: Option<Lsn>,
    pub received: Lsn,
    pub replayed: Lsn,
    /// A database or a role whose transactions are serializable by default.
    pub serializable: Option<String>,
}

#[derive(Default)]
pub struct Lag {
    /// Ends of the primary's WAL that are yet to be replayed, each with when it was first seen.
    pending: VecDeque<(Lsn, Instant)>,
    /// Until it has reached one end that we saw, it may be any time behind.
    has_caught_up: bool,
    has_streamed: bool,
    /// A new stream shows the last one's end until the primary sends its own, or refuses.
    is_end_stale: bool,
}

impl Reading {
    /// Prepares the question once, for a session that stays open.
    pub fn asker(mut client: Client) -> Result<(Limits, impl FnMut() -> Result<Self>)> {
        numasteer_postgres::sql::be_patient(&mut client, "4s")?;
        let mut limit = |(name, _): (&'static str, _)| {
            let row = client.query_one("SELECT current_setting($1)::int8", &[&name])?;
            Ok((name, row.try_get::<_, i64>(0)? as u32))
        };
        let limits = LIMITS.into_iter().map(&mut limit).collect::<Result<_>>()?;
        let question = client.prepare(
            "SELECT CASE WHEN status = 'streaming' THEN (latest_end_lsn - '0/0')::int8 END,
                    (pg_last_wal_receive_lsn() - '0/0')::int8, (pg_last_wal_replay_lsn() - '0/0')::int8,
                    (SELECT min(concat_ws(' in ', 'role ' || nullif(setrole, 0)::regrole::text, 'database ' || datname))
                       FROM pg_db_role_setting LEFT JOIN pg_database d ON d.oid = setdatabase
                      WHERE 'default_transaction_isolation=serializable' = ANY (lower(setconfig::text)::text[]))
               FROM pg_stat_get_wal_receiver()",
        )?;
        Ok((limits, move || {
            let row = client.query_one(&question, &[])?;
            let lsn =
                |at: usize| row.try_get(at).map(|it: Option<i64>| it.map(|it| Lsn(it as u64)));
            let replayed = lsn(2)?.unwrap_or_default();
            let received = lsn(1)?.unwrap_or_default().max(replayed);
            let serializable = row.try_get(3)?;
            Ok(Self { at: Instant::now(), sent: lsn(0)?, received, replayed, serializable })
        }))
    }
}

impl Lag {
    /// For how long the standby has lacked something that the primary had, if that is known.
    pub fn after(&mut self, reading: &Reading) -> Option<Duration> {
        const MOST_PENDING: usize = 1024;
        let Some(sent) = reading.sent else {
            let has_streamed = self.has_streamed;
            *self = Self { has_streamed, is_end_stale: has_streamed, ..Self::default() };
            return None;
        };
        self.has_streamed = true;
        if std::mem::take(&mut self.is_end_stale) {
            return None;
        }
        if self.pending.len() < MOST_PENDING && self.pending.back().is_none_or(|(it, _)| sent > *it)
        {
            self.pending.push_back((sent, reading.at));
        }
        while self.pending.front().is_some_and(|(end, _)| *end <= reading.replayed) {
            self.pending.pop_front();
            self.has_caught_up = true;
        }
        let lag = self.pending.front().map_or(Duration::ZERO, |(_, seen)| reading.at - *seen);
        self.has_caught_up.then_some(lag)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lag_is_the_age_of_the_oldest_change_that_is_missing() {
        let (mut lag, start) = (Lag::default(), Instant::now());
        let mut after = |second, sent: Option<u64>, replayed| {
            let (at, replayed) = (start + Duration::from_secs(second), Lsn(replayed));
            let sent = sent.map(Lsn);
            let reading = Reading { at, sent, received: replayed, replayed, serializable: None };
            lag.after(&reading).map(|lag| lag.as_secs())
        };
        assert_eq!([after(0, Some(100), 10), after(2, Some(100), 100)], [None, Some(0)]);
        // A first commit after a quiet hour is not an hour late.
        assert_eq!([after(3600, Some(200), 100), after(3607, Some(300), 150)], [Some(0), Some(7)]);
        assert_eq!([after(3609, Some(400), 250), after(3611, None, 250)], [Some(2), None]);
        // One glimpse of a stream that the primary then refuses does not make it current.
        assert_eq!([after(3613, Some(250), 250), after(3615, None, 250)], [None, None]);
        assert_eq!([after(3617, Some(500), 500), after(3619, Some(500), 500)], [None, Some(0)]);
    }
}
