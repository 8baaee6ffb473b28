//! The primary's settings that a standby must match.

/// A hot standby stops replaying unless each of these is at least its primary's. Beside each is
/// what `pg_controldata` calls it.
pub(super) const LIMITS: [(&str, &str); 5] = [
    ("max_connections", "max_connections"),
    ("max_worker_processes", "max_worker_processes"),
    ("max_wal_senders", "max_wal_senders"),
    ("max_prepared_transactions", "max_prepared_xacts"),
    ("max_locks_per_transaction", "max_locks_per_xact"),
];

/// Settings that name a file which a server reads, relative to its data directory.
pub(super) const FILES: [&str; 7] = [
    "krb_server_keyfile",
    "ssl_ca_file",
    "ssl_cert_file",
    "ssl_crl_dir",
    "ssl_crl_file",
    "ssl_dh_params_file",
    "ssl_key_file",
];
