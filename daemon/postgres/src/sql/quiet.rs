//! Keeping the sessions that only watch out of the server's log.
//!
//! A `SET` would itself be logged, so the settings are given at login. A server refuses the login
//! over one that the role may not change, so the first session finds out which it may.

use postgres::Client;
use postgres::types::Type;

use crate::Result;

const SETTINGS: [(&str, &str); 8] = [
    ("log_statement", "none"),
    ("log_duration", "off"),
    ("log_min_duration_statement", "-1"),
    ("log_min_duration_sample", "-1"),
    ("log_transaction_sample_rate", "0"),
    ("log_disconnections", "off"),
    ("auto_explain.log_min_duration", "-1"),
    ("pgaudit.log", "none"),
];

/// For `options` in the startup packet.
pub fn options(client: &mut Client, major: Option<u32>) -> Result<String> {
    let may_set = match major {
        Some(15..) => "has_parameter_privilege(name, 'SET')",
        _ => "current_setting('is_superuser')::bool AND current_setting(name, true) IS NOT NULL",
    };
    let query = format!("SELECT name FROM unnest($1) name WHERE {may_set}");
    let names = SETTINGS.map(|(name, _)| name).to_vec();
    let rows = client.query_typed(&query, &[(&names, Type::TEXT_ARRAY)])?;
    let allowed: Vec<&str> = rows.iter().filter_map(|row| row.try_get(0).ok()).collect();
    let settings = SETTINGS.iter().filter(|(name, _)| allowed.contains(name));
    Ok(settings.map(|(name, value)| format!("-c {name}={value} ")).collect())
}
