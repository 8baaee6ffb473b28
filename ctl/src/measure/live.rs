//! `bench compare --live`: two policies in turns, under the server's own load.

use std::hash::{BuildHasher, RandomState};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use numasteer_linux::tuning::{Root, topology};
use numasteer_model::analysis::counts::Turn;
use numasteer_model::analysis::live::{self, Block, FEWEST_BLOCKS, Findings, Verdict};
use numasteer_model::protocol::{Request, Status};
use numasteer_model::trial::Side;
use serde::Serialize;
use serde_json::json;

use super::compare::Args;
use super::counter::Counter;
use super::interrupt::Interrupt;
use super::lease::Leased;
use super::own_daemon::OwnDaemon;
use super::progress::Progress;
use super::render;
use super::switcher::Candidate;
use super::target::Target;
use crate::failure::BadInput;
use crate::live::client;
use crate::{CommonOptions, output};

/// A backend reports its transactions up to a second late.
const BRIEF_QUIET: Duration = Duration::from_secs(2);
/// The adaptive strategy looks for a while before it moves anything.
const PLACING_QUIET: Duration = Duration::from_secs(20);

#[derive(Serialize)]
pub struct Outcome {
    pub a: String,
    pub b: String,
    #[serde(flatten)]
    pub findings: Findings,
    pub seconds: f64,
    /// For `inconclusive`: what would settle it, in all.
    pub runs_needed: Option<u32>,
    pub seconds_needed: Option<f64>,
    /// Why fewer blocks ran than were asked for.
    pub stopped_early: Option<String>,
    pub notes: Vec<String>,
}

struct Turns<'a> {
    leased: Leased,
    counter: Counter<'a>,
    progress: Progress,
    sources: &'a [String; 2],
    quiet: Duration,
    length: Duration,
    blocks: Vec<Block>,
    /// Turns that began while pages still moved.
    unsettled: u32,
    /// Why a side's classes had no effect.
    withheld: [Option<String>; 2],
}

pub fn run(args: &Args, options: &CommonOptions) -> Result<ExitCode> {
    let sources = [Candidate::load(&args.before)?.source, Candidate::load(&args.after)?.source];
    if (args.runs.runs as usize) < FEWEST_BLOCKS {
        bail!(BadInput(format!("a live comparison needs --runs {FEWEST_BLOCKS} or more")));
    }
    let (target, interrupt) = (Target::to_watch(&args.server, options)?, Interrupt::watch()?);
    let own = match client::call_if_running::<Status>(&options.socket, &Request::Status)? {
        Some(status) => args.switching.check(&status).map(|()| None)?,
        None => {
            let engine = json!({
                "mode": "attach", "data_dir": target.server.data_dir, "sql_user": target.endpoint.role,
            });
            let policy = json!({"version": 1, "engine": engine, "placement": {"strategy": "off"}});
            let dir = std::path::absolute(options.state_dir.join("compare"))?;
            Some(OwnDaemon::start(dir, &policy.to_string(), args.switching.no_host, &interrupt)?)
        }
    };
    let socket = own.as_ref().map_or(options.socket.clone(), OwnDaemon::socket);
    let outcome = Leased::begin(socket, sources.clone(), target.server.pid, interrupt)
        .and_then(|leased| compare(args, leased, &target, sources));
    let undone = own.map_or(Ok(()), OwnDaemon::undo);
    let outcome = match (outcome, &undone) {
        (Err(error), Err(undoing)) => bail!("{error:#}\n{undoing:#}"),
        (outcome, _) => outcome?,
    };
    output::show(options, &outcome, render::live::text)?;
    undone?;
    Ok(ExitCode::from(match outcome.findings.verdict {
        Verdict::Better | Verdict::NoDifference => 0,
        Verdict::Worse => 1,
        Verdict::Inconclusive => 3,
    }))
}

fn compare(args: &Args, leased: Leased, target: &Target, sources: [String; 2]) -> Result<Outcome> {
    let report = leased.cluster()?.report;
    let has_places = report.nodes.len() > 1 || has_several_caches();
    let places = leased.lease.changes_placement && has_places;
    let quiet = args.warm_up.unwrap_or(if places { PLACING_QUIET } else { BRIEF_QUIET });
    let (runs, length, mut notes) =
        (args.runs.runs, args.runs.duration, leased.lease.notes.clone());
    let mut turns = Turns {
        counter: Counter::open(target)?,
        progress: Progress::new((quiet + length) * 2 * runs),
        leased,
        sources: &sources,
        quiet,
        length,
        blocks: Vec::new(),
        unsettled: 0,
        withheld: [None, None],
    };
    let began = Instant::now();
    let taken = turns.take(runs);
    let (blocks, unsettled) = (std::mem::take(&mut turns.blocks), turns.unsettled);
    let seconds = began.elapsed().as_secs_f64();
    for (side, why) in ["A", "B"].into_iter().zip(&turns.withheld) {
        notes.extend(why.iter().map(|why| format!("under {side}, classes had no weights: {why}")));
    }
    drop(turns);
    let stopped_early = match taken {
        Err(error) if blocks.len() < FEWEST_BLOCKS => return Err(error),
        Err(error) => Some(format!("{error:#}")),
        Ok(stopped_early) => stopped_early,
    };
    notes.extend(
        (unsettled > 0).then(|| format!("{unsettled} turns began while pages still moved")),
    );
    let threshold = f64::from(args.threshold) / 100.0;
    let findings = Findings::of(&blocks, threshold);
    let is_open = findings.verdict == Verdict::Inconclusive && !findings.is_trade_off();
    let runs_needed = is_open.then(|| live::blocks_needed(&blocks, threshold)).flatten();
    let seconds_needed = runs_needed.map(|runs| f64::from(runs) * seconds / findings.blocks as f64);
    let [a, b] = sources;
    Ok(Outcome { a, b, findings, seconds, runs_needed, seconds_needed, stopped_early, notes })
}

fn has_several_caches() -> bool {
    topology::read_with_caches(&Root::live()).is_ok_and(|(_, caches)| caches.len() > 1)
}

impl Turns<'_> {
    /// Says why it took fewer, if it did.
    fn take(&mut self, runs: u32) -> Result<Option<String>> {
        let lots = RandomState::new();
        for number in 0..runs {
            let is_mirror = number % 2 == 1;
            let order = live::order(lots.hash_one(number / 2) & 1 == 0)[usize::from(is_mirror)];
            let mut block = [None, None];
            for side in order {
                let what =
                    format!("block {} of {runs}, {}", number + 1, self.sources[side as usize]);
                self.progress.step(&what, self.quiet + self.length);
                block[side as usize] = self.turn(side)?;
            }
            if let [Some(a), Some(b)] = block {
                self.blocks.push([a, b]);
            }
            if is_mirror && number + 1 < runs && live::one_side_hurts(&self.blocks) {
                return Ok(Some("one side clearly hurts".into()));
            }
        }
        Ok(None)
    }

    fn turn(&mut self, side: Side) -> Result<Option<Turn>> {
        if self.leased.switch_to(side)? {
            self.unsettled += u32::from(!self.leased.settle(side, self.quiet)?);
        }
        let before = self.counter.read()?;
        self.leased.hold(side, self.length)?;
        let after = self.counter.read()?;
        self.withheld[side as usize] = self.leased.cluster()?.weights.reason;
        Ok(Turn::between(&before, &after))
    }
}
