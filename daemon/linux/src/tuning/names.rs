//! Tells a misspelt setting from one that this kernel happens to lack.

use std::io::ErrorKind;

use numasteer_model::host::{Target, sysctls};
use numasteer_model::policy::{ClusterPolicy, PolicyError, nearest};

use super::Root;

/// Enough for a file in each idle state of each of 2,048 CPUs.
const MOST_PATHS: usize = 100_000;

pub fn check(policy: &ClusterPolicy, root: &Root) -> Result<(), PolicyError> {
    for target in policy.host.settings.keys().filter(|target| !target.is_known()) {
        let fault = match target {
            Target::Sysctl(path) => sysctl_fault(root, target, path),
            Target::Sysfs(path) => sysfs_fault(root, path),
            Target::Disk(_) | Target::Irqs => None,
        };
        if let Some(why) = fault {
            return Err(policy.origins.error(&target.to_string(), why));
        }
    }
    Ok(())
}

fn sysctl_fault(root: &Root, target: &Target, path: &str) -> Option<String> {
    let is_sysctl = |path: &str| root.path(&format!("proc/sys/{path}")).is_file();
    if is_sysctl(path) || sysctls::for_all_interfaces(path).is_some_and(|all| is_sysctl(&all)) {
        return None;
    }
    let name = target.to_string();
    let mut real: Vec<String> = Target::known_sysctls().map(|known| known.to_string()).collect();
    if !root.exists("proc/sys") {
        // Such a capture can show no name to be wrong, but a near miss is still a typo.
        real.retain(|known| known.len().abs_diff(name.len()) <= 1);
        nearest(&name, &real)?;
    }
    collect_sysctls(root, "proc/sys", &mut real);
    let leaf = format!(".{}", name.rsplit('.').next().unwrap_or_default());
    let meant = nearest(&name, &real).or_else(|| real.iter().find(|real| real.ends_with(&leaf)));
    Some(format!("this kernel has no sysctl `{name}`{}", suggestion(meant)))
}

fn collect_sysctls(root: &Root, dir: &str, names: &mut Vec<String>) {
    for name in root.list(dir) {
        let path = format!("{dir}/{name}");
        if root.path(&path).symlink_metadata().is_ok_and(|entry| entry.is_dir()) {
            collect_sysctls(root, &path, names);
        } else {
            names.push(Target::Sysctl(path["proc/sys/".len()..].into()).to_string());
        }
    }
}

fn sysfs_fault(root: &Root, path: &str) -> Option<String> {
    let pattern = format!("sys/{path}");
    let Some(found) = root.glob_within(&pattern, MOST_PATHS) else {
        return Some(format!(
            "/{pattern} leads to more than {MOST_PATHS} paths; spell out more of it, with fewer `*`"
        ));
    };
    for file in &found {
        let real = root.path(file).canonicalize().ok()?;
        if !real.starts_with(root.path("sys")) {
            return Some(format!("/{file} leads out of /sys, to {}", real.display()));
        } else if real.is_dir() {
            return Some(format!("/{file} is a directory"));
        }
    }
    let hidden =
        root.path(&pattern).metadata().is_err_and(|e| e.kind() == ErrorKind::PermissionDenied);
    if !found.is_empty() || hidden {
        return None;
    }
    let (dir, file) = pattern.rsplit_once('/')?;
    let dirs = root.glob(dir);
    // A capture holds only part of /sys, and a pattern may be for devices that this host lacks.
    if dirs.is_empty() && (!root.is_live() || dir.contains('*')) {
        return None;
    }
    let meant = dirs.first().and_then(|dir| nearest(file, root.list(dir)));
    Some(format!("this host has no /{pattern}{}", suggestion(meant.as_ref())))
}

fn suggestion(meant: Option<&String>) -> String {
    meant.map(|name| format!("; did you mean `{name}`?")).unwrap_or_default()
}
