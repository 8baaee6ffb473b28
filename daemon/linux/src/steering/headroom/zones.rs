//! What /proc/zoneinfo says that each node has left.

use std::collections::BTreeMap;

use numasteer_model::huge_pages::NodeRoom;
use numasteer_model::{Bytes, NodeId, NodeSet};

pub(super) fn for_huge_pages(
    zones: &str,
    blocks: &str,
    page: Bytes,
    huge: Bytes,
) -> BTreeMap<NodeId, NodeRoom> {
    let order = (huge.0 / page.0).ilog2() as usize;
    let mut nodes = BTreeMap::<NodeId, NodeRoom>::new();
    for zone in zones.split("Node ").filter_map(Zone::parse) {
        let room = nodes.entry(zone.node).or_default();
        room.spare += Bytes(zone.spare_pages() * page.0);
        // A zone with nothing to spare does not give its free blocks away.
        let whole = zone.free_blocks(blocks).skip(order).zip(0..).map(|(count, at)| count << at);
        room.whole += whole.sum::<u64>().min(zone.spare_pages() >> order);
    }
    nodes
}

/// What the nodes have in all, and what can be had of it, counting cache that can be dropped.
pub(super) fn total_and_available(zones: &str, nodes: &NodeSet, page: Bytes) -> (Bytes, Bytes) {
    let zones = zones.split("Node ").filter_map(Zone::parse).filter(|it| nodes.contains(it.node));
    let (mut total, mut available) = (0, 0);
    for zone in zones {
        let [managed, active, inactive] =
            ["managed ", "nr_zone_active_file ", "nr_zone_inactive_file "]
                .map(|it| sum(zone.text, it));
        total += managed;
        // A node's slab is listed with its first zone. As in MemAvailable, half of it counts.
        available += sum(zone.text, "nr_slab_reclaimable ") / 2;
        available += (zone.free_pages + active + inactive).saturating_sub(zone.kept_pages);
    }
    (Bytes(total * page.0), Bytes(available * page.0))
}

/// Free pages on the CPUs' own lists, which no other count includes.
pub(super) fn free_on_cpus(zones: &str, nodes: Option<&NodeSet>, page: Bytes) -> Bytes {
    let zones = zones.split("Node ").filter_map(Zone::parse);
    let zones = zones.filter(|zone| nodes.is_none_or(|nodes| nodes.contains(zone.node)));
    Bytes(zones.map(|zone| sum(zone.text, "count:")).sum::<u64>() * page.0)
}

fn sum(text: &str, name: &str) -> u64 {
    let values = text.lines().filter_map(|line| line.trim_start().strip_prefix(name));
    values.filter_map(|value| value.trim().parse::<u64>().ok()).sum()
}

struct Zone<'a> {
    node: NodeId,
    name: &'a str,
    text: &'a str,
    free_pages: u64,
    /// The low watermark, and what it keeps for allocations that can go nowhere else.
    kept_pages: u64,
}

impl<'a> Zone<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let (node, name) = text.lines().next()?.split_once(", zone")?;
        let field = |name: &str| text.lines().find_map(|line| line.trim_start().strip_prefix(name));
        let number = |name| field(name)?.trim().parse::<u64>().ok();
        let kept =
            field("protection:")?.split([' ', '(', ',', ')']).flat_map(str::parse::<u64>).max()?;
        Some(Self {
            node: NodeId(node.parse().ok()?),
            name: name.trim(),
            text,
            free_pages: number("pages free ")?,
            kept_pages: number("low ")? + kept,
        })
    }

    fn spare_pages(&self) -> u64 {
        self.free_pages.saturating_sub(self.kept_pages)
    }

    /// How many it has of each order.
    fn free_blocks(&self, buddyinfo: &'a str) -> impl Iterator<Item = u64> {
        let start = ["Node", &format!("{},", self.node), "zone", self.name];
        let line = buddyinfo.lines().find(|line| line.split_whitespace().take(4).eq(start));
        line.unwrap_or_default().split_whitespace().skip(4).flat_map(str::parse)
    }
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
        let room = for_huge_pages(&zones, blocks, Bytes::kib(4), Bytes::mib(2));
        assert_eq!(room, [(NodeId(0), NodeRoom { spare: Bytes::mib(20), whole: 5 })].into());
    }
}
