//! The guard's main thread. It never waits for a server, so a hung one cannot keep it from acting.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use nix::sys::signal::{Signal, killpg};
use numasteer_model::Bytes;
use numasteer_model::standby::Lsn;
use numasteer_postgres::account::Account;
use numasteer_postgres::discover::Phase;
use numasteer_postgres::vacancy::Signature;

use super::facts::{Facts, recorded_copy};
use super::messages::{Ending, Orders, Report, Task};
use super::stopping::stop;
use super::{relay, session};
use crate::standby::server::{Disks, State, guard};
use crate::threads::{self, Shared, wait};

/// How long the standby runs with no daemon, or with no news of the primary's rules. It outlasts the
/// restart in an upgrade.
const GRACE: Duration = Duration::from_secs(20);
/// Often, since a busy primary and its standby fill a disk twice as fast as the primary alone.
const TICK: Duration = Duration::from_millis(100);

struct GuardProcess {
    state_dir: PathBuf,
    orders: Orders,
    owner: Account,
    facts: Arc<Shared<Facts>>,
    is_dismissed: Arc<AtomicBool>,
    copier: Option<Child>,
}

pub fn guard(state_dir: &Path, orders: Orders, owner: Account) -> anyhow::Result<()> {
    let is_dismissed = Arc::<AtomicBool>::default();
    signal_hook::flag::register(signal_hook::consts::SIGTERM, is_dismissed.clone())?;
    let lock = File::create(guard::lock_file(state_dir)).context("the guard's lock")?;
    ensure!(wait(Duration::from_secs(2), || lock.try_lock().is_ok()), "another guard is running");
    let facts = Arc::new(Shared::new(Facts {
        report: Report {
            primary: Some(orders.primary),
            is_copying: matches!(orders.task, Task::Copy { .. }),
            ..Report::default()
        },
        asked_at: Instant::now(),
        followed_at: Instant::now(),
        trouble: None,
        max_wal_size: orders.max_wal_size,
        received: Lsn(0),
        heard_at: None,
        refused_since: None,
    }));
    relay::start(listen(&guard::relay_socket(state_dir))?, orders.clone(), facts.clone());
    start_reporting(listen(&guard::report_socket(state_dir))?, facts.clone());
    session::start(state_dir.into(), orders.clone(), owner.clone(), facts.clone());
    let mut duty = GuardProcess {
        state_dir: state_dir.into(),
        orders,
        owner,
        facts,
        is_dismissed,
        copier: None,
    };
    let ending = duty.watch().unwrap_or_else(|why| Ending::Failed(format!("{why:#}")));
    duty.end(&ending);
    // The daemon is to learn why.
    wait(GRACE, || duty.is_dismissed() || duty.facts.get().asked_at.elapsed() > GRACE);
    Ok(())
}

fn listen(path: &Path) -> anyhow::Result<UnixListener> {
    let _left_by_the_last_guard = fs::remove_file(path);
    UnixListener::bind(path).with_context(|| path.display().to_string())
}

fn start_reporting(listener: UnixListener, facts: Arc<Shared<Facts>>) {
    threads::spawn("report", move || {
        for mut daemon in listener.incoming().flatten() {
            let report = facts.with(|facts| {
                facts.asked_at = Instant::now();
                facts.report.clone()
            });
            let _it_asks_again = daemon.write_all(&serde_json::to_vec(&report).unwrap_or_default());
        }
    });
}

impl GuardProcess {
    fn is_dismissed(&self) -> bool {
        self.is_dismissed.load(Ordering::Relaxed) || !guard::dir(&self.state_dir).exists()
    }

