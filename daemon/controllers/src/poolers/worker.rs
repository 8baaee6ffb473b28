//! The daemon's side of the poolers: it gives their keeper its orders, starts it, and pins the
//! poolers. It has a thread of its own, since it waits for the keeper and for systemd.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use numasteer_linux::steering::process::{self, Process};
use numasteer_linux::steering::{affinity, container};
use numasteer_model::back_off::BackOff;
use numasteer_model::layout::Pool;
use numasteer_model::policy::{ClusterPolicy, EngineMode};
use numasteer_model::poolers::PoolerStatus;
use numasteer_model::topology::Topology;
use numasteer_model::{NodeId, Pid, bounds};
use numasteer_postgres::discover::Postmaster;

use super::pgbouncer::{Orders, PoolerNode, PoolerSet, Report, SignedReport, keeper};
use crate::threads::{self, Shared};

const TICK: Duration = Duration::from_millis(250);
/// If the thread is stuck, `numasteerd --release` frees the poolers' CPUs instead.
const PATIENCE: Duration = Duration::from_secs(3);
const REPORT_PATIENCE: Duration = Duration::from_secs(10);
const BACK_OFF: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));

pub struct Poolers {
    messages: Sender<Message>,
    report: Arc<Shared<Report>>,
    /// The last update, so that only changes are sent.
    sent: Option<Option<Wanted>>,
}

#[derive(Clone, PartialEq)]
struct Wanted {
    orders: Orders,
    /// Whether each pooler is held on its node's CPUs.
    pinned: bool,
}

enum Message {
    Follow(Option<Box<Wanted>>),
    Quit(Sender<()>),
}

impl Poolers {
    /// Poolers that an earlier daemon left are not touched until the first update.
    pub fn spawn(state_dir: &Path) -> Self {
        let (messages, inbox) = mpsc::channel();
        let report = Arc::<Shared<Report>>::default();
        let (supervisor, its_report) = (Supervisor::new(state_dir), report.clone());
        threads::spawn("poolers", move || supervisor.run(&inbox, &its_report));
        Self { messages, report, sent: None }
    }

    /// Never blocks. Only a policy without poolers ends them: an engine that is down, or a
    /// layout that cannot be resolved just now, leaves them running.
    pub fn follow(
        &mut self,
        policy: &ClusterPolicy,
        topology: &Topology,
        server: Option<&Postmaster>,
        paused: bool,
    ) {
        let wanted = policy.pools.pooler.clone().filter(|_| policy.engine.mode != EngineMode::None);
        let Some(pooler) = wanted else { return self.update(None) };
        let Ok((setting, _)) = bounds::resolve(policy, topology, None) else { return };
        let node = |pool: &Pool| PoolerNode {
            node: pool.node,
            cpus: pool.cpus.clone(),
            cores: cores(pool, &setting.topology),
        };
        let orders = Orders {
            policy: pooler,
            nodes: setting.layout.pools.iter().map(node).collect(),
            data_dir: server.map(|it| it.data_dir.clone()).or(policy.engine.data_dir.clone()),
            sql_user: policy.engine.sql_user.clone(),
            search_path: std::env::var_os("PATH").iter().flat_map(std::env::split_paths).collect(),
            is_paused: paused,
        };
        let pinned = !paused && setting.layout.no_pinning.is_none();
        self.update(Some(Wanted { orders, pinned }));
    }

    fn update(&mut self, wanted: Option<Wanted>) {
        if self.sent.as_ref() != Some(&wanted) {
            let _ = self.messages.send(Message::Follow(wanted.clone().map(Box::new)));
            self.sent = Some(wanted);
        }
    }

    pub fn statuses(&self) -> Vec<PoolerStatus> {
        self.report.with(|report| report.poolers.iter().map(|it| it.status.clone()).collect())
    }

