//! A streaming standby of a server on this host: its copy, its settings and how far behind it is.
//!
//! Nothing is stored in the primary. The standby's slot is temporary, so it ends with the standby's
//! connection, whether or not a daemon is there to see to it.

mod config;
mod copy;
mod lag;
mod primary;
pub mod readers;

pub use self::config::{Config, Limits};
pub use self::copy::{Copy, State, retire};
pub use self::lag::{Lag, Lsn, Reading};
pub use self::primary::Primary;

/// The `application_name` of its connection to the primary, by which `synchronous_standby_names`
/// would know it.
pub const APPLICATION: &str = "numasteer_standby";

/// A libpq connection string.
fn connection_string(pairs: &[(&str, &str)]) -> String {
    let pair = |(key, value): &(&str, &str)| {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "/._-,".contains(c);
        match !value.is_empty() && value.chars().all(is_plain) {
            true => format!("{key}={value}"),
            false => format!("{key}={}", quoted(value, "\\'")),
        }
    };
    pairs.iter().map(pair).collect::<Vec<_>>().join(" ")
}

/// libpq and the configuration file differ only in how they write a quote.
fn quoted(text: &str, quote: &str) -> String {
    format!("'{}'", text.replace('\\', "\\\\").replace('\'', quote))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_path_stays_text_in_a_connection_string() {
        let text = super::connection_string(&[("host", r"/a b'\ port=1"), ("port", "5")]);
        assert_eq!(text, r"host='/a b\'\\ port=1' port=5");
    }
}
