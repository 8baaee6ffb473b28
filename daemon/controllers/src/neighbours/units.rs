//! What systemd and the kernel say of other units.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use numasteer_linux::steering::cgroup_masks;
use numasteer_model::CpuSet;
use numasteer_model::classes::Weight;
use numasteer_postgres::Result;
use numasteer_postgres::error::output_of;

#[derive(Debug, Default)]
pub struct Unit {
    pub exists: bool,
    /// The slice that it is in.
    pub slice: String,
    /// One while it runs, and for a template one for each instance that runs.
    pub cgroups: Vec<String>,
    /// In the order in which they count.
    pub files: Vec<PathBuf>,
}

impl Unit {
    pub fn is_running(&self) -> bool {
        !self.cgroups.is_empty()
    }

    /// `membership` is a process's /proc/PID/cgroup.
    pub fn holds(&self, membership: &str) -> bool {
        let mut paths = membership.lines().filter_map(|line| line.splitn(3, ':').nth(2));
        paths.any(|path| self.cgroups.iter().any(|cgroup| Path::new(path).starts_with(cgroup)))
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

    /// Every CPU on which one of its threads may run.
    pub fn masks(&self) -> Option<CpuSet> {
        let masks = self.cgroups.iter().flat_map(|cgroup| cgroup_masks::masks(cgroup));
        masks.map(|(_, mask)| mask).reduce(|all, mask| all.union(&mask))
    }

    fn in_cgroup<T: std::str::FromStr>(&self, hierarchy: &str, file: &str) -> Option<T> {
        let path = format!("/sys/fs/cgroup{hierarchy}{}/{file}", self.cgroups.first()?);
        fs::read_to_string(path).ok()?.trim().parse().ok()
    }
}

/// One for each name. A template is asked for through an instance of it.
pub fn show(names: &[&str]) -> Result<Vec<Unit>> {
    let properties = "--property=LoadState,Slice,ControlGroup,FragmentPath,DropInPaths";
    let instances = names.iter().map(|name| name.replace("@.", "@numasteer."));
    let shown =
        output_of(Command::new("systemctl").args(["show", properties, "--"]).args(instances))?;
    let unit = |(name, block): (&&str, &str)| {
        let value =
            |key: &str| block.lines().find_map(|line| line.strip_prefix(key)).unwrap_or_default();
        let files = [value("FragmentPath=")].into_iter().chain(value("DropInPaths=").split(' '));
        Ok(Unit {
            exists: value("LoadState=") != "not-found",
            slice: unquoted(value("Slice=")),
            cgroups: if name.contains("@.") { cgroups_of(name)? } else { cgroups_in(block) },
            files: files.map(|file| unquoted(file).into()).collect(),
        })
    };
    names.iter().zip(shown.split("\n\n")).map(unit).collect()
}

/// Of the unit while it runs, or of a template's instances.
pub fn cgroups_of(name: &str) -> Result<Vec<String>> {
    let show = ["show", "--property=ControlGroup", "--", &name.replace("@.", "@*.")];
    Ok(cgroups_in(&output_of(Command::new("systemctl").args(show))?))
}

fn cgroups_in(shown: &str) -> Vec<String> {
    let cgroups = shown.lines().filter_map(|line| line.strip_prefix("ControlGroup="));
    cgroups.filter(|cgroup| !cgroup.is_empty()).map(unquoted).collect()
}

/// systemd may quote a value that has a backslash, as an escaped unit name does.
fn unquoted(value: &str) -> String {
    value.trim_matches('"').replace(r"\\", r"\")
}

/// Where systemd puts the instances of `PREFIX@.service`, unless that names a slice.
pub fn slice_of_template(prefix: &str) -> String {
    format!("system-{}.slice", prefix.replace('\\', r"\x5c").replace('-', r"\x2d"))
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
    fn a_templates_slice_has_its_name_escaped() {
        assert_eq!(slice_of_template("pg-backup"), r"system-pg\x2dbackup.slice");
    }

    #[test]
    fn a_slice_holds_what_lies_under_it() {
        let slice = Unit { cgroups: vec!["/db.slice".into()], ..Unit::default() };
        assert!(
            slice.holds("0::/db.slice/pg.service\n") && !slice.holds("0::/db.slices/pg.service\n")
        );
        assert!(!Unit::default().holds("0::/db.slice/pg.service\n"));
    }
}
