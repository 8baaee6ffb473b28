//! The mount table.

use std::path::PathBuf;

use super::Root;

pub(super) struct Mount {
    /// `major:minor`
    pub device: String,
    /// The directory of the file system that shows at `point`.
    pub subtree: PathBuf,
    pub point: PathBuf,
    pub kind: String,
    pub source: String,
    pub options: String,
}

/// Later mounts hide earlier ones.
pub(super) fn read(root: &Root) -> Vec<Mount> {
    let mount = |line: &str| {
        let (place, system) = line.split_once(" - ")?;
        let (place, system): (Vec<_>, Vec<_>) =
            (place.split(' ').collect(), system.split(' ').collect());
        Some(Mount {
            device: place.get(2)?.to_string(),
            subtree: unescape(place.get(3)?).into(),
            point: unescape(place.get(4)?).into(),
            kind: system.first()?.to_string(),
            source: unescape(system.get(1)?),
            options: system.get(2)?.to_string(),
        })
    };
    root.read("proc/self/mountinfo").unwrap_or_default().lines().filter_map(mount).collect()
}

fn unescape(field: &str) -> String {
    field.replace("\\040", " ").replace("\\011", "\t").replace("\\012", "\n").replace("\\134", "\\")
}
