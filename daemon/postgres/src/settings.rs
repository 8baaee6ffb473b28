//! A server's settings: where they come from, and what they mean for its segment.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use numasteer_model::Bytes;

pub type Settings = BTreeMap<String, String>;

/// The segment that a server will make when it next starts.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct NextStart {
    pub size: Bytes,
    /// `on`, `off` or `try`.
    pub huge_pages: String,
    pub is_system_v: bool,
    /// `None` for the kernel's default size.
    pub page_size: Option<Bytes>,
}

impl NextStart {
    /// Why it will take no huge pages at all.
    pub fn why_small_pages(&self) -> Option<&'static str> {
        match (self.huge_pages.as_str(), self.is_system_v) {
            ("off", _) => Some("PostgreSQL is set to huge_pages = off"),
            ("on", true) => Some(WOULD_NOT_START),
            (_, true) => Some("PostgreSQL's shared_memory_type = sysv takes no huge pages"),
            _ => None,
        }
    }

    pub fn would_start(&self) -> bool {
        !(self.huge_pages == "on" && self.is_system_v)
    }
}

pub const WOULD_NOT_START: &str = "PostgreSQL does not start with both huge_pages = on and \
     shared_memory_type = sysv; set the latter to mmap";

pub fn argument(name: &str, value: &str) -> [OsString; 2] {
    ["-c".into(), format!("{name}={value}").into()]
}

/// The settings on a postmaster's command line, as its `getopt` reads them. `-D` gives the
/// place of its configuration.
pub fn on_command_line(arguments: &[String]) -> Settings {
    const TAKE_A_VALUE: &str = "BcCDdfhkNoprStW-";
    let (mut settings, mut config_dir) = (Settings::new(), None);
    let mut arguments = arguments.iter().skip(1);
    while let Some(word) = arguments.next() {
        let Some(letters) = word.strip_prefix('-') else { continue };
        let Some(at) = letters.find(|letter| TAKE_A_VALUE.contains(letter)) else { continue };
        let value = match &letters[at + 1..] {
            "" => arguments.next().map_or("", String::as_str),
            joined => joined,
        };
        let setting = match &letters[at..=at] {
            "B" => Some(("shared_buffers", value)),
            "N" => Some(("max_connections", value)),
            "c" | "-" => value.split_once('='),
            "D" => config_dir.replace(value).and(None),
            _ => None,
        };
        settings.extend(
            setting.map(|(name, value)| (name.replace('-', "_").to_lowercase(), value.into())),
        );
    }
    if let Some(dir) = config_dir {
        settings.entry("config_file".into()).or_insert_with(|| format!("{dir}/postgresql.conf"));
    }
    settings
}

/// Debian keeps a cluster's configuration in `VERSION/NAME/` under `etc`, apart from its data.
pub fn debian_config_file(etc: &Path, data_dir: &Path) -> Option<PathBuf> {
    if data_dir.join("postgresql.conf").exists() {
        return None;
    }
    let data_dir = fs::canonicalize(data_dir).ok()?;
    let entries =
        |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    let names_data_dir = |file: &PathBuf| {
        let plain =
            fs::symlink_metadata(file).is_ok_and(|about| about.is_file() && about.len() < 1 << 20);
        let text = if plain { fs::read_to_string(file).unwrap_or_default() } else { String::new() };
        (text.lines().filter(|line| line.trim_start().starts_with("data_directory")))
            .filter_map(|line| fs::canonicalize(line.split('\'').nth(1)?).ok())
            .any(|named| named == data_dir)
    };
    entries(etc)
        .flat_map(|version| entries(&version))
        .map(|dir| dir.join("postgresql.conf"))
        .find(names_data_dir)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_line_is_read_in_each_of_its_spellings() {
        let words = "postgres -D /etc/pg -F -iB 4096 -N200 --Huge-Pages=off -k -c -c a.b=c=d -cx=";
        let settings = on_command_line(&words.split(' ').map(String::from).collect::<Vec<_>>());
        let expected = [
            ("a.b", "c=d"),
            ("config_file", "/etc/pg/postgresql.conf"),
            ("huge_pages", "off"),
            ("max_connections", "200"),
            ("shared_buffers", "4096"),
            ("x", ""),
        ];
        assert_eq!(settings, expected.map(|(name, value)| (name.into(), value.into())).into());
    }

    #[test]
    fn debians_configuration_is_found_by_the_data_directory_that_it_names() {
        let root = tempfile::tempdir().unwrap();
        let etc = root.path().join("etc");
        for name in ["main", "other"] {
            let (config, data) = (etc.join("15").join(name), root.path().join(name));
            fs::create_dir_all(&config).unwrap();
            fs::create_dir(&data).unwrap();
            let text =
                format!("#data_directory = '/'\ndata_directory = '{}' # why\n", data.display());
            fs::write(config.join("postgresql.conf"), text).unwrap();
        }
        let found = debian_config_file(&etc, &root.path().join("other"));
        assert_eq!(found, Some(etc.join("15/other/postgresql.conf")));
    }
}
