//! Following `pg_stat_activity`, several times a second.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use numasteer_model::Pid;
use numasteer_model::classes::crowding::Look;
use numasteer_model::classes::{Activity, BackendKind, Catalog, Contest, State, Wait};
use numasteer_model::placement::Identity;
use postgres::{Client, Row, Statement};

use crate::sql::{Decoder, Endpoint, Verbatim};
use crate::{Error, Result};

/// `DROP DATABASE` and its like wait 5 s for other sessions to leave, and a smart shutdown for ever.
const SESSION_LASTS: Duration = Duration::from_secs(3);
/// A backend reads the clock a moment before others can see what it wrote.
const OVERLAP: Duration = Duration::from_millis(100);
const STUDY: (usize, Duration) = (11, Duration::from_millis(100));

const HELPERS: [&str; 10] = [
    "archiver",
    "autovacuum launcher",
    "background writer",
    "checkpointer",
    "io worker",
    "slotsync worker",
    "startup",
    "walreceiver",
    "walsummarizer",
    "walwriter",
];

const ACCESS: &str =
    "SELECT pg_has_role('pg_read_all_stats', 'USAGE'), current_setting('track_activities')::bool";

const ACTIVITY: &str = "
    SELECT pid, leader_pid, backend_type, datname::text, usename::text, application_name,
           state, wait_event_type, wait_event, query_start, backend_xid IS NOT NULL,
           pid = pg_backend_pid(), now(),
           backend_type = 'autovacuum worker' AND query LIKE '%(to prevent wraparound)'
           OR backend_type = 'walsender'
              AND pid IN (SELECT pid FROM pg_stat_get_wal_senders() WHERE sync_priority > 0)
           OR state = 'active' AND pid IN (
              SELECT v.pid FROM pg_stat_get_progress_info('VACUUM') v JOIN pg_database d ON d.oid = v.datid
               WHERE age(datfrozenxid) > current_setting('autovacuum_freeze_max_age')::int)
      FROM pg_stat_activity
     WHERE state IS DISTINCT FROM 'idle' OR state_change > $1";

/// One reading of the lock table, where `pg_blocking_pids` would make one for each waiter.
const CONTESTS: &str = "
    SELECT array_agg(pid) FILTER (WHERE NOT granted), array_agg(pid) FILTER (WHERE granted)
      FROM pg_locks
     WHERE pid IS NOT NULL AND NOT fastpath AND mode <> 'SIReadLock'
     GROUP BY locktype, database, relation, page, tuple, virtualxid, transactionid::text,
              classid, objid, objsubid
    HAVING bool_or(NOT granted)";

/// From PostgreSQL 16 a role's creator is its member, but only to administer it.
const NAMES: &str = "
    SELECT 'database', datname::text, '' FROM pg_database
     UNION ALL
    SELECT CASE WHEN rolcanlogin THEN 'login' ELSE 'group' END, rolname::text, '' FROM pg_roles
     UNION ALL
    SELECT 'member', pg_get_userbyid(member)::text, pg_get_userbyid(roleid)::text
      FROM pg_auth_members m
     WHERE NOT to_jsonb(m) @> '{\"inherit_option\": false, \"set_option\": false}'";

pub struct Watcher {
    endpoint: Endpoint,
    session: Option<Session>,
    /// By the server's clock.
    since: SystemTime,
}

struct Session {
    client: Client,
    decoder: Decoder,
    activity: Statement,
    opened: Instant,
}

impl Watcher {
    pub fn new(endpoint: Endpoint) -> Self {
        Self { endpoint, session: None, since: UNIX_EPOCH }
    }

    /// Every process, but for those that have been idle since the last look.
    pub fn look(&mut self) -> Result<Look> {
        let since = std::mem::replace(&mut self.since, UNIX_EPOCH);
        let open = self.session.take().filter(|it| it.opened.elapsed() < SESSION_LASTS);
        let mut session = open.map_or_else(|| Session::open(&self.endpoint), Ok)?;
        let rows = session.client.query(&session.activity, &[&since])?;
        let look = rows.iter().map(|row| read(row, &session.decoder)).collect::<Result<_>>()?;
        let now: Option<SystemTime> = rows.first().map(|row| row.try_get(12)).transpose()?;
        // After a step back of the clock, the next look is at all of them.
        self.since =
            now.map(|now| now - OVERLAP).filter(|next| *next >= since).unwrap_or(UNIX_EPOCH);
        self.session = Some(session);
        Ok(look)
    }

