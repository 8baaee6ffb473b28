//! Names the process behind a shortage that is not the doing of a query.

use std::time::Duration;

use numasteer_linux::steering::own_memory::OwnMemory;
use numasteer_linux::steering::{container, process};
use numasteer_model::incident::Culprit;
use numasteer_model::memory_guard::{Holder, LEAST_TO_END};
use numasteer_model::{Bytes, Pid};

const MOST_SUSPECTS: usize = 32;
/// Between the two readings that tell which of them grows.
const WATCHED_FOR: Duration = Duration::from_millis(100);
const LEAST_GROWTH: Bytes = Bytes::kib(256);

/// The largest processes in a scope.
pub struct Suspects {
    at: Duration,
    sizes: Vec<(Bytes, Pid)>,
}

fn size_of(pid: Pid) -> Option<Bytes> {
    OwnMemory::of(pid).ok().map(|memory| memory.total())
}

/// From its cgroup alone. A container's name would take reading files that a user can make hang.
fn unit_of(pid: Pid) -> Option<String> {
    let membership = process::read(pid, "cgroup").ok()?;
    let mut names = membership.rsplit(['/', '\n']);
    names.find(|name| name.ends_with(".service") || name.ends_with(".scope")).map(Into::into)
}

impl Suspects {
    pub fn gather(
        now: Duration,
        is_known_to_be_small: impl Fn(Pid) -> bool,
        is_in_scope: impl Fn(Pid) -> bool,
    ) -> Self {
        let all = process::all().unwrap_or_default().into_iter();
        let sizes = all
            .filter(|pid| !is_known_to_be_small(*pid))
            .filter_map(|pid| Some((size_of(pid)?, pid)));
        let mut sizes =
            Vec::from_iter(sizes.filter(|(size, pid)| *size >= LEAST_TO_END && is_in_scope(*pid)));
        sizes.sort_unstable_by(|a, b| b.cmp(a));
        sizes.truncate(MOST_SUSPECTS);
        Self { at: now, sizes }
    }

    pub fn have_been_watched(&self, now: Duration) -> bool {
        now >= self.at + WATCHED_FOR
    }

    /// The one that has grown most since, or else the largest if it has `least`.
    pub fn likeliest(&self, least: Bytes) -> Option<Holder> {
        let judged = |&(before, pid): &(Bytes, Pid)| {
            let size = size_of(pid)?;
            let growth = Some(size.saturating_sub(before)).filter(|it| *it >= LEAST_GROWTH);
            (growth.is_some() || size >= least).then_some((growth, size, pid))
        };
        let (_, size_bytes, pid) = self.sizes.iter().filter_map(judged).max()?;
        let command = container::names(pid).ok().map(|names| names.command);
        let culprit = Culprit { pid: Some(pid), command, unit: unit_of(pid), ..Culprit::default() };
        Some(Holder { culprit, size_bytes, ..Holder::default() })
    }
}
