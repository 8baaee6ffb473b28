//! What a cluster is called in the policy, in commands and in reports.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const LONGEST: usize = 63;
/// In a dotted key, the first of these ends the name.
pub(crate) const SECTIONS: [&str; 3] = ["engine", "pools", "placement"];

/// Any printable text of up to 63 bytes. It is the user's: escape it where it is shown.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ClusterName(String);

/// The one cluster of a policy that has no `clusters`.
impl Default for ClusterName {
    fn default() -> Self {
        Self("default".into())
    }
}

impl ClusterName {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The nearest name to `text`, which a container or a unit chose, with room for a suffix.
    pub fn like(text: &str) -> Self {
        let plain = |c: char| if c.is_ascii_alphanumeric() || "_@".contains(c) { c } else { '-' };
        let name: String = text.chars().map(plain).take(LONGEST - 10).collect();
        name.trim_matches('-').parse().unwrap_or_else(|_| Self("cluster".into()))
    }

    /// One part of a path, different for each name.
    pub fn file_name(&self) -> String {
        let escaped = |byte: u8| match byte {
            _ if byte.is_ascii_alphanumeric() || b"_-@".contains(&byte) => char::from(byte).into(),
            _ => format!("+{byte:02x}"),
        };
        self.0.bytes().map(escaped).collect()
    }

    /// The dotted key of its own `key`.
    pub fn key(&self, key: &str) -> String {
        format!("clusters.{self}.{key}")
    }
}

impl FromStr for ClusterName {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let is_section = |part: &str| SECTIONS.contains(&part);
        let why = match name {
            "" => "is empty",
            "all" => "would read as every cluster; for that, write `clusters: all`",
            _ if name.split('.').any(is_section) => "has the name of a section in it",
            _ if name.len() > LONGEST => {
                return Err(format!("a cluster's name has at most {LONGEST} bytes"));
            }
            _ if name.contains(char::is_control) => "has a control character",
            _ => return Ok(Self(name.into())),
        };
        Err(format!("the cluster name `{name}` {why}"))
    }
}

impl TryFrom<String> for ClusterName {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        name.parse()
    }
}

impl AsRef<str> for ClusterName {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for ClusterName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_one_part_of_a_path_and_of_a_key() {
        let name: ClusterName = "../é 1.5".parse().unwrap();
        assert_eq!(name.file_name(), "+2e+2e+2f+c3+a9+201+2e5");
        let key = name.key("engine.settings.a.pools");
        assert_eq!(
            ClusterName::split_key(&key),
            Some(("../é 1.5", Some("engine.settings.a.pools")))
        );
    }

    #[test]
    fn whatever_a_container_is_called_gives_a_valid_name() {
        let names = ["shop_db", "a.pools\x1b", "all", "", &"x".repeat(99)].map(ClusterName::like);
        let expected = ["shop_db", "a-pools", "cluster", "cluster", &"x".repeat(53)];
        assert_eq!(names.each_ref().map(ClusterName::as_str), expected);
    }
}
