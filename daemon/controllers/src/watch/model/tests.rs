//! Made-up servers, for what no test machine can stage. `daemon/tests/why` has real ones.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use super::*;
use crate::activity::{Connections, Kind, LockWait, Sample, Session, Source, State, Wait};
use crate::incident::{Cause, Culprit, Incident};
use crate::{Bytes, Pid};

const START: u64 = 1_000_000;

fn active(pid: u32, application: &str, wait: Option<(&str, &'static str)>) -> Session {
    let mut session = Session::new(Pid(pid), Kind::Client);
    session.identity.application = Some(application.into());
    session.state = State::Active;
    session.wait = wait.map(|(kind, event)| Wait::named(kind, event));
    session
}

/// Each session with no wait event was measured to run and to queue for these shares of the time.
fn second(at: u64, sessions: &[Session], locks: &[LockWait], cpu: [f64; 2], host: Host) -> Second {
    let sample = Sample {
        at: UNIX_EPOCH + Duration::from_secs(START + at + 1),
        covers: Duration::from_secs(1),
        source: Source::Segment,
        sessions: sessions.into(),
        stirred: Vec::new(),
        altered: Vec::new(),
        ended: Vec::new(),
        connections: Connections::default(),
        locks: locks.into(),
        follows_crash: false,
    };
    let [running, queued] = cpu;
    let on_cpu = sessions.iter().filter(|it| it.wait.is_none()).take(64).cloned();
    let measured = on_cpu.map(|session| {
        (session.pid, Measured { session, running, queued, is_stopped: false, io: None })
    });
    let clients = Clients { connected: 4, ..Clients::default() };
    Second::of(&[&sample], &measured.collect(), clients, host, &|_| None)
}

fn host(busy: f64) -> Host {
    Host { cpus: 4.0, busy, ..Host::default() }
}

fn web(count: u32) -> Vec<Session> {
    (0..count).map(|pid| active(pid, "web", None)).collect()
}

fn other(command: &str, cpus: f64) -> OtherProcess {
    let (command, unit) = (Some(command.into()), Some(format!("{command}.service")));
    let who = Culprit { command, unit, ..Culprit::default() };
    OtherProcess { who, cpus, ..OtherProcess::default() }
}

fn incidents(seconds: impl Iterator<Item = Second>) -> Vec<Incident> {
    let (mut detector, mut all) = (Detector::default(), BTreeMap::new());
    for second in seconds {
        detector.add(&second);
        all.extend(detector.incidents().into_iter().map(|it| (it.start, it)));
    }
    all.into_values().collect()
}

fn outline(incidents: &[Incident]) -> Vec<(Cause, u64, u64)> {
    incidents.iter().map(|it| (it.finding.cause, it.start - START, it.end - START)).collect()
}

#[test]
fn steal_is_split_from_running_and_is_an_incident_only_if_it_lasts() {
    let stolen = |at| second(at, &web(2), &[], [0.6, 0.0], Host { steal: 0.4, ..host(2.0) });
    let time = stolen(0).time;
    assert!((time[Spent::Stolen] - 0.8).abs() < 1e-9 && (time.total() - 2.0).abs() < 1e-9);
    let each = |at| match at {
        10..12 | 30..50 => stolen(at),
        _ => second(at, &web(2), &[], [1.0, 0.0], host(2.0)),
    };
    assert_eq!(outline(&incidents((0..90).map(each))), [(Cause::Steal, 30, 50)]);
}

#[test]
fn steal_from_a_light_load_is_no_incident() {
    let each = |at| {
        let steal = if (30..50).contains(&at) { 0.45 } else { 0.0 };
        second(at, &web(1), &[], [0.25, 0.0], Host { steal, ..host(0.8) })
    };
    assert!(each(30).time[Spent::Stolen] > 0.2);
    assert_eq!(outline(&incidents((0..90).map(each))), []);
}

#[test]
fn sessions_beyond_those_measured_run_no_more_than_the_cpus_did() {
    let time = second(0, &web(400), &[], [0.01, 0.99], host(4.0)).time;
    assert!((time[Spent::Running] - 4.0).abs() < 0.01, "{time:?}");
    assert!((time[Spent::Queued] - 396.0).abs() < 0.01, "{time:?}");
}

#[test]
fn the_head_of_a_chain_is_blamed_for_as_long_as_the_stall_lasts() {
    let wait = |waiters: &[u32], holder| LockWait {
        waiters: waiters.iter().copied().map(Pid).collect(),
        holders: vec![Pid(holder)],
    };
    let locks = [wait(&[2], 1), wait(&[3, 4], 2), wait(&[6], 5)];
    let mut sessions: Vec<Session> =
        (1..=6).map(|pid| active(pid, "web", Some(("Lock", "tuple")))).collect();
    sessions[0] = active(1, "head", Some(("Client", "ClientRead")));
    sessions[4] = active(5, "bystander", Some(("Client", "ClientRead")));
    sessions
        .iter_mut()
        .for_each(|it| it.statement_start = Some(UNIX_EPOCH + Duration::from_secs(START)));
    let found = incidents((0..8000).map(|at| second(at, &sessions, &locks, [0.0; 2], host(0.0))));
    assert_eq!(outline(&found), [(Cause::Lock, 0, 8000)]);
    assert_eq!(found[0].finding.culprit.pid, Some(Pid(1)));
}

#[test]
fn a_client_on_the_host_is_no_intruder_but_a_backup_is() {
    let with = |others| Host { others, ..host(4.0) };
    let each = |at| match at {
        ..20 => second(at, &[], &[], [0.0; 2], host(0.0)),
        100..120 => {
            let others = vec![other("java", 1.4), other("backup", 1.2)];
            second(at, &web(7), &[], [0.2, 0.8], with(others))
        }
        _ => second(at, &web(5), &[], [0.4, 0.6], with(vec![other("java", 2.0)])),
    };
    let found = incidents((0..200).map(each));
    assert_eq!(outline(&found), [(Cause::OtherProcess, 100, 120)]);
    let neighbours = &found[0].finding.remedy.policy["neighbours"];
    assert!(neighbours.contains("backup.service"), "{neighbours}");
}

#[test]
fn an_intruder_that_stays_does_not_hide_a_worse_one() {
    let each = |at| {
        let (cpu, others) = match at {
            ..60 => ([0.25, 0.25], vec![other("make", 2.5)]),
            _ => ([0.1, 0.9], vec![other("make", 0.5), other("gzip", 3.2)]),
        };
        second(at, &web(3), &[], cpu, Host { others, ..host(4.0) })
    };
    let found = incidents((0..70).map(each));
    assert_eq!(outline(&found), [(Cause::OtherProcess, 0, 60), (Cause::OtherProcess, 60, 70)]);
    assert_eq!(found[1].finding.culprit.command.as_deref(), Some("gzip"));
}

#[test]
fn clients_beyond_the_ordinary_slots_are_said_to_have_reserved_ones() {
    let evidence = |connected| {
        let mut second = second(0, &web(4), &[], [0.0; 2], host(0.1));
        second.clients = Clients { connected, limit: 77, ..Clients::default() };
        findings::of(Cause::Connections, &second, &usual::Usual::default()).evidence.join("; ")
    };
    assert!(evidence(77).contains("77 of 77 slots were taken"));
    assert!(evidence(78).contains("78 slots were taken, 1 of them reserved"));
}

#[test]
fn at_a_memory_limit_only_a_process_under_that_limit_is_blamed() {
    let sized =
        |command, mib| OtherProcess { memory_bytes: Bytes::mib(mib), ..other(command, 0.0) };
    let blamed = |shares_the_limit| {
        let memory_limit = Some(MemoryLimit { bytes: Bytes::mib(500), unit: "db.slice".into() });
        let others = vec![sized("java", 9000)];
        let host = Host { memory_stall: 0.9, memory_limit, shares_the_limit, others, ..host(0.1) };
        let second = second(0, &web(4), &[], [0.0; 2], host);
        findings::of(Cause::Memory, &second, &usual::Usual::default()).culprit.unit
    };
    assert_eq!(blamed(Some(sized("cache", 80))).as_deref(), Some("cache.service"));
    assert_eq!(blamed(Some(sized("cron", 3))).as_deref(), Some("db.slice"));
    assert_eq!(blamed(None).as_deref(), Some("db.slice"));
}

#[test]
fn a_server_that_is_stalled_at_its_memory_limit_is_not_taken_for_idle() {
    let memory_limit = Some(MemoryLimit { bytes: Bytes::mib(500), unit: "db.slice".into() });
    let each = |at| {
        let memory_stall = if (20..30).contains(&at) { 1.0 } else { 0.15 };
        let host = Host { memory_stall, memory_limit: memory_limit.clone(), ..host(0.0) };
        second(at, &[], &[], [0.0; 2], host)
    };
    assert_eq!([10, 25].map(|at| each(at).time[Spent::Reclaiming]), [0.0, 1.0]);
    assert_eq!(outline(&incidents((0..60).map(each))), [(Cause::Memory, 20, 30)]);
}

#[test]
fn a_load_that_was_there_before_the_daemon_is_normal() {
    let each = |at| second(at, &web(if at < 60 { 40 } else { 200 }), &[], [0.02, 0.98], host(4.0));
    assert_eq!(outline(&incidents((0..90).map(each))), [(Cause::OwnLoad, 60, 90)]);
}

#[test]
fn merged_totals_stay_short_and_lose_no_time() {
    let mut all = Totals::default();
    for number in 0..500 {
        let one = second(
            0,
            &[active(1, &format!("app{}", number % 100), None)],
            &[],
            [1.0, 0.0],
            host(1.0),
        );
        all += &Figures::of(&one).totals(if number % 100 == 7 { 9.0 } else { 1.0 });
    }
    all.cut(3);
    assert_eq!(all.sessions.iter().map(|it| it.time.total()).sum::<f64>(), 540.0);
    let [first, _, _, rest] = &all.sessions[..] else { panic!("{all:?}") };
    assert_eq!(
        (first.name(), first.time.total(), rest.name()),
        ("app7".into(), 45.0, "(the rest)".into())
    );
}
