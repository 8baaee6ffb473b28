//! A launched server, and the check of its segment map.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use nix::sys::signal::Signal;
use numasteer_linux::steering::maps::Segment;
use numasteer_linux::steering::process;
use numasteer_model::Pid;
use numasteer_model::ids::Oid;
use numasteer_model::placement::Relation;
use numasteer_model::policy::{ClusterPolicy, EngineMode};
use numasteer_postgres::buffers::BufferMap;
use numasteer_postgres::catalog;
use numasteer_postgres::discover::{Phase, Postmaster};
use numasteer_postgres::launch::Launch;
use numasteer_postgres::title::{self, Kind};
use postgres::Client;
use tempfile::TempDir;

use crate::wait_for;

pub struct Launched {
    pub postmaster: Postmaster,
    pub policy: ClusterPolicy,
    pub state: TempDir,
}

impl Launched {
    pub fn launch(bin_dir: Option<PathBuf>, settings: &[(&str, &str)]) -> Self {
        let state = tempfile::Builder::new().prefix("a \"b\", $c").tempdir().unwrap();
        std::fs::set_permissions(state.path(), std::fs::Permissions::from_mode(0o755)).unwrap();
        let mut policy = ClusterPolicy::default();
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

    pub fn session(&self, database: &str) -> Client {
        let mut client = self.postmaster.endpoint().connect(database).unwrap();
        client
            .batch_execute(
                "SET statement_timeout = 0; SET idle_session_timeout = 0; SET search_path = public",
            )
            .unwrap();
        client
    }

    /// A database with one table of about `megabytes`, none of it in the buffers.
    pub fn add_tenant(&self, name: &str, megabytes: u32) {
        self.session("postgres")
            .batch_execute(&format!("CREATE DATABASE {name} STRATEGY file_copy"))
            .unwrap();
        let fill = format!(
            "CREATE TABLE t AS SELECT n, repeat('x', 990) FROM generate_series(1, {megabytes} * 900) n"
        );
        self.session(name).batch_execute(&fill).unwrap();
    }

    pub fn map(&self) -> (Segment, BufferMap) {
        let segment = Segment::find(self.postmaster.pid).unwrap();
        let layout = catalog::segment_layout(&mut self.session("postgres")).unwrap();
        let map = BufferMap::new(&layout, &segment).unwrap();
        (segment, map)
    }

    pub fn stop(&self) {
        self.postmaster.process.signal(Signal::SIGINT).unwrap();
        wait_for("the server to stop", || (!self.postmaster.process.is_alive()).then_some(()));
    }
}

impl Drop for Launched {
    fn drop(&mut self) {
        self.stop();
    }
}

pub fn table(client: &mut Client) -> Relation {
    let query =
        "SELECT oid, pg_relation_filenode('t') FROM pg_database WHERE datname = current_database()";
    let row = client.query_one(query, &[]).unwrap();
    Relation { database: Oid(row.get(0)), file: Oid(row.get(1)) }
}

pub fn check_segment_map(bin_dir: Option<PathBuf>, major: Option<u32>) {
    let server = Launched::launch(bin_dir, &[]);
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
