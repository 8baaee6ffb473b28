//! Which block devices get the disk settings.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use numasteer_model::policy::{HostPolicy, Selection};
use numasteer_model::status::EngineNeeds;

use super::Root;
use super::mounts::{self, Mount};

/// Names in /sys/block, or why there are none.
pub fn chosen(
    root: &Root,
    policy: &HostPolicy,
    needs: &EngineNeeds,
) -> Result<Vec<String>, String> {
    match (&policy.disks, &needs.data_dir) {
        (Some(Selection::Only(names)), _) => Ok(names.clone()),
        (Some(Selection::All), _) => {
            let mut disks = root.list("sys/block");
            disks.retain(|disk| root.parse(&format!("sys/block/{disk}/removable")) != Some(1));
            if disks.is_empty() { Err("this host has no fixed disk".into()) } else { Ok(disks) }
        }
        (None, Some(data_dir)) => under(root, data_dir),
        (None, None) => Err("no data directory is known; set engine.data_dir or host.disks".into()),
    }
}

pub fn is_stacked(root: &Root, disk: &str) -> bool {
    !root.list(&format!("sys/block/{disk}/slaves")).is_empty()
}

/// The disks of the directory's own mount and of the mounts inside it. Links inside it are not
/// followed, because the database user could point them anywhere.
pub fn under(root: &Root, data_dir: &Path) -> Result<Vec<String>, String> {
    let real = data_dir
        .ancestors()
        .find_map(|dir| Some(dir.canonicalize().ok()?.join(data_dir.strip_prefix(dir).ok()?)));
    let dir = real.filter(|_| root.is_live()).unwrap_or_else(|| data_dir.into());
    let mounts = mounts::read(root);
    let above = mounts.iter().filter(|mount| dir.starts_with(&mount.point));
    let own = above.max_by_key(|mount| mount.point.components().count());
    let inside = mounts.iter().filter(|mount| mount.point.starts_with(&dir) && mount.point != dir);
    let mut disks = BTreeSet::new();
    for device in own.into_iter().chain(inside).flat_map(|mount| devices(root, mount)) {
        add_with_those_below(root, &device, &mut disks);
    }
    if disks.is_empty() {
        let kind = own.map_or("an unknown file system", |mount| &mount.kind);
        return Err(format!(
            "{} is on {kind}, with no block device; set host.disks",
            dir.display()
        ));
    }
    Ok(disks.into_iter().collect())
}

/// Btrfs mounts have made-up device numbers, and may span several devices.
fn devices(root: &Root, mount: &Mount) -> Vec<PathBuf> {
    let numbered = format!("sys/dev/block/{}", mount.device);
    if root.exists(&numbered) {
        return vec![root.path(&numbered)];
    }
    let source = root.path(&mount.source).canonicalize().unwrap_or(mount.source.clone().into());
    let name = source.file_name().and_then(|name| name.to_str());
    let Some(name) = name.filter(|_| mount.source.starts_with("/dev/")) else { return Vec::new() };
    let members = root.glob(&format!("sys/fs/btrfs/*/devices/{name}"));
    let names = match members.first().and_then(|member| member.rsplit_once('/')) {
        Some((devices, _)) => root.list(devices),
        None => vec![name.into()],
    };
    names.iter().map(|name| root.path(&format!("sys/class/block/{name}"))).collect()
}

fn add_with_those_below(root: &Root, device: &Path, disks: &mut BTreeSet<String>) {
    let Ok(mut dir) = device.canonicalize() else { return };
    if dir.join("partition").exists() {
        dir.pop();
    }
    let Some(name) = dir.file_name().and_then(|name| name.to_str()) else { return };
    if disks.insert(name.into()) {
        for below in root.list(&format!("sys/block/{name}/slaves")) {
            add_with_those_below(root, &root.path(&format!("sys/class/block/{below}")), disks);
        }
    }
}
