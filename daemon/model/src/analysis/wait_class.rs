//! PostgreSQL's wait events, grouped by what one does about them.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WaitClass {
    Cpu,
    ProcArray,
    WalWrite,
    WalInsert,
    TransactionStatus,
    Subtransactions,
    BufferMapping,
    BufferContent,
    LockManager,
    RowLock,
    RelationExtension,
    OtherLock,
    Spinlock,
    DataIo,
    Replication,
    Client,
    #[serde(other)]
    Other,
}

impl WaitClass {
    /// From `wait_event_type` and `wait_event`. Their letter case differs between versions.
    pub fn of(kind: &str, event: &str) -> Self {
        let event = event.to_ascii_lowercase();
        let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| event.starts_with(prefix));
        match (kind, event.as_str()) {
            ("LWLock" | "IPC", _) if starts(&["procarray", "xidgen"]) => Self::ProcArray,
            ("LWLock", "walinsert" | "walbufmapping") => Self::WalInsert,
            ("LWLock" | "IO", _) if starts(&["walwrite", "walsync", "walinit"]) => Self::WalWrite,
            ("Timeout", "commitdelay") => Self::WalWrite,
            ("LWLock" | "IPC", _) if starts(&["xact", "committs"]) => Self::TransactionStatus,
            ("LWLock" | "IPC", _) if starts(&["subtrans", "multixact"]) => Self::Subtransactions,
            ("LWLock", "buffermapping") => Self::BufferMapping,
            ("LWLock", "buffercontent") | ("BufferPin" | "Buffer", _) => Self::BufferContent,
            ("LWLock", "lockmanager" | "lockfastpath") => Self::LockManager,
            ("Lock", "transactionid" | "tuple") => Self::RowLock,
            ("Lock", "extend") => Self::RelationExtension,
            ("Lock", _) => Self::OtherLock,
            ("Timeout", "spindelay") => Self::Spinlock,
            ("IO" | "IPC", _) if starts(&["datafile", "bufferio", "aio"]) => Self::DataIo,
            ("IPC" | "LWLock", "syncrep") => Self::Replication,
            ("Client", _) => Self::Client,
            _ => Self::Other,
        }
    }

    pub fn name(self) -> &'static str {
        self.name_and_remedy().0
    }

    pub fn remedy(self) -> &'static str {
        self.name_and_remedy().1
    }

    fn name_and_remedy(self) -> (&'static str, &'static str) {
        match self {
            Self::Cpu => (
                "CPU",
                "Running, or waiting to run. With many more sessions than cores, set pools.pooler.",
            ),
            Self::ProcArray => (
                "ProcArray",
                "Snapshots and commits queue on the list of backends. Run fewer: set pools.pooler.",
            ),
            Self::WalWrite => (
                "WALWrite",
                "Commits wait for the WAL flush. Run `bench commit`, or give WAL a faster device.",
            ),
            Self::WalInsert => (
                "WALInsert",
                "Writers queue for WAL buffers. Raise wal_buffers, and max_wal_size for fewer full-page images.",
            ),
            Self::TransactionStatus => (
                "transaction status",
                "The commit log's cache is contended. Set pools.pooler; from 17, raise transaction_buffers.",
            ),
            Self::Subtransactions => (
                "subtransactions",
                "Use fewer savepoints and shared row locks; from 17, raise subtransaction_buffers and multixact_*_buffers.",
            ),
            Self::BufferMapping => (
                "buffer mapping",
                "Buffers are replaced all the time. Raise shared_buffers, with host.hugepages: auto.",
            ),
            Self::BufferContent => (
                "buffer content",
                "Many sessions want one page. Spread hot rows and index inserts, or set pools.pooler.",
            ),
            Self::LockManager => (
                "lock manager",
                "The lock table is contended. Set pools.pooler, or lock less: prune partitions, drop unused indexes.",
            ),
            Self::RowLock => (
                "row locks",
                "Sessions queue for the same rows. Shorten transactions, spread the updates, or queue in pools.pooler instead.",
            ),
            Self::RelationExtension => (
                "relation extension",
                "Inserts queue to grow one table. Partition it; 16 and later extend in bulk.",
            ),
            Self::OtherLock => (
                "other locks",
                "A table or advisory lock is held. Find the holder with pg_blocking_pids().",
            ),
            Self::Spinlock => (
                "spinlocks",
                "A holder lost its CPU, or a cache line bounces between nodes. Set pools.pooler, or try placement.strategy: confine.",
            ),
            Self::DataIo => (
                "data I/O",
                "The working set is not in the buffers. Raise shared_buffers, or use faster storage.",
            ),
            Self::Replication => (
                "replication",
                "Commits wait for a synchronous standby. Check its disk and the network.",
            ),
            Self::Client => (
                "client",
                "The server waits for the client within a transaction. Use fewer round trips, or give the client more CPU.",
            ),
            Self::Other => {
                ("other", "Look the event up under \"Wait Events\" in PostgreSQL's manual.")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::WaitClass::{self, *};

    #[test]
    fn events_of_old_and_new_servers_find_their_class() {
        for (kind, event, class) in [
            ("LWLock", "ProcArray", ProcArray),
            ("IPC", "ProcArrayGroupUpdate", ProcArray),
            ("IPC", "ProcarrayGroupUpdate", ProcArray),
            ("LWLock", "WALWrite", WalWrite),
            ("IO", "WALSync", WalWrite),
            ("IO", "WalSync", WalWrite),
            ("LWLock", "WALInsert", WalInsert),
            ("LWLock", "XactSLRU", TransactionStatus),
            ("IPC", "XactGroupUpdate", TransactionStatus),
            ("LWLock", "MultiXactOffsetSLRU", Subtransactions),
            ("LWLock", "BufferMapping", BufferMapping),
            ("Lock", "transactionid", RowLock),
            ("Lock", "relation", OtherLock),
            ("IO", "DataFileRead", DataIo),
            ("Client", "ClientRead", Client),
            ("Extension", "ProcArray", Other),
        ] {
            assert_eq!(WaitClass::of(kind, event), class, "{kind}:{event}");
        }
    }
}
