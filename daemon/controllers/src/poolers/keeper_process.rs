//! `numasteerd --keep-poolers`: runs one cluster's poolers and keeps their rules, daemon or not.
//!
//! No pooler lets clients in unless this process is at work:
//!
//! - If it dies, the kernel kills the poolers.
//! - If it is frozen, a kernel timer kills it.
//! - If its work is stuck, a second thread shuts the poolers to new clients.
//! - If it is told to stop, it shuts them first.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use numasteer_linux::steering::process::lifeline::KillTimer;
use numasteer_linux::steering::process::{self, Process};
use numasteer_model::Pid;
use numasteer_postgres::discover::{Phase, Postmaster};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::pgbouncer::keeper::{HAND_OVER, Lock};
use super::pgbouncer::{Orders, PoolerSet, Report, SignedReport};
use crate::threads::{self, Shared};

const TICK: Duration = Duration::from_millis(500);
const SHUT_WHEN_STUCK_FOR: Duration = Duration::from_secs(15);
const KILL_WHEN_STUCK_FOR: Duration = Duration::from_secs(120);
const KILL_WHEN_FROZEN_FOR: Duration = Duration::from_secs(20);

/// What the working thread shares with the one that watches it.
struct Progress {
    state_dir: PathBuf,
    boot_id: String,
    keeper: Process,
    last_round: Shared<Instant>,
    was_shut: AtomicBool,
}

pub fn run(state_dir: &Path, arguments: Vec<OsString>) -> anyhow::Result<()> {
    anyhow::ensure!(arguments.is_empty(), "--keep-poolers takes no arguments");
    // So that `killall numasteerd` ends only the daemon.
    nix::sys::prctl::set_name(c"numasteer-keep")?;
    let Some(orders) = Orders::load(state_dir)? else { return Ok(()) };
    let signals = relay_signals()?;

    // They are tied to us before an earlier keeper lets go, and again for any that it then started.
    let tied = || {
        let mut poolers = PoolerSet::adopt(state_dir);
        poolers.tie().inspect_err(|_| poolers.shut()).map(|()| poolers)
    };
    let progress = Arc::new(Progress {
        state_dir: state_dir.into(),
        boot_id: process::boot_id()?,
        keeper: Process::find(Pid(std::process::id()))?,
        last_round: Shared::new(Instant::now()),
        was_shut: AtomicBool::new(false),
    });
    let during_hand_over = tied()?;
    let _lock = Lock::take_over(state_dir)?;
    let mut poolers = tied()?;
    drop(during_hand_over);

    if let Some(earlier) = SignedReport::load(state_dir).filter(|it| it.boot_id == progress.boot_id)
    {
        poolers.count_on_from(&earlier.report);
    }
    progress.last_round.set(Instant::now());
    let watched = progress.clone();
    threads::spawn("watchdog", move || watched.watch());
    keep(poolers, orders, &progress, &signals);
    Ok(())
}

fn relay_signals() -> anyhow::Result<Receiver<i32>> {
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP, HAND_OVER as i32])?;
    let (sender, receiver) = mpsc::channel();
    threads::spawn("signals", move || signals.forever().for_each(|it| _ = sender.send(it)));
    Ok(receiver)
}

fn keep(mut poolers: PoolerSet, mut orders: Orders, progress: &Progress, signals: &Receiver<i32>) {
    let mut server: Option<Postmaster> = None;
    let mut published = None;
    loop {
        match Orders::load(&progress.state_dir) {
            Ok(Some(new)) => orders = new,
            Ok(None) => return poolers.stop(),
            // Half written on a full disk, or by a later release that is about to replace us.
            Err(_) => {}
        }
        if progress.was_shut.swap(false, Ordering::Relaxed) {
            poolers.look_again();
            published = None;
        }
        server = orders.data_dir.as_ref().and_then(|dir| {
            let known = server.take().filter(|it| it.data_dir == *dir && it.is_still_ready());
            known.or_else(|| Postmaster::of(dir).ok().flatten())
        });
        // A smart shutdown would wait for our session.
        let engine = (server.as_ref().filter(|server| server.phase == Phase::Ready))
            .map(|server| server.endpoint().with_role(orders.sql_user.as_deref()));
        poolers.tend(&orders, engine.as_ref());
        progress.last_round.set(Instant::now());

        let report = poolers.report();
        if published.as_ref() != Some(&report) {
            published = progress.publish(report.clone()).ok().map(|()| report);
        }
        match signals.recv_timeout(TICK) {
            Ok(SIGTERM | SIGINT) => return poolers.shut(),
            Ok(signal) if signal == HAND_OVER as i32 => return,
            _ => {}
        }
    }
}

impl Progress {
    fn publish(&self, report: Report) -> numasteer_postgres::Result<()> {
        SignedReport { boot_id: self.boot_id.clone(), keeper: self.keeper, report }
            .store(&self.state_dir)
    }

    /// A panic here ends the process, and so the poolers.
    fn watch(&self) {
        let timer = KillTimer::new().unwrap_or_else(|error| panic!("{error}"));
        loop {
            let stuck_for = self.last_round.get().elapsed();
            if stuck_for < KILL_WHEN_STUCK_FOR {
                timer.set(KILL_WHEN_FROZEN_FOR).unwrap_or_else(|error| panic!("{error}"));
            }
            if stuck_for > SHUT_WHEN_STUCK_FOR && !self.was_shut.load(Ordering::Relaxed) {
                self.shut();
                self.was_shut.store(true, Ordering::Relaxed);
            }
            std::thread::sleep(2 * TICK);
        }
    }

    fn shut(&self) {
        PoolerSet::adopt(&self.state_dir).shut();
        log::error!("the poolers' keeper is stuck, so they let no new client in");
        if let Some(SignedReport { mut report, .. }) = SignedReport::load(&self.state_dir) {
            for pooler in &mut report.poolers {
                pooler.status.reason = Some("its keeper is stuck".into());
            }
            let _ = self.publish(report);
        }
    }
}
