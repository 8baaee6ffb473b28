//! What systemd and the kernel say of other units.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use numasteer_model::CpuSet;
use numasteer_model::classes::Weight;

use crate::Result;
use crate::error::output_of;

#[derive(Debug, Default)]
pub struct Unit {
    pub exists: bool,
    /// Empty unless it runs.
    cgroup: String,
    /// In the order in which they count.
    files: Vec<PathBuf>,
}

impl Unit {
    pub fn is_running(&self) -> bool {
        !self.cgroup.is_empty()
    }

    /// `membership` is a process's /proc/PID/cgroup.
    pub fn holds(&self, membership: &str) -> bool {
        let mut paths = membership.lines().filter_map(|line| line.splitn(3, ':').nth(2));
        self.is_running() && paths.any(|path| Path::new(path).starts_with(&self.cgroup))
    }

    /// The last of its files but `ours` that gives one of `keys` a value.
    pub fn file_that_sets(&self, keys: &[&str], ours: &str) -> Option<&Path> {
        let mut theirs = self.files.iter().rev().filter(|file| !file.ends_with(ours));
        let (file, has_value) = theirs.find_map(|file| {
            let text = fs::read_to_string(file).ok()?;
            let mut pairs = text.lines().rev().filter_map(|line| line.split_once('='));
            let (_, value) = pairs.find(|(key, _)| keys.contains(&key.trim()))?;
            Some((file, !value.trim().is_empty()))
        })?;
        has_value.then_some(file)
    }

    pub fn weight(&self) -> Option<Weight> {
        // On cgroup v1, systemd turns a weight of 100 into 1024 shares, rounding down.
        let of_shares = |shares: u32| (shares * 100).div_ceil(1024).try_into().ok();
        let in_v1 = || of_shares(self.in_cgroup("/cpu", "cpu.shares")?);
        self.in_cgroup("", "cpu.weight").or_else(in_v1).map(Weight)
    }

    pub fn cpus(&self) -> Option<CpuSet> {
        self.in_cgroup("", "cpuset.cpus.effective")
    }

    fn in_cgroup<T: std::str::FromStr>(&self, hierarchy: &str, file: &str) -> Option<T> {
        let path = self
            .is_running()
            .then(|| format!("/sys/fs/cgroup{hierarchy}{}/{file}", self.cgroup))?;
        fs::read_to_string(path).ok()?.trim().parse().ok()
    }
}

/// One for each name. A template is asked for through an instance of it.
pub fn show(names: &[&str]) -> Result<Vec<Unit>> {
    let properties = "--property=LoadState,ControlGroup,FragmentPath,DropInPaths";
    let instances = names.iter().map(|name| name.replace("@.", "@numasteer."));
    let shown =
        output_of(Command::new("systemctl").args(["show", properties, "--"]).args(instances))?;
    let unit = |block: &str| {
        let value =
            |key: &str| block.lines().find_map(|line| line.strip_prefix(key)).unwrap_or_default();
        // systemd quotes a path that has a backslash, as an escaped unit name does.
        let drop_ins =
            value("DropInPaths=").split(' ').map(|it| it.trim_matches('"').replace(r"\\", r"\"));
        Unit {
            exists: value("LoadState=") != "not-found",
            cgroup: value("ControlGroup=").into(),
            files: [value("FragmentPath=").into()]
                .into_iter()
                .chain(drop_ins.map(PathBuf::from))
                .collect(),
        }
    };
    Ok(shown.split("\n\n").map(unit).collect())
}

/// Those that run, and those that are installed.
pub fn all() -> Result<Vec<String>> {
    let mut names = Vec::new();
    for list in ["list-units", "list-unit-files"] {
        let options = ["--type=service,slice,scope", "--plain", "--no-legend", "--full"];
        let listed = output_of(Command::new("systemctl").arg(list).args(options))?;
        names.extend(
            listed.lines().filter_map(|line| line.split_whitespace().next()).map(String::from),
        );
    }
    Ok(names)
}

/// Has systemd read the files of these units, and bring the cgroups of those that run in line.
pub fn reload<'a>(names: impl Iterator<Item = &'a String>) -> Result<()> {
    output_of(Command::new("systemctl").arg("daemon-reload"))?;
    let list = ["list-units", "--plain", "--no-legend", "--full", "--"];
    let patterns = names.map(|name| name.replace("@.", "@*."));
    for line in output_of(Command::new("systemctl").args(list).args(patterns))?.lines() {
        // systemd 257 leaves a cgroup as it is until a property is set. This one changes nothing
        // and writes no file. A systemd that lacks it (before 248) has done the work in the reload.
        let mut nudge = Command::new("systemctl");
        nudge.args(["set-property", "--runtime", "--"]).args(line.split_whitespace().next());
        let _unknown_or_stopped = output_of(nudge.arg("Markers="));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_file_that_names_a_key_decides_and_ours_is_passed_over() {
        let dir = tempfile::tempdir().unwrap();
        let texts = [
            ("unit", "CPUWeight = 50\nAllowedCPUs=0"),
            ("ours", "CPUWeight=1"),
            ("late", "#CPUWeight=2\nAllowedCPUs="),
        ];
        let write =
            |(name, text)| fs::write(dir.path().join(name), text).map(|()| dir.path().join(name));
        let unit = Unit { files: texts.map(|it| write(it).unwrap()).into(), ..Unit::default() };
        assert_eq!(unit.file_that_sets(&["CPUWeight"], "ours"), Some(&*dir.path().join("unit")));
        assert_eq!(unit.file_that_sets(&["AllowedCPUs"], "ours"), None);
    }

    #[test]
    fn a_slice_holds_what_lies_under_it() {
        let slice = Unit { cgroup: "/db.slice".into(), ..Unit::default() };
        assert!(
            slice.holds("0::/db.slice/pg.service\n") && !slice.holds("0::/db.slices/pg.service\n")
        );
        assert!(!Unit::default().holds("0::/db.slice/pg.service\n"));
    }
}
