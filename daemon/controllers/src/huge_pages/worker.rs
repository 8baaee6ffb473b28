//! Decides whether a cluster's segment is to be collapsed at all, and publishes how it stands.

use std::time::{Duration, Instant};

use anyhow::Result;
use numasteer_linux::clock::thread_cpu_time;
use numasteer_linux::steering::maps::Segment;
use numasteer_linux::steering::transparent;
use numasteer_model::back_off::BackOff;
use numasteer_model::huge_pages::{HugePagesMode, HugePagesStatus, Obstacle, State};
use numasteer_model::policy::HugePages;
use numasteer_postgres::discover::Phase;

use super::inspect;
use super::keeper::Keeper;
use crate::controller::{Cause, Wake, Worker};
use crate::placement::view::SegmentView;
use crate::runtime::context::ClusterContext;

/// For the kernel's settings, and for the status.
const LOOK_EVERY: Duration = Duration::from_secs(1);
const WHILE_LEFT_ALONE: Duration = Duration::from_secs(5);
/// Figures that only the status needs: the least time between counts, and that as a multiple of
/// the CPU time of one for each cluster.
const COUNT_EVERY: (Duration, u32) = (Duration::from_secs(5), 4000);
/// A count may look up every page in use, so one that finds the same is repeated ever more seldom.
const RECOUNT: (Duration, Duration) = (Duration::from_secs(10), Duration::from_secs(60));

struct HugePagesWorker {
    context: ClusterContext,
    status: HugePagesStatus,
    server: Option<Server>,
}

/// Lives as long as one segment does.
struct Server {
    segment: Segment,
    /// `None` while the segment is left alone.
    keeper: Option<Keeper>,
    next_look: Instant,
    next_count: Instant,
    recounts: BackOff,
    clock: Instant,
}

pub fn start(context: ClusterContext) -> Box<dyn Worker> {
    crate::threads::stay_on_one_node();
    Box::new(HugePagesWorker { context, status: HugePagesStatus::default(), server: None })
}

impl Worker for HugePagesWorker {
    fn tick(&mut self, wake: Wake) -> Result<Option<Duration>> {
        let (cluster, engine) = (self.context.cluster.clone(), self.context.cluster.engine.get());
        let running = engine.server.filter(|it| it.phase == Phase::Ready).map(|it| it.pid);
        let view = cluster.segment.get().filter(|it| Some(it.segment.postmaster) == running);
        let Some(view) = view else {
            self.server = None;
            cluster.wants_throughput.set(false);
            self.context.publish(&None::<HugePagesStatus>);
            return Ok(running.map(|_| LOOK_EVERY));
        };
        let known = self.server.take().filter(|server| server.segment == view.segment);
        let mut server = known.unwrap_or_else(|| self.meet(&view.segment));
        let next = self.tend(&mut server, &view, engine.is_stranger, wake);
        cluster.wants_throughput.set(server.keeper.as_ref().is_some_and(Keeper::wants_readings));
        self.server = Some(server);
        match next {
            // The server has stopped or crashed under us.
            Err(_) if !view.segment.is_confirmed() => Ok(Some(LOOK_EVERY)),
            Err(why) => {
                self.status.state = State::Unavailable;
                self.status.reason = Some(format!("{why:#}"));
                self.context.publish(&self.status);
                Err(why)
            }
            Ok(next) => Ok(Some(next)),
        }
    }

    fn let_go(&mut self, _: Cause) -> Result<()> {
        self.context.cluster.wants_throughput.set(false);
        Ok(())
    }
}

impl HugePagesWorker {
    fn meet(&mut self, segment: &Segment) -> Server {
        let HugePagesStatus { collapsed_bytes, back_offs, .. } = self.status;
        self.status = HugePagesStatus { collapsed_bytes, back_offs, ..HugePagesStatus::default() };
        let now = Instant::now();
        Server {
            segment: segment.clone(),
            keeper: None,
            next_look: now,
            next_count: now,
            recounts: BackOff::default(),
            clock: now,
        }
    }

