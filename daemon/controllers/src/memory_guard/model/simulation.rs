//! The decisions on a simulated host, which "kills" when its room is gone.

use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::classes::Weight;
use crate::{Bytes, Pid};

const TICK: Duration = Duration::from_millis(2);
/// From a signal until the backend acts on it.
const DELAY: Duration = Duration::from_millis(20);
const FREED_A_SECOND: f64 = 5000.0;

/// Sizes are in MB.
#[derive(Clone)]
struct Session {
    backend: Backend,
    size: f64,
    /// It grows at this many MB a second, up to `most`.
    rate: f64,
    most: f64,
    /// The least step that makes it give its memory back.
    yields_to: Option<Step>,
    delay: Duration,
    frees_from: Option<Duration>,
    growth: Growth,
    steps: Vec<Step>,
}

fn query(size: f64, rate: f64) -> Session {
    Session {
        backend: Backend::new(Pid(0), Bytes::ZERO),
        size,
        rate,
        most: f64::MAX,
        yields_to: Some(Step::Cancel),
        delay: DELAY,
        frees_from: None,
        growth: Growth::default(),
        steps: Vec::new(),
    }
}

fn idle(size: f64, rate: f64) -> Session {
    let mut session = Session { yields_to: Some(Step::Terminate), ..query(size, rate) };
    session.backend.is_idle = true;
    session
}

fn bytes(megabytes: f64) -> Bytes {
    Bytes((megabytes * 1048576.0) as u64)
}

#[derive(Clone, Default)]
struct Host {
    total: f64,
    swap: f64,
    stalled_share: f64,
    sessions: Vec<Session>,
    /// Each is a rate, and the most that is taken.
    other_process: (f64, f64),
    segment: (f64, f64),
    only_reports: bool,
    /// On a host that is short of CPUs, a look takes this long, and a backend three times that to
    /// act on a signal.
    lag: Duration,
    has_killed: bool,
    has_found_no_help: bool,
    looks: u32,
}

impl Host {
    fn of(total: f64, sessions: impl IntoIterator<Item = Session>) -> Self {
        Self { total, sessions: sessions.into_iter().collect(), ..Self::default() }
    }

    fn run(mut self, seconds: u64) -> Self {
        let (mut watch, mut signals) = (RoomWatch::new(2), Signals::new(!self.only_reports));
        let (mut now, mut next_look) = (Duration::ZERO, Duration::ZERO);
        while now.as_secs() < seconds && !self.has_killed {
            let taken = |(rate, most): (f64, f64)| f64::min(rate * now.as_secs_f64(), most);
            let held: f64 = self.sessions.iter().map(|it| it.size).sum();
            let left = self.total - held - taken(self.other_process) - taken(self.segment);
            self.has_killed = left + self.swap <= 0.0;
            if now >= next_look {
                let swap = bytes(self.swap + left.min(0.0));
                let room = Room { total: bytes(self.total), memory: bytes(left), swap };
                watch.look(now, room, || Some(self.stalled_share));
                let held = Held { backends: bytes(held), segments: bytes(taken(self.segment)) };
                self.look(now, held, &mut watch, &mut signals);
                let wait = if signals.are_pending(now) { SHORTEST_WAIT } else { watch.next_look() };
                next_look = now + wait + self.lag;
            }
            now += TICK;
            for it in &mut self.sessions {
                it.size = match it.frees_from.is_some_and(|at| now >= at) {
                    true => (it.size - FREED_A_SECOND * TICK.as_secs_f64()).max(0.0),
                    false => (it.size + it.rate * TICK.as_secs_f64()).min(it.most),
                };
            }
        }
        self
    }

