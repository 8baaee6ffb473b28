//! Fourteen days of a made-up host with 16 nodes and 20 busy clusters: the store's size, the cost
//! of recording, and how long the real commands take. Build the release programs first.

mod host;

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use numasteer_history::{Reader, Writer, size_on_disk};
use numasteer_model::Bytes;
use numasteer_model::history::{
    self, Batch, ChangeDetector, ClusterFigures, Figures, Reading, Record, Span,
};
use rusqlite::Connection;

const HOUR: u64 = 3600;
const FORTNIGHT: u64 = 14 * 24 * HOUR;
/// The daemon's pace.
const SPAN: u64 = 9;
/// The last are written one by one, by the daemon's own program.
const REAL_WRITES: u64 = 200;

fn program(name: &str) -> PathBuf {
    let path = std::env::current_exe().unwrap().with_file_name(format!("../{name}"));
    assert!(path.exists(), "run `cargo build --release --workspace` first");
    path
}

/// What the daemon does in one span, beyond the reading of its own status, which it does anyway.
fn batch(until: u64, changes: &mut ChangeDetector) -> (Batch, Duration) {
    let (status, observed, policy) = (host::status(until), host::observed(until), Arc::default());
    let (mut figures, started) = (Figures::default(), cpu_time());
    for _ in 0..SPAN {
        let observed = observed.clone();
        changes.detect(numasteer_controllers::facts(&status), &policy, until);
        figures.add_series(numasteer_controllers::series(&status), 1.0);
        for status in &status.clusters {
            let moved = host::moved(until, status);
            let its = figures.0.entry(status.name.clone()).or_default();
            *its += &observed.0[&status.name];
            *its += &ClusterFigures::of_status(status, moved, 1.0);
        }
    }
    let status = history::status_json(status.clone()).unwrap();
    let span = Span { since: until - SPAN, until };
    let (moments, events) = (vec![Record { span, figures, status }], host::events(span));
    // The first reading of a span begins in the one before.
    let [since, until] = [span.since - 1, span.since].map(|time| time as f64);
    let late =
        observed.0.into_iter().map(|(name, figures)| (name, Reading { since, until, figures }));
    let late = late.collect();
    let batch =
        Batch { moments, late, events, steady_for: Duration::from_secs(HOUR), ..Batch::default() };
    (batch, cpu_time() - started)
}

/// To spare compressing 134,000 statuses, the first hour's rows are repeated for each later one.
/// Each is compressed by itself, so that changes no size. The thinning is the real writer's.
fn fill(dir: &Path, Span { since, until }: Span) {
    let (mut writer, mut changes) = (Writer::open(dir).unwrap(), ChangeDetector::default());
    for end in (since + SPAN..=since + HOUR).step_by(SPAN as usize) {
        writer.write(&batch(end, &mut changes).0).unwrap();
    }
    let database = Connection::open(dir.join("history/history.db")).unwrap();
    let copy = "PRAGMA temp_store = MEMORY; CREATE TEMP TABLE hour AS SELECT * FROM moments";
    database.execute_batch(copy).unwrap();
    for start in (since + HOUR..until).step_by(HOUR as usize) {
        let end = until.min(start + HOUR);
        let repeat =
            "INSERT INTO moments SELECT NULL, since + ?1, until + ?1, step, figures, status
            FROM hour WHERE until + ?1 < ?2";
        database.execute(repeat, [start - since, end]).unwrap();
        database.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)").unwrap();
        let mut last = batch(end, &mut changes).0;
        last.events = host::events(Span { since: start, until: end });
        writer.write(&last).unwrap();
        while writer.make_room(&last).unwrap() {}
    }
}

/// Of this process and the children that it has waited for.
fn cpu_time() -> Duration {
    let of = |who| getrusage(who).map(|it| it.user_time() + it.system_time()).unwrap();
    let time = of(UsageWho::RUSAGE_SELF) + of(UsageWho::RUSAGE_CHILDREN);
    Duration::from_micros(time.num_microseconds().unsigned_abs())
}

