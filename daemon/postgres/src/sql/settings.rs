//! The settings of our sessions. Given at login, they outrank every default of the server, the
//! role and the database.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    Work,
    /// It asks the same for long.
    Watch,
    /// It is over in moments, or given up.
    Question,
    ReadSettings,
}

impl Purpose {
    /// What changes the server belongs in its log.
    pub fn is_quiet(self) -> bool {
        matches!(self, Self::Watch | Self::Question)
    }
}

/// Nothing we run may hold a lock or a session for long, or resolve a name that a user defined.
const BOUNDS: &[&str] = &[
    "search_path=pg_catalog",
    "statement_timeout=4s",
    "lock_timeout=1s",
    "idle_in_transaction_session_timeout=4s",
];

/// What a statement means, and whether it may run.
const MEANING: &[&str] = &[
    "role=none",
    "default_transaction_read_only=off",
    r"default_transaction_isolation=read\ committed",
    "default_transaction_deferrable=off",
    "default_tablespace=",
    "exit_on_error=off",
    "row_security=on",
    "standard_conforming_strings=on",
    "array_nulls=on",
    "transform_null_equals=off",
    "quote_all_identifiers=off",
    "bytea_output=hex",
    "DateStyle=ISO,MDY",
    "IntervalStyle=postgres",
    "extra_float_digits=1",
    "client_min_messages=error",
];

/// We take no worker from the server's own queries, and wait for no standby.
const COST: &[&str] =
    &["jit=off", "max_parallel_workers_per_gather=0", "work_mem=4MB", "synchronous_commit=local"];

/// A server refuses the login over a setting that it does not know.
const SINCE: [(u32, &str); 2] = [(14, "idle_session_timeout=4s"), (17, "transaction_timeout=0")];

/// For `options` in the startup packet.
pub fn options(purpose: Purpose, major: Option<u32>) -> String {
    let cost = if purpose == Purpose::ReadSettings { &[] } else { COST };
    let newer = SINCE.iter().filter(|(since, _)| major >= Some(*since)).map(|(_, setting)| setting);
    let settings = BOUNDS.iter().chain(MEANING).chain(cost).chain(newer);
    settings.map(|setting| format!("-c {setting} ")).collect()
}