    fn look(&mut self, now: Duration, held: Held, watch: &mut RoomWatch, signals: &mut Signals) {
        self.looks += 1;
        if !watch.wants_backends() && !signals.are_pending(now) {
            return;
        }
        let seen = |(it, pid): (&mut Session, u32)| Backend {
            pid: Pid(pid),
            size: bytes(it.size),
            growth: it.growth.up_to(now, bytes(it.size)),
            ..it.backend.clone()
        };
        let backends = Vec::from_iter(self.sessions.iter_mut().zip(0..).map(seen));
        watch.mark(now, held, self.lag);
        signals.follow(now, &backends);
        let is_urgent = watch.is_urgent();
        let standings =
            Vec::from_iter(backends.iter().map(|it| (it, signals.standing(now, it, is_urgent))));
        watch.provide_for(standings.iter().copied());
        match watch.judge(now, &standings, !self.only_reports) {
            Verdict::Wait => {}
            Verdict::NoHelp => self.has_found_no_help = true,
            Verdict::End(chosen) => {
                for at in chosen.into_iter().map(|pid| pid.0 as usize) {
                    let Some(step) = signals.press(now, &backends[at], is_urgent) else { continue };
                    let it = &mut self.sessions[at];
                    it.steps.push(step);
                    let yields = it.yields_to.is_some_and(|to| to == step || to == Step::Cancel);
                    if yields && !self.only_reports {
                        it.frees_from.get_or_insert(now + it.delay + 3 * self.lag);
                    }
                }
            }
        }
    }

    fn steps(&self) -> Vec<&[Step]> {
        self.sessions.iter().map(|it| &it.steps[..]).collect()
    }

    fn ended(&self) -> Vec<usize> {
        (0..self.sessions.len()).filter(|at| !self.sessions[*at].steps.is_empty()).collect()
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24,
        rng_seed: RngSeed::Fixed(1),
        ..Default::default()
    })]

    #[test]
    fn runaway_queries_are_cancelled_in_time_and_no_bystander_is(
        total in 1000.0..8000.0, runaways in 1..=20usize, rate in 500.0..2000.0,
    ) {
        let each = (0..runaways).map(|at| query(0.0, rate / (runaways + at % 3) as f64));
        let host = Host::of(total, each.chain(vec![query(5.0, 0.0); 10])).run(20);
        prop_assert!(!host.has_killed && !host.ended().is_empty());
        prop_assert!(host.ended().iter().all(|at| *at < runaways));
        prop_assert!(host.steps().iter().all(|steps| !steps.contains(&Step::Terminate)));
    }

    #[test]
    fn a_query_that_fits_is_left_alone(total in 2000.0..16_000.0, rate in 100.0..2000.0) {
        let sort = Session { most: total * 0.5, ..query(0.0, rate) };
        let host = Host { segment: (1000.0, total * 0.25), ..Host::of(total, [sort]) }.run(20);
        prop_assert!(host.ended().is_empty() && !host.has_found_no_help);
    }

    #[test]
    fn no_query_is_ended_for_another_process(rate in 200.0..2000.0, size in 10.0..900.0) {
        let host = Host::of(4000.0, [query(size, 0.0), idle(size, 0.0)]);
        let host = Host { other_process: (rate, f64::MAX), ..host }.run(30);
        prop_assert!(host.ended().is_empty() && host.has_found_no_help);
    }
}

#[test]
fn twenty_at_once_are_stopped_on_a_host_that_is_short_of_cpus() {
    for lag in [50, 100, 150].map(Duration::from_millis) {
        let host = Host { lag, ..Host::of(600.0, vec![query(0.0, 15.0); 20]) }.run(10);
        assert!(!host.has_killed, "{lag:?}");
    }
}

#[test]
fn a_runaway_is_cancelled_beside_a_larger_process_that_has_stopped_growing() {
    let host = Host::of(8000.0, [query(0.0, 100.0)]);
    let host = Host { other_process: (2000.0, 6000.0), ..host }.run(30);
    assert_eq!((host.steps(), host.has_killed), (vec![&[Step::Cancel][..]], false));
}

