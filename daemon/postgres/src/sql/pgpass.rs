//! The owner's `~/.pgpass`, read as libpq reads it.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;

use crate::account::Account;

const LONGEST_FILE: u64 = 1 << 20;

pub struct Login<'a> {
    /// Each name that psql might be given for the address.
    pub hosts: &'a [&'a [u8]],
    pub port: u16,
    pub database: &'a [u8],
    pub role: &'a str,
}

/// A file that others may read is ignored, and so is a link to somebody else's.
pub fn password(file: File, account: &Account, login: &Login) -> Option<Vec<u8>> {
    let is_private = |about: &std::fs::Metadata| {
        about.uid() == account.uid.as_raw() && about.mode() & 0o077 == 0
    };
    file.metadata().ok().filter(is_private)?;
    let mut text = Vec::new();
    file.take(LONGEST_FILE).read_to_end(&mut text).ok()?;
    first_match(&text, login)
}

fn first_match(text: &[u8], login: &Login) -> Option<Vec<u8>> {
    let port = login.port.to_string();
    let wanted = [login.hosts, &[port.as_bytes()], &[login.database], &[login.role.as_bytes()]];
    bstr::ByteSlice::lines(text).find_map(|mut line| {
        for names in wanted {
            let is_wildcard = line.starts_with(b"*:");
            let field = next_field(&mut line);
            if !is_wildcard && !names.contains(&&field[..]) {
                return None;
            }
        }
        Some(next_field(&mut line))
    })
}

fn next_field(line: &mut &[u8]) -> Vec<u8> {
    let mut field = Vec::new();
    while let Some(&byte) = line.split_off_first().filter(|&&byte| byte != b':') {
        field.push(if byte == b'\\' { *line.split_off_first().unwrap_or(&byte) } else { byte });
    }
    field
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_line_that_matches_gives_the_password() {
        let text = b"# note\r\nother:*:*:*:no\r\n*:1:*:*:no\r\n\\:\\:1:5432:a\\:b:*:x\\:y\\\\\r\n*:*:*:app:z";
        let find = |database: &[u8], role| {
            first_match(text, &Login { hosts: &[b"localhost", b"::1"], port: 5432, database, role })
        };
        assert_eq!(find(b"a:b", "app"), Some(b"x:y\\".into()));
        assert_eq!(find(b"shop", "app"), Some(b"z".into()));
        assert_eq!(find(b"shop", "other"), None);
    }
}
