//! Two policies under a load that nobody controls. Each block has one turn of each, in an order
//! drawn by lot, so that whatever the load does favours neither.

use std::collections::BTreeMap;

use serde::Serialize;

use super::counts::{Turn, Work};
use super::criterion::Criterion;
use super::ratio::{self, LogRatio, Ratio};
use crate::placement::Identity;
use crate::trial::Side;

pub const FEWEST_BLOCKS: usize = 4;
/// A turn with no more, and no session at work, is idle.
const IDLE_TRANSACTIONS: f64 = 10.0;
/// Transactions are not compared where this share of them may be numasteer's own.
const MOST_OURS: f64 = 0.2;
/// A side clearly hurts once it is sure to be behind by this factor.
const HARM: f64 = 1.2;
/// That is asked again and again, so it takes this many times the usual certainty.
const LOOKS: usize = 4;
const MOST_SESSIONS: usize = 8;

/// A's turn and B's.
pub type Block = [Turn; 2];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    Tps,
    TransactionMs,
    CpuWaitFactor,
    TransactionCpuMs,
}

/// Of B, against A.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Better,
    Worse,
    NoDifference,
    Inconclusive,
}

#[derive(Clone, Debug, Serialize)]
pub struct Row {
    pub measure: Measure,
    /// Geometric means over the blocks.
    pub a: Option<f64>,
    pub b: Option<f64>,
    /// B over A.
    pub ratio: Option<Ratio>,
    pub verdict: Option<Verdict>,
    /// Why it is unavailable.
    pub reason: Option<&'static str>,
}

/// The sessions of one database, role and application, under A and under B.
#[derive(Clone, Debug, Serialize)]
pub struct Sessions {
    #[serde(flatten)]
    pub identity: Identity,
    pub cpus: [f64; 2],
    pub cpu_wait_factor: [Option<f64>; 2],
}

#[derive(Clone, Debug, Serialize)]
pub struct Findings {
    pub verdict: Verdict,
    pub reason: String,
    /// Those in which the server worked.
    pub blocks: usize,
    pub measures: Vec<Row>,
    /// The busiest first.
    pub sessions: Vec<Sessions>,
}

/// The order of two blocks. One is the other's mirror, which cancels a steady drift.
pub fn order(lot: bool) -> [[Side; 2]; 2] {
    let (ab, ba) = ([Side::A, Side::B], [Side::B, Side::A]);
    if lot { [ab, ba] } else { [ba, ab] }
}

/// Whether clients are so much worse off under one side that it should not be tried again.
pub fn one_side_hurts(blocks: &[Block]) -> bool {
    Measure::ALL.into_iter().filter(|measure| measure.is_felt()).any(|measure| {
        let [a, b] = measure.in_blocks(blocks);
        let harm = HARM * (1.0 + measure.own_share_margin(blocks));
        let is_far = !(1.0 / harm..=harm).contains(&(mean(&b) / mean(&a)));
        let ratio = LogRatio::of_pairs(&a, &b).filter(|_| is_far && a.len() >= FEWEST_BLOCKS);
        let ratio = ratio.map(|ratio| ratio.among(LOOKS * Measure::ALL.len()));
        ratio.is_some_and(|ratio| ratio.low > harm || ratio.high < 1.0 / harm)
    })
}

pub fn has_any_work(blocks: &[Block]) -> bool {
    blocks.iter().any(|block| has_work(&block))
}

/// The blocks in all that would settle every measure, if they varied as these did.
pub fn blocks_needed(blocks: &[Block], threshold: f64) -> Option<u32> {
    let mut most = None;
    for measure in Measure::ALL {
        let criterion = measure.criterion(blocks, threshold);
        let is_open = |gain: &LogRatio| criterion.verdict(gain) == ratio::Verdict::Inconclusive;
        if let Some(gain) = measure.gain(blocks).filter(is_open) {
            most = most.max(Some(criterion.runs_needed(&gain)?));
        }
    }
    most
}

