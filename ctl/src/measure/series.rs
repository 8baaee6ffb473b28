//! Runs that are recorded in a sweep, with their waits.

use std::time::Duration;

use anyhow::Context;
use numasteer_model::analysis::sweep::{Route, Sweep};

use super::bench_database::{BenchDatabase, Spec};
use super::sampler::WaitSampler;
use super::target::Target;

/// Seldom enough to cost the server next to nothing.
const SAMPLE_EVERY: Duration = Duration::from_millis(250);

/// One point to measure.
pub struct LoadPoint {
    pub route: Route,
    pub clients: u32,
    pub ports: Vec<u16>,
}

pub struct Series<'a> {
    bench: &'a BenchDatabase<'a>,
    sampler: WaitSampler,
    best_tps: f64,
}

impl<'a> Series<'a> {
    /// Warms the buffers, and gives placement time to settle, with a run that is not recorded.
    pub fn begin(
        target: &Target,
        bench: &'a BenchDatabase,
        points: &[LoadPoint],
        warm_up: Duration,
    ) -> anyhow::Result<Self> {
        if let Some(point) = points.iter().find(|point| point.route == Route::Pooled) {
            bench.wait_for_poolers(&point.ports)?;
        }
        let middle = points.get(points.len() / 2).context("there is nothing to measure")?;
        let best_tps = bench.run(&middle.spec(warm_up, None), || Ok(()))?.tps;
        let sampler = WaitSampler::open(target, Some(bench.database()), SAMPLE_EVERY)?;
        Ok(Self { bench, sampler, best_tps })
    }

    pub fn measure(
        &mut self,
        point: &LoadPoint,
        duration: Duration,
        sweep: &mut Sweep,
    ) -> anyhow::Result<()> {
        self.bench.vacuum()?;
        let recorded = sweep.point_mut(point.route, point.clients);
        let expected = recorded.runs.last().map_or(self.best_tps, |run| run.tps);
        let run = (self.bench)
            .run(&point.spec(duration, Some(expected)), || {
                self.sampler.sample_if_due(&mut recorded.waits)
            })
            .with_context(|| format!("at {} clients, {}", point.clients, point.route))?;
        self.best_tps = self.best_tps.max(run.tps);
        recorded.runs.push(run);
        Ok(())
    }
}

impl LoadPoint {
    fn spec(&self, duration: Duration, expected_tps: Option<f64>) -> Spec<'_> {
        let Self { ports, clients, .. } = self;
        Spec { ports, clients: *clients, duration, expected_tps, session_options: None }
    }
}