    fn tend(
        &mut self,
        server: &mut Server,
        view: &SegmentView,
        is_stranger: bool,
        wake: Wake,
    ) -> Result<Duration> {
        let (now, before) = (Instant::now(), self.status.state);
        let looks = wake != Wake::Timer || now >= server.next_look;
        if looks {
            server.next_look = now + LOOK_EVERY;
            self.look(server, view, is_stranger);
        }
        let mut next = if view.huge_pages.is_ok() { WHILE_LEFT_ALONE } else { LOOK_EVERY };
        if let Some(keeper) = &mut server.keeper {
            next = keeper.work(&self.context, view, &mut self.status)?;
            if !looks && keeper.state() == before {
                return Ok(next);
            }
            keeper.describe(&mut self.status);
        }
        if self.status.state != before {
            server.recounts = BackOff::default();
        }
        if now >= server.next_count {
            let started = thread_cpu_time();
            inspect::count_page_tables(&mut self.status.usage, view.segment.postmaster);
            if server.keeper.is_none() {
                self.recount(server);
            }
            let took = (thread_cpu_time() - started) * self.context.host.clusters.count() as u32;
            server.next_count = now + COUNT_EVERY.0.max(took * COUNT_EVERY.1);
        }
        self.status.share = self.status.usage.share();
        self.log_news(before);
        self.context.publish(&self.status);
        Ok(next)
    }

    fn recount(&mut self, server: &mut Server) {
        let (usage, now) = (&mut self.status.usage, server.clock.elapsed());
        if !server.recounts.allows(now) {
            return;
        }
        let before = (usage.used_bytes, usage.huge_bytes);
        inspect::count_huge_pages(usage, &server.segment);
        if before == (usage.used_bytes, usage.huge_bytes) {
            server.recounts.fail(now, RECOUNT);
        } else {
            server.recounts = BackOff::default();
        }
    }

    /// Starts or ends the keeper.
    fn look(&mut self, server: &mut Server, view: &SegmentView, is_stranger: bool) {
        let kernel = transparent::kernel();
        inspect::outline(&mut self.status.usage, &view.segment, &kernel);
        match (self.why_left_alone(view, is_stranger), kernel.page_size) {
            (None, Some(size)) => {
                server.keeper.get_or_insert_with(|| Keeper::new(&view.segment, size));
            }
            (why, _) => {
                server.keeper = None;
                let (state, reason) = why.unzip();
                self.status.state = state.unwrap_or_default();
                self.status.reason = reason;
                self.status.held_bytes.clear();
            }
        }
    }

    fn why_left_alone(&self, view: &SegmentView, is_stranger: bool) -> Option<(State, String)> {
        let (policy, usage) = (self.context.policy(), &self.status.usage);
        let has_pool = policy.host.huge_pool().is_some();
        let (state, why) = match (&view.huge_pages, usage.obstacle) {
            _ if usage.is_reserved => (State::Reserved, "from the reserved pool".into()),
            _ if policy.memory.huge_pages == HugePagesMode::Off => {
                (State::Off, "the policy has `memory.huge_pages: off`".into())
            }
            _ if policy.host.hugepages == Some(HugePages::Off) => {
                (State::Off, "the policy has `host.hugepages: off`".into())
            }
            (Ok(setting), _) if setting == "off" => {
                (State::Off, "the server has `huge_pages = off`".into())
            }
            (_, Some(why @ (Obstacle::Denied | Obstacle::DisabledForServer))) => {
                (State::Off, why.to_string())
            }
            (_, Some(_)) if has_pool => (
                State::NeedsRestart,
                "the server can take the policy's pool only as it starts".into(),
            ),
            (_, Some(why @ Obstacle::NeedsRestart)) => (State::NeedsRestart, why.to_string()),
            (_, Some(why)) => (State::Unavailable, why.to_string()),
            _ if is_stranger => (State::Unavailable, "root has not vouched for this server".into()),
            _ if !nix::unistd::geteuid().is_root() => (State::Unavailable, "it takes root".into()),
            (Err(why), _) => {
                (State::Unavailable, format!("the server's `huge_pages` is not known: {why}"))
            }
            (Ok(_), None) => return None,
        };
        Some((state, why))
    }

    /// A segment that fills passes between collapsing and done all the time, which is no news.
    fn log_news(&self, before: State) {
        let HugePagesStatus { state, reason, .. } = &self.status;
        let is_news = *state != before && matches!(state, State::NeedsRestart | State::Held);
        if let Some(why) = reason.as_ref().filter(|_| is_news) {
            let cluster = &self.context.cluster;
            log::info!(
                event = "huge_pages", cluster = cluster.name.as_str();
                "{}", cluster.says(&format!("huge pages wait: {why}"))
            );
        }
    }
}
