//! Live comparisons under loads that drift, swing and come in bursts.

use numasteer_model::analysis::counts::{Turn, Work};
use numasteer_model::analysis::live::{self, Block, Findings, Verdict};
use numasteer_model::placement::Identity;
use numasteer_model::trial::Side;

use crate::host::Dice;

pub const THRESHOLD: f64 = 0.02;
const TURN: u32 = 10;
const SETTLING: u32 = 2;

#[derive(Clone, Copy, Debug)]
pub enum Weather {
    Calm,
    /// A morning's rise or an evening's fall, of up to 5% a turn.
    Ramp,
    Wander,
    /// Jobs on a timer, whose period may be that of the blocks.
    Waves,
    /// Up to ten times the load, for about half a minute at a time.
    Bursts,
    All,
}

/// Requests that arrive whatever becomes of them, and queue as the server fills.
pub struct Server {
    dice: Dice,
    weather: Weather,
    second: f64,
    slope: f64,
    period: f64,
    wander: f64,
    burst: f64,
    /// What B does to a request's CPU time, and to its wait.
    b: (f64, f64),
}

impl Server {
    pub fn new(weather: Weather, seed: u64, b: (f64, f64)) -> Self {
        let mut dice = Dice(seed);
        let (slope, period) = (0.008 * (dice.unit() - 0.5), 12.0 * (1 + dice.below(8)) as f64);
        let second = period * dice.unit();
        Self { dice, weather, second, slope, period, wander: 0.0, burst: 0.0, b }
    }

    /// The same kind of load at another time, since a ramp cannot go on for hours.
    pub fn afresh(&mut self) -> Self {
        Self::new(self.weather, self.dice.below(usize::MAX) as u64, self.b)
    }

    pub fn rate(&mut self) -> f64 {
        self.second += 1.0;
        self.wander += 0.06 * (self.dice.unit() - 0.5);
        if self.dice.unit() < 1.0 / 30.0 {
            self.burst = if self.burst > 0.0 { 0.0 } else { 2.3 * self.dice.unit() };
        }
        let ramp = self.slope * self.second;
        let wave = 0.5 * (std::f64::consts::TAU * self.second / self.period).sin();
        let level = match self.weather {
            Weather::Calm => 0.0,
            Weather::Ramp => ramp,
            Weather::Wander => self.wander,
            Weather::Waves => wave,
            Weather::Bursts => self.burst,
            Weather::All => ramp + self.wander + wave + self.burst,
        };
        1000.0 * (level + 0.1 * (self.dice.unit() - 0.5)).exp()
    }

    fn turn(&mut self, side: Side) -> Turn {
        let (cost, queueing) = if side == Side::B { self.b } else { (1.0, 1.0) };
        let (mut requests, mut ran, mut waited) = (0.0, 0.0, 0.0);
        for _ in 0..TURN {
            let rate = self.rate();
            let cpu = rate * cost * 2e-4 * (0.9 + 0.2 * self.dice.unit());
            (requests, ran) = (requests + rate, ran + cpu);
            waited += queueing * cpu * cpu.min(0.95) / (1.0 - cpu.min(0.95));
        }
        Turn {
            seconds: TURN.into(),
            transactions: requests,
            ours: 0.0,
            active_seconds: Some(ran + waited),
            cpu_seconds: ran,
            sessions: [(Identity::default(), Work::new(ran, Some(waited), requests))].into(),
        }
    }

    /// As `bench compare --live` takes them.
    pub fn blocks(&mut self, most: usize) -> Vec<Block> {
        let (mut blocks, mut in_force) = (Vec::new(), None);
        while blocks.len() < most && !live::one_side_hurts(&blocks) {
            for order in live::order(self.dice.unit() < 0.5) {
                let mut block = Block::default();
                for side in order {
                    if in_force.replace(side) != Some(side) {
                        (0..SETTLING).for_each(|_| _ = self.rate());
                    }
                    block[side as usize] = self.turn(side);
                }
                blocks.push(block);
            }
        }
        blocks
    }
}

fn verdict(weather: Weather, seed: u64, b: (f64, f64), most: usize) -> (Verdict, usize) {
    let findings = Findings::of(&Server::new(weather, seed, b).blocks(most), THRESHOLD);
    (findings.verdict, findings.blocks)
}