#[test]
fn an_idle_session_gives_way_to_the_segment_and_to_a_smaller_process() {
    let host = Host::of(4000.0, [idle(3000.0, 0.0), query(20.0, 0.0)]);
    let growing = (200.0, 1500.0);
    for host in [Host { segment: growing, ..host.clone() }, Host { other_process: growing, ..host }]
    {
        let host = host.run(15);
        assert_eq!((host.steps(), host.has_killed), (vec![&[Step::Terminate][..], &[]], false));
    }
}

#[test]
fn a_sort_is_spared_while_an_ended_session_is_slow_to_exit() {
    let slow = Session { delay: Duration::from_secs(2), ..idle(3000.0, 0.0) };
    let host = Host::of(4000.0, [slow, Session { most: 2000.0, ..query(0.0, 50.0) }]).run(20);
    assert_eq!((host.steps(), host.has_killed), (vec![&[Step::Terminate][..], &[]], false));
}

#[test]
fn slow_growth_in_many_sessions_ends_a_few_at_a_time() {
    let host = Host::of(4000.0, (0..60).map(|at| idle(30.0 + f64::from(at) / 2.0, 1.0))).run(25);
    let ended = host.ended();
    assert!(!host.has_killed && (3..15).contains(&ended.len()), "{ended:?}");
    assert!(ended.iter().all(|at| *at >= 45), "the largest go first: {ended:?}");
}

#[test]
fn a_lighter_class_goes_first_if_that_frees_enough_to_matter() {
    for (size, first) in [(1000.0, 1), (100.0, 0)] {
        let mut light = query(size, 0.0);
        light.backend.weight = Weight::LEAST;
        let host = Host::of(4000.0, [Session { most: 3900.0, ..query(0.0, 500.0) }, light]);
        let seconds = if first == 1 { 6 } else { 10 };
        assert_eq!(host.run(seconds).ended(), [first]);
    }
}

#[test]
fn others_are_not_ended_for_a_backend_that_takes_no_signal_or_must_get_none() {
    let deaf = Session { yields_to: None, ..query(3000.0, 50.0) };
    let host = Host::of(4000.0, [deaf.clone(), query(30.0, 0.0)]).run(30);
    assert_eq!(host.steps(), [&[Step::Cancel, Step::Terminate][..], &[]]);
    assert!(host.has_found_no_help);

    let mut vacuum = deaf;
    vacuum.backend.is_protected = true;
    let host = Host::of(4000.0, [vacuum.clone(), query(30.0, 0.0)]).run(30);
    assert!(host.ended().is_empty() && host.has_found_no_help);
    let host = Host::of(4000.0, [Session { rate: 5.0, ..vacuum }, query(0.0, 200.0)]).run(10);
    assert_eq!((host.ended(), host.has_killed), (vec![1], false));
}

#[test]
fn a_parallel_query_needs_room_for_its_next_segment() {
    for (size, ended) in [(2400.0, 0), (2700.0, 1)] {
        let mut parallel = query(size, 0.0);
        parallel.backend.dynamic = bytes(size);
        assert_eq!(Host::of(4000.0, [parallel]).run(2).ended().len(), ended);
    }
}

#[test]
fn swap_is_room_until_the_host_thrashes() {
    for (stalled_share, ended) in [(0.05, 0), (0.6, 1)] {
        let host = Host::of(2000.0, [Session { most: 3000.0, ..query(0.0, 500.0) }]);
        let host = Host { swap: 4000.0, stalled_share, ..host }.run(10);
        assert_eq!((host.ended().len(), host.has_killed), (ended, false));
    }
}

#[test]
fn a_report_names_the_runaway_once_and_nobody_after_it() {
    let host = Host::of(4000.0, [query(0.0, 300.0), query(900.0, 0.0)]);
    let host = Host { only_reports: true, ..host }.run(30);
    assert_eq!((host.steps(), host.has_killed), (vec![&[Step::Cancel][..], &[]], true));
}

#[test]
fn with_room_to_spare_it_looks_once_a_second() {
    assert_eq!(Host::of(64_000.0, [query(100.0, 1.0)]).run(10).looks, 10);
}
