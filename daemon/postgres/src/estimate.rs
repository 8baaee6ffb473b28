//! The next segment of a server whose programs we do not run, from what it says in SQL.

use std::collections::BTreeMap;

use numasteer_model::Bytes;
use postgres::Client;
use postgres::error::SqlState;

use crate::settings::{NextStart, Settings};
use crate::{Error, Result};

/// Each of these is a process, or is counted as one in the lock tables.
const PROCESSES: [&str; 6] = [
    "max_connections",
    "autovacuum_max_workers",
    "autovacuum_worker_slots",
    "max_worker_processes",
    "max_wal_senders",
    "max_prepared_transactions",
];

/// Memory that the segment holds byte for byte.
const BUFFERS: [&str; 8] = [
    "min_dynamic_shared_memory",
    "commit_timestamp_buffers",
    "multixact_member_buffers",
    "multixact_offset_buffers",
    "notify_buffers",
    "serializable_buffers",
    "subtransaction_buffers",
    "transaction_buffers",
];

const OTHERS: [&str; 9] = [
    "shared_buffers",
    "wal_buffers",
    "wal_segment_size",
    "max_locks_per_transaction",
    "max_pred_locks_per_transaction",
    "track_activity_query_size",
    "huge_pages",
    "huge_page_size",
    "shared_memory_type",
];

/// Settings as text, and the bytes in the unit of those that have one.
struct Values<'a> {
    text: Settings,
    units: &'a BTreeMap<String, u64>,
}

/// `present` is the size of the running segment, for a server too old to give it.
pub fn next_start(client: &mut Client, present: Option<Bytes>) -> Result<NextStart> {
    let names = [&PROCESSES[..], &BUFFERS, &OTHERS, &["shared_memory_size"]].concat();
    let query = "SELECT name, setting, unit, boot_val, source, pending_restart
                 FROM pg_settings WHERE name = ANY($1)";
    let rows = client.query(query, &[&names])?;
    let in_files = in_files(client, &names)?;
    let (mut now, mut next, mut units) = (Settings::new(), Settings::new(), BTreeMap::new());
    for row in rows {
        let (name, value): (String, String) = (row.try_get(0)?, row.try_get(1)?);
        let (source, is_pending): (&str, bool) = (row.try_get(4)?, row.try_get(5)?);
        let coming = match in_files.as_ref().map(|files| files.get(&name)) {
            _ if source == "command line" => value.clone(),
            Some(Some(written)) => written.clone(),
            Some(None) if is_pending || source == "configuration file" => row.try_get(3)?,
            Some(None) if name == "wal_buffers" => row.try_get(3)?,
            None if is_pending => {
                return Err(Error::Refused(format!(
                    "{name} changes at the next start, and this role may not read pg_file_settings"
                )));
            }
            _ => value.clone(),
        };
        units.extend(row.try_get::<_, Option<&str>>(2)?.and_then(unit).map(|u| (name.clone(), u)));
        next.insert(name.clone(), coming);
        now.insert(name, value);
    }
    let [now, next] = [now, next].map(|text| Values { text, units: &units });
    let shown = Some(Bytes(now.number("shared_memory_size")?)).filter(|size| size.0 > 0);
    let present = shown.or(present).ok_or_else(|| {
        Error::Refused("PostgreSQL gives the size of its segment only from version 15".into())
    })?;
    next.after(&now, present)
}

/// The last line for each name, as a start would take it. Only a superuser may ask.
fn in_files(client: &mut Client, names: &[&str]) -> Result<Option<Settings>> {
    let query = "SELECT lower(name), setting FROM pg_file_settings
                 WHERE lower(name) = ANY($1) ORDER BY seqno";
    let rows = match client.query(query, &[&names]) {
        Err(error) if error.code() == Some(&SqlState::INSUFFICIENT_PRIVILEGE) => return Ok(None),
        rows => rows?,
    };
    rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?))).collect::<Result<_>>().map(Some)
}