/// `LIVE_SEEDS=2000 cargo test --test simulation live -- --nocapture` gives the manual's figures.
#[test]
fn a_policy_against_itself_is_better_or_worse_at_most_once_in_twenty() {
    #[expect(clippy::disallowed_methods, reason = "a longer run can be asked for")]
    let seeds = std::env::var("LIVE_SEEDS").map_or(60, |count| count.parse().unwrap());
    for weather in [Weather::Ramp, Weather::Wander, Weather::Waves, Weather::Bursts, Weather::All] {
        for most in [4, 12] {
            let first = 1_000_000 * (weather as u64 + 10 * most as u64);
            let is_false = |seed: &u64| {
                matches!(
                    verdict(weather, *seed, (1.0, 1.0), most).0,
                    Verdict::Better | Verdict::Worse
                )
            };
            let count = (first..first + seeds).filter(is_false).count() as u64;
            println!("{weather:?}, {most} blocks: {count} of {seeds}");
            assert!(20 * count <= seeds, "{weather:?}, {most} blocks: {count} of {seeds}");
        }
    }
}

#[test]
fn a_gain_in_waiting_shows_though_the_rate_is_fixed_and_a_calm_load_shows_that_there_is_none() {
    for seed in 0..10 {
        assert_eq!(verdict(Weather::Calm, seed, (1.0, 0.5), 12), (Verdict::Better, 12));
        assert_eq!(verdict(Weather::Calm, seed, (1.0, 1.0), 12), (Verdict::NoDifference, 12));
    }
}

#[test]
fn a_side_that_hurts_ends_it_early_whichever_it_is() {
    for seed in 0..10 {
        let (worse, blocks) = verdict(Weather::Wander, seed, (2.0, 1.0), 100);
        assert!(worse == Verdict::Worse && blocks <= 8, "{worse:?} after {blocks}");
        let (better, blocks) = verdict(Weather::Wander, seed, (0.5, 1.0), 100);
        assert!(better == Verdict::Better && blocks <= 8, "{better:?} after {blocks}");
    }
}

#[test]
fn the_blocks_that_it_asks_for_would_settle_it() {
    let blocks = Server::new(Weather::Bursts, 1, (1.0, 1.0)).blocks(12);
    assert_eq!(Findings::of(&blocks, THRESHOLD).verdict, Verdict::Inconclusive);
    let needed = live::blocks_needed(&blocks, THRESHOLD).unwrap() as usize;
    let repeated = |count: usize| {
        let longer = blocks.iter().cycle().take(count.next_multiple_of(12)).cloned();
        Findings::of(&Vec::from_iter(longer), THRESHOLD).verdict
    };
    assert_ne!(repeated(needed), Verdict::Inconclusive);
    assert_eq!(live::blocks_needed(&[], THRESHOLD), None);
}

#[test]
fn a_gain_for_a_loss_is_no_verdict_and_neither_is_an_idle_server() {
    let mut blocks = Server::new(Weather::Calm, 1, (1.0, 0.2)).blocks(12);
    blocks.iter_mut().for_each(|[_, b]| b.seconds *= 1.5);
    let findings = Findings::of(&blocks, THRESHOLD);
    assert!(findings.is_trade_off(), "{findings:?}");
    assert!(findings.reason.ends_with("but loses in transactions a second"));

    blocks
        .iter_mut()
        .flatten()
        .for_each(|turn| (turn.transactions, turn.sessions) = (3.0, [].into()));
    let findings = Findings::of(&blocks, THRESHOLD);
    assert_eq!((findings.verdict, findings.blocks), (Verdict::Inconclusive, 0));
    assert!(findings.reason.contains("idle") && findings.measures.iter().all(|it| it.a.is_none()));
}

#[test]
fn the_daemons_own_queries_are_not_taken_for_a_gain() {
    for rate in [2.0, 100.0] {
        let mut blocks = Server::new(Weather::Calm, 1, (1.0, 1.0)).blocks(12);
        for [a, b] in &mut blocks {
            (a.transactions, b.transactions) = (10.0 * rate, 10.0 * (rate + 12.0));
            (a.ours, b.ours) = (150.0, 150.0);
        }
        assert_eq!(Findings::of(&blocks, THRESHOLD).verdict, Verdict::NoDifference, "{rate}");
    }
}