    fn watch(&mut self) -> anyhow::Result<Ending> {
        let (data_dir, primary_dir) =
            (recorded_copy(&self.state_dir)?.data_dir, self.orders.primary_dir.clone());
        let disks = Disks::of(&data_dir, &primary_dir, &self.state_dir)?;
        let first_run = guard::lock_of(&primary_dir).map(|(run, _)| run);
        loop {
            let (facts, lock) = (self.facts.get(), guard::lock_of(&primary_dir));
            let is_alive = self.orders.primary.is_alive();
            if self.is_dismissed() {
                return Ok(Ending::Dismissed);
            } else if let Some(why) = disks.shortage(Bytes::ZERO, facts.max_wal_size) {
                return Ok(Ending::NoRoom(why));
            } else if facts.asked_at.elapsed() > GRACE {
                return Ok(Ending::NoDaemon);
            } else if !is_alive && lock.is_some_and(|(run, _)| Some(run) != first_run) {
                return Ok(Ending::PrimaryRestarted);
            } else if !is_alive || lock.is_some_and(|(_, phase)| phase != Phase::Ready) {
                self.facts.with(|it| (it.followed_at, it.refused_since) = (Instant::now(), None));
            } else if facts.followed_at.elapsed() > GRACE {
                let why = facts.trouble.as_deref().unwrap_or("it does not answer");
                return Ok(Ending::Failed(format!("its guard cannot follow the primary: {why}")));
            } else if !facts.report.is_copying
                && facts.refused_since.is_some_and(|at| at.elapsed() > GRACE)
            {
                // It would go on letting in roles that have been dropped, and old passwords.
                return Ok(Ending::Failed(
                    "the primary does not let it stream; the primary's log says why".into(),
                ));
            }
            if facts.report.is_copying && facts.report.is_ready {
                self.tend_copier(&data_dir)?;
            } else if facts.report.is_copying {
                ensure!(is_alive, "the copy failed: the primary has stopped");
            }
            sleep(TICK);
        }
    }

    fn tend_copier(&mut self, data_dir: &Path) -> anyhow::Result<()> {
        let Task::Copy { label } = &self.orders.task else { return Ok(()) };
        let Some(copier) = &mut self.copier else {
            let mut copier = self.owner.command("nice");
            copier.arg(self.orders.bin_dir.join("pg_basebackup"));
            // Without --no-clean it would empty the directory on failure, whatever is there by then.
            copier.args(["--wal-method=stream", "--no-slot", "--status-interval=1", "--no-clean"]);
            copier.args(["--checkpoint=fast", "--no-password", "--label", label, "--dbname"]);
            copier.arg(guard::source(&self.state_dir, &self.owner)).arg("--pgdata").arg(data_dir);
            // Its warnings could fill a pipe.
            let log = File::create(guard::dir(&self.state_dir).join("copy.log"))?;
            copier.stdin(Stdio::null()).stderr(log).process_group(0);
            self.copier = Some(copier.spawn().context("starting pg_basebackup")?);
            return Ok(());
        };
        let Some(status) = copier.try_wait()? else { return Ok(()) };
        if !status.success() {
            let mut said = String::new();
            let log = File::open(guard::dir(&self.state_dir).join("copy.log"))?;
            let _ = log.take(1024).read_to_string(&mut said);
            anyhow::bail!("the copy failed: {} ({status})", said.trim().replace('\n', " | "));
        }
        self.copier = None;
        // The standby replays the copy's own WAL before it asks for more, and that may take long.
        self.facts.with(|facts| {
            facts.report.is_copying = false;
            facts.heard_at = None;
            facts.refused_since = None;
        });
        Ok(())
    }

    fn end(&mut self, ending: &Ending) {
        self.facts.with(|facts| facts.report.ending = Some(ending.clone()));
        if *ending != Ending::Dismissed {
            log::warn!("the standby stops: {ending}");
        }
        if let Some(mut copier) = self.copier.take() {
            let _ = killpg(nix::unistd::Pid::from_raw(copier.id() as i32), Signal::SIGKILL);
            let _ = copier.wait();
        }
        let Ok(copy) = recorded_copy(&self.state_dir) else { return };
        let server = copy.server().map(|server| server.process);
        let is_urgent = matches!(ending, Ending::NoRoom(_));
        server.into_iter().for_each(|server| stop(server, is_urgent));
        if is_urgent || copy.state() == State::Partial {
            match copy.discard(&self.orders.primary_dir, server.map(Signature::of)) {
                Ok(()) => log::warn!("deleted the standby's copy in {}", copy.data_dir.display()),
                Err(why) => log::warn!("{} is kept: {why}", copy.data_dir.display()),
            }
        }
    }
}
