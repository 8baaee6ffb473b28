//! Reads what a server and the kernel have counted so far.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use numasteer_linux::steering::process::{self, Process};
use numasteer_model::Pid;
use numasteer_model::analysis::counts::{Counts, ProcessCounts};
use numasteer_postgres::{catalog, sql};

use super::target::Target;

/// Before version 14 there is no such column.
const TOTALS: &str = "
    SELECT sum(xact_commit + xact_rollback)::int8, sum((to_jsonb(d) ->> 'active_time')::float8)
      FROM pg_stat_database d WHERE $1 OR datname <> current_database()";
const CLIENTS_ARE_ELSEWHERE: &str = "
    SELECT coalesce(bool_and(datname <> current_database()), false) FROM pg_stat_activity
     WHERE datname IS NOT NULL AND usename IS NOT NULL AND application_name <> $1";

/// It keeps no session between readings, which would hold up a smart shutdown.
pub struct Counter<'a> {
    target: &'a Target,
    postmaster: Process,
    /// Whether the server's pids are those of another namespace.
    is_nested: bool,
    counts_ours: bool,
    clock: Instant,
}

impl<'a> Counter<'a> {
    pub fn open(target: &'a Target) -> Result<Self> {
        let postmaster = target.server.process;
        let is_nested = process::own_pid(postmaster.pid)? != postmaster.pid;
        let elsewhere = target.session()?.query_one(CLIENTS_ARE_ELSEWHERE, &[&sql::APPLICATION])?;
        let counts_ours = !elsewhere.try_get::<_, bool>(0)?;
        Ok(Self { target, postmaster, is_nested, counts_ours, clock: Instant::now() })
    }

    pub fn read(&self) -> Result<Counts> {
        ensure!(self.postmaster.is_alive(), "the server has stopped");
        let mut session = self.target.session()?;
        // Blocked for long, it would also keep Ctrl-C waiting.
        session.batch_execute("SET statement_timeout = '1min'")?;
        let totals = session.query_one(TOTALS, &[&self.counts_ours])?;
        let at = self.clock.elapsed();
        let (mut processes, ended) = self.processes()?;
        let own = |pid| if self.is_nested { process::own_pid(pid).ok() } else { Some(pid) };
        let ours: BTreeMap<Pid, Pid> =
            processes.keys().filter_map(|&pid| Some((own(pid)?, pid))).collect();
        let theirs: Vec<Pid> = ours.keys().copied().collect();
        for (pid, session) in catalog::sessions(&mut session, &theirs)? {
            let is_client = session.identity.application.as_deref() != Some(sql::APPLICATION);
            if let Some(process) = ours.get(&pid).and_then(|pid| processes.get_mut(pid)) {
                process.identity = is_client.then_some(session.identity);
            }
        }
        let active_ms: Option<f64> = totals.try_get(1)?;
        Ok(Counts {
            at,
            counts_ours: self.counts_ours,
            transactions: totals.try_get::<_, i64>(0)?.unsigned_abs(),
            active: active_ms.and_then(|ms| Duration::try_from_secs_f64(ms / 1000.0).ok()),
            cpu: ended + processes.values().map(|process| process.ran).sum(),
            processes,
        })
    }

    /// The postmaster's children, and the CPU time of those that have ended and its own.
    fn processes(&self) -> Result<(BTreeMap<Pid, ProcessCounts>, Duration)> {
        let children = process::children(self.postmaster.pid)?.into_iter();
        let mut alive: BTreeMap<_, _> = children.filter_map(|it| Some((it, counts(it)?))).collect();
        let stat = process::stat(self.postmaster.pid)?;
        // One that has ended meanwhile would count twice, with all that it ever ran.
        alive.retain(|&pid, _| process::path(pid, "stat").exists());
        Ok((alive, stat.cpu_time + stat.children_cpu_time))
    }
}

fn counts(pid: Pid) -> Option<ProcessCounts> {
    let (times, status) = (process::cpu_times(pid).ok()?, process::read(pid, "status").ok()?);
    let sleeps = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
    let sleeps = sleeps?.trim().parse().ok()?;
    Some(ProcessCounts { identity: None, ran: times.ran, waited: times.waited, sleeps })
}
