//! A hugetlb cgroup limit below the segment lets PostgreSQL start, even with `huge_pages=try`,
//! and then kills it with SIGBUS when it first touches a page too many.

use std::path::{Path, PathBuf};

use numasteer_model::Bytes;

use super::mounts::{self, Mount};
use super::{Root, pool};
use crate::{Error, Result};

/// The size of huge page that a mapping gets unless it asks for another.
pub fn default_page_size(root: &Root) -> Option<Bytes> {
    pool::default_page_size(root)
}

/// Whether [`check`] could fail, for any size of page.
pub fn exists(root: &Root) -> bool {
    let sizes = pool::read_all(root).by_size.into_keys().chain(pool::default_page_size(root));
    sizes.into_iter().any(|page_size| check(root, Bytes::gib(1 << 20), page_size).is_err())
}

/// Fails if this process's cgroup, or one above it, has no room for the segment in huge pages.
/// `page_size` is the kernel's default size where it is `None`.
pub fn check(root: &Root, segment_bytes: Bytes, page_size: impl Into<Option<Bytes>>) -> Result<()> {
    let Some(page_size) = page_size.into().or_else(|| pool::default_page_size(root)) else {
        return Ok(());
    };
    let needed = Bytes(segment_bytes.0.next_multiple_of(page_size.0.max(1)));
    let files =
        [("max", "current"), ("rsvd.max", "rsvd.current"), ("limit_in_bytes", "usage_in_bytes")];
    for group in own_cgroups(root, "hugetlb") {
        for (limit_file, usage_file) in files {
            let path = |file| format!("{}/hugetlb.{page_size}.{file}", group.display());
            let Some(limit) = root.parse(&path(limit_file)).map(Bytes) else { continue };
            let used = root.parse(&path(usage_file)).map_or(Bytes::ZERO, Bytes);
            if needed + used > limit {
                let why = format!(
                    "this hugetlb cgroup limit is {} with {} in use, and PostgreSQL's segment needs \
                     {}: it would die of SIGBUS. Raise the limit, or set `host.hugepages: off`",
                    limit.human(),
                    used.human(),
                    needed.human()
                );
                return Err(Error::invalid(path(limit_file), why));
            }
        }
    }
    Ok(())
}

/// The directories of our cgroup and those above it, in each hierarchy that may have `controller`.
pub fn own_cgroups(root: &Root, controller: &str) -> Vec<PathBuf> {
    let mounts = mounts::read(root);
    let is_listed = |list: &str| list.split(',').any(|name| name == controller);
    let directories = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (usual, fits): (_, &dyn Fn(&&Mount) -> bool) = match controllers {
            "" => ("/sys/fs/cgroup".into(), &|mount| mount.kind == "cgroup2"),
            _ if is_listed(controllers) => (format!("/sys/fs/cgroup/{controller}"), &|mount| {
                mount.kind == "cgroup" && is_listed(&mount.options)
            }),
            _ => return None,
        };
        let (top, subtree) = match mounts.iter().rfind(fits) {
            Some(mount) => (mount.point.as_path(), mount.subtree.as_path()),
            None => (Path::new(&usual), Path::new("/")),
        };
        let inside = Path::new(group).strip_prefix(subtree).unwrap_or(Path::new(""));
        Some(inside.ancestors().map(|dir| top.join(dir).components().collect()).collect::<Vec<_>>())
    };
    let memberships = root.read("proc/self/cgroup").unwrap_or_default();
    memberships.lines().filter_map(directories).flatten().collect()
}
