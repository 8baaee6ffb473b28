//! `bench compare --live`: two policies in turns, under the server's own load.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use numasteer_linux::tuning::{Root, topology};
use numasteer_model::Pid;
use numasteer_model::analysis::counts::Turn;
use numasteer_model::analysis::live::{self, Block, FEWEST_BLOCKS, Findings, Verdict};
use numasteer_model::protocol::Request;
use numasteer_model::status::{ClusterStatus, EngineState, Status};
use numasteer_model::trial::Side;
use serde::Serialize;
use serde_json::json;

use super::candidate::TrialArgs;
use super::counter::Counter;
use super::interrupt::Interrupt;
use super::own_daemon::OwnDaemon;
use super::progress::Progress;
use super::target::Target;
use super::trial::{Daemon, Trial};
use crate::CommonOptions;
use crate::live::client;

/// A backend reports its transactions up to a second late.
const BRIEF_QUIET: Duration = Duration::from_secs(2);
/// The adaptive strategy looks for a while before it moves anything.
const PLACING_QUIET: Duration = Duration::from_secs(20);
/// The default budget moves a whole segment in ten minutes.
const LONGEST_MOVE: Duration = Duration::from_secs(900);
const ATTACH_PATIENCE: Duration = Duration::from_secs(10);
const CHECK_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Schedule {
    pub blocks: u32,
    pub turn: Duration,
    /// Unmeasured time after a switch; by default it depends on whether pages move.
    pub warm_up: Option<Duration>,
    /// Changes within this share count as no difference.
    pub threshold: f64,
    /// Whether to give up on a server that does no work in the first blocks.
    pub ends_if_idle: bool,
}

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
    /// Whether an error or an interruption stopped it.
    #[serde(skip)]
    pub was_cut_short: bool,
}

/// The measured server, as the daemon sees it.
struct Server<'a> {
    daemon: &'a Daemon,
    postmaster: Pid,
}

struct LiveRun<'a> {
    trial: Trial,
    server: Server<'a>,
    interrupt: &'a Interrupt,
    counter: Counter<'a>,
    progress: Progress,
    names: &'a [String; 2],
    quiet: Duration,
    length: Duration,
    blocks: Vec<Block>,
    /// Turns that began while pages still moved.
    unsettled: u32,
    /// Why a side's classes had no effect.
    withheld: [Option<String>; 2],
}

/// The daemon that runs, or else one of our own that attaches to `target`.
pub fn daemon_for(
    target: &Target,
    no_host: bool,
    options: &CommonOptions,
    interrupt: &Interrupt,
) -> Result<Daemon> {
    if let Some(status) = client::call_if_running::<Status>(&options.socket, &Request::Status)? {
        TrialArgs { allow_restart: false, no_host }.check(&status)?;
        return Ok(Daemon::Running(options.socket.clone()));
    }
    let engine = json!({
        "mode": "attach", "data_dir": target.server.data_dir, "sql_user": target.endpoint.role,
    });
    let policy = json!({
        "version": 1, "engine": engine, "placement": {"strategy": "off"},
        "memory": {"huge_pages": "off"},
    });
    let dir = Daemon::own_dir(options)?;
    Ok(Daemon::Own(OwnDaemon::start(dir, &policy.to_string(), no_host, interrupt)?))
}

/// `names` are what the progress line calls the two `sources`.
pub fn compare(
    schedule: &Schedule,
    daemon: &Daemon,
    interrupt: &Interrupt,
    target: &Target,
    sources: [String; 2],
    names: &[String; 2],
) -> Result<Outcome> {
    let server = Server { daemon, postmaster: target.server.pid };
    let Some(cluster) = interrupt.wait_for(ATTACH_PATIENCE, || server.find())? else {
        bail!("the daemon's policy is not for this server, so no other would act on it");
    };
    let trial = Trial::begin(daemon, sources.clone(), false)?;
    let has_places = cluster.nodes.len() > 1 || has_several_caches();
    let places = trial.lease.changes_placement && has_places;
    let quiet = schedule.warm_up.unwrap_or(if places { PLACING_QUIET } else { BRIEF_QUIET });
    let (runs, length, mut notes) = (schedule.blocks, schedule.turn, trial.lease.notes.clone());
    let mut run = LiveRun {
        counter: Counter::open(target)?,
        progress: Progress::new((quiet + length) * 2 * runs),
        trial,
        server,
        interrupt,
        names,
        quiet,
        length,
        blocks: Vec::new(),
        unsettled: 0,
        withheld: [None, None],
    };
    let began = Instant::now();
    let taken = run.take(runs, schedule.ends_if_idle);
    let was_cut_short = taken.is_err();
    let (blocks, unsettled) = (std::mem::take(&mut run.blocks), run.unsettled);
    let seconds = began.elapsed().as_secs_f64();
    for (side, why) in ["A", "B"].into_iter().zip(&run.withheld) {
        notes.extend(why.iter().map(|why| format!("under {side}, classes had no weights: {why}")));
    }
    drop(run);
    let stopped_early = match taken {
        Err(error) if blocks.len() < FEWEST_BLOCKS => return Err(error),
        Err(error) => Some(format!("{error:#}")),
        Ok(stopped_early) => stopped_early,
    };
    notes.extend(
        (unsettled > 0).then(|| format!("{unsettled} turns began while pages still moved")),
    );
    let threshold = schedule.threshold;
    let findings = Findings::of(&blocks, threshold);
    let is_open = findings.verdict == Verdict::Inconclusive && !findings.is_trade_off();
    let runs_needed = is_open.then(|| live::blocks_needed(&blocks, threshold)).flatten();
    let seconds_needed = runs_needed.map(|runs| f64::from(runs) * seconds / findings.blocks as f64);
    let [a, b] = sources;
    Ok(Outcome {
        a,
        b,
        findings,
        seconds,
        runs_needed,
        seconds_needed,
        stopped_early,
        notes,
        was_cut_short,
    })
}

