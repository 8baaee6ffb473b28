//! How much memory can be taken before the kernel reclaims: on each node, and in a cgroup.

use std::collections::BTreeMap;
use std::path::Path;

use numasteer_model::huge_pages::{NodeRoom, Room};
use numasteer_model::{Bytes, NodeId, Pid};

use super::maps::base_page_size;
use super::process;
use crate::Result;
use crate::root::Root;

/// For huge pages of `size` that are charged to `pid`.
pub fn for_huge_pages(pid: Pid, size: Bytes) -> Result<Room> {
    let root = Root::live();
    let read = |file| root.read_exactly(file, u64::MAX);
    let (zones, blocks) = (read("proc/zoneinfo")?, read("proc/buddyinfo")?);
    Ok(Room {
        nodes: nodes(&zones, &blocks, base_page_size(), size),
        cgroup: in_cgroup(&root, &process::read(pid, "cgroup")?),
    })
}

fn nodes(zones: &str, blocks: &str, page: Bytes, huge: Bytes) -> BTreeMap<NodeId, NodeRoom> {
    let order = (huge.0 / page.0).ilog2() as usize;
    let mut nodes = BTreeMap::<NodeId, NodeRoom>::new();
    for zone in zones.split("Node ").filter_map(Zone::parse) {
        let room = nodes.entry(zone.node).or_default();
        room.spare += Bytes(zone.spare_pages * page.0);
        // A zone with nothing to spare does not give its free blocks away.
        let whole = zone.free_blocks(blocks).skip(order).zip(0..).map(|(count, at)| count << at);
        room.whole += whole.sum::<u64>().min(zone.spare_pages >> order);
    }
    nodes
}

struct Zone<'a> {
    node: NodeId,
    name: &'a str,
    /// Above the low watermark, and above what it keeps for allocations that can go nowhere else.
    spare_pages: u64,
}

impl<'a> Zone<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let (node, name) = text.lines().next()?.split_once(", zone")?;
        let field = |name: &str| text.lines().find_map(|line| line.trim_start().strip_prefix(name));
        let number = |name| field(name)?.trim().parse::<u64>().ok();
        let kept =
            field("protection:")?.split([' ', '(', ',', ')']).flat_map(str::parse::<u64>).max()?;
        let spare_pages = number("pages free ")?.saturating_sub(number("low ")? + kept);
        Some(Self { node: NodeId(node.parse().ok()?), name: name.trim(), spare_pages })
    }

    /// How many it has of each order.
    fn free_blocks(&self, buddyinfo: &'a str) -> impl Iterator<Item = u64> {
        let start = ["Node", &format!("{},", self.node), "zone", self.name];
        let line = buddyinfo.lines().find(|line| line.split_whitespace().take(4).eq(start));
        line.unwrap_or_default().split_whitespace().skip(4).flat_map(str::parse)
    }
}

/// The least that its cgroup, or any above it, has left.
fn in_cgroup(root: &Root, membership: &str) -> Option<Bytes> {
    const V1: [(&str, &str); 2] = [
        ("memory.limit_in_bytes", "memory.usage_in_bytes"),
        ("memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes"),
    ];
    const V2: [(&str, &str); 2] =
        [("memory.max", "memory.current"), ("memory.high", "memory.current")];
    let path_in = |wanted: &str| {
        membership.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            controllers.split(',').any(|name| name == wanted).then_some(Path::new(path))
        })
    };
    let (mount, path, limits) = match path_in("memory") {
        Some(path) => ("sys/fs/cgroup/memory", path, V1),
        None => ("sys/fs/cgroup", path_in("")?, V2),
    };
    let left = |dir: &Path, (limit, usage): (&str, &str)| {
        let read = |file| root.parse::<u64>(Path::new(mount).join(dir).join(file).to_str()?);
        Some(Bytes(read(limit)?.saturating_sub(read(usage)?)))
    };
    path.ancestors().flat_map(|dir| limits.map(|files| left(dir, files))).flatten().min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_zones_watermark_and_protection_are_not_spare() {
        let zone = |name: &str, free: u64, kept: u64| {
            format!(
                "Node {name}\n  pages free     {free}\n        min      800\n        low      1000\n\
                 \x20       protection: (0, 0, {kept}, {kept})\n      nr_free_pages {free}\n"
            )
        };
        let zones = zone("0, zone    DMA32", 9000, 20_000) + &zone("0, zone   Normal", 6120, 0);
        let blocks = "Node 0, zone    DMA32 0 0 0 0 0 0 0 0 0 0 8\n\
                      Node 0, zone   Normal 7 7 7 7 7 7 7 7 7 1 2\n";
        let room = nodes(&zones, blocks, Bytes::kib(4), Bytes::mib(2));
        assert_eq!(room, [(NodeId(0), NodeRoom { spare: Bytes::mib(20), whole: 5 })].into());
    }

    #[test]
    fn the_tightest_limit_above_a_process_counts_under_either_cgroup_version() {
        let dir = tempfile::tempdir().unwrap();
        for (file, value) in [
            ("a/memory.high", "900"),
            ("a/memory.current", "870"),
            ("a/b/memory.max", "500"),
            ("a/b/memory.current", "400"),
            ("c/memory.max", "max"),
            ("c/memory.current", "400"),
            ("memory/d/memory.limit_in_bytes", "70"),
            ("memory/d/memory.usage_in_bytes", "50"),
        ] {
            let path = dir.path().join("sys/fs/cgroup").join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, value).unwrap();
        }
        let left = |membership| in_cgroup(&Root::at(&dir).unwrap(), membership);
        let found = ["0::/a/b/pool\n", "0::/c\n", "4:memory:/d\n0::/a\n"].map(left);
        assert_eq!(found, [Some(Bytes(30)), None, Some(Bytes(20))]);
    }
}
