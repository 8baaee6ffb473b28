//! The store on real files, with made-up times.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::time::Duration;

use nix::unistd::Gid;
use numasteer_history::{Error, Reader, Store, Writer, size_on_disk};
use numasteer_model::history::{
    self, Batch, ClusterFigures, Event, EventKind, Figures, Mean, Reading, Record, Span,
};
use numasteer_model::incident::Incident;
use numasteer_model::{Bytes, ClusterName};
use tempfile::TempDir;

const DAY: u64 = 86_400;
const START: u64 = 20_000 * DAY;
const ALWAYS: Span = Span { since: 0, until: 1 << 40 };

struct Site(TempDir);

/// Its status names its time, and holds `weight` bytes that do not compress.
fn moment(until: u64, seconds: u64, weight: usize) -> Record {
    let noise =
        std::iter::successors(Some(until), |it| Some(it.wrapping_mul(0x5851_f42d_4c95_7f2d) | 1));
    let noise: String = noise.take(weight / 4).map(|it| format!("{:08x}", it >> 32)).collect();
    let figures = ClusterFigures { moved: Mean::of(1.0, seconds as f64), ..Default::default() };
    Record {
        span: Span { since: until - seconds, until },
        figures: Figures([(ClusterName::default(), figures)].into()),
        status: format!(r#"{{"version":"{until}","policy_source":"{noise}"}}"#),
    }
}

fn batch(moments: impl IntoIterator<Item = Record>) -> Batch {
    let moments: Vec<Record> = moments.into_iter().collect();
    let events = vec![Event::new(moments[0].span.until, EventKind::Policy, "a change".into())];
    Batch { moments, events, ..Batch::default() }
}

/// One for every 10 seconds after `START + from`.
fn run(from: u64, count: u64, weight: usize) -> Batch {
    batch((1..=count).map(|n| moment(START + from + 10 * n, 10, weight)))
}

impl Site {
    fn with(batches: impl IntoIterator<Item = Batch>) -> Self {
        let site = Self(tempfile::Builder::new().prefix("a ?#% name").tempdir().unwrap());
        batches.into_iter().for_each(|batch| assert!(site.store(&batch).is_none()));
        site
    }

    fn store(&self, batch: &Batch) -> Option<Error> {
        Store::new(self.0.path()).write(None, batch).unwrap()
    }

    fn reader(&self) -> Reader {
        Reader::open(self.0.path()).unwrap()
    }

    /// When the status that is given for `START + second` was taken.
    fn at(&self, second: u64) -> Option<u64> {
        let snapshot = self.reader().at(START + second).unwrap()?;
        assert_eq!(snapshot.status.version, snapshot.span.until.to_string());
        Some(snapshot.span.until - START)
    }

    fn file(&self) -> PathBuf {
        self.0.path().join("history/history.db")
    }

    fn files(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        let paths =
            fs::read_dir(self.0.path().join("history")).unwrap().map(|it| it.unwrap().path());
        paths.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
    }

    /// As the `sqlite3` program would, which leaves no log behind.
    fn sql(&self, statement: &str) {
        rusqlite::Connection::open(self.file()).unwrap().execute_batch(statement).unwrap();
    }
}

#[test]
fn a_time_gives_the_status_taken_by_then_and_a_gap_gives_none() {
    let site = Site::with([run(100, 3, 0), run(500, 2, 0)]);
    let found = [99, 100, 119, 120, 141, 142, 499, 500, 525].map(|second| site.at(second));
    assert_eq!(found.map(|it| it.unwrap_or(0)), [0, 110, 110, 120, 130, 0, 0, 510, 520]);
    let reader = site.reader();
    assert_eq!(reader.after(START + 130).unwrap(), Some(START + 510));
    assert_eq!(reader.before(START + 510).unwrap(), Some(START + 130));
    let within = Span { since: START + 105, until: START + 505 };
    let gap = Span { since: START + 130, until: START + 500 };
    assert_eq!(history::gaps(reader.spans(within).unwrap(), within), [gap]);
}

#[test]
fn after_the_clock_goes_back_both_passes_stay_and_the_later_answers() {
    let site = Site::with([run(0, 9, 0), run(25, 2, 0)]);
    assert_eq!([15, 40, 80].map(|second| site.at(second)), [10, 35, 80].map(Some));
    assert_eq!(site.reader().spans(ALWAYS).unwrap().len(), 11);
}

#[test]
fn only_a_clock_that_has_been_steady_expires_anything() {
    let site = Site::with([run(0, 40, 0), run(10 * DAY, 1, 0), run(900 * DAY, 1, 0)]);
    assert_eq!(site.at(10), Some(10));
    site.store(&Batch { steady_for: Duration::from_secs(3600), ..run(15 * DAY, 1, 0) });
    let left: Vec<_> = site.reader().spans(ALWAYS).unwrap();
    assert_eq!(Vec::from_iter(left.iter().map(|it| (it.since - START) / DAY)), [10, 15]);
    assert_eq!(site.reader().events(ALWAYS).unwrap().len(), 2);
}

#[test]
fn over_its_size_it_thins_the_old_and_keeps_totals_and_gaps_and_then_drops_the_oldest() {
    let site = Site::with([run(0, 200, 1500), run(2030, 200, 1500), run(2 * DAY, 100, 1500)]);
    let gaps = || history::gaps(site.reader().spans(ALWAYS).unwrap(), ALWAYS);
    let (gaps_before, mut now) = (gaps(), 2 * DAY + 1000);
    let mut add = |weight| {
        let mut batch = run(now, 1, weight);
        (batch.policy.size, now) = (Bytes::mib(1), now + 10);
        site.store(&batch);
        size_on_disk(site.0.path())
    };
    let added = 1 + (0..200).position(|_| add(0) <= Bytes::mib(1)).unwrap() as u64;
    assert_eq!(gaps()[..3], gaps_before[..3]);
    assert_eq!([site.at(130), site.at(2 * DAY + 130)], [120, 2 * DAY + 130].map(Some));
    let mut all = Figures::default();
    site.reader().figures(ALWAYS, |_, figures| all += &figures).unwrap();
    assert_eq!(all.0[&ClusterName::default()].moved.total(), Some(10.0 * (500 + added) as f64));

    assert!((0..60).all(|_| add(16_000) <= Bytes::mib(1)));
    assert_eq!([site.at(130), site.at(now)], [None, Some(now)]);
    assert!(site.reader().events(Span { since: 0, until: START + DAY }).unwrap().is_empty());
}

#[test]
fn a_decision_that_is_stored_again_replaces_itself() {
    let decided = |undone: bool| {
        let decision = serde_json::json!({
            "unix_time": START, "action": "'); --", "reason": "r", "before": {}, "undone": undone,
        });
        Event::of_decision(ClusterName::default(), serde_json::from_value(decision).unwrap())
    };
    let site =
        Site::with([false, true].map(|it| Batch { events: vec![decided(it)], ..run(0, 1, 0) }));
    assert_eq!(site.reader().events(ALWAYS).unwrap(), [decided(true)]);
}

#[test]
fn reading_changes_no_file_with_or_without_a_log() {
    let site = Site::with([run(0, 1500, 0)]);
    for files in [3, 1] {
        let before = site.files();
        assert_eq!((site.at(30), site.reader().spans(ALWAYS).unwrap().len()), (Some(30), 1500));
        assert!(before.len() == files && before == site.files());
        site.sql("SELECT * FROM events");
    }
}

#[test]
fn it_is_for_its_owner_and_the_readers_alone() {
    let site = Site::with([]);
    let mut store = Store::new(site.0.path());
    for (readers, modes) in [(None, [0o700, 0o600]), (Some(Gid::effective()), [0o750, 0o640])] {
        store.write(readers, &run(0, 1, 0)).unwrap();
        let mode = |path: &PathBuf| fs::metadata(path).unwrap().mode() & 0o7777;
        assert_eq!(mode(&site.0.path().join("history")), modes[0]);
        assert_eq!(Vec::from_iter(site.files().keys().map(mode)), [modes[1]; 3]);
    }
}

#[test]
fn a_newer_format_is_neither_read_nor_written() {
    let site = Site::with([run(0, 1, 0)]);
    site.sql("PRAGMA user_version = 2");
    let before = fs::read(site.file()).unwrap();
    assert!(matches!(Reader::open(site.0.path()), Err(Error::Newer(2))));
    let refusal = Store::new(site.0.path()).write(None, &run(10, 1, 0));
    assert!(matches!(refusal, Err(Error::Newer(2))));
    assert_eq!(fs::read(site.file()).unwrap(), before);
}

#[test]
fn whichever_page_is_damaged_writing_goes_on_and_most_of_the_past_is_read() {
    const PAGE: usize = 4096;
    let whole = Site::with([run(0, 20, 600), run(DAY, 20, 600)]);
    whole.sql("SELECT * FROM events");
    let pristine = fs::read(whole.file()).unwrap();
    let mut kept = Vec::new();
    for page in 0..pristine.len() / PAGE {
        let site = Site::with([]);
        fs::create_dir(site.0.path().join("history")).unwrap();
        fs::write(site.file(), &pristine).unwrap();
        let file = File::options().write(true).open(site.file()).unwrap();
        file.write_all_at(&[0xa5; PAGE], (page * PAGE) as u64).unwrap();
        site.store(&run(2 * DAY, 1, 0));
        assert_eq!(site.at(2 * DAY + 10), Some(2 * DAY + 10), "page {page}");
        let (reader, mut count) = (site.reader(), 0);
        reader.figures(ALWAYS, |_, _| count += 1).unwrap();
        let was_set_aside = site.file().with_file_name("damaged.db").exists();
        assert!(count == 41 || was_set_aside || reader.damaged() > 0, "page {page}");
        kept.push(count);
    }
    // All is lost only with the header, or the root of the table.
    assert!(kept.iter().filter(|count| **count <= 20).count() <= 2, "{kept:?}");
}

#[test]
fn a_log_that_was_overwritten_costs_only_what_was_in_it() {
    let site = Site::with([run(0, 1, 0)]);
    site.sql("SELECT * FROM events");
    site.store(&run(100, 1, 0));
    fs::write(site.file().with_extension("db-wal"), [0xa5; 9000]).unwrap();
    assert_eq!([site.at(10), site.at(110)], [Some(10), None]);
}

#[test]
fn an_open_store_notices_files_that_are_deleted_or_overwritten_between_writes() {
    let site = Site::with([]);
    let mut store = Store::new(site.0.path());
    let mut finds_damage = |from| store.write(None, &run(from, 1, 0)).unwrap().is_some();
    assert_eq!([finds_damage(0), finds_damage(10)], [false; 2]);
    assert_eq!([site.at(10), site.at(20)], [Some(10), Some(20)]);

    fs::remove_dir_all(site.0.path().join("history")).unwrap();
    assert!(!finds_damage(100));
    assert_eq!([site.at(20), site.at(110)], [None, Some(110)]);

    for suffix in ["db", "db-wal"] {
        fs::write(site.file().with_extension(suffix), [0xa5; 9000]).unwrap();
    }
    assert!(finds_damage(200));
    assert_eq!(site.at(210), Some(210));
}

#[test]
fn a_late_reading_goes_to_the_time_that_it_covers_and_to_no_other() {
    // The clock was set back once, so the first 40 seconds came twice.
    let figures = ClusterFigures { tps: Mean::of(1000.0, 15.0), ..Default::default() };
    let reading = Reading { since: (START + 15) as f64, until: (START + 30) as f64, figures };
    let late = vec![(ClusterName::default(), reading)];
    let site = Site::with([run(0, 4, 0), run(0, 4, 0), Batch { late, ..run(40, 1, 0) }]);
    let mut counted = Vec::new();
    let take = |span: Span, figures: Figures| {
        let total = figures.0[&ClusterName::default()].tps.total();
        counted.extend(total.map(|total| (span.since - START, total)));
    };
    Reader::open(site.0.path()).unwrap().figures(ALWAYS, take).unwrap();
    assert_eq!(counted, [(10, 5000.0), (20, 10_000.0)]);
}

#[test]
fn an_incident_grows_in_place_outlives_thinning_and_is_found_by_any_of_its_times() {
    let event = |end: u64| Event {
        incident: Some(Incident { start: START + 15, end: START + end, ..Incident::default() }),
        ..Event::new(START + 15, EventKind::Incident, "an incident began".into())
    };
    let with = |end, batch| Batch { events: vec![event(end)], ..batch };
    let site = Site::with([with(20, run(0, 2, 8000)), with(500, run(20, 200, 8000))]);
    let mut later = run(2 * DAY, 1, 0);
    later.policy.size = Bytes::mib(1);
    let mut writer = Writer::open(site.0.path()).unwrap();
    writer.write(&later).unwrap();
    while writer.make_room(&later).unwrap() {}
    assert!(site.reader().spans(ALWAYS).unwrap()[0].seconds() > 10);
    let found =
        |since, until| site.reader().incidents(Span { since: START + since, until: START + until });
    assert_eq!(found(400, 410).unwrap(), [event(500)]);
    assert_eq!([found(0, 14).unwrap(), found(501, DAY).unwrap()], [[], []]);
}
