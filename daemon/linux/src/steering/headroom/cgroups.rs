//! The memory limits of a process's cgroup and of those above it, under either version.

use std::path::Path;

use numasteer_model::Bytes;
use numasteer_model::memory_guard::Room;

use crate::root::Root;

#[derive(Clone, Debug)]
pub(super) struct Cgroups {
    root: Root,
    is_v1: bool,
    /// The process's own, then each one above it.
    pub paths: Vec<String>,
}

impl Cgroups {
    /// `membership` is the text of /proc/PID/cgroup.
    pub fn new(root: &Root, membership: &str) -> Self {
        let path_in = |wanted: &str| {
            membership.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
                controllers.split(',').any(|name| name == wanted).then_some(Path::new(path))
            })
        };
        let v1 = path_in("memory");
        let paths = v1.or_else(|| path_in("")).into_iter().flat_map(Path::ancestors);
        let paths = paths.map(|path| path.to_string_lossy().into()).collect();
        Self { root: root.clone(), is_v1: v1.is_some(), paths }
    }

    fn file(&self, path: &str, name: &str) -> String {
        format!("sys/fs/cgroup{}{path}/memory.{name}", if self.is_v1 { "/memory" } else { "" })
    }

    /// `None` for `max` too.
    fn size(&self, path: &str, name: &str) -> Option<Bytes> {
        self.root.parse(&self.file(path, name)).map(Bytes)
    }

    /// Above `memory.high` nothing is killed, but all of the cgroup's processes are held up.
    pub fn limit(&self, path: &str) -> Option<Bytes> {
        let names: &[&str] = if self.is_v1 { &["limit_in_bytes"] } else { &["max", "high"] };
        names.iter().filter_map(|name| self.size(path, name)).min()
    }

    fn usage(&self, path: &str) -> Option<Bytes> {
        self.size(path, if self.is_v1 { "usage_in_bytes" } else { "current" })
    }

    /// Version 1's limit and usage of memory and swap together.
    fn with_swap(&self, path: &str) -> Option<(Bytes, Bytes)> {
        let limit = self.is_v1.then(|| self.size(path, "memsw.limit_in_bytes"))??;
        Some((limit, self.size(path, "memsw.usage_in_bytes")?))
    }

    /// The least that any of them has left with no reclaim at all.
    pub fn least_free(&self) -> Option<Bytes> {
        let alone = |path: &str| Some((self.limit(path)?, self.usage(path)?));
        let pairs = self.paths.iter().flat_map(|path| [alone(path), self.with_swap(path)]);
        pairs.flatten().map(|(limit, usage)| limit.saturating_sub(usage)).min()
    }

    /// `swap` is what the host and version 2's limits leave of it.
    pub fn room(&self, path: &str, swap: Bytes) -> Option<Room> {
        let total = self.limit(path)?;
        // Before the usage: the other way round, a large file that is deleted between the two
        // reads would look like a full cgroup with no cache.
        let droppable = self.droppable(path)?;
        let left =
            |limit: Bytes, usage: Bytes| limit.saturating_sub(usage.saturating_sub(droppable));
        let mut room = Room { total, memory: left(total, self.usage(path)?), swap };
        if let Some((limit, usage)) = self.with_swap(path) {
            let in_all = left(limit, usage);
            room.memory = room.memory.min(in_all);
            room.swap = swap.min(in_all.saturating_sub(room.memory));
        }
        Some(room)
    }

    /// Shared memory counts as `file` and as `cache`, but is on neither of these lists.
    fn droppable(&self, path: &str) -> Option<Bytes> {
        let stat = self.root.read(&self.file(path, "stat")).ok()?;
        let figure = |name: &str| {
            stat.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<u64>().ok())
        };
        Some(Bytes(match self.is_v1 {
            true => figure("total_active_file ")? + figure("total_inactive_file ")?,
            false => {
                let slab = figure("slab_reclaimable ").unwrap_or(0);
                figure("active_file ")? + figure("inactive_file ")? + slab / 2
            }
        }))
    }

    /// The least swap that version 2's limits leave the process.
    pub fn swap_left(&self) -> Option<Bytes> {
        let left = |path: &String| {
            Some(self.size(path, "swap.max")?.saturating_sub(self.size(path, "swap.current")?))
        };
        self.paths.iter().filter(|_| !self.is_v1).filter_map(left).min()
    }

    /// With a swappiness of 0, a cgroup at its limit kills and does not swap.
    pub fn swaps_at_limit(&self) -> bool {
        let own = self.paths.first().filter(|_| self.is_v1);
        let file = own.map_or("proc/sys/vm/swappiness".into(), |it| self.file(it, "swappiness"));
        self.root.parse::<u32>(&file) != Some(0)
    }

    /// Version 1 has none.
    pub fn pressure_file(&self, path: &str) -> String {
        self.file(path, "pressure")
    }
}