/// From `8kB`, or `MB`.
fn unit(text: &str) -> Option<u64> {
    text.parse().or_else(|_| format!("1{text}").parse()).ok().map(|size: Bytes| size.0)
}

impl Values<'_> {
    fn after(&self, now: &Self, present: Bytes) -> Result<NextStart> {
        let word = |name: &str| self.text.get(name).map(|word| word.to_lowercase());
        let huge_pages = match word("huge_pages").as_deref() {
            Some("off" | "false" | "no" | "0") => "off",
            Some("try") | None => "try",
            Some(_) => "on",
        };
        // Each part is overrated, so what one of them gives back is not counted against another.
        let parts = self.parts()?.into_iter().zip(now.parts()?);
        let growth: Bytes = parts.map(|(next, now)| Bytes(next.saturating_sub(now))).sum();
        let rounding = if growth.0 > 0 { Bytes::mib(2) } else { Bytes::ZERO };
        Ok(NextStart {
            size: present + growth + rounding,
            huge_pages: huge_pages.into(),
            is_system_v: word("shared_memory_type").as_deref() == Some("sysv"),
            page_size: Some(Bytes(self.number("huge_page_size")?)).filter(|size| size.0 > 0),
        })
    }

    /// What grows with settings, at a little more than versions 14 to 18 take.
    fn parts(&self) -> Result<[u64; 4]> {
        let sum = |names: &[&str]| -> Result<u64> {
            names.iter().try_fold(0u64, |sum, name| Ok(sum.saturating_add(self.number(name)?)))
        };
        let shared = self.number("shared_buffers")?;
        let wal = match self.number("wal_buffers")? {
            0 => (shared / 32).min(self.number("wal_segment_size")?),
            given => given,
        };
        let for_each_process = Bytes::kib(24)
            + Bytes(self.number("max_locks_per_transaction")?.saturating_mul(512))
            + Bytes(self.number("max_pred_locks_per_transaction")?.saturating_mul(320))
            + Bytes(self.number("track_activity_query_size")?);
        let processes = sum(&PROCESSES)?.saturating_add(40).saturating_mul(for_each_process.0);
        Ok([shared.saturating_add(shared / 32), wal, processes, sum(&BUFFERS)?])
    }

    /// In bytes where it has a unit. One that is automatic, or not in this version, is 0.
    fn number(&self, name: &str) -> Result<u64> {
        let Some(text) = self.text.get(name).map(|text| text.trim()) else { return Ok(0) };
        let unit = self.units.get(name).copied().unwrap_or(1);
        match text.parse::<i64>() {
            Ok(count) => Ok(u64::try_from(count).unwrap_or(0).saturating_mul(unit)),
            Err(_) => (text.parse().map(|size: Bytes| size.0))
                .map_err(|why| Error::Refused(format!("{name}: {why}"))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_in_their_units_and_only_growth_counts() {
        let units = [("shared_buffers", "8kB"), ("huge_page_size", "kB")];
        let units = units.map(|(name, text)| (name.into(), unit(text).unwrap())).into();
        let values = |pairs: &[(&str, &str)]| Values {
            text: pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect(),
            units: &units,
        };
        let now = values(&[("shared_buffers", "16384")]);
        let after = |pairs| values(pairs).after(&now, Bytes::mib(143));
        assert_eq!(after(&[("shared_buffers", "128MB")]).unwrap().size, Bytes::mib(143));
        assert_eq!(after(&[("shared_buffers", "16MB")]).unwrap().size, Bytes::mib(143));
        assert_eq!(after(&[("shared_buffers", "2GB")]).unwrap().size, Bytes::mib(2125));
        let other = after(&[("huge_pages", "False"), ("huge_page_size", "1GB")]).unwrap();
        assert_eq!((other.huge_pages.as_str(), other.page_size), ("off", Some(Bytes::gib(1))));
        assert!(after(&[("shared_buffers", "lots")]).is_err());
    }
}
