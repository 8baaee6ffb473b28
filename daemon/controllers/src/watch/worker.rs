//! Judges every cluster once a second, beside the other processes on the host.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use numasteer_linux::steering::load::{self, HostTicks};
use numasteer_model::watch::{ScanNeed, ScanPace};

use super::others::Others;
use super::server::{Reading, Watched};
use crate::controller::{Cause, Wake, Worker};
use crate::runtime::context::Context;

const TICK: Duration = Duration::from_secs(1);
/// So many servers are judged two seconds at a time while all is well, which halves the cost.
const MANY: usize = 10;
/// With no server, it only looks for new clusters.
const WITHOUT_SERVER: Duration = Duration::from_secs(5);
/// The processes of all clusters for which two files stay open, within the usual limit of 1,024.
const DESCRIPTORS: usize = 256;

struct Watcher {
    context: Context,
    clusters: Vec<Watched>,
    ticked_at: Option<Instant>,
    ticks: Option<HostTicks>,
    others: Others,
    scans: ScanPace,
    clock: Instant,
}

pub fn start(context: Context) -> Box<dyn Worker> {
    crate::threads::stay_on_one_node();
    Box::new(Watcher {
        context,
        clusters: Vec::new(),
        ticked_at: None,
        ticks: None,
        others: Others::default(),
        scans: ScanPace::default(),
        clock: Instant::now(),
    })
}

impl Worker for Watcher {
    fn tick(&mut self, _: Wake) -> Result<Option<Duration>> {
        // Rates over a moment would be noise.
        let early = self.ticked_at.map(|at| TICK.saturating_sub(at.elapsed()));
        if let Some(early) = early.filter(|early| *early > TICK / 10) {
            return Ok(Some(early));
        }
        let began = *self.ticked_at.insert(Instant::now());
        self.follow_clusters();
        let due: Vec<bool> = self.clusters.iter_mut().map(Watched::collect).collect();
        let outcome = if due.contains(&true) { self.judge(&due) } else { Ok(()) };
        self.clusters.iter_mut().for_each(Watched::publish);
        outcome?;
        let pace = match self.clusters.iter().filter(|it| it.has_server()).count() {
            0 => WITHOUT_SERVER,
            MANY.. if self.clusters.iter().all(Watched::is_calm) => 2 * TICK,
            _ => TICK,
        };
        Ok(Some(pace.saturating_sub(began.elapsed())))
    }

    fn let_go(&mut self, _: Cause) -> Result<()> {
        Ok(())
    }
}

impl Watcher {
    fn follow_clusters(&mut self) {
        let mut known = std::mem::take(&mut self.clusters);
        for engine in self.context.clusters.all() {
            let at = known.iter().position(|it| Arc::ptr_eq(&it.cluster, &engine.cluster));
            let known = at.map(|at| known.swap_remove(at));
            self.clusters.push(known.unwrap_or_else(|| Watched::new(engine.cluster)));
        }
    }

    fn judge(&mut self, due: &[bool]) -> Result<()> {
        let (ticks, descriptors) = (load::host_ticks()?, DESCRIPTORS / self.clusters.len());
        let clusters = self.clusters.iter_mut().zip(due);
        let readings: Vec<Option<Reading>> =
            clusters.map(|(it, due)| due.then(|| it.read(&ticks, descriptors)).flatten()).collect();
        let busy = self.ticks.as_ref().map_or(0.0, |then| ticks.cpus_since(then, |_| true).0);
        self.ticks = Some(ticks);
        self.look_at_others(Vec::from_iter(readings.iter().flatten()), busy);
        for (at, reading) in readings.into_iter().enumerate() {
            let Some((mut reading, cpus)) = reading.zip(self.clusters[at].cpus()) else { continue };
            let rest = self.clusters.iter().enumerate().filter(|(other, _)| *other != at);
            let limit = reading.host.memory_limit.as_ref();
            reading.host.shares_the_limit = limit.and_then(|it| self.others.largest_under(it));
            reading.host.others = self.others.commands(cpus);
            reading.host.others.extend(rest.filter_map(|(_, other)| other.as_neighbour(cpus)));
            self.clusters[at].judge(reading);
        }
        Ok(())
    }

    /// `busy` is the CPUs in use on the whole host.
    fn look_at_others(&mut self, readings: Vec<&Reading>, busy: f64) {
        self.others.refresh();
        let of_servers: f64 = readings.iter().map(|it| it.cpus()).sum();
        let unexplained = |others: &Others| (busy - of_servers - others.cpus()).max(0.0);
        // Less than a tenth of a server's CPUs cannot be what holds it up.
        let queuing = readings.iter().filter(|it| it.host.is_saturated() || it.queued() >= 0.05);
        let much = queuing.map(|it| 0.1 * it.host.cpus).fold(f64::INFINITY, f64::min);
        let wants_io = self.clusters.iter().any(Watched::waits_for_disk);
        let is_short_of_memory = readings.iter().any(|it| it.host.is_short_of_memory());
        let need = ScanNeed {
            unexplained: unexplained(&self.others),
            much,
            waits_for_disk_or_memory: wants_io || is_short_of_memory,
            is_at_rest: readings.iter().all(|it| it.is_at_rest),
        };
        if self.scans.is_due(need, self.clock.elapsed()) {
            self.others.scan(&|pid| self.clusters.iter().any(|it| it.owns(pid)), wants_io);
            self.scans.note_scan(unexplained(&self.others), self.clock.elapsed());
        }
    }
}
