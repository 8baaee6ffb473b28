//! Keeping the past: what to write is gathered here, and another process writes it.

mod writing;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use numasteer_model::past::{
    self, Batch, ClusterFigures, Event, EventKind, Figures, Moment, Tick, Timeline, Watcher,
};
use numasteer_model::policy::Policies;
use numasteer_model::protocol::Overview;
use numasteer_model::{Bytes, ClusterName};

pub use self::writing::{Outbox, store_standard_input};

pub struct Past {
    outbox: Arc<Outbox>,
    clock: Instant,
    /// `None` while `history` is off.
    open: Option<Gathered>,
    has_ended: bool,
}

/// The daemon at one instant.
pub struct Present {
    pub overview: Overview,
    pub policies: Arc<Policies>,
    /// From the last observation; `None` while steering is stuck, when the rest is old too.
    pub observed: Option<Figures>,
    /// Those that are new, or whose effect is.
    pub decisions: Vec<Event>,
}

struct Gathered {
    timeline: Timeline,
    watcher: Watcher,
    figures: Figures,
    moved: BTreeMap<ClusterName, Bytes>,
}

impl Past {
    pub fn new(state_dir: &Path) -> (Self, Arc<Outbox>) {
        let outbox = Outbox::start(state_dir);
        let past =
            Self { outbox: outbox.clone(), clock: Instant::now(), open: None, has_ended: false };
        (past, outbox)
    }

    /// To be called once a second, and after each change. It never waits for the disk.
    pub fn note(&mut self, present: &Present) {
        self.gather(present, None);
    }

    /// Nothing is noted after this.
    pub fn end(&mut self, present: &Present) {
        self.gather(present, Some("numasteerd stopped"));
        self.has_ended = true;
    }

    fn gather(&mut self, present: &Present, last_words: Option<&str>) {
        let Present { overview, policies, observed, decisions } = present;
        if self.has_ended {
            return;
        } else if !policies.history.is_on {
            return self.open.take().map_or((), |_| self.outbox.clear());
        }
        let (at, wall) = (self.clock.elapsed(), UNIX_EPOCH.elapsed().unwrap_or_default());
        let remark = |text: String| Event::new(wall.as_secs(), EventKind::Daemon, text);
        let mut events = Vec::new();
        let open = self.open.get_or_insert_with(|| {
            events.push(remark(format!("numasteerd {} began recording", overview.status.version)));
            Gathered::new(Timeline::new(at, wall), overview)
        });
        match open.timeline.tick(at, wall) {
            Tick::After(passed) => open.add(passed, overview, observed.as_ref()),
            Tick::Stalled => open.figures = Figures::default(),
            Tick::ClockStepped(by) => {
                events.push(remark(format!("the clock was set by {by:+} s")));
                open.figures = Figures::default();
            }
        }
        events.extend(open.watcher.news(overview, policies, wall.as_secs()));
        events.extend(last_words.map(|words| remark(words.into())));
        // Whoever made a change may look for it next. Engines and decisions are many, and can wait.
        let is_urgent = events.iter().any(|event| event.kind != EventKind::Engine);
        events.extend_from_slice(decisions);
        let moment = (is_urgent || open.timeline.is_due()).then(|| Moment {
            span: open.timeline.close(),
            figures: std::mem::take(&mut open.figures),
            status: past::status_json(overview.clone()).unwrap_or_default(),
        });
        let (policy, steady_for) = (policies.history, open.timeline.steady_for());
        self.outbox.add(Batch { policy, steady_for, moments: Vec::from_iter(moment), events });
    }
}

impl Gathered {
    fn new(timeline: Timeline, overview: &Overview) -> Self {
        let (watcher, figures) = Default::default();
        Self { timeline, watcher, figures, moved: moved_so_far(overview) }
    }

    fn add(&mut self, passed: Duration, overview: &Overview, observed: Option<&Figures>) {
        let Some(observed) = observed.filter(|_| !passed.is_zero()) else { return };
        let (before, unseen) = (&self.moved, ClusterFigures::default());
        for status in &overview.clusters {
            let before = before.get(&status.name).copied().unwrap_or_default();
            let moved = status.report.moved_bytes.saturating_sub(before);
            let seen = observed.0.get(&status.name).unwrap_or(&unseen);
            *self.figures.0.entry(status.name.clone()).or_default() +=
                &seen.lasting(passed.as_secs_f64(), status, moved);
        }
        self.moved = moved_so_far(overview);
    }
}

fn moved_so_far(overview: &Overview) -> BTreeMap<ClusterName, Bytes> {
    overview.clusters.iter().map(|it| (it.name.clone(), it.report.moved_bytes)).collect()
}
