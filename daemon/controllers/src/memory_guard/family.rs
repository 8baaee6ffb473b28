//! A server's processes and their memory. One is read only if it has run since its last reading.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use numasteer_linux::Result;
use numasteer_linux::steering::own_memory::{self, OwnMemory};
use numasteer_linux::steering::process::{self, Process};
use numasteer_model::memory_guard::{Backend, Growth};
use numasteer_model::{Bytes, Pid};
use numasteer_postgres::title::{self, Kind};

/// Bytes a second of CPU time. Not even clearing huge pages is faster.
const FASTEST: f64 = 16e9;
/// The maps of a process that has mapped less than this beyond the postmaster's are not read.
const LEAST_DYNAMIC: Bytes = Bytes::mib(4);

type Segments = BTreeMap<u64, Bytes>;

pub struct Family {
    postmaster: Pid,
    in_namespace: bool,
    /// The postmaster's. Each child seems to have as much from the fork on.
    inherited: OwnMemory,
    inherited_segments: Segments,
    members: BTreeMap<Pid, Member>,
    /// By leader.
    workers: BTreeMap<Pid, Vec<Pid>>,
    /// Segments that several sessions use, such as those of the statistics.
    common_segments: BTreeSet<u64>,
}

struct Member {
    process: Process,
    /// As the server knows it, and so as its workers' titles have it.
    own_pid: Pid,
    /// `None` until it has set its title.
    kind: Option<Kind>,
    /// Its CPU time at the last reading.
    ran: Option<Duration>,
    size: Bytes,
    mapped: Bytes,
    segments: Segments,
    growth: Growth,
}

impl Family {
    pub fn new(postmaster: Pid) -> Self {
        Self {
            postmaster,
            in_namespace: process::own_pid(postmaster).is_ok_and(|own| own != postmaster),
            inherited: OwnMemory::default(),
            inherited_segments: Segments::new(),
            members: BTreeMap::new(),
            workers: BTreeMap::new(),
            common_segments: BTreeSet::new(),
        }
    }

    /// Afterwards no size is further out than `tolerance`.
    pub fn read_all(&mut self, tolerance: Bytes) -> Result<()> {
        let inherited = OwnMemory::of(self.postmaster)?;
        if std::mem::replace(&mut self.inherited, inherited).mapped != inherited.mapped {
            self.inherited_segments =
                own_memory::shared_segments(self.postmaster).unwrap_or_default();
        }
        let mut members = std::mem::take(&mut self.members);
        // The list can skip a child while another exits, so it does not say who has gone.
        members.retain(|_, member| self.read(member, tolerance));
        for pid in process::children(self.postmaster).unwrap_or_default() {
            if !members.contains_key(&pid)
                && let Some(mut member) = self.meet(pid)
                && self.read(&mut member, tolerance)
            {
                members.insert(pid, member);
            }
        }
        self.members = members;
        self.find_groups();
        Ok(())
    }

    /// Reads one backend and its workers.
    pub fn read_group(&mut self, leader: Pid) {
        for pid in Vec::from_iter(self.group(leader).map(|member| member.process.pid)) {
            if let Some(mut member) = self.members.remove(&pid)
                && self.read(&mut member, Bytes::ZERO)
            {
                self.members.insert(pid, member);
            }
        }
    }

    fn meet(&self, pid: Pid) -> Option<Member> {
        let stat = process::stat(pid).ok().filter(|stat| stat.parent == self.postmaster)?;
        Some(Member {
            process: stat.process,
            own_pid: if self.in_namespace { process::own_pid(pid).ok()? } else { pid },
            kind: None,
            ran: None,
            size: Bytes::ZERO,
            mapped: Bytes::ZERO,
            segments: Segments::new(),
            growth: Growth::default(),
        })
    }

