//! The feed of activity, on real servers of each version, and what watching costs them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use nix::sys::signal::Signal;
use numasteer_linux::steering::process;
use numasteer_model::Pid;
use numasteer_model::activity::{self, Kind, LockWait, Sample, Source, State};
use numasteer_postgres::activity::{Caller, Watcher};
use numasteer_postgres::discover::Postmaster;
use numasteer_testkit::{Cluster, PLAIN, Place, Site, programs_of, send, wait_until};

use crate::classes::{REPORTS, Session, assert_nice, attach, await_nice, titled};

const SLOW_INDEX: &str = "
    CREATE FUNCTION slow(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT $1 FROM pg_sleep(600)';
    CREATE TABLE indexed AS SELECT 1 AS id;
    CREATE INDEX ON indexed (slow(id))";

struct Watched {
    watcher: Watcher,
    sessions: BTreeMap<Pid, activity::Session>,
}

impl Watched {
    fn new(cluster: &Cluster) -> Self {
        let server = Postmaster::of(&cluster.data_dir).unwrap().unwrap();
        let watcher = Watcher::open(server.endpoint(), server.pid, Caller::Command).unwrap();
        Self { watcher, sessions: BTreeMap::new() }
    }

    #[track_caller]
    fn sample_where(&mut self, what: &str, holds: impl Fn(&Sample) -> bool) -> Sample {
        let mut found = None;
        wait_until(what, || {
            let reading = self.watcher.read().inspect(|it| it.apply_to(&mut self.sessions));
            found = reading.ok().map(|reading| reading.sample).filter(&holds);
            found.is_some()
        });
        found.unwrap()
    }

    #[track_caller]
    fn waiting(&mut self, pid: Pid, event: &str) -> activity::Session {
        let waits =
            |it: &activity::Session| it.wait.as_ref().is_some_and(|it| it.to_string() == event);
        self.sample_where(event, |sample| sample.session(pid).is_some_and(waits));
        self.sessions[&pid].clone()
    }
}

fn cluster_of(site: &Site, major: u32, place: Place, settings: &str) -> Cluster {
    let bin_dir = programs_of(major).filter(|_| place == Place::Host);
    let mut cluster = Cluster::create(site, "theirs", place, bin_dir, &[]);
    cluster.configure(settings);
    cluster.start();
    cluster
}

/// Opens sessions until the server has `most`, none of which is ours.
fn fill(cluster: &Cluster, open: usize, most: usize) -> Vec<Session> {
    (open..most).map(|_| Session::open_when_free(cluster, "filler")).collect()
}

pub fn the_feed_shows_what_the_server_does(major: u32, place: Place) {
    let site = Site::new(PLAIN);
    let cluster = cluster_of(&site, major, place, "max_connections = 12\ncompute_query_id = on");
    cluster.sql("CREATE TABLE hot AS SELECT 0 AS count");
    let mut watched = Watched::new(&cluster);
    let source = if major == 14 { Source::Sql } else { Source::Segment };
    assert_eq!(watched.sample_where("any sample", |_| true).source, source);
    if let Some(why) = watched.watcher.why_by_sql() {
        assert!(why.contains("PostgreSQL 14 is not known"), "{why}");
    }

    let [mut holder, mut reader, mut waiter, mut indexer, mut leader, mut idler] =
        ["holder", "reader", "waiter", "indexer", "leader", "idler"]
            .map(|name| Session::open(&cluster, name));
    reader.ask("BEGIN; SELECT count FROM hot");
    holder.ask("BEGIN; UPDATE hot SET count = 1 RETURNING count");
    waiter.begin("SET lock_timeout = 0; BEGIN; LOCK hot IN SHARE MODE");
    let seen = watched.waiting(waiter.pid, "Lock:relation");
    assert_eq!((seen.kind, seen.state, seen.has_written), (Kind::Client, State::Active, false));
    let expected = [LockWait { waiters: vec![waiter.pid], holders: vec![holder.pid] }];
    watched.sample_where("the holder is named", |sample| sample.locks == expected);
    let held = watched.waiting(holder.pid, "Client:ClientRead");
    assert_eq!((held.state, held.has_written), (State::IdleInTransaction, true));
    let names = held.identity.clone();
    let ours =
        [names.database, names.role, names.application].map(|name| name.unwrap().to_string());
    let micros = |time: Option<std::time::SystemTime>| {
        time.unwrap().duration_since(std::time::UNIX_EPOCH).unwrap().as_micros()
    };
    let times = [held.transaction_start, held.statement_start].map(micros);
    assert_eq!(
        format!("{}|{}|{}|{}", ours.join("|"), held.query_id.unwrap(), times[0], times[1]),
        idler.ask(
            "SELECT datname, usename, application_name, query_id,
                    (extract(epoch FROM xact_start) * 1e6)::int8, (extract(epoch FROM query_start) * 1e6)::int8
               FROM pg_stat_activity WHERE application_name = 'holder'"
        )
    );

    indexer.begin(SLOW_INDEX);
    assert!(watched.waiting(indexer.pid, "Timeout:PgSleep").is_maintenance);
    leader.begin(
        "SELECT set_config(name, 'on', false) FROM pg_settings
          WHERE name IN ('force_parallel_mode', 'debug_parallel_query');
         SELECT pg_sleep(600)",
    );
    let worker = watched.waiting(titled(cluster.pid(), "parallel worker"), "Timeout:PgSleep");
    assert_eq!((worker.kind, worker.leader), (Kind::ParallelWorker, Some(leader.pid)));
    assert!(!watched.waiting(leader.pid, "IPC:ExecuteGather").is_maintenance);
    let sample = watched.sample_where("the idler rests", |it| it.session(idler.pid).is_none());
    assert_eq!((sample.connections.clients, sample.connections.free()), (6, 3));
    assert_eq!(watched.sessions[&idler.pid].identity.application.as_deref(), Some("idler"));
    let checkpointer = &watched.sessions[&titled(cluster.pid(), "checkpointer")];
    assert_eq!((checkpointer.kind, checkpointer.is_vital), (Kind::Checkpointer, true));

    if source == Source::Segment {
        no_name_is_read_torn(&mut watched, &mut idler);
        let mut fillers = fill(&cluster, 6, 12);
        each_idle_client_has_its_own_name(&mut watched, &mut fillers);
        let is_full = |it: &Sample| it.connections.clients == 12 && it.locks == expected;
        watched.sample_where("a full server's lock holder is named", is_full);
    }
    send(holder.pid.0.into(), Signal::SIGKILL);
    watched.sample_where("the crash is noticed", |sample| sample.follows_crash);
    let mut later = Session::open_when_free(&cluster, "later");
    later.begin("SELECT pg_sleep(600)");
    watched.waiting(later.pid, "Timeout:PgSleep");
    watched.sample_where("the others are gone", |it| {
        it.connections.clients == 1 && it.source == source
    });
    assert!(!watched.sessions.contains_key(&waiter.pid));
}

/// A few that have changed are read one by one, and many together.
pub fn an_idle_client_is_altered_by_a_new_name_and_only_stirred_by_a_statement() {
    let site = Site::new(PLAIN);
    let cluster = cluster_of(&site, 15, Place::Host, "max_connections = 40");
    let (mut watched, mut sessions) = (Watched::new(&cluster), fill(&cluster, 0, 30));
    each_idle_client_has_its_own_name(&mut watched, &mut sessions);
    for count in [3, 30] {
        let pids = BTreeSet::from_iter(sessions[..count].iter().map(|it| it.pid));
        let rename = format!("SELECT set_config('application_name', 'one of {count}', false)");
        for (statement, altered) in [("SELECT 1", 0), (&*rename, count)] {
            sessions[..count].iter_mut().for_each(|it| drop(it.ask(statement)));
            let sample = watched.sample_where("any sample", |_| true);
            let among = |all: &[Pid]| all.iter().filter(|pid| pids.contains(pid)).count();
            assert_eq!([among(&sample.stirred), among(&sample.altered)], [count, altered]);
        }
        let names = pids.iter().map(|pid| watched.sessions[pid].identity.application.as_deref());
        assert_eq!(Vec::from_iter(names), vec![Some(&*format!("one of {count}")); count]);
    }
}

fn each_idle_client_has_its_own_name(watched: &mut Watched, sessions: &mut [Session]) {
    for it in sessions.iter_mut() {
        it.ask("SELECT set_config('application_name', pg_backend_pid()::text, false)");
    }
    let own_pids = Vec::from_iter(sessions.iter_mut().map(|it| it.ask("SELECT pg_backend_pid()")));
    watched
        .sample_where("they rest", |it| sessions.iter().all(|one| it.session(one.pid).is_none()));
    for (it, own_pid) in sessions.iter().zip(own_pids) {
        let seen = &watched.sessions[&it.pid];
        assert_eq!(seen.identity.application.as_deref(), Some(&*own_pid));
        assert_eq!(seen.state, State::Idle);
    }
}

fn no_name_is_read_torn(watched: &mut Watched, session: &mut Session) {
    let names = ["a", "b"].map(|letter| letter.repeat(63));
    let [a, b] = &names;
    session.begin(&format!(
        "DO $$BEGIN LOOP SET application_name = '{a}'; SET application_name = '{b}'; END LOOP; END$$"
    ));
    let mut seen = [0; 2];
    wait_until("both names have been read often", || {
        for _ in 0..500 {
            let Ok(read) = watched.watcher.read_one(session.pid) else { continue };
            let name = read.unwrap().identity.application.unwrap();
            match names.iter().position(|whole| **whole == *name) {
                Some(at) => seen[at] += 1,
                None => assert_eq!(&*name, "idler"),
            }
        }
        seen.iter().all(|count| *count > 500)
    });
    send(session.pid.0.into(), Signal::SIGINT);
}

pub fn classes_go_by_time_lists_and_maintenance(major: u32) {
    let mut site = Site::new(PLAIN);
    let cluster = cluster_of(&site, major, Place::Host, "");
    cluster.sql("CREATE TABLE hot AS SELECT 0 AS count");
    let classes = "classes: [{name: upkeep, backend: maintenance, weight: 20},
                             {name: reports, application: [bi, reports], weight: 1},
                             {name: slow, longer_than: 1s, application: web, weight: 50}]";
    attach(&mut site, &cluster, classes);
    let [mut report, mut web, mut admin, mut other] =
        ["reports", "web", "admin", "other"].map(|name| Session::open(&cluster, name));
    await_nice(report.pid, 19);
    assert_nice(web.pid, 0);
    web.begin("SELECT pg_sleep(600)");
    admin.begin(SLOW_INDEX);
    await_nice(web.pid, 3);
    await_nice(admin.pid, 7);
    for session in [&web, &admin] {
        send(session.pid.0.into(), Signal::SIGINT);
        await_nice(session.pid, 0);
    }
    report.ask("BEGIN; UPDATE hot SET count = 1 RETURNING count");
    other.begin("UPDATE hot SET count = 2");
    await_nice(report.pid, 0);
    let source = &site.status()["clusters"][0]["activity"]["source"];
    assert_eq!(source, if major == 14 { "sql" } else { "segment" });
    assert_eq!(site.ctl(&["status"]).contains("read by SQL"), major == 14);
}

