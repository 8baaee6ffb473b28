//! Finding a cluster's name in a dotted key, though the name may have dots of its own.

use super::ClusterPolicy;
use crate::ClusterName;
use crate::cluster_name::SECTIONS;

impl ClusterName {
    /// The name in a dotted key under `clusters`, and the rest of the key.
    pub fn split_key(key: &str) -> Option<(&str, Option<&str>)> {
        let rest = key.strip_prefix("clusters.")?;
        let dots = || rest.match_indices('.').map(|(at, _)| at);
        let before = |sections: &[&str]| {
            dots().find(|at| {
                rest[at + 1..].split('.').next().is_some_and(|part| sections.contains(&part))
            })
        };
        // A name may have the word for a later section in it, so those are looked for last.
        let before_section = before(&SECTIONS).or_else(|| before(ClusterPolicy::SECTIONS));
        // A misspelt section is then reported as one.
        Some(match before_section.or(dots().next()) {
            Some(at) => (&rest[..at], Some(&rest[at + 1..])),
            None => (rest, None),
        })
    }
}
