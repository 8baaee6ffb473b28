//! Keeping the history: what to write is gathered here, and another process writes it.

mod store_process;
mod writing;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use numasteer_model::history::{
    self, Batch, ChangeDetector, ClusterFigures, Event, EventKind, Figures, Reading, Record, Tick,
    Timeline,
};
use numasteer_model::policy::Policy;
use numasteer_model::status::Status;
use numasteer_model::{Bytes, ClusterName};

pub use self::store_process::store_standard_input;
pub use self::writing::Outbox;

pub struct HistoryRecorder {
    outbox: Arc<Outbox>,
    clock: Instant,
    /// `None` while `history` is off.
    open: Option<OpenSpan>,
    has_ended: bool,
}

/// The daemon at one instant.
pub struct Present {
    pub status: Status,
    pub policy: Arc<Policy>,
    /// While steering is stuck, the status has no figures.
    pub is_stuck: bool,
    /// Those that were taken since the last call.
    pub readings: Vec<(ClusterName, Reading)>,
    /// Those that are new, or whose effect is.
    pub decisions: Vec<Event>,
}

struct OpenSpan {
    timeline: Timeline,
    changes: ChangeDetector,
    figures: Figures,
    /// They are shared out when the open span ends.
    readings: Vec<(ClusterName, Reading)>,
    moved: BTreeMap<ClusterName, Bytes>,
}

impl HistoryRecorder {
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

    fn gather(&mut self, present: &Present, stop_event: Option<&str>) {
        let Present { status, policy, is_stuck, readings, decisions } = present;
        if self.has_ended {
            return;
        } else if !policy.history.is_on {
            return self.open.take().map_or((), |_| self.outbox.close());
        }
        let (at, wall) = (self.clock.elapsed(), UNIX_EPOCH.elapsed().unwrap_or_default());
        let remark = |text: String| Event::new(wall.as_secs(), EventKind::Daemon, text);
        let mut events = Vec::new();
        let open = self.open.get_or_insert_with(|| {
            events.push(remark(format!("numasteerd {} began recording", status.version)));
            OpenSpan::new(Timeline::new(at, wall), status)
        });
        open.readings.extend_from_slice(readings);
        match open.timeline.tick(at, wall) {
            Tick::After(passed) if *is_stuck || passed.is_zero() => {}
            Tick::After(passed) => open.add(passed, status),
            Tick::Stalled => open.discard_figures(),
            Tick::ClockStepped(by) => {
                events.push(remark(format!("the clock was set by {by:+} s")));
                open.discard_figures();
            }
        }
        let mut facts = numasteer_controllers::facts(status);
        let (incidents, has_new_verdict) = open.changes.take_incidents(&mut facts);
        events.extend(open.changes.detect(facts, policy, wall.as_secs()));
        events.extend(stop_event.map(|text| remark(text.into())));
        // An operator may read the history right after a change, so that is written at once.
        // Engine events and decisions are frequent, and wait for the span to end.
        let is_urgent =
            has_new_verdict || events.iter().any(|event| event.kind != EventKind::Engine);
        events.extend(incidents);
        events.extend_from_slice(decisions);
        let (policy, steady_for) = (policy.history, open.timeline.steady_for());
        let mut batch = Batch { policy, steady_for, events, ..Batch::default() };
        if is_urgent || open.timeline.is_due() {
            open.close_span(status, &mut batch);
        }
        self.outbox.add(batch);
    }
}

impl OpenSpan {
    fn new(timeline: Timeline, status: &Status) -> Self {
        Self {
            timeline,
            changes: ChangeDetector::default(),
            figures: Figures::default(),
            readings: Vec::new(),
            moved: moved_so_far(status),
        }
    }

    fn add(&mut self, passed: Duration, status: &Status) {
        for cluster in &status.clusters {
            let before = self.moved.get(&cluster.name).copied().unwrap_or_default();
            let moved = cluster.moved_bytes.saturating_sub(before);
            *self.figures.0.entry(cluster.name.clone()).or_default() +=
                &ClusterFigures::of_status(cluster, moved, passed.as_secs_f64());
        }
        self.figures.add_series(numasteer_controllers::series(status), passed.as_secs_f64());
        self.moved = moved_so_far(status);
    }

    fn discard_figures(&mut self) {
        self.figures = Figures::default();
        self.readings.clear();
    }

    /// A reading may reach back into spans that are closed, and a little into the next one.
    fn close_span(&mut self, status: &Status, batch: &mut Batch) {
        let span = self.timeline.close();
        let mut figures = std::mem::take(&mut self.figures);
        figures.add_readings(&self.readings, span);
        for (name, reading) in std::mem::take(&mut self.readings) {
            let part = |since, until| Some((name.clone(), reading.between(since, until)?));
            batch.late.extend(part(0.0, span.since as f64));
            self.readings.extend(part(span.until as f64, f64::INFINITY));
        }
        let status = history::status_json(status.clone()).unwrap_or_default();
        batch.moments.push(Record { span, figures, status });
    }
}

fn moved_so_far(status: &Status) -> BTreeMap<ClusterName, Bytes> {
    status.clusters.iter().map(|it| (it.name.clone(), it.moved_bytes)).collect()
}
