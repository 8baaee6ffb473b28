//! The stored form of a status.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::{CompactFormatter, Formatter, Serializer};

use crate::policy::may_hold_a_secret;
use crate::status::Status;

pub const WITHHELD: &str = "(value withheld)";

/// The history outlives a `reset`, so it does not hold what may be a password.
pub fn status_json(mut status: Status) -> serde_json::Result<String> {
    let overrides = status.overrides.iter_mut();
    overrides.filter(|(key, _)| may_hold_a_secret(key)).for_each(|(_, it)| *it = WITHHELD.into());
    status.last_reload_error = status.last_reload_error.map(without_excerpt);
    compact_json(&status)
}

/// The lines after the first quote the file.
pub fn without_excerpt(error: impl AsRef<str>) -> String {
    error.as_ref().lines().next().unwrap_or_default().into()
}

/// Figures keep three decimals, and small ones such as a disk's latency five. The rest is noise,
/// which would take most of the space.
pub fn compact_json(value: &impl Serialize) -> serde_json::Result<String> {
    let mut json = Vec::new();
    value.serialize(&mut Serializer::with_formatter(&mut json, Rounding))?;
    String::from_utf8(json).map_err(serde::ser::Error::custom)
}

struct Rounding;

impl Formatter for Rounding {
    fn write_f64<W: ?Sized + Write>(&mut self, writer: &mut W, value: f64) -> io::Result<()> {
        let scale = if value.abs() < 0.01 { 1e5 } else { 1e3 };
        // Adding 0 makes -0 plain.
        CompactFormatter.write_f64(writer, (value * scale).round() / scale + 0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_status_is_rounded_and_holds_no_password() {
        let mut status = Status::default();
        status.first_mut().remote_share = Some(0.123_456);
        status.last_reload_error = Some("p.yaml:3:1: bad\n3 | password=hunter2".into());
        for (key, value) in
            [("engine.settings.primary_conninfo", "hunter2"), ("pools.reserve", "1")]
        {
            status.overrides.insert(key.into(), value.into());
        }
        let json = status_json(status).unwrap();
        assert!(!json.contains("hunter2"), "{json}");
        let status = serde_json::from_str::<Status>(&json).unwrap();
        assert_eq!(status.first().remote_share, Some(0.123));
        assert_eq!(compact_json(&0.000_251_2).unwrap(), "0.00025");
        assert_eq!(status.overrides["pools.reserve"], "1");
    }
}
