//! A length of time, as a policy or a command line gives it.

use std::time::Duration;

/// `14d`, `2 hours` or `1h30m`. Letter case counts only in `M`, which is a month.
pub fn duration(text: &str) -> Option<Duration> {
    let parse = |text: &str| humantime::parse_duration(text.trim()).ok();
    parse(text).or_else(|| parse(&text.to_lowercase()))
}