pub fn an_io_worker_does_not_read_at_the_heaviest_weight() {
    let mut site = Site::new(PLAIN);
    let cluster = cluster_of(&site, 18, Place::Host, "shared_buffers = 1MB\nio_workers = 1");
    cluster.sql("CREATE TABLE big AS SELECT generate_series(1, 200000) AS id");
    let classes = "classes: [{name: a, application: reports, weight: 1}, {name: b, application: urgent, weight: 300}]";
    attach(&mut site, &cluster, classes);
    let [mut report, mut urgent] = ["reports", "urgent"].map(|name| Session::open(&cluster, name));
    await_nice(urgent.pid, -5);
    await_nice(titled(cluster.pid(), "checkpointer"), -5);
    report.ask("SELECT count(*) FROM big");
    let worker = titled(cluster.pid(), "io worker");
    assert_nice(worker, 0);
    // While it is stopped, the heavy scan is sure to be seen waiting for it.
    let stopped = Stopped::new(worker);
    urgent.begin("SELECT count(*) FROM big");
    await_nice(worker, -5);
    drop(stopped);
}

struct Stopped(Pid);

impl Stopped {
    fn new(pid: Pid) -> Self {
        send(pid.0.into(), Signal::SIGSTOP);
        Self(pid)
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        send(self.0.0.into(), Signal::SIGCONT);
    }
}