    /// Returns false if it has gone.
    fn read(&self, member: &mut Member, tolerance: Bytes) -> bool {
        let pid = member.process.pid;
        let Some(ran) = own_memory::cpu_clock(pid) else { return false };
        let is_ordinary = member.kind == Some(Kind::Client) && member.segments.is_empty();
        let tolerance = if is_ordinary { tolerance.0 as f64 } else { 0.0 };
        match member.ran.map(|before| ran.checked_sub(before)) {
            // The pid has passed to another process.
            Some(None) => return false,
            Some(Some(since)) if since.as_secs_f64() * FASTEST <= tolerance => return true,
            _ => {}
        }
        // One that exits shows no memory while it frees it, and keeps its last size until then.
        let Ok(memory) = OwnMemory::of(pid) else { return true };
        let is_known = member.ran.replace(ran).is_some();
        member.size =
            memory.anonymous.saturating_sub(self.inherited.anonymous) + memory.page_tables;
        if is_known && !is_ordinary && Process::find(pid).ok() != Some(member.process) {
            return false;
        }
        if member.kind.is_none() {
            member.kind = title::kind_of(&process::title(pid).unwrap_or_default());
        }
        if std::mem::replace(&mut member.mapped, memory.mapped) != memory.mapped {
            let has_some = memory.mapped >= self.inherited.mapped + LEAST_DYNAMIC;
            let segments = has_some.then(|| own_memory::shared_segments(pid).ok());
            member.segments = segments.flatten().unwrap_or_default();
            member.segments.retain(|inode, _| !self.inherited_segments.contains_key(inode));
        }
        true
    }

    fn find_groups(&mut self) {
        self.workers.clear();
        self.common_segments.clear();
        let mut users = BTreeMap::new();
        for (&pid, member) in &self.members {
            let leader = match member.kind {
                Some(Kind::ParallelWorker { leader }) if self.in_namespace => {
                    self.members.iter().find(|(_, it)| it.own_pid == leader).map(|(pid, _)| *pid)
                }
                Some(Kind::ParallelWorker { leader }) => Some(leader),
                _ => None,
            };
            leader.into_iter().for_each(|it| self.workers.entry(it).or_default().push(pid));
            let user = leader.unwrap_or(pid);
            let is_shared = |inode: &&u64| *users.entry(**inode).or_insert(user) != user;
            self.common_segments.extend(member.segments.keys().filter(is_shared));
        }
    }

    fn group(&self, leader: Pid) -> impl Iterator<Item = &Member> {
        let workers = self.workers.get(&leader).into_iter().flatten().copied();
        [leader].into_iter().chain(workers).filter_map(|pid| self.members.get(&pid))
    }

    /// With its size and its workers only.
    fn sized(&self, leader: Pid) -> Backend {
        let mut segments =
            Segments::from_iter(self.group(leader).flat_map(|it| it.segments.clone()));
        segments.retain(|inode, _| !self.common_segments.contains(inode));
        let dynamic: Bytes = segments.into_values().sum();
        let size = dynamic + self.group(leader).map(|it| it.size).sum();
        let workers = self.group(leader).count().saturating_sub(1) as u32;
        Backend { dynamic, workers, ..Backend::new(leader, size) }
    }

    /// All but parallel workers, each with whether its title is a helper's.
    fn leaders(&self) -> impl Iterator<Item = (Pid, Bytes, bool)> {
        let is_leader =
            |(_, it): &(&Pid, &Member)| !matches!(it.kind, Some(Kind::ParallelWorker { .. }));
        self.members.iter().filter(is_leader).map(|(&pid, member)| {
            let is_alone = member.segments.is_empty() && !self.workers.contains_key(&pid);
            let size = if is_alone { member.size } else { self.sized(pid).size };
            (pid, size, member.kind == Some(Kind::Helper))
        })
    }

    pub fn held_by_clients(&self) -> Bytes {
        self.leaders().filter(|(.., is_helper)| !is_helper).map(|(_, size, _)| size).sum()
    }

    /// Those that have `least` or more, the largest first.
    pub fn largest(&self, least: Bytes) -> Vec<(Bytes, Pid)> {
        let large = self.leaders().filter(|(_, size, _)| *size >= least);
        let mut large = Vec::from_iter(large.map(|(pid, size, _)| (size, pid)));
        large.sort_unstable_by(|a, b| b.cmp(a));
        large
    }

    /// Its class and its state are left for the caller to fill in.
    pub fn backend(&mut self, now: Duration, pid: Pid) -> Option<Backend> {
        let backend = self.sized(pid);
        let growth = self.members.get_mut(&pid)?.growth.up_to(now, backend.size);
        Some(Backend { growth, ..backend })
    }

    /// Whether the pid is still the child's that was read. If not, it is met anew.
    pub fn confirm(&mut self, pid: Pid) -> bool {
        let now = self.meet(pid).map(|member| member.process);
        let is_same = now.is_some() && now == self.members.get(&pid).map(|member| member.process);
        if !is_same {
            self.members.remove(&pid);
        }
        is_same
    }

    pub fn size_of(&self, pid: Pid) -> Option<Bytes> {
        self.members.get(&pid).map(|member| member.size)
    }
}
