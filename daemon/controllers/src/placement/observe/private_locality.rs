//! How much of the backends' private memory is on the node that they run on, from a bounded sample.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use numasteer_linux::steering::private_pages::{self, PageMap};
use numasteer_linux::steering::{nodes_of, process};
use numasteer_model::Pid;
use numasteer_model::placement::Backend;

use super::Draws;
use super::host::Machine;

const MOST_STRETCHES: usize = 96;
const MOST_PAGES: usize = 128;
const LOOKS_KEPT: usize = 12;
/// Older looks say little of the backends that run now.
const OLDEST_LOOK: Duration = Duration::from_secs(150);

#[derive(Default)]
pub struct PrivateLocality {
    /// The time of each of the last looks, with its local pages and all its pages.
    looks: VecDeque<(Instant, (usize, usize))>,
    failure: Option<String>,
    draws: Draws,
}

impl PrivateLocality {
    /// Looks at one backend, a busy one if there is any.
    pub fn advance(&mut self, backends: &[Backend], machine: &Machine) {
        self.failure = None;
        let mut candidates: Vec<Pid> =
            backends.iter().filter(|one| one.load.running > 0.0).map(|one| one.pid).collect();
        if candidates.is_empty() {
            candidates.extend(backends.iter().map(|one| one.pid));
        }
        let Some(&pid) = candidates.get(self.draws.below(candidates.len() as u64) as usize) else {
            return self.looks.clear();
        };
        match look(pid, machine) {
            Ok(counts) => {
                self.looks.truncate(LOOKS_KEPT - 1);
                self.looks.push_front((Instant::now(), counts));
            }
            Err(why) => self.failure = Some(why.to_string()),
        }
    }

    pub fn share(&self) -> Result<f64, String> {
        let recent = self.looks.iter().filter(|(at, _)| at.elapsed() <= OLDEST_LOOK);
        let (local, all) = recent.fold((0, 0), |sum, (_, look)| (sum.0 + look.0, sum.1 + look.1));
        match all {
            0 => Err(self.failure.clone().unwrap_or_else(|| "no client is connected".into())),
            _ => Ok(local as f64 / all as f64),
        }
    }
}

fn look(pid: Pid, machine: &Machine) -> numasteer_linux::Result<(usize, usize)> {
    let (map, stretches) =
        (PageMap::open(pid)?, private_pages::stretches(pid)?.take(1 << 16).collect::<Vec<_>>());
    let mut pages = Vec::new();
    for stretch in stretches.iter().step_by(stretches.len().div_ceil(MOST_STRETCHES).max(1)) {
        pages.extend(map.own_pages(stretch)?);
    }
    let chosen: Vec<u64> =
        pages.iter().copied().step_by(pages.len().div_ceil(MOST_PAGES).max(1)).collect();
    let here = machine.node_of(process::stat(pid)?.last_cpu);
    let nodes: Vec<_> = nodes_of(pid, &chosen)?.into_iter().flatten().collect();
    Ok((nodes.iter().filter(|&&node| Some(node) == here).count(), nodes.len()))
}
