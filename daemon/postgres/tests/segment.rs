//! Launching real servers, and reading their segments. `NUMASTEER_TEST_PG18_BIN` adds PostgreSQL 18.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nix::unistd::Uid;
use numasteer_linux::steering::maps::Segment;
use numasteer_linux::steering::sampler::{RegisterSampler, Sampler};
use numasteer_linux::steering::{load, process};
use numasteer_model::Pid;
use numasteer_model::ids::Oid;
use numasteer_model::placement::Relation;
use numasteer_model::policy::{EngineMode, Policy};
use numasteer_postgres::buffers::BufferMap;
use numasteer_postgres::discover::{Phase, Postmaster};
use numasteer_postgres::launch::{self, Launch};
use numasteer_postgres::title::{self, Kind};
use numasteer_postgres::{catalog, prewarm};
use postgres::Client;
use tempfile::TempDir;

struct Server {
    postmaster: Postmaster,
    policy: Policy,
    state: TempDir,
}

fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        match probe() {
            Some(found) => return found,
            None => assert!(Instant::now() < deadline, "timed out waiting for {what}"),
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

impl Server {
    fn launch(bin_dir: Option<PathBuf>, settings: &[(&str, &str)]) -> Self {
        let state = tempfile::Builder::new().prefix("a \"b\", $c").tempdir().unwrap();
        std::fs::set_permissions(state.path(), std::fs::Permissions::from_mode(0o755)).unwrap();
        let mut policy = Policy::default();
        (policy.engine.mode, policy.engine.bin_dir) = (EngineMode::Launch, bin_dir);
        let settings = [("shared_buffers", "32MB"), ("autovacuum", "off"), ("fsync", "off")]
            .iter()
            .chain(settings);
        policy.engine.settings =
            settings.map(|&(name, value)| (name.into(), value.into())).collect();
        let launch = Launch::plan(&policy, state.path()).unwrap();
        let started = launch.start().unwrap();
        let postmaster = wait_for("the server", || {
            assert!(started.is_alive(), "{}", started.last_words());
            Postmaster::of(&launch.data_dir).unwrap().filter(|server| server.phase == Phase::Ready)
        });
        Self { postmaster, policy, state }
    }

    fn session(&self, database: &str) -> Client {
        let mut client = self.postmaster.endpoint().connect(database).unwrap();
        client
            .batch_execute(
                "SET statement_timeout = 0; SET idle_session_timeout = 0; SET search_path = public",
            )
            .unwrap();
        client
    }

    /// A database with one table of about `megabytes`, none of it in the buffers.
    fn add_tenant(&self, name: &str, megabytes: u32) {
        self.session("postgres")
            .batch_execute(&format!("CREATE DATABASE {name} STRATEGY file_copy"))
            .unwrap();
        let fill = format!(
            "CREATE TABLE t AS SELECT n, repeat('x', 990) FROM generate_series(1, {megabytes} * 900) n"
        );
        self.session(name).batch_execute(&fill).unwrap();
    }

    fn map(&self) -> (Segment, BufferMap) {
        let segment = Segment::find(self.postmaster.pid).unwrap();
        let layout = catalog::segment_layout(&mut self.session("postgres")).unwrap();
        let map = BufferMap::new(&layout, &segment).unwrap();
        (segment, map)
    }

    fn stop(&self) {
        self.postmaster.process.signal(Signal::SIGINT).unwrap();
        wait_for("the server to stop", || (!self.postmaster.process.is_alive()).then_some(()));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
    }
}

fn table(client: &mut Client) -> Relation {
    let query =
        "SELECT oid, pg_relation_filenode('t') FROM pg_database WHERE datname = current_database()";
    let row = client.query_one(query, &[]).unwrap();
    Relation { database: Oid(row.get(0)), file: Oid(row.get(1)) }
}

fn check_segment_map(bin_dir: Option<PathBuf>, major: Option<u32>) {
    let server = Server::launch(bin_dir, &[]);
    server.add_tenant("shop", 2);
    let mut client = server.session("shop");
    assert!(major.is_none_or(|major| catalog::segment_layout(&mut client).unwrap().major == major));
    client.batch_execute("CREATE EXTENSION pg_buffercache; SELECT count(*) FROM t").unwrap();
    let (segment, map) = server.map();
    let query = "SELECT reldatabase, relfilenode FROM pg_buffercache ORDER BY bufferid";
    // The first run of the query loads the catalogs that it needs.
    let rows = client.query(query, &[]).and_then(|_| client.query(query, &[])).unwrap();
    let relation = |row: &postgres::Row| {
        Some(Relation { database: Oid(row.get::<_, Option<u32>>(0)?), file: Oid(row.get(1)) })
    };
    let expected: Vec<Option<Relation>> = rows.iter().map(relation).collect();
    let held = map.read(&segment, &(0..map.buffers()).collect::<Vec<_>>()).unwrap();
    assert_eq!(
        held.iter().map(|buffer| buffer.map(|buffer| buffer.relation)).collect::<Vec<_>>(),
        expected
    );

    // A block's header gives its size and layout version 4, which shows that blocks start where we say.
    let ours = table(&mut client);
    let index = expected.iter().position(|relation| *relation == Some(ours)).unwrap() as u64;
    let header = segment.read_pieces(&[map.offsets_of(index).start + 18], 2).unwrap();
    assert_eq!(header, (8192u16 | 4).to_ne_bytes());
    let names = catalog::relation_names(&mut client, &[ours.file]).unwrap();
    assert_eq!(names, BTreeMap::from([(ours.file, "public.t".into())]));

    let pid =
        Pid(client.query_one("SELECT pg_backend_pid()", &[]).unwrap().get::<_, i32>(0) as u32);
    let kind = |child| title::kind_of(&process::title(child).unwrap_or_default());
    let clients = || {
        process::children(server.postmaster.pid)
            .unwrap()
            .into_iter()
            .filter(|&child| kind(child) == Some(Kind::Client))
    };
    wait_for("ours to be the only client", || clients().eq([pid]).then_some(()));
}

#[test]
fn the_segment_map_agrees_with_pg_buffercache() {
    check_segment_map(None, None);
    match std::env::var_os("NUMASTEER_TEST_PG18_BIN") {
        Some(bin_dir) => check_segment_map(Some(bin_dir.into()), Some(18)),
        None => eprintln!("NUMASTEER_TEST_PG18_BIN is not set: PostgreSQL 18 was not tested"),
    }
}

#[test]
fn samples_land_on_the_table_being_scanned_or_the_permission_is_named() {
    let mut sampler = match RegisterSampler::open(&load::online_cpus().unwrap()) {
        Ok(sampler) => sampler,
        Err(why) => {
            return assert!(
                why.to_string().contains("needs root") && !Uid::effective().is_root(),
                "{why}"
            );
        }
    };
    let server = Server::launch(None, &[]);
    server.add_tenant("shop", 4);
    let (mut client, (segment, map)) = (server.session("shop"), server.map());
    let (ours, mut indexes) = (table(&mut client), Vec::new());
    client.batch_execute("SELECT count(*) FROM t").unwrap();
    sampler.drain(&segment, &|_| false);
    wait_for("samples", || {
        client
            .batch_execute("SELECT (SELECT sum(n + g) FROM t) FROM generate_series(1, 50) g")
            .unwrap();
        indexes.extend(
            sampler
                .drain(&segment, &|_| false)
                .iter()
                .filter_map(|sample| map.buffer_at(sample.offset)),
        );
        (indexes.len() >= 100).then_some(())
    });
    let held = map.read(&segment, &indexes).unwrap();
    let on_the_table = held.iter().flatten().filter(|buffer| buffer.relation == ours).count();
    assert!(on_the_table >= indexes.len() * 9 / 10, "{on_the_table} of {}", indexes.len());
}

#[test]
fn prewarming_keeps_tenants_apart_stops_when_full_and_installs_nothing() {
    let mut server = Server::launch(None, &[]);
    ["first", "second"].iter().for_each(|name| server.add_tenant(name, 16));
    server.stop();
    let launch = Launch::plan(&server.policy, server.state.path()).unwrap();
    launch.start().unwrap();
    server.postmaster = wait_for("the restart", || {
        Postmaster::of(&launch.data_dir).unwrap().filter(|server| server.phase == Phase::Ready)
    });

    let databases = ["first", "absent", "second"].map(String::from);
    let problems = prewarm::load(&server.postmaster.endpoint(), &databases, &|| true);
    assert!(
        problems[0].contains("\"absent\" does not exist")
            && problems[1].contains("buffers are full"),
        "{problems:?}"
    );
    let (segment, map) = server.map();
    let held = map.read(&segment, &(0..map.buffers()).collect::<Vec<_>>()).unwrap();
    let [first, second] = ["first", "second"].map(|name| {
        let mut client = server.session(name);
        assert_eq!(
            client.query("SELECT FROM pg_proc WHERE proname = 'prewarm'", &[]).unwrap().len(),
            0
        );
        let ours = table(&mut client);
        (0..held.len())
            .filter(|&at| held[at].is_some_and(|buffer| buffer.relation == ours))
            .collect::<Vec<_>>()
    });
    assert!(
        first.len() > 2000 && second.len() > 500,
        "{} and {} buffers",
        first.len(),
        second.len()
    );
    assert!(first.last() < second.first());
}

#[test]
fn settings_arrive_as_text_and_changes_to_them_wait_for_a_restart() {
    let prefix = "%m $HOME 'a' \"b\"; -c fsync=on";
    let server = Server::launch(None, &[("log_line_prefix", prefix)]);
    let shown = |name: &str| -> String {
        server.session("postgres").query_one("SELECT current_setting($1)", &[&name]).unwrap().get(0)
    };
    assert_eq!(
        [shown("log_line_prefix"), shown("fsync"), shown("listen_addresses")],
        [prefix, "off", ""]
    );
    assert!(launch::is_ours(&server.postmaster) && !server.postmaster.owner.uid.is_root());

    let mut policy = server.policy.clone();
    let plan = |policy: &Policy| Launch::plan(policy, server.state.path()).unwrap();
    assert!(plan(&policy).pending_restart(&server.postmaster).is_empty());
    let (now, size) = (
        Segment::find(server.postmaster.pid).unwrap().size(),
        plan(&policy).segment_size().unwrap(),
    );
    assert!((now.0..now.0 + (2 << 20)).contains(&size.0), "{size} for a segment of {now}");
    policy.engine.settings.insert("shared_buffers".into(), "1GB".into());
    assert_eq!(
        plan(&policy).pending_restart(&server.postmaster),
        ["engine.settings.shared_buffers"]
    );
    assert!(plan(&policy).segment_size().unwrap().0 > 1 << 30);

    server.stop();
    assert!(launch::was_shut_down(&server.postmaster));
}
