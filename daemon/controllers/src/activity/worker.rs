//! Samples one cluster's server, whatever the policy and also during a pause.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::Result;
use numasteer_linux::clock::thread_cpu_time;
use numasteer_linux::steering::process::Process;
use numasteer_model::activity::Pace;
use numasteer_model::back_off::BackOff;
use numasteer_model::classes::Class;
use numasteer_postgres::activity::{Caller, Watcher};
use numasteer_postgres::discover::Phase;
use numasteer_postgres::sql::Endpoint;

use super::report::ActivityStatus;
use crate::controller::{Cause, Wake, Worker};
use crate::runtime::context::ClusterContext;

/// A server counts as busy for this long after a session did anything.
const BUSY_FOR: Duration = Duration::from_secs(2);
/// A sample that is this much later than planned follows a gap, and does not stand for it.
const LONGEST_DELAY: Duration = Duration::from_secs(2);
const FOR_NAMES: Duration = Duration::from_millis(30);
/// Each failure by SQL may be a line in the server's log.
const AFTER_SQL_FAILURE: (Duration, Duration) =
    (Duration::from_millis(500), Duration::from_secs(20));
const WHILE_ONLY_NAMES: Duration = Duration::from_secs(2);
const AFTER_SEGMENT_FAILURE: Duration = Duration::from_millis(250);
/// The pace goes by the cheapest of so many samples, since one that meets new sessions is dear.
const COSTS_KEPT: usize = 5;

struct Sampler {
    context: ClusterContext,
    server: Option<(Process, Endpoint)>,
    /// Those that the catalog was last renewed for.
    classes: Vec<Class>,
    /// When the last sample was taken, and the time that was to follow it.
    last: Option<(Instant, Duration)>,
    costs: VecDeque<Duration>,
    busy_until: Instant,
    failures: BackOff,
    retry_at: Option<Instant>,
    published: Option<ActivityStatus>,
    clock: Instant,
}

pub fn start(context: ClusterContext) -> Box<dyn Worker> {
    crate::threads::stay_on_one_node();
    Box::new(Sampler {
        context,
        server: None,
        classes: Vec::new(),
        last: None,
        costs: VecDeque::new(),
        busy_until: Instant::now(),
        failures: BackOff::default(),
        retry_at: None,
        published: None,
        clock: Instant::now(),
    })
}

impl Worker for Sampler {
    fn tick(&mut self, wake: Wake) -> Result<Option<Duration>> {
        let due_in = self.last.map(|(at, interval)| interval.saturating_sub(at.elapsed()));
        if wake == Wake::Watched && due_in.is_some_and(|left| !left.is_zero()) {
            return Ok(due_in);
        }
        self.follow_server(wake);
        let Some((postmaster, endpoint)) = self.server.clone() else {
            self.fail("no engine is running".into());
            return Ok(None);
        };
        if let Some(left) = self.retry_at.and_then(|at| at.checked_duration_since(Instant::now())) {
            return Ok(Some(left));
        }
        let feed = &self.context.cluster.feed;
        if feed.with_watcher(|_| ()).is_none() {
            match Watcher::open(endpoint, postmaster.pid, Caller::Daemon) {
                Ok(watcher) => feed.set_watcher(Some(watcher)),
                Err(why) => return Ok(Some(self.fail(why.to_string()))),
            }
            self.classes = self.context.policy().classes.clone();
        }
        Ok(Some(self.sample().unwrap_or_else(|why| self.fail(why))))
    }

    fn let_go(&mut self, _: Cause) -> Result<()> {
        Ok(())
    }
}

impl Sampler {
    fn follow_server(&mut self, wake: Wake) {
        if wake == Wake::Timer && self.last.is_some() {
            return;
        }
        let (policy, engine) = (self.context.policy(), self.context.cluster.engine.get());
        let is_known = |process| self.server.as_ref().is_some_and(|known| known.0 == process);
        let server = (engine.server)
            .filter(|it| it.phase != Phase::Starting || is_known(it.process))
            .map(|it| (it.process, it.endpoint().with_role(policy.engine.sql_user.as_deref())));
        if server != self.server {
            self.context.cluster.feed.set_watcher(None);
            (self.server, self.last, self.failures) = (server, None, BackOff::default());
            self.retry_at = None;
        } else if wake != Wake::Watched {
            self.retry_at = None;
        }
    }

    /// Returns the time until the next.
    fn sample(&mut self) -> std::result::Result<Duration, String> {
        let (cluster, policy) = (self.context.cluster.clone(), self.context.policy());
        let (feed, has_classes) = (&cluster.feed, !policy.classes.is_empty());
        let has_new_classes = policy.classes != self.classes;
        if has_new_classes {
            self.classes = policy.classes.clone();
        }
        feed.with_watcher(|watcher| {
            watcher.note_classes(&policy.classes);
            if has_new_classes && has_classes {
                watcher.renew_catalog();
            }
        });
        let cpu_before = thread_cpu_time();
        let mut sample = feed.next_sample()?;
        self.costs.push_front(thread_cpu_time() - cpu_before);
        self.costs.truncate(COSTS_KEPT);
        let now = Instant::now();
        if feed.has_work(&sample) {
            self.busy_until = now + BUSY_FOR;
        }
        let pace = Pace {
            source: sample.source,
            connections: sample.connections,
            is_busy: now < self.busy_until,
            has_classes,
            cost: self.costs.iter().min().copied().unwrap_or_default(),
            clusters: self.context.host.clusters.count() as u32,
        };
        let mut interval = pace.interval();
        let reason = feed.with_watcher(|watcher| {
            let why_by_sql = watcher.why_by_sql().map(String::from);
            if watcher.awaits_names() && why_by_sql.is_none() {
                interval = FOR_NAMES;
            }
            watcher.rest(&sample, interval);
            why_by_sql
        });
        sample.covers = match self.last.replace((now, interval)) {
            Some((at, planned)) if now - at < planned + LONGEST_DELAY => now - at,
            _ => interval,
        };
        self.failures = BackOff::default();
        self.publish(ActivityStatus { source: Some(sample.source), reason: reason.flatten() });
        feed.publish(sample);
        Ok(interval)
    }

    /// Returns the time until the next try.
    fn fail(&mut self, why: String) -> Duration {
        self.last = None;
        self.publish(ActivityStatus { source: None, reason: Some(why.clone()) });
        let feed = &self.context.cluster.feed;
        feed.set_unavailable(why);
        let pause = feed.with_watcher(|watcher| match watcher.why_by_sql() {
            _ if watcher.why_only_names().is_some() => Some(WHILE_ONLY_NAMES),
            None => Some(AFTER_SEGMENT_FAILURE),
            Some(_) => None,
        });
        if let Some(pause) = pause.flatten() {
            return pause;
        }
        let pause = self.failures.fail(self.clock.elapsed(), AFTER_SQL_FAILURE);
        self.retry_at = Some(Instant::now() + pause);
        pause
    }

    fn publish(&mut self, status: ActivityStatus) {
        if self.published.as_ref() != Some(&status) {
            self.context.publish(self.published.insert(status));
        }
    }
}
