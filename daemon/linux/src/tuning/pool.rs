//! Reads and resizes the kernel's huge page pools.

use std::time::{Duration, Instant};

use numasteer_model::host::hugepages::{Pool, Pools, total};
use numasteer_model::host::journal::PageCounts;
use numasteer_model::host::memory::{AfterRest, Memory, Pace, Room};
use numasteer_model::{Bytes, NodeId};

use super::Root;
use super::topology::{self, NODES};
use crate::{Error, Result};

const WHOLE_HOST: &str = "sys/kernel/mm/hugepages";

pub fn default_page_size(root: &Root) -> Option<Bytes> {
    root.meminfo("proc/meminfo").remove("Hugepagesize")
}

pub fn read_all(root: &Root) -> Pools {
    let size = |dir: &String| dir.rsplit_once("hugepages-")?.1.parse::<Bytes>().ok();
    let dirs = [format!("{WHOLE_HOST}/*"), format!("{NODES}/node*/hugepages/*")];
    let mut sizes: Vec<Bytes> =
        dirs.iter().flat_map(|dirs| root.glob(dirs)).filter_map(|d| size(&d)).collect();
    sizes.sort();
    sizes.dedup();
    let pools = sizes.into_iter().map(|size| (size, read(root, size)));
    Pools {
        default_page_size: default_page_size(root),
        by_size: pools.filter(|(size, pool)| size.0 > 0 && !pool.pages.is_empty()).collect(),
    }
}

pub fn read(root: &Root, page_size: Bytes) -> Pool {
    let reserved = root.parse(&file(root, page_size, None, "resv_hugepages"));
    let mut pool = Pool { busy: reserved.unwrap_or(0), ..Pool::default() };
    for node in nodes(root) {
        let count = |name| root.parse::<u64>(&file(root, page_size, Some(node), name));
        let Some(pages) = count("nr_hugepages") else { continue };
        let (free, surplus) =
            (count("free_hugepages").unwrap_or(pages), count("surplus_hugepages"));
        pool.pages.insert(node, pages.saturating_sub(surplus.unwrap_or(0)));
        pool.free.insert(node, free);
        pool.surplus += surplus.unwrap_or(0);
        pool.busy += pages.saturating_sub(free);
    }
    pool
}

pub fn memory(root: &Root, pooled: Bytes) -> Memory {
    let room = |figures: &std::collections::BTreeMap<String, Bytes>| {
        let droppable = ["Active(file)", "Inactive(file)", "SReclaimable"];
        let droppable: Bytes =
            droppable.iter().filter_map(|name| figures.get(*name)).copied().sum();
        let estimate = figures.get("MemFree").map(|free| *free + droppable);
        Room {
            total: figures.get("MemTotal").copied().unwrap_or_default(),
            available: figures.get("MemAvailable").copied().or(estimate),
        }
    };
    let host = root.meminfo("proc/meminfo");
    Memory {
        host: room(&host),
        nodes: nodes(root).into_iter().map(|id| (id, room(&topology::meminfo(root, id)))).collect(),
        swap: host.get("SwapTotal").copied().unwrap_or_default(),
        committed: host.get("Committed_AS").copied(),
        pooled,
        pressure: pressure(root, "full", "avg10="),
    }
}

/// Brings each node to its count, or while pages are in use, the whole pool to their total.
/// Pages in use are never taken away: they leave the pool once they are free.
pub fn resize(root: &Root, page_size: Bytes, wanted: &PageCounts) -> Result<()> {
    let set = |node, pages: u64| {
        root.write(&file(root, page_size, node, "nr_hugepages"), &pages.to_string())
    };
    let goal = total(wanted);
    let mut pool = read(root, page_size);
    // The files of single nodes miscount while any node has surplus pages; the host's does not.
    let overshoots = pool.busy > goal && total(&pool.pages) > goal;
    if root.is_live() && (pool.surplus > 0 || overshoots) {
        set(None, goal.min(total(&pool.pages) + pool.surplus))?;
        pool = read(root, page_size);
    }
    let only_total_counts = root.is_live() && pool.busy > 0;
    let mut excess =
        if only_total_counts { total(&pool.pages).saturating_sub(goal) } else { u64::MAX };
    for (node, now) in &pool.pages {
        let spare = now.saturating_sub(wanted.get(node).copied().unwrap_or(*now));
        let spare = if only_total_counts { spare.min(pool.free[node]).min(excess) } else { spare };
        if spare > 0 {
            set(Some(*node), now - spare)?;
            excess -= spare;
        }
    }
    if only_total_counts && excess > 0 {
        set(None, goal)?;
    }
    grow(root, page_size, wanted, only_total_counts)?;
    let got = read(root, page_size).pages;
    let is_met = |(node, pages): (&NodeId, &u64)| got.get(node).is_none_or(|got| got == pages);
    if (only_total_counts && total(&got) == goal) || wanted.iter().all(is_met) {
        return Ok(());
    }
    let granted =
        |(node, pages)| format!("node {node} has {} of {pages}", got.get(node).unwrap_or(&0));
    let by_node: Vec<String> = wanted.iter().map(granted).collect();
    let why = format!(
        "the kernel granted too few ({}); memory is fragmented or in use, so apply at boot, \
         before PostgreSQL starts",
        by_node.join(", ")
    );
    Err(Error::invalid(format!("{page_size} huge pages"), why))
}

