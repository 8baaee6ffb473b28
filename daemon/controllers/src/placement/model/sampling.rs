//! How closely to watch. Every sample interrupts a CPU, so a steady server gets fewer, an idle one
//! none, and CPUs that it does not use none either.

use std::time::Duration;

use super::samples::Target;
use crate::CpuSet;
use crate::observation::Cluster;
use crate::status::Pace;
use crate::tunables::TUNABLES;

/// Whether there is anything to sample.
#[derive(Clone, Debug, Default)]
pub struct Activity {
    busy_at: Option<Duration>,
    transient_load: f64,
}

impl Activity {
    /// Takes the CPUs' worth that backends ran in the last second. Short connections count only
    /// in two seconds running: alone, they are autovacuum or a session of our own.
    pub fn observe(&mut self, running: f64, transient_load: f64, now: Duration) {
        let earlier = std::mem::replace(&mut self.transient_load, transient_load);
        if running + transient_load.min(earlier) >= TUNABLES.sampling.idle.0 {
            self.busy_at = Some(now);
        }
        self.busy_at.take_if(|at| now - *at > TUNABLES.sampling.idle.1);
    }

    pub fn is_idle(&self) -> bool {
        self.busy_at.is_none()
    }
}

/// Those that the server may use, but of the `shielded` (`nohz_full` or isolated) only the ones
/// that its backends were `seen_on`.
pub fn cpus_to_sample(allowed: &CpuSet, shielded: &CpuSet, seen_on: &CpuSet) -> CpuSet {
    allowed.difference(&shielded.difference(seen_on))
}

#[derive(Clone, Copy, Debug)]
struct Baseline {
    since: Duration,
    remote_share: f64,
    running: f64,
}

#[derive(Clone, Debug, Default)]
pub struct SamplingPace {
    baseline: Option<Baseline>,
    traffic: f64,
    observed_at: Option<Duration>,
    is_steady: bool,
    /// While it rests, the share of the full rate that it takes.
    rest: Option<f64>,
}

impl SamplingPace {
    /// Takes each observation, and whether it led to a decision.
    pub fn observe(
        &mut self,
        cluster: &Cluster,
        has_one_place: bool,
        decided: bool,
        now: Duration,
    ) {
        let tunables = &TUNABLES.sampling;
        let data = cluster.touches.iter().filter(|touch| matches!(touch.target, Target::Data(_)));
        let elapsed = self.observed_at.replace(now).map_or(1.0, |at| (now - at).as_secs_f64());
        let latest = data.count() as f64 / elapsed.max(1.0);
        self.traffic += tunables.smoothing * (latest - self.traffic);
        // With one node and one pool, no decision depends on the samples.
        self.is_steady = has_one_place || self.has_been_steady(cluster, decided, now);
        let busy = cluster.backends.iter().filter(|backend| backend.load.running > 0.0).count();
        let to_tell_apart = if has_one_place { 0 } else { busy };
        let wanted = tunables.wanted.0.max(tunables.wanted.1 * to_tell_apart as f64);
        // The longer the count, the less of an excess is chance.
        let too_many = wanted * (1.0 + tunables.excess / elapsed.max(1.0));
        self.rest = match self.rest {
            _ if !self.is_steady => None,
            Some(share) if latest > too_many => {
                Some((share * wanted / latest).max(tunables.least_share))
            }
            Some(share) => (self.traffic >= tunables.traffic.1).then_some(share),
            None => (self.traffic >= tunables.traffic.0.max(2.0 * wanted))
                .then(|| (wanted / self.traffic.max(latest)).max(tunables.least_share)),
        };
    }

    pub fn pace(&self) -> Pace {
        if self.rest.is_some() { Pace::Resting } else { Pace::Full }
    }

    /// The share of the full rate of samples that is needed.
    pub fn share(&self) -> f64 {
        self.rest.unwrap_or(1.0)
    }

    /// It can be so at the full pace too, under a load that gives few samples.
    pub fn is_steady(&self) -> bool {
        self.is_steady
    }

    fn has_been_steady(&mut self, cluster: &Cluster, decided: bool, now: Duration) -> bool {
        let Some(remote_share) = cluster.remote_share.filter(|_| cluster.is_settled && !decided)
        else {
            self.baseline = None;
            return false;
        };
        let running = cluster.running();
        self.baseline.take_if(|baseline| {
            has_drifted(baseline.remote_share, remote_share)
                || (running - baseline.running).abs()
                    > TUNABLES.sampling.load_drift * baseline.running + 0.1
        });
        let baseline = self.baseline.get_or_insert(Baseline { since: now, remote_share, running });
        now - baseline.since >= TUNABLES.sampling.rest_after
    }
}

