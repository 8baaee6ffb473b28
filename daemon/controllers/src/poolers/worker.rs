//! The daemon's side of the poolers: it gives their keeper its orders, starts it, and pins the
//! poolers.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use numasteer_linux::steering::process::{self, Process};
use numasteer_linux::steering::{affinity, container};
use numasteer_model::back_off::BackOff;
use numasteer_model::layout::Pool;
use numasteer_model::policy::{ClusterPolicy, EngineMode, PoolerPolicy};
use numasteer_model::poolers::PoolSize;
use numasteer_model::topology::Topology;
use numasteer_model::{Pid, bounds};

use super::pgbouncer::{NodeReport, Orders, PoolerNode, PoolerSet, Report, SignedReport, keeper};
use crate::controller::{Cause, Wake, Worker};
use crate::runtime::context::ClusterContext;

const TICK: Duration = Duration::from_millis(250);
const REPORT_PATIENCE: Duration = Duration::from_secs(10);
const BACK_OFF: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));

struct Poolers {
    context: ClusterContext,
    supervisor: Supervisor,
    wanted: Option<Wanted>,
}

#[derive(Clone, PartialEq)]
struct Wanted {
    orders: Orders,
    /// Whether each pooler is held on its node's CPUs.
    pinned: bool,
}

pub fn start(context: ClusterContext) -> Box<dyn Worker> {
    Box::new(Poolers { supervisor: Supervisor::new(context.state_dir()), context, wanted: None })
}

impl Worker for Poolers {
    /// Only a policy without poolers ends them: an engine that is down, or a layout that cannot be
    /// resolved just now, leaves them running.
    fn tick(&mut self, wake: Wake) -> anyhow::Result<Option<Duration>> {
        let policy = self.context.policy();
        let Some(pooler) =
            policy.pools.pooler.as_ref().filter(|_| policy.engine.mode != EngineMode::None)
        else {
            self.let_go(Cause::Removal)?;
            self.supervisor = Supervisor::new(self.context.state_dir());
            self.publish(Report::default());
            return Ok(None);
        };
        if wake != Wake::Timer || self.wanted.is_none() {
            self.wanted = self.wanted_under(&policy, pooler).or(self.wanted.take());
        }
        if let Some(wanted) = &self.wanted {
            let report = self.supervisor.tend(wanted);
            self.publish(report);
        }
        Ok(Some(TICK))
    }

    fn let_go(&mut self, cause: Cause) -> anyhow::Result<()> {
        self.wanted = None;
        release(self.context.state_dir(), cause)
    }
}

impl Poolers {
    fn wanted_under(&self, policy: &ClusterPolicy, pooler: &PoolerPolicy) -> Option<Wanted> {
        let topology = self.context.host.clusters.topology().ok()?;
        let (setting, _) = bounds::resolve(policy, &topology, None).ok()?;
        let node = |pool: &Pool| PoolerNode {
            node: pool.node,
            cpus: pool.cpus.clone(),
            cores: cores(pool, &setting.topology),
        };
        let server = self.context.cluster.engine.get().server;
        let orders = Orders {
            policy: pooler.clone(),
            nodes: setting.layout.pools.iter().map(node).collect(),
            data_dir: server.map(|it| it.data_dir).or(policy.engine.data_dir.clone()),
            sql_user: policy.engine.sql_user.clone(),
            search_path: std::env::var_os("PATH").iter().flat_map(std::env::split_paths).collect(),
            is_paused: self.context.why_suspended().is_some(),
        };
        let pinned = setting.layout.no_pinning.is_none() && self.context.permit().is_ok();
        Some(Wanted { orders, pinned })
    }

    fn publish(&self, Report { poolers, limitations, .. }: Report) {
        let cluster = &self.context.cluster;
        let pooled =
            poolers.iter().flat_map(|it| it.backends.iter().map(|&pid| (pid, it.status.node)));
        cluster.pooled.set(pooled.collect());
        let size =
            |it: &NodeReport| Some(PoolSize { node: it.status.node, backends: it.pool_size? });
        cluster.status.with(|status| {
            status.pool_sizes = poolers.iter().filter_map(size).collect();
            status.poolers = poolers.into_iter().map(|it| it.status).collect();
        });
        self.context.set_limitations(limitations);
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

/// Frees the poolers' CPUs, and leaves them their clients. Only a removal ends them and their keeper.
pub fn release(state_dir: &Path, cause: Cause) -> anyhow::Result<()> {
    match cause {
        // A new daemon adopts them as they are.
        Cause::Start => {}
        Cause::Pause | Cause::Stall | Cause::Exit => PoolerSet::adopt(state_dir).unpin()?,
        Cause::Removal => PoolerSet::adopt(state_dir).remove()?,
    }
    Ok(())
}