fn has_several_caches() -> bool {
    topology::read_with_caches(&Root::live()).is_ok_and(|(_, caches)| caches.len() > 1)
}

impl Server<'_> {
    fn find(&self) -> Result<Option<ClusterStatus>> {
        let cluster = self.daemon.status()?.clusters.into_iter().find(|it| {
            let engine = &it.engine;
            (engine.pid, engine.state) == (Some(self.postmaster), EngineState::Running)
        });
        if cluster.as_ref().is_some_and(|cluster| cluster.paused) {
            bail!("the daemon is paused, so no policy would act: run `resume`");
        }
        Ok(cluster)
    }

    fn status(&self) -> Result<ClusterStatus> {
        self.find()?.context("the server has stopped")
    }
}

impl LiveRun<'_> {
    /// Says why it took fewer, if it did.
    fn take(&mut self, runs: u32, ends_if_idle: bool) -> Result<Option<String>> {
        let random = RandomState::new();
        for number in 0..runs {
            let is_mirror = number % 2 == 1;
            let order = live::order(random.hash_one(number / 2) & 1 == 0)[usize::from(is_mirror)];
            let mut block = [None, None];
            for side in order {
                let what = format!("block {} of {runs}, {}", number + 1, self.names[side as usize]);
                self.progress.step(&what, self.quiet + self.length);
                block[side as usize] = self.turn(side)?;
            }
            if let [Some(a), Some(b)] = block {
                self.blocks.push([a, b]);
            }
            if is_mirror && number + 1 < runs && live::one_side_hurts(&self.blocks) {
                return Ok(Some("one side clearly hurts".into()));
            } else if is_mirror && ends_if_idle && !live::has_any_work(&self.blocks) {
                return Ok(Some("the server is idle".into()));
            }
        }
        Ok(None)
    }

    fn turn(&mut self, side: Side) -> Result<Option<Turn>> {
        if self.trial.switch_to(side)? {
            self.unsettled += u32::from(!self.settle()?);
        }
        let before = self.counter.read()?;
        self.wait(self.length)?;
        let after = self.counter.read()?;
        self.withheld[side as usize] = self.server.status()?.weights.reason;
        Ok(Turn::between(&before, &after))
    }

    /// Fails as soon as the trial has ended.
    fn wait(&self, time: Duration) -> Result<()> {
        let end = Instant::now() + time;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            self.interrupt.wait_for(left.min(CHECK_EVERY), || Ok(None::<()>))?;
            self.trial.check()?;
        }
        Ok(())
    }

    /// Waits until no page has had to move, and no shape has changed, for the quiet time. Returns
    /// false if it gave up.
    fn settle(&self) -> Result<bool> {
        let (began, mut shape, mut quiet_for) = (Instant::now(), None, Duration::ZERO);
        while quiet_for < self.quiet {
            if began.elapsed() > LONGEST_MOVE + self.quiet {
                return Ok(false);
            }
            self.wait(CHECK_EVERY)?;
            let placement = self.server.status()?.placement;
            let now = (placement.shape, placement.nodes);
            let is_same = shape.replace(now.clone()).is_none_or(|earlier| earlier == now);
            quiet_for =
                if placement.settled && is_same { quiet_for + CHECK_EVERY } else { Duration::ZERO };
        }
        Ok(true)
    }
}