    /// Call it right after a look.
    pub fn catalog(&mut self) -> Result<Catalog> {
        let mut catalog = Catalog::default();
        let Some(Session { client, decoder, .. }) = &mut self.session else { return Ok(catalog) };
        for row in client.query_typed(NAMES, &[])? {
            let name = decoder.text(&row, 1)?.into_owned();
            match &*decoder.text(&row, 0)? {
                "database" => catalog.databases.insert(name),
                "login" => catalog.login_roles.insert(name),
                "group" => catalog.groups.insert(name),
                _ => catalog.granted.entry(name).or_default().insert(decoder.text(&row, 2)?.into()),
            };
        }
        Ok(catalog)
    }

    /// Call it right after a look.
    pub fn contests(&mut self) -> Result<Vec<Contest>> {
        let Some(Session { client, .. }) = &mut self.session else { return Ok(Vec::new()) };
        let pids = |row: &Row, at: usize| -> Result<Vec<Pid>> {
            Ok(row.try_get::<_, Option<Vec<i32>>>(at)?.into_iter().flatten().map(pid).collect())
        };
        let contest = |row| Ok(Contest { waiters: pids(row, 0)?, holders: pids(row, 1)? });
        client.query_typed(CONTESTS, &[])?.iter().map(contest).collect()
    }
}

/// A second's worth of whole looks, for [`crowding::find`](numasteer_model::classes::crowding::find).
pub fn study(endpoint: Endpoint) -> Result<Vec<Look>> {
    let (mut watcher, (looks, interval)) = (Watcher::new(endpoint), STUDY);
    let look = |number| {
        std::thread::sleep(if number == 0 { Duration::ZERO } else { interval });
        watcher.since = UNIX_EPOCH;
        watcher.look()
    };
    (0..looks).map(look).collect()
}

impl Session {
    fn open(endpoint: &Endpoint) -> Result<Self> {
        let mut client = endpoint.connect_briefly()?;
        let access = client.query_typed_one(ACCESS, &[])?;
        let lack = match (access.try_get(0)?, access.try_get(1)?) {
            (false, _) => "this role cannot see other sessions: grant it pg_read_all_stats",
            (_, false) => {
                "track_activities is off, so the server does not say what its sessions do"
            }
            (true, true) => {
                let decoder = Decoder::for_session(&mut client)?;
                let activity = client.prepare(ACTIVITY)?;
                return Ok(Self { client, decoder, activity, opened: Instant::now() });
            }
        };
        Err(Error::Refused(lack.into()))
    }
}

fn pid(number: i32) -> Pid {
    Pid(number as u32)
}

fn read(row: &Row, decoder: &Decoder) -> Result<(Pid, Activity)> {
    let name = |at| decoder.text(row, at).map(|name| Some(name.into()));
    let (kind, event) = (decoder.text(row, 2)?, decoder.text(row, 8)?);
    let is_ours_or_a_helper = row.try_get(11)? || HELPERS.contains(&&*kind);
    let backend = match &*kind {
        _ if is_ours_or_a_helper => None,
        "" | "parallel worker" | "not initialized" => None,
        "client backend" => Some(BackendKind::Client),
        "autovacuum worker" => Some(BackendKind::Autovacuum),
        "walsender" => Some(BackendKind::Walsender),
        _ => Some(BackendKind::Background),
    };
    let began =
        row.try_get::<_, Option<SystemTime>>(9)?.and_then(|it| it.duration_since(UNIX_EPOCH).ok());
    let is_on_wal = event.get(..3).is_some_and(|it| it.eq_ignore_ascii_case("wal"));
    let activity = Activity {
        backend,
        is_vital: is_ours_or_a_helper || row.try_get::<_, Option<bool>>(13)? == Some(true),
        identity: Identity { database: name(3)?, role: name(4)?, application: name(5)? },
        leader: row.try_get::<_, Option<i32>>(1)?.map(pid),
        state: match Verbatim::bytes(row, 6)? {
            b"idle" => State::Idle,
            state if state.starts_with(b"idle in") => State::IdleInTransaction,
            _ => State::Active,
        },
        wait: wait(&decoder.text(row, 7)?, &event),
        statement: began.map(|began| began.as_micros() as i64),
        writes: row.try_get(10)? || is_on_wal || backend == Some(BackendKind::Autovacuum),
    };
    Ok((pid(row.try_get(0)?), activity))
}

fn wait(kind: &str, event: &str) -> Option<Wait> {
    // PostgreSQL 17 changed the letter case of some.
    const ON_ONE_BACKEND: [&str; 4] =
        ["BufferIO", "ProcArrayGroupUpdate", "XactGroupUpdate", "SpinDelay"];
    Some(match kind {
        "" => return None,
        "Lock" => Wait::Lock,
        "LWLock" if event.starts_with("WAL") => Wait::WalLock,
        "LWLock" => Wait::LightLock,
        _ if ON_ONE_BACKEND.iter().any(|name| name.eq_ignore_ascii_case(event)) => Wait::LightLock,
        "Client" | "Timeout" | "Activity" => Wait::Rest,
        _ => Wait::Other,
    })
}