fn mean(values: &[f64]) -> f64 {
    (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp()
}

fn has_work(block: &&Block) -> bool {
    let works = |turn: &Turn| turn.transactions > turn.ours + IDLE_TRANSACTIONS;
    block.iter().any(|turn| works(turn) || !turn.sessions.is_empty())
}

impl Measure {
    const ALL: [Self; 4] =
        [Self::Tps, Self::TransactionMs, Self::CpuWaitFactor, Self::TransactionCpuMs];

    pub fn name(self) -> &'static str {
        match self {
            Self::Tps => "transactions a second",
            Self::TransactionMs => "time a transaction",
            Self::CpuWaitFactor => "waiting for a CPU",
            Self::TransactionCpuMs => "CPU a transaction",
        }
    }

    /// Clients do not feel what their work costs.
    fn is_felt(self) -> bool {
        self != Self::TransactionCpuMs
    }

    fn of(self, turn: &Turn) -> Option<f64> {
        let transactions = turn.transactions.max(1.0);
        let value = match self {
            Self::Tps => transactions / turn.seconds,
            Self::TransactionMs => 1000.0 * turn.active_seconds? / transactions,
            Self::CpuWaitFactor => turn.work().wait_factor()?,
            Self::TransactionCpuMs => 1000.0 * turn.cpu_seconds / transactions,
        };
        value.is_normal().then_some(value)
    }

    /// The share of what it counts in a block that may be numasteer's own doing.
    fn ours_in(self, [a, b]: &Block) -> f64 {
        let share = a.ours.max(b.ours) / a.transactions.max(b.transactions).max(1.0);
        if self == Self::CpuWaitFactor { 0.0 } else { share }
    }

    fn usable(self, blocks: &[Block]) -> impl Iterator<Item = &Block> {
        blocks.iter().filter(has_work).filter(move |block| self.ours_in(block) < MOST_OURS)
    }

    /// A change of this share could come of one policy's asking more than the other.
    fn own_share_margin(self, blocks: &[Block]) -> f64 {
        let shares: Vec<f64> = self.usable(blocks).map(|block| self.ours_in(block)).collect();
        shares.iter().map(|ours| ours / (1.0 - ours)).sum::<f64>() / shares.len().max(1) as f64
    }

    fn criterion(self, blocks: &[Block], threshold: f64) -> Criterion {
        Criterion { threshold: threshold + self.own_share_margin(blocks), among: Self::ALL.len() }
    }

    fn in_blocks(self, blocks: &[Block]) -> [Vec<f64>; 2] {
        let pairs = self.usable(blocks).filter_map(|[a, b]| self.of(a).zip(self.of(b)));
        <(Vec<_>, Vec<_>)>::from_iter(pairs).into()
    }

    /// Above 1 where B is better.
    fn gain(self, blocks: &[Block]) -> Option<LogRatio> {
        let [a, b] = self.in_blocks(blocks);
        let gain =
            if self == Self::Tps { LogRatio::of_pairs(&a, &b) } else { LogRatio::of_pairs(&b, &a) };
        gain.filter(|_| a.len() >= FEWEST_BLOCKS)
    }

    fn row(self, blocks: &[Block], threshold: f64) -> Row {
        let criterion = self.criterion(blocks, threshold);
        let verdict = self.gain(blocks).map(|gain| match criterion.verdict(&gain) {
            ratio::Verdict::Improvement => Verdict::Better,
            ratio::Verdict::Regression => Verdict::Worse,
            ratio::Verdict::NoDifference => Verdict::NoDifference,
            ratio::Verdict::Inconclusive => Verdict::Inconclusive,
        });
        let [a, b] = self.in_blocks(blocks);
        let reason = match self {
            _ if self.usable(blocks).count() < FEWEST_BLOCKS => "there were too few transactions",
            Self::TransactionMs => {
                "the server counts it only with track_activities, from version 14"
            }
            Self::CpuWaitFactor => "no session lasted, or this kernel does not count it",
            _ => "nothing was counted",
        };
        Row {
            measure: self,
            a: verdict.map(|_| mean(&a)),
            b: verdict.map(|_| mean(&b)),
            ratio: verdict.and_then(|_| Ratio::of_pairs(&a, &b, Self::ALL.len())),
            verdict,
            reason: verdict.is_none().then_some(reason),
        }
    }
}

impl Findings {
    /// Changes within `threshold`, a share, count as no difference.
    pub fn of(blocks: &[Block], threshold: f64) -> Self {
        let measures = Measure::ALL.map(|measure| measure.row(blocks, threshold)).to_vec();
        let ruled_out =
            Measure::ALL.map(|measure| measure.criterion(blocks, threshold).ruled_out());
        let (verdict, reason) = judge(&measures, ruled_out.into_iter().fold(0.0, f64::max));
        let count = blocks.iter().filter(has_work).count();
        Self { verdict, reason, blocks: count, measures, sessions: busiest(blocks) }
    }

    /// Whether more blocks would not help, since B is better in one way and worse in another.
    pub fn is_trade_off(&self) -> bool {
        let shown = [Some(Verdict::Better), Some(Verdict::Worse)];
        self.verdict == Verdict::Inconclusive
            && self.measures.iter().any(|row| shown.contains(&row.verdict))
    }
}

fn judge(rows: &[Row], ruled_out: f64) -> (Verdict, String) {
    let those = |verdict, is_felt| {
        let rows = rows.iter().filter(|row| row.measure.is_felt() == is_felt);
        let names = rows.filter(|row| row.verdict == Some(verdict)).map(|row| row.measure.name());
        names.collect::<Vec<_>>().join(" and ")
    };
    for is_felt in [true, false] {
        match (&*those(Verdict::Better, is_felt), &*those(Verdict::Worse, is_felt)) {
            ("", "") => {}
            (gains, "") => return (Verdict::Better, format!("B gains in {gains}")),
            ("", loses) => return (Verdict::Worse, format!("B loses in {loses}")),
            (gains, loses) => {
                return (
                    Verdict::Inconclusive,
                    format!("B gains in {gains}, but loses in {loses}"),
                );
            }
        }
    }
    if rows.iter().all(|row| row.verdict.is_none()) {
        (Verdict::Inconclusive, "the server was idle, or nearly".into())
    } else if rows.iter().any(|row| row.verdict == Some(Verdict::Inconclusive)) {
        (Verdict::Inconclusive, "the blocks are too few for how much the load varies".into())
    } else {
        (Verdict::NoDifference, format!("a change of {:.0}% is ruled out", 100.0 * ruled_out))
    }
}

fn busiest(blocks: &[Block]) -> Vec<Sessions> {
    let (mut all, mut seconds) = (BTreeMap::<&Identity, [Work; 2]>::new(), [0.0; 2]);
    for (side, turn) in blocks.iter().flat_map(|block| block.iter().enumerate()) {
        seconds[side] += turn.seconds;
        turn.sessions.iter().for_each(|(who, work)| all.entry(who).or_default()[side] += *work);
    }
    let describe = |(identity, work): (&Identity, [Work; 2])| Sessions {
        identity: identity.clone(),
        cpus: [0, 1].map(|side| work[side].cpu_seconds / seconds[side]),
        cpu_wait_factor: work.map(|work| work.wait_factor()),
    };
    let mut sessions: Vec<Sessions> = all.into_iter().map(describe).collect();
    sessions.sort_by(|x, y| (y.cpus[0] + y.cpus[1]).total_cmp(&(x.cpus[0] + x.cpus[1])));
    sessions.truncate(MOST_SESSIONS);
    sessions
}