/// Takes the nodes in turn, a step at a time, until each has its count or stops giving.
fn grow(root: &Root, page_size: Bytes, wanted: &PageCounts, stop_at_total: bool) -> Result<()> {
    const TRIES: u32 = 3;
    let mut pace = Pace::default();
    let mut turns: std::collections::VecDeque<_> =
        wanted.keys().map(|node| (*node, TRIES)).collect();
    let mut pages = read(root, page_size).pages;
    while let Some((node, tries)) = turns.pop_front() {
        let Some(&now) = pages.get(&node) else { continue };
        let room =
            if stop_at_total { total(wanted).saturating_sub(total(&pages)) } else { u64::MAX };
        let step = wanted[&node].saturating_sub(now).min(room).min(pace.pages(page_size));
        if step == 0 || tries == 0 {
            continue;
        }
        let (started, stalled_before) = (Instant::now(), stalled(root));
        root.write(&file(root, page_size, Some(node), "nr_hugepages"), &(now + step).to_string())?;
        let rest = pace.after_step(started.elapsed(), stalled(root).saturating_sub(stalled_before));
        rest.map_or(Ok(()), |rest| wait_for_calm(root, &mut pace, rest))?;
        pages = read(root, page_size).pages;
        let gave_all = pages.get(&node) >= Some(&(now + step));
        turns.push_back((node, if gave_all { tries } else { tries - 1 }));
    }
    Ok(())
}

fn wait_for_calm(root: &Root, pace: &mut Pace, mut rest: Duration) -> Result<()> {
    loop {
        let before = stalled(root);
        std::thread::sleep(rest);
        match pace.after_rest(rest, stalled(root).saturating_sub(before)) {
            AfterRest::GoOn => return Ok(()),
            AfterRest::Rest(longer) => rest = longer,
            AfterRest::GiveUp => {
                let why = "other processes keep waiting for memory, so numasteer backed off";
                return Err(Error::invalid("growing the huge page pool", why));
            }
        }
    }
}

/// The time since boot in which some task waited for memory; zero where the kernel keeps none.
fn stalled(root: &Root) -> Duration {
    Duration::from_micros(pressure(root, "some", "total=").unwrap_or(0))
}

fn pressure<T: std::str::FromStr>(root: &Root, line: &str, field: &str) -> Option<T> {
    let content = root.read("proc/pressure/memory").ok()?;
    let line = content.lines().find(|text| text.starts_with(line))?;
    line.split(' ').find_map(|part| part.strip_prefix(field))?.parse().ok()
}

fn nodes(root: &Root) -> Vec<NodeId> {
    let nodes: Vec<NodeId> = root.numbered(NODES, "node").into_iter().map(NodeId).collect();
    if nodes.is_empty() { vec![NodeId(0)] } else { nodes }
}

/// A node's file, or the whole host's, which also stands in on a kernel without nodes.
pub fn file(root: &Root, page_size: Bytes, node: Option<NodeId>, name: &str) -> String {
    let dir = match node.filter(|node| root.exists(&format!("{NODES}/node{node}"))) {
        Some(node) => format!("{NODES}/node{node}/hugepages"),
        None => WHOLE_HOST.into(),
    };
    format!("{dir}/hugepages-{}kB/{name}", page_size.0 >> 10)
}