    pub fn sizes(&self) -> BTreeMap<NodeId, u32> {
        self.report.with(|report| {
            report.poolers.iter().filter_map(|it| Some((it.status.node, it.pool_size?))).collect()
        })
    }

    pub fn limitations(&self) -> Vec<String> {
        self.report.with(|report| report.limitations.clone())
    }

    /// The node of the pooler that each pooled backend serves.
    pub fn backends(&self) -> BTreeMap<Pid, NodeId> {
        self.report.with(|report| {
            let poolers = report.poolers.iter();
            poolers.flat_map(|it| it.backends.iter().map(|&pid| (pid, it.status.node))).collect()
        })
    }

    /// For a cluster that has left the policy.
    pub fn end(mut self) {
        self.update(None);
    }

    /// Frees their CPUs. They go on running, with their clients.
    pub fn let_go<'a>(all: impl Iterator<Item = &'a Self>) {
        let ((done, finished), deadline) = (mpsc::channel(), Instant::now() + PATIENCE);
        let asked = all.filter(|it| it.messages.send(Message::Quit(done.clone())).is_ok()).count();
        for _ in 0..asked {
            let _ = finished.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        }
    }
}

/// The physical cores of a pool.
fn cores(pool: &Pool, topology: &Topology) -> usize {
    topology.node(pool.node).map_or(pool.cpus.len(), |node| {
        node.cores.iter().filter(|core| !core.intersection(&pool.cpus).is_empty()).count()
    })
}

struct Supervisor {
    state_dir: PathBuf,
    /// Whether the keeper has been compared with the installed program.
    has_checked_build: bool,
    back_off: BackOff,
    /// The start of the time that `back_off` counts in.
    created: Instant,
    /// What the keeper's file was last given.
    stored: Option<Orders>,
    report: Report,
    /// Since when a keeper has run without writing a report.
    awaited_since: Option<Instant>,
}

impl Supervisor {
    fn new(state_dir: &Path) -> Self {
        Self {
            state_dir: state_dir.into(),
            has_checked_build: false,
            back_off: BackOff::default(),
            created: Instant::now(),
            stored: None,
            report: Report::default(),
            awaited_since: None,
        }
    }

