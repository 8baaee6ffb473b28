//! A streaming standby of a server on this host: its copy, its settings and how far behind it is.
//!
//! Nothing is stored in the primary. The standby streams through a guard process, which holds a
//! temporary slot for it, and it cannot run without that process.

mod config;
mod contents;
mod copy;
mod disks;
pub mod guard;
mod inherited;
mod lag;
mod primary;
pub mod readers;
mod record;
mod slot;
mod unlogged;
mod wal;

pub use self::config::{Config, Limits};
pub use self::copy::{Copy, State, retire};
pub use self::disks::Disks;
pub use self::lag::{Lag, Reading};
pub use self::primary::Primary;
pub use self::slot::Slot;
pub use self::unlogged::Unlogged;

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

/// One word of a command that PostgreSQL gives to a shell, after it has replaced each `%`.
fn shell_word(path: &std::path::Path) -> String {
    format!("'{}'", path.display().to_string().replace('\'', r"'\''").replace('%', "%%"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_path_stays_text_in_a_connection_string() {
        let text = super::connection_string(&[("host", r"/a b'\ port=1"), ("port", "5")]);
        assert_eq!(text, r"host='/a b\'\\ port=1' port=5");
    }
}
