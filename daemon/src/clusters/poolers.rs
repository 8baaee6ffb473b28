//! Keeps the per-node poolers, on a thread of its own: it waits for PostgreSQL and PgBouncer.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use numasteer_model::policy::{EngineMode, Policy};
use numasteer_model::poolers::PoolerStatus;
use numasteer_model::topology::Topology;
use numasteer_model::{NodeId, Pid, bounds};
use numasteer_postgres::discover::{Phase, Postmaster};
use numasteer_postgres::pooler::{PoolerContext, PoolerSet};

use crate::threads::{self, Shared};

const TICK: Duration = Duration::from_millis(500);
/// If the keeper is stuck, `numasteerd --release` frees the poolers' CPUs instead.
const PATIENCE: Duration = Duration::from_secs(3);

pub struct Poolers {
    orders: Sender<Order>,
    seen: Arc<Shared<Seen>>,
    /// The last update, so that only changes are sent.
    told: Option<Option<PoolerContext>>,
    is_paused: Arc<Shared<bool>>,
}

#[derive(Default)]
struct Seen {
    statuses: Vec<PoolerStatus>,
    backends: BTreeMap<Pid, NodeId>,
    unenforced: Vec<String>,
    sizes: BTreeMap<NodeId, u32>,
}

enum Order {
    Follow(Option<Box<PoolerContext>>),
    Quit(Sender<()>),
}

impl Poolers {
    /// Poolers that an earlier daemon left are not touched until the first update.
    pub fn spawn(state_dir: &Path) -> Self {
        let (orders, inbox) = mpsc::channel();
        let seen = Arc::<Shared<Seen>>::default();
        let is_paused = Arc::<Shared<bool>>::default();
        let (state_dir, its, pause) = (state_dir.to_owned(), seen.clone(), is_paused.clone());
        threads::spawn("poolers", move || keep(PoolerSet::adopt(&state_dir), &inbox, &its, &pause));
        Self { orders, seen, told: None, is_paused }
    }

    /// Never blocks. Only a policy without poolers ends them: an engine that is down, or a
    /// layout that cannot be resolved just now, leaves them running.
    pub fn follow(
        &mut self,
        policy: &Policy,
        topology: &Topology,
        server: Option<&Postmaster>,
        paused: bool,
    ) {
        self.is_paused.set(paused);
        let wanted = policy.pools.pooler.clone().filter(|_| policy.engine.mode != EngineMode::None);
        let Some(pooler) = wanted else { return self.update(None) };
        let Ok((setting, _)) = bounds::resolve(policy, topology, None) else { return };
        let role = policy.engine.sql_user.as_deref();
        // It has yet to say where its socket is.
        let server = server.filter(|server| server.phase != Phase::Starting);
        self.update(Some(PoolerContext {
            policy: pooler,
            pinned: !paused && setting.layout.no_pinning.is_none(),
            layout: setting.layout,
            topology: setting.topology,
            engine: server.map(|server| server.endpoint().with_role(role)),
        }));
    }

    fn update(&mut self, context: Option<PoolerContext>) {
        if self.told.as_ref() != Some(&context) {
            let _ = self.orders.send(Order::Follow(context.clone().map(Box::new)));
            self.told = Some(context);
        }
    }

    pub fn statuses(&self) -> Vec<PoolerStatus> {
        self.seen.with(|seen| seen.statuses.clone())
    }

    pub fn sizes(&self) -> BTreeMap<NodeId, u32> {
        self.seen.with(|seen| seen.sizes.clone())
    }

    pub fn limitations(&self) -> Vec<String> {
        let explain = |line: &String| format!("poolers refuse the clients who may meet {line}");
        self.seen.with(|seen| seen.unenforced.iter().map(explain).collect())
    }

    /// The node of the pooler that each pooled backend serves.
    pub fn backends(&self) -> BTreeMap<Pid, NodeId> {
        self.seen.with(|seen| seen.backends.clone())
    }

    /// For a cluster that has left the policy: nobody would keep their rules up to date.
    pub fn end(mut self) {
        self.update(None);
    }

    /// Frees their CPUs. They go on running, with their clients.
    pub fn let_go<'a>(all: impl Iterator<Item = &'a Self>) {
        let ((done, finished), deadline) = (mpsc::channel(), Instant::now() + PATIENCE);
        let asked = all.filter(|it| it.orders.send(Order::Quit(done.clone())).is_ok()).count();
        for _ in 0..asked {
            let _ = finished.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        }
    }
}

fn keep(
    mut poolers: PoolerSet,
    inbox: &Receiver<Order>,
    seen: &Shared<Seen>,
    is_paused: &Shared<bool>,
) {
    let mut context = None;
    loop {
        let order = match context {
            Some(_) => inbox.recv_timeout(TICK),
            None => inbox.recv().map_err(Into::into),
        };
        match order {
            Ok(Order::Follow(next)) => context = next,
            Ok(Order::Quit(done)) => {
                warn_of(poolers.leave());
                return done.send(()).unwrap_or_default();
            }
            Err(RecvTimeoutError::Disconnected) => return warn_of(poolers.leave()),
            Err(RecvTimeoutError::Timeout) => {}
        }
        match &context {
            Some(context) => poolers.tend(context),
            None => warn_of(poolers.remove()),
        }
        seen.set(Seen {
            statuses: poolers.statuses(),
            backends: poolers.backends(),
            unenforced: poolers.unenforced().into(),
            sizes: poolers.follow_knee(is_paused.get()),
        });
    }
}

fn warn_of(outcome: numasteer_postgres::Result<()>) {
    if let Err(error) = outcome {
        log::warn!("poolers: {error}");
    }
}

/// For a daemon that is gone. Gone `for_good`, it would never bring their rules up to date.
pub fn release(state_dir: &Path, for_good: bool) -> numasteer_postgres::Result<()> {
    let mut poolers = PoolerSet::adopt(state_dir);
    if for_good { poolers.remove() } else { poolers.leave() }
}
