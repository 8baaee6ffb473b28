//! Finds a TuneD profile and those that it includes.

use std::path::{Path, PathBuf};

use numasteer_linux::tuning::{Root, names};
use numasteer_model::host::tuned::{self, Import, Profile};
use numasteer_model::policy::{PolicyError, nearest};

/// The administrator's profiles come before the shipped ones; TuneD 2.23 added `profiles/`.
pub(super) const DIRS: [&str; 4] =
    ["etc/tuned/profiles", "etc/tuned", "usr/lib/tuned/profiles", "usr/lib/tuned"];
const FILE: &str = "tuned.conf";
const MOST_FILES: usize = 64;

/// `profile` is a name, several names as for `tuned-adm profile`, a directory, or a tuned.conf.
pub fn import(root: &Root, profile: &str) -> Result<Import, PolicyError> {
    let mut finder = Finder { dirs: DIRS.map(|dir| root.path(dir)).into(), seen: Vec::new() };
    let mut merged = Profile::default();
    let path = Path::new(profile);
    if profile.contains('/') || path.is_file() {
        let file = if path.is_dir() { path.join(FILE) } else { path.into() };
        let file = std::path::absolute(&file).unwrap_or(file);
        finder.dirs.splice(0..0, file.ancestors().nth(2).map(PathBuf::from));
        finder.read(&file, &mut merged)?;
    } else {
        profile.split_whitespace().try_for_each(|name| finder.include(name, &mut merged))?;
    }
    if finder.seen.is_empty() {
        return Err(PolicyError::new("no TuneD profile is named"));
    }
    Ok(tuned::import(profile, &merged, &|policy| names::check(policy, root)))
}

struct Finder {
    dirs: Vec<PathBuf>,
    seen: Vec<PathBuf>,
}

impl Finder {
    /// As in TuneD, no file is read twice; so a profile in /etc can include its shipped namesake.
    fn include(&mut self, name: &str, merged: &mut Profile) -> Result<(), PolicyError> {
        let bare = name.trim_start_matches('-');
        let places = self.dirs.iter().map(|dir| dir.join(bare).join(FILE));
        let files: Vec<PathBuf> = places.filter_map(|file| file.canonicalize().ok()).collect();
        if let Some(file) = files.iter().find(|file| !self.seen.contains(file)) {
            return self.read(file, merged);
        } else if !files.is_empty() || name.starts_with('-') || name.contains("${") {
            return Ok(());
        }
        let entries =
            self.dirs.iter().flat_map(|dir| dir.read_dir().into_iter().flatten().flatten());
        let known = entries.filter_map(|entry| entry.file_name().into_string().ok());
        let hint = nearest(name, known).map(|near| format!("; did you mean `{near}`?"));
        Err(PolicyError::new(format!(
            "no TuneD profile `{name}` in /etc/tuned or /usr/lib/tuned{}",
            hint.unwrap_or_default()
        )))
    }

    fn read(&mut self, file: &Path, merged: &mut Profile) -> Result<(), PolicyError> {
        let fail =
            |why: &dyn std::fmt::Display| PolicyError::new(format!("{}: {why}", file.display()));
        self.seen.push(file.canonicalize().map_err(|error| fail(&error))?);
        if self.seen.len() > MOST_FILES {
            return Err(fail(&"the profile includes too many others"));
        }
        let text =
            Root::live().read(&file.to_string_lossy()).map_err(|error| fail(&error.cause))?;
        let profile = Profile::parse(&text).map_err(|why| fail(&why))?;
        profile.includes().iter().try_for_each(|name| self.include(name, merged))?;
        merged.merge(profile);
        Ok(())
    }
}