    fn run(mut self, inbox: &Receiver<Message>, shared: &Shared<Report>) {
        let mut wanted = None;
        loop {
            let message = match wanted {
                Some(_) => inbox.recv_timeout(TICK),
                None => inbox.recv().map_err(Into::into),
            };
            match message {
                Ok(Message::Follow(next)) => wanted = next,
                Ok(Message::Quit(done)) => {
                    warn_of(release(&self.state_dir, false));
                    return done.send(()).unwrap_or_default();
                }
                Err(RecvTimeoutError::Disconnected) => {
                    return warn_of(release(&self.state_dir, false));
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
            match &wanted {
                Some(wanted) => shared.set(self.tend(wanted)),
                None => {
                    warn_of(release(&self.state_dir, true));
                    self = Self::new(&self.state_dir);
                    shared.set(Report::default());
                }
            }
        }
    }

    fn tend(&mut self, wanted: &Wanted) -> Report {
        let stored = self.store(&wanted.orders);
        match keeper::find(&self.state_dir) {
            Some(keeper) => self.follow(keeper, &wanted.orders),
            None => self.start_keeper(&wanted.orders, stored.as_ref().err()),
        }
        let pinned = self.pin(wanted);
        let mut report = self.report.clone();
        let unsent =
            stored.err().map(|why| format!("the poolers keep their earlier policy: {why}"));
        let unpinned = pinned.err().map(|why| format!("the poolers' CPUs cannot be set: {why}"));
        report.limitations.extend(unsent.into_iter().chain(unpinned));
        report
    }

    fn store(&mut self, orders: &Orders) -> numasteer_postgres::Result<()> {
        if self.stored.as_ref() == Some(orders) {
            return Ok(());
        }
        // A server that is down now may come back when there is no daemon to tell the keeper.
        let last_known = || Orders::load(&self.state_dir).ok().flatten()?.data_dir;
        let data_dir = orders.data_dir.clone().or_else(last_known);
        let data_dir = data_dir.and_then(|dir| std::path::absolute(dir).ok());
        Orders { data_dir, ..orders.clone() }.store(&self.state_dir)?;
        self.stored = Some(orders.clone());
        Ok(())
    }

    fn follow(&mut self, keeper: Process, orders: &Orders) {
        let is_old = |it: &PathBuf| !container::is_same_file(process::path(keeper.pid, "exe"), it);
        if !std::mem::replace(&mut self.has_checked_build, true)
            && let Some(program) = installed_program().ok().filter(is_old)
        {
            log::info!("replacing the poolers' keeper, which is of another build");
            warn_of(keeper::start(&self.state_dir, &program));
        }
        // While a new keeper has yet to write one, the last that we saw stands for a moment.
        if let Some(signed) = SignedReport::load(&self.state_dir).filter(|it| it.keeper == keeper) {
            (self.report, self.awaited_since) = (signed.report, None);
        } else if self.awaited_since.get_or_insert_with(Instant::now).elapsed() > REPORT_PATIENCE {
            self.note(orders, "its keeper is starting, or cannot write its report".into());
            self.awaited_since = None;
        }
    }

    fn start_keeper(&mut self, orders: &Orders, unstored: Option<&numasteer_postgres::Error>) {
        if self.report.poolers.iter().any(|it| it.status.reason.is_none()) {
            log::warn!("the poolers' keeper has ended");
            self.note(orders, "its keeper has ended; another start follows".into());
        }
        let now = self.created.elapsed();
        if !self.back_off.allows(now) {
            return;
        }
        // One that ran for a while is started again at once; one that keeps dying, ever later.
        if self.back_off.allows(now.saturating_sub(BACK_OFF.1)) {
            self.back_off = BackOff::default();
        }
        self.back_off.fail(now, BACK_OFF);
        self.has_checked_build = true;
        let start = || keeper::start(&self.state_dir, &installed_program()?);
        let failure =
            unstored.map(ToString::to_string).or_else(|| Some(start().err()?.to_string()));
        // Whoever deleted the keeper's files, they are written again.
        self.stored = None;
        let Some(why) = failure else { return };
        let why = format!("the poolers' keeper did not start: {why}");
        log::warn!("{why}");
        PoolerSet::adopt(&self.state_dir).shut();
        self.note(orders, why);
    }

    fn note(&mut self, orders: &Orders, why: String) {
        let mut poolers = PoolerSet::adopt(&self.state_dir);
        poolers.count_on_from(&self.report);
        self.report = poolers.report_obstacle(orders, why);
    }

    fn pin(&self, wanted: &Wanted) -> numasteer_linux::Result<()> {
        for node in &wanted.orders.nodes {
            let poolers = self.report.poolers.iter().filter(|it| it.status.node == node.node);
            for process in poolers.flat_map(|it| &it.processes).filter(|it| it.is_alive()) {
                if !wanted.pinned {
                    affinity::clear(process.pid)?;
                } else if affinity::get(process.pid)? != node.cpus {
                    affinity::set(process.pid, &node.cpus)?;
                }
            }
        }
        Ok(())
    }
}

fn installed_program() -> numasteer_linux::Result<PathBuf> {
    process::executable(Pid(std::process::id()))
}

fn warn_of(outcome: numasteer_postgres::Result<()>) {
    if let Err(error) = outcome {
        log::warn!("poolers: {error}");
    }
}

/// Frees the poolers' CPUs, which needs no write. `for_good`, it ends them and their keeper.
pub fn release(state_dir: &Path, for_good: bool) -> numasteer_postgres::Result<()> {
    let poolers = PoolerSet::adopt(state_dir);
    if for_good { poolers.remove() } else { poolers.unpin() }
}