/// A share near a half is the noisiest, and is what an interleaved segment has for good.
fn has_drifted(before: f64, now: f64) -> bool {
    let (tunables, mean) = (&TUNABLES.sampling, before.midpoint(now));
    (now - before).abs()
        > tunables.share_drift + tunables.share_noise * (mean * (1.0 - mean)).sqrt()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::placement::{Subject, Touch};
    use crate::tunables::seconds;
    use crate::{NodeId, Pid};

    fn steady(nodes: u32, samples: usize) -> Cluster {
        let target = Target::Data(Subject::Range(0));
        let touch = Touch { pid: Pid(1), cpu_node: NodeId(0), memory_node: NodeId(0), target };
        Cluster {
            segment_on: (0..nodes).map(|id| (NodeId(id), crate::Bytes::mib(1))).collect(),
            touches: vec![touch; samples],
            transient_load: 2.0,
            remote_share: Some(0.02),
            is_settled: true,
            ..Cluster::default()
        }
    }

    fn after(cluster: &Cluster, last_second: u64) -> SamplingPace {
        let mut pace = SamplingPace::default();
        (0..=last_second).for_each(|second| {
            let mut sampled = cluster.clone();
            sampled
                .touches
                .truncate((cluster.touches.len() as f64 * pace.share()).round() as usize);
            pace.observe(&sampled, cluster.segment_on.len() == 1, false, seconds(second))
        });
        pace
    }

    #[test]
    fn a_server_is_idle_until_backends_work_or_short_connections_keep_coming() {
        let mut activity = Activity::default();
        let mut idle_after = |second, running, transient_load| {
            activity.observe(running, transient_load, seconds(second));
            activity.is_idle()
        };
        assert!(idle_after(0, 0.001, 0.0) && idle_after(1, 0.0, 0.3) && idle_after(2, 0.0, 0.0));
        assert!(!idle_after(3, 0.5, 0.0) && !idle_after(8, 0.0, 0.0) && idle_after(9, 0.0, 0.3));
        assert!(!idle_after(10, 0.0, 0.3));
    }

    #[test]
    fn a_shielded_cpu_is_sampled_only_while_a_backend_runs_there() {
        let [allowed, shielded, seen_on] = ["0-5", "4-7", "1,5"].map(|cpus| cpus.parse().unwrap());
        assert_eq!(cpus_to_sample(&allowed, &shielded, &seen_on).to_string(), "0-3,5");
    }

    #[test]
    fn it_rests_after_a_quarter_of_a_minute_or_at_once_on_one_node() {
        assert_eq!(after(&steady(2, 200), 14).pace(), Pace::Full);
        assert_eq!(after(&steady(2, 200), 15).pace(), Pace::Resting);
        assert_eq!(after(&steady(1, 200), 0).pace(), Pace::Resting);
    }

    #[test]
    fn a_rest_takes_ten_samples_a_second_but_no_less_than_its_least_share() {
        let kept = [40, 200, 3200].map(|rate| after(&steady(2, rate), 30).share() * rate as f64);
        assert_eq!(kept.map(f64::round), [10.0, 10.0, 100.0]);
    }

    #[test]
    fn a_rest_on_one_node_takes_fewer_samples_as_the_load_grows() {
        let mut pace = after(&steady(1, 40), 30);
        pace.observe(&steady(1, 50), true, false, seconds(31));
        assert!((pace.share() - 0.05).abs() < 0.01, "{}", pace.share());
    }

    #[test]
    fn a_small_excess_of_samples_lowers_the_rate_only_over_a_long_count() {
        let share_after = |span: usize| {
            let mut pace = after(&steady(2, 100), 30);
            pace.observe(&steady(2, 16 * span), false, false, seconds(30 + span as u64));
            (1000.0 * pace.share()).floor()
        };
        assert_eq!([1, 10].map(share_after), [100.0, 62.0]);
    }

    #[test]
    fn a_load_that_gives_few_samples_keeps_the_full_pace() {
        for nodes in [1, 2] {
            assert_eq!(after(&steady(nodes, 20), 100).pace(), Pace::Full);
        }
    }

    #[test]
    fn the_noise_in_a_share_near_a_half_does_not_end_the_rest() {
        let pace_after = |remote_share| {
            let with = |share, samples| Cluster { remote_share: Some(share), ..steady(2, samples) };
            let mut pace = after(&with(0.43, 55), 30);
            pace.observe(&with(remote_share, 11), false, false, seconds(31));
            pace.pace()
        };
        assert_eq!([0.58, 0.3].map(pace_after), [Pace::Resting; 2]);
        assert_eq!([0.7, 0.2].map(pace_after), [Pace::Full; 2]);
    }

    #[test]
    fn any_change_ends_the_rest_but_its_own_fewer_samples_do_not() {
        let pace_after = |cluster: Cluster, decided| {
            let mut pace = after(&steady(2, 55), 30);
            (31..45).for_each(|second| pace.observe(&cluster, false, decided, seconds(second)));
            pace.pace()
        };
        assert_eq!(pace_after(steady(2, 11), false), Pace::Resting);
        assert_eq!(pace_after(steady(2, 55), true), Pace::Full);
        for changed in [
            Cluster { is_settled: false, ..steady(2, 55) },
            Cluster { remote_share: Some(0.2), ..steady(2, 55) },
            Cluster { remote_share: None, ..steady(2, 55) },
            Cluster { transient_load: 1.0, ..steady(2, 55) },
            Cluster { transient_load: 3.0, ..steady(2, 55) },
            steady(2, 2),
        ] {
            assert_eq!(pace_after(changed, false), Pace::Full);
        }
    }
}
