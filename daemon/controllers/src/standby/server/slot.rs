//! The guard's session on the primary, and the temporary slot that ends with it.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use numasteer_model::Bytes;
use numasteer_model::standby::{Lsn, room};
use numasteer_postgres::Result;
use numasteer_postgres::sql::Endpoint;
use postgres::{Client, Statement};

use super::disks;

pub(super) const PREFIX: &str = "numasteer_standby_";

pub struct Slot {
    client: Client,
    question: Statement,
    name: String,
    wal_dir: PathBuf,
    segment_size: Bytes,
    /// Where the slot stands, while there is one.
    position: Option<Lsn>,
    /// When the primary last read its configuration.
    pub loaded_at: SystemTime,
    pub max_wal_size: Bytes,
}

impl Slot {
    /// The server ends the session if it idles for 30 s, as it would if the guard froze.
    pub fn connect(endpoint: &Endpoint, data_dir: &Path) -> Result<Self> {
        let mut client = endpoint.connect_to_watch()?;
        client.batch_execute("SET idle_session_timeout = '30s'")?;
        let row = client.query_one(
            "SELECT pg_backend_pid(), pg_size_bytes(current_setting('wal_segment_size')),
                    pg_is_in_recovery()",
            &[],
        )?;
        let end = if row.try_get(2)? { "pg_last_wal_replay_lsn" } else { "pg_current_wal_lsn" };
        Ok(Self {
            question: client.prepare(&format!("SELECT pg_conf_load_time(), {end}()::text"))?,
            client,
            name: format!("{PREFIX}{}", row.try_get::<_, i32>(0)?),
            wal_dir: data_dir.join("pg_wal"),
            segment_size: Bytes(row.try_get::<_, i64>(1)?.unsigned_abs()),
            position: None,
            loaded_at: SystemTime::UNIX_EPOCH,
            max_wal_size: Bytes::ZERO,
        })
    }

    /// Holds the WAL after `received`, as far as the primary can afford. With `None` it holds none.
    pub fn hold(&mut self, received: Option<Lsn>) -> Result<()> {
        let lsn = |text: &str| Lsn::parse(text).unwrap_or_default();
        let row = self.client.query_one(&self.question, &[])?;
        let (loaded_at, end) = (row.try_get(0)?, lsn(row.try_get(1)?));
        if loaded_at != self.loaded_at {
            let query = "SELECT pg_size_bytes(current_setting('max_wal_size'))";
            let size: i64 = self.client.query_one(query, &[])?.try_get(0)?;
            (self.loaded_at, self.max_wal_size) = (loaded_at, Bytes(size.unsigned_abs()));
        }
        match (received, self.position) {
            (None, None) => {}
            (None, Some(_)) => {
                self.client.execute("SELECT pg_drop_replication_slot($1)", &[&self.name])?;
                self.position = None;
            }
            (Some(_), None) => {
                let query =
                    "SELECT lsn::text FROM pg_create_physical_replication_slot($1, true, true)";
                self.position =
                    Some(lsn(self.client.query_one(query, &[&self.name])?.try_get(0)?));
            }
            (Some(received), Some(position)) => {
                let spare = disks::free(&self.wal_dir).map_or(Bytes::ZERO, |it| Bytes(it.0 / 2));
                let allowance = self.max_wal_size.min(spare);
                let next = room::slot_position(received, end, self.segment_size, allowance);
                if next > position {
                    let query = "SELECT pg_replication_slot_advance($1, '0/0'::pg_lsn + $2::int8)";
                    self.client.execute(query, &[&self.name, &(next.0 as i64)])?;
                    self.position = Some(next);
                }
            }
        }
        Ok(())
    }
}
