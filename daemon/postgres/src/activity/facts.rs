//! What only SQL knows: names and limits.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use numasteer_model::Pid;
use numasteer_model::activity::Connections;
use numasteer_model::classes::Catalog;
use numasteer_model::ids::Oid;
use postgres::Client;

use crate::sql::{Decoder, slots};
use crate::{Error, Result};

const SERVER: &str = "
    SELECT pg_has_role('pg_read_all_stats', 'USAGE'), current_setting('track_activities')::bool,
           current_setting('server_version_num')::int / 10000,
           (SELECT oid FROM pg_roles WHERE rolname = session_user),
           ARRAY(SELECT pid FROM pg_stat_get_wal_senders() WHERE sync_priority > 0),
           ARRAY(SELECT oid FROM pg_database
                  WHERE age(datfrozenxid) > current_setting('autovacuum_freeze_max_age')::int)";

/// From PostgreSQL 16 a role's creator is its member, but only to administer it.
const NAMES: &str = "
    SELECT 'database', oid, datname::text, '' FROM pg_database
     UNION ALL
    SELECT CASE WHEN rolcanlogin THEN 'login' ELSE 'group' END, oid, rolname::text, '' FROM pg_roles
     UNION ALL
    SELECT 'member', member, pg_get_userbyid(member)::text, pg_get_userbyid(roleid)::text
      FROM pg_auth_members m
     WHERE NOT to_jsonb(m) @> '{\"inherit_option\": false, \"set_option\": false}'";

pub struct Facts {
    pub asked_at: Instant,
    pub major: u32,
    pub tracks_activities: bool,
    pub our_role: Oid,
    /// With no client counted.
    pub slots: Connections,
    pub databases: BTreeMap<Oid, Arc<str>>,
    pub roles: BTreeMap<Oid, Arc<str>>,
    pub catalog: Arc<Catalog>,
    /// By the server's own pids.
    pub synchronous_senders: BTreeSet<Pid>,
    /// Those that must be vacuumed against wraparound.
    pub aged_databases: BTreeSet<Oid>,
}

impl Facts {
    pub fn read(client: &mut Client) -> Result<Self> {
        let asked_at = Instant::now();
        let decoder = Decoder::for_session(client)?;
        let server = client.query_typed_one(SERVER, &[])?;
        if !server.try_get::<_, bool>(0)? {
            let lack = "this role cannot see other sessions: grant it pg_read_all_stats";
            return Err(Error::Refused(lack.into()));
        }
        let (mut databases, mut roles) = (BTreeMap::new(), BTreeMap::new());
        let mut catalog = Catalog::default();
        for row in client.query_typed(NAMES, &[])? {
            let (oid, name) = (Oid(row.try_get(1)?), decoder.text(&row, 2)?.into_owned());
            let (by_oid, names) = match &*decoder.text(&row, 0)? {
                "database" => (&mut databases, &mut catalog.databases),
                "login" => (&mut roles, &mut catalog.login_roles),
                "group" => (&mut roles, &mut catalog.groups),
                _ => {
                    catalog.granted.entry(name).or_default().insert(decoder.text(&row, 3)?.into());
                    continue;
                }
            };
            by_oid.insert(oid, Arc::from(&*name));
            names.insert(name);
        }
        let senders: Vec<i32> = server.try_get(4)?;
        Ok(Self {
            asked_at,
            major: server.try_get::<_, i32>(2)?.unsigned_abs(),
            tracks_activities: server.try_get(1)?,
            our_role: Oid(server.try_get(3)?),
            slots: slots::limits(client)?,
            databases,
            roles,
            catalog: Arc::new(catalog),
            synchronous_senders: senders.into_iter().map(|pid| Pid(pid as u32)).collect(),
            aged_databases: server.try_get::<_, Vec<u32>>(5)?.into_iter().map(Oid).collect(),
        })
    }
}