pub fn a_pool_gets_every_slot_and_the_log_stays_quiet() {
    let mut site = Site::new(PLAIN);
    let settings = "max_connections = 10\nlog_statement = all\nlog_min_duration_statement = 0";
    let cluster = cluster_of(&site, 15, Place::Host, settings);
    fs::write(cluster.data_dir.join("pg_hba.conf"), "local all all trust\n").unwrap();
    cluster.sql(
        "CREATE ROLE app LOGIN; CREATE TABLE hot AS SELECT 0 AS count; SELECT pg_reload_conf()",
    );
    attach(&mut site, &cluster, &format!("classes: {REPORTS}"));
    let mut report = Session::open(&cluster, "reports");
    await_nice(report.pid, 19);
    let log = || cluster.log();
    let our_lines = || log().matches("pg_auth_members").count();

    // A new role has the daemon ask for its name.
    let before = our_lines();
    assert!(before > 0, "its first session finds out what it may set, and is logged");
    cluster.sql("CREATE ROLE late LOGIN");
    site.ctl(&[
        "set",
        "classes",
        "[{name: a, role: late, weight: 1}, {name: b, application: reports, weight: 1}]",
    ]);
    let mut late = Session::open(&cluster, "late");
    late.ask("\\connect postgres late\nSELECT 1");
    await_nice(titled(cluster.pid(), "late postgres"), 19);
    assert_eq!(our_lines(), before, "{}", log());
    drop(late);

    // With no slot left at all, a lock holder is still lifted.
    let mut web = Session::open(&cluster, "web");
    let fillers = fill(&cluster, 2, 10);
    report.ask("BEGIN; UPDATE hot SET count = 1 RETURNING count");
    web.begin("UPDATE hot SET count = 2");
    await_nice(report.pid, 0);
    drop((fillers, report, web));

    fs::write(site.path("pool.sql"), "SELECT pg_sleep(0.05);").unwrap();
    for attempt in 0..20 {
        let is_client = |pid: &Pid| process::title(*pid).is_ok_and(|it| it.contains("[local]"));
        wait_until("the last pool has left", || {
            !process::children(cluster.pid()).unwrap().iter().any(is_client)
        });
        let mut pool = cluster.program("pgbench");
        pool.arg("-h").arg(site.path("theirs")).args(["-n", "-Uapp", "-c7", "-t1", "-f"]);
        let output = pool.arg(site.path("pool.sql")).arg("postgres").output().unwrap();
        assert!(output.status.success(), "{attempt}: {}", String::from_utf8_lossy(&output.stderr));
    }
}
