//! The other programs and files that set what we set.

use std::collections::BTreeMap;

use numasteer_linux::root::matches;
use numasteer_linux::tuning::Root;
use numasteer_model::host::report::Row;
use numasteer_model::host::{Target, journal};
use numasteer_model::policy::HostPolicy;

use super::tuned;

/// A file hides those of the same name in later directories.
pub(super) const SYSCTL_DIRS: [&str; 5] =
    ["etc/sysctl.d", "run/sysctl.d", "usr/local/lib/sysctl.d", "usr/lib/sysctl.d", "lib/sysctl.d"];
pub(super) const PROGRAMS: [&str; 3] = ["tuned", "numad", "irqbalance"];
pub(super) const ENABLED_UNITS: &str = "etc/systemd/system/multi-user.target.wants";

#[derive(Default)]
pub(super) struct Rivals {
    /// Patterns of paths from the root, and who sets them.
    claims: Vec<(String, String)>,
    /// How each program that runs or will run is described, by its name.
    pub programs: BTreeMap<&'static str, String>,
}

impl Rivals {
    pub fn find(root: &Root) -> Self {
        let mut rivals = Self::default();
        let running = processes(root);
        for program in PROGRAMS {
            let enabled = root.path(&format!("{ENABLED_UNITS}/{program}.service")).is_symlink();
            match running.get(program) {
                Some(pid) => {
                    rivals.programs.insert(program, format!("{program} runs as pid {pid}"))
                }
                None if enabled => {
                    rivals.programs.insert(program, format!("{program} starts at boot"))
                }
                None => None,
            };
        }
        if rivals.programs.contains_key("numad") {
            rivals.claim("proc/sys/kernel/numa_balancing", "numad (it balances nodes by itself)");
            rivals.claim(
                "sys/kernel/mm/transparent_hugepage/khugepaged/scan_sleep_millisecs",
                "numad",
            );
        }
        if rivals.programs.contains_key("irqbalance") {
            rivals.claim(super::probe::IRQ_FILES, "irqbalance");
        }
        rivals.add_tuned(root);
        rivals.add_sysctl_files(root);
        rivals
    }

    pub fn named_in(&self, row: Row) -> Row {
        Row { owners: row.path.as_deref().map(|path| self.of(path)).unwrap_or_default(), ..row }
    }

    /// Who else sets the file at `path`, or its twin.
    pub fn of(&self, path: &str) -> Vec<String> {
        let path = path.trim_start_matches('/');
        let twin = journal::twin_file(path);
        let is_pool = path.ends_with("/nr_hugepages");
        let claims = self.claims.iter().filter(|(pattern, _)| {
            matches(pattern, path)
                || Some(pattern) == twin.as_ref()
                || (is_pool && pattern == "proc/sys/vm/nr_hugepages")
        });
        claims.map(|(_, owner)| owner.clone()).collect()
    }

    fn claim(&mut self, pattern: impl Into<String>, owner: impl Into<String>) {
        self.claims.push((pattern.into(), owner.into()));
    }

    fn add_tuned(&mut self, root: &Root) {
        let profile = root.read("etc/tuned/active_profile").unwrap_or_default();
        let Ok(import) = tuned::import(root, &profile) else { return };
        let state = match self.programs.get_mut("tuned") {
            Some(described) => {
                *described += &format!(", with the profile {profile}");
                ""
            }
            None => ", not running now",
        };
        let pools = import.left_out.iter().filter(|left| left.option == "vm.nr_hugepages");
        let pools =
            pools.map(|left| (Target::Sysctl("vm/nr_hugepages".into()), left.value.clone()));
        for (target, value) in import.settings.clone().into_iter().chain(pools) {
            self.claim_target(&target, format!("TuneD (profile {profile}{state}) sets {value}"));
        }
    }

    fn claim_target(&mut self, target: &Target, owner: String) {
        for pattern in patterns(target) {
            self.claim(pattern, owner.clone());
        }
    }

    fn add_sysctl_files(&mut self, root: &Root) {
        let mut by_name = BTreeMap::new();
        for dir in SYSCTL_DIRS {
            for name in root.list(dir).into_iter().filter(|name| name.ends_with(".conf")) {
                by_name.entry(name.clone()).or_insert(format!("{dir}/{name}"));
            }
        }
        // Debian links sysctl.d/99-sysctl.conf to /etc/sysctl.conf.
        let mut seen = std::collections::BTreeSet::new();
        let files = ["etc/sysctl.conf".to_string()].into_iter().chain(by_name.into_values());
        for file in
            files.filter(|file| root.path(file).canonicalize().is_ok_and(|f| seen.insert(f)))
        {
            let bytes = std::fs::read(root.path(&file)).unwrap_or_default();
            for (index, line) in String::from_utf8_lossy(&bytes).lines().enumerate() {
                let assignment =
                    line.split_once('=').filter(|_| !line.trim().starts_with(['#', ';']));
                let Some((name, value)) = assignment else { continue };
                let name = name.trim().trim_start_matches('-');
                let owner = format!("/{file}:{} sets {name} = {}", index + 1, value.trim());
                self.claim_target(&Target::sysctl_pattern(name), owner);
            }
        }
    }
}

/// Tells who sets a file: another program, or the policy's `host` section.
pub fn owners(root: &Root, policy: &HostPolicy) -> impl Fn(&str) -> Vec<String> + use<> {
    let mut rivals = Rivals::find(root);
    for target in policy.settings.keys() {
        rivals.claim_target(target, format!("the policy sets host.{target}"));
    }
    move |path| rivals.of(path)
}

/// The files that may be behind a setting.
pub(super) fn patterns(target: &Target) -> Vec<String> {
    match target {
        Target::Sysctl(path) => {
            let moved = numasteer_model::host::sysctls::in_debugfs(path);
            let moved = moved.map(|name| format!("{}/sched/{name}", super::files::DEBUGFS));
            [format!("proc/sys/{path}")].into_iter().chain(moved).collect()
        }
        Target::Sysfs(path) => vec![format!("sys/{path}")],
        Target::Disk(file) => vec![format!("sys/block/*/queue/{file}")],
        Target::Irqs => vec![super::probe::IRQ_FILES.into()],
    }
}

/// A pid for each of `PROGRAMS` that runs.
pub(super) fn processes(root: &Root) -> BTreeMap<&'static str, u32> {
    let program = |pid: u32| {
        let name = root.read(&format!("proc/{pid}/comm")).ok()?;
        PROGRAMS.into_iter().find(|program| *program == name).map(|program| (program, pid))
    };
    root.numbered("proc", "").into_iter().filter_map(program).collect()
}

/// By its pid file, which is cheap enough to ask often.
pub fn numad_runs(root: &Root) -> bool {
    let name = |pid: u32| root.read(&format!("proc/{pid}/comm")).ok();
    root.parse("run/numad.pid").and_then(name).is_some_and(|name| name == "numad")
}