/// The share of a core that it took, and the largest that the store was.
fn record(dir: &Path, Span { since, until }: Span) -> (f64, Bytes) {
    let (mut spent, mut largest, mut changes) =
        (Duration::ZERO, Bytes::ZERO, ChangeDetector::default());
    let mut store = Command::new(program("numasteerd"));
    store.args(["--store", "--state-dir"]).arg(dir).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut store = store.spawn().unwrap();
    let mut answers = BufReader::new(store.stdout.take().unwrap()).lines();
    for end in (since + SPAN..=until).step_by(SPAN as usize) {
        let ((batch, gathering), started) = (batch(end, &mut changes), cpu_time());
        let line = serde_json::to_string(&batch).unwrap() + "\n";
        store.stdin.as_ref().unwrap().write_all(line.as_bytes()).unwrap();
        assert_eq!(answers.next().unwrap().unwrap(), "null");
        (spent, largest) =
            (spent + gathering + (cpu_time() - started), largest.max(size_on_disk(dir)));
    }
    let without_store = cpu_time();
    assert!(store.wait().unwrap().success());
    spent += cpu_time() - without_store;
    (spent.as_secs_f64() / (until - since) as f64, largest)
}

fn time(dir: &Path, arguments: &[&str]) -> Duration {
    let (mut ctl, started) = (Command::new(program("numasteerctl")), Instant::now());
    ctl.current_dir(dir).args(["--state-dir", "."]).args(arguments).stdout(Stdio::null());
    assert!(ctl.status().unwrap().success(), "{arguments:?}");
    started.elapsed()
}

/// An argument names a directory in which the store and the page are left.
fn main() -> ExitCode {
    let scratch = tempfile::tempdir().unwrap();
    let given = std::env::args_os().skip(1).find(|it| it != "--bench").map(PathBuf::from);
    let dir = given.as_deref().unwrap_or(scratch.path());
    assert!(!dir.join("history").exists(), "{} has a history already", dir.display());
    let now = UNIX_EPOCH.elapsed().unwrap().as_secs();
    let (since, lately) = (now - FORTNIGHT, now - REAL_WRITES * SPAN);
    fill(dir, Span { since, until: lately });
    let (cpu, size) = record(dir, Span { since: lately, until: now });

    let whole = Span { since, until: now };
    let spans = Reader::open(dir).unwrap().spans(whole).unwrap();
    let is_whole = history::gaps(spans.clone(), whole).is_empty();
    println!("{} at most, for {} records; no gap: {is_whole}", size.human(), spans.len());
    for age in [1, 12, 48, 13 * 24] {
        let span = spans.iter().find(|span| span.until > now - age * HOUR).unwrap();
        println!("  a record from {age} hours ago covers {} s", span.seconds());
    }
    println!("recording takes {:.3}% of a core", cpu * 100.0);
    let ages = ["5m", "3h", "20h", "2d", "7d", "13d"];
    let at = ages.map(|age| time(dir, &["status", "--at", age])).into_iter().max().unwrap();
    let report = time(dir, &["report", "--since", "14d", "--html", "report.html"]);
    let history = time(dir, &["history", "--since", "14d"]);
    let page = Bytes(dir.join("report.html").metadata().unwrap().len()).human();
    println!("status --at {at:.1?} at most, history {history:.1?}, report {report:.1?} for {page}");
    let why = time(dir, &["why", "--since", "14d", "--json"]);
    let incidents = Reader::open(dir).unwrap().incidents(whole).unwrap().len();
    println!("why {why:.1?}, for {incidents} incidents");
    let is_quick = why <= Duration::from_secs(2)
        && at <= Duration::from_millis(200)
        && report <= Duration::from_secs(5);
    let met = is_whole && size <= Bytes::mib(256) && cpu <= 0.002 && is_quick;
    println!("targets (256 MB, 0.2%, 0.2 s, 5 s, 2 s): {}", if met { "met" } else { "MISSED" });
    if met { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
