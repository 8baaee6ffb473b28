//! Starting, adopting, restarting and removing.

use std::fs;
use std::os::unix::net::UnixListener;
use std::process::Stdio;

use nix::sys::signal::Signal;
use numasteer_controllers::poolers::pgbouncer::{PgBouncer, PoolerSet};
use numasteer_linux::steering::process::Process;
use numasteer_model::Pid;
use numasteer_postgres::discover::Postmaster;
use numasteer_testkit::wait_until;
use postgres::{Client, SimpleQueryMessage};

use crate::site::{NODES, PASSWORDS_OVER_TCP, Site};

const APP: &str = "CREATE ROLE app LOGIN PASSWORD 'right'";

pub fn backend(client: &mut Client) -> Pid {
    let reply = client.simple_query("SELECT pg_backend_pid()").unwrap();
    let pid = reply.iter().find_map(|message| match message {
        SimpleQueryMessage::Row(row) => row.get(0)?.parse().ok(),
        _ => None,
    });
    Pid(pid.unwrap())
}

/// Ctrl-C in psql.
pub fn assert_cancel_arrives(site: &Site, port: u16) {
    let target = format!("host=127.0.0.1 port={port} dbname=postgres user=app password=right");
    let mut psql = site.cluster.program("psql");
    let psql =
        psql.args(["-Xc", "SELECT pg_sleep(30)", &target]).stderr(Stdio::piped()).spawn().unwrap();
    wait_until("the query runs", || {
        let sleepers = "SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
        site.engine.connect_anywhere().unwrap().execute(sleepers, &[]).unwrap() == 1
    });
    Process::find(Pid(psql.id())).unwrap().signal(Signal::SIGINT).unwrap();
    let complaint = String::from_utf8(psql.wait_with_output().unwrap().stderr).unwrap();
    assert!(complaint.contains("canceling statement due to user request"), "{complaint}");
}

#[test]
fn each_node_has_its_port_and_its_backends_and_cancels_arrive() {
    let mut site = Site::new(PASSWORDS_OVER_TCP, &[APP]);
    site.start_poolers();
    for (index, node) in NODES.into_iter().enumerate() {
        let mut client = site.login(site.pooler_port() + index as u16, "app", "right").unwrap();
        let pid = backend(&mut client);
        site.tend_until("the backend is known", |it| it.node_of(pid) == Some(node));

        assert_cancel_arrives(&site, site.pooler_port() + index as u16);
    }
}

#[test]
fn clients_outlast_their_adoption_a_new_pool_size_and_a_restart_of_the_engine() {
    let mut site = Site::new(PASSWORDS_OVER_TCP, &[APP]);
    let pids = site.start_poolers();
    let mut client = site.login(site.pooler_port(), "app", "right").unwrap();
    client.batch_execute("BEGIN").unwrap();
    let before = backend(&mut client);

    // The next keeper also finds an edit that the server has not read.
    site.write_hba("local all all reject\n");
    site.poolers = PoolerSet::adopt(&site.state_dir());
    site.orders.policy.pool_size = Some(2);
    assert_eq!(site.start_poolers(), pids);
    assert_eq!(backend(&mut client), before);
    client.batch_execute("COMMIT").unwrap();

    site.write_hba(PASSWORDS_OVER_TCP);
    site.cluster.stop();
    site.tend_until_reason("cannot be asked");
    let engine = site.found.take();
    site.tend_until_reason("not running");
    site.cluster.start_without_a_session();
    site.found = engine;
    assert_eq!(site.start_poolers(), pids);
    assert_ne!(backend(&mut client), before);
}

#[test]
fn a_killed_pooler_comes_back_a_new_port_moves_it_and_removal_leaves_nothing_of_ours() {
    let mut site = Site::new("local all all peer\n", &[]);
    let first = site.start_poolers();
    Process::find(first[0]).unwrap().signal(Signal::SIGKILL).unwrap();
    site.tend_until("it is back", |site| site.statuses()[0].restarts == 1);
    assert!(site.admits(site.pooler_port(), "host=SOCKET"));
    assert_eq!(site.pids()[1], first[1]);

    site.orders.nodes.truncate(1);
    site.orders.policy.port += 1;
    let last = Process::find(site.start_poolers()[0]).unwrap();
    assert!(site.admits(site.pooler_port(), "host=SOCKET"));
    assert!(!site.admits(site.pooler_port() - 1, "host=SOCKET"));

    let (dir, notes) = (site.state_dir().join("poolers"), "node0.ini.notes");
    fs::write(dir.join(notes), "not ours").unwrap();
    PoolerSet::adopt(&site.state_dir()).remove().unwrap();
    assert!(!last.is_alive());
    let left = fs::read_dir(&dir).unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(Vec::from_iter(left), [notes]);
    fs::remove_file(dir.join(notes)).unwrap();
    PoolerSet::adopt(&site.state_dir()).remove().unwrap();
    assert!(!dir.exists());
}

#[test]
fn a_port_in_use_and_a_role_without_rights_are_explained() {
    let monitor = "CREATE ROLE monitor LOGIN IN ROLE pg_read_all_stats";
    let mut site = Site::new("local all all trust\n", &[monitor]);
    let socket = site.engine.socket_dir.join(format!(".s.PGSQL.{}", site.pooler_port()));
    let _taken = site.engine.account.acting(|| UnixListener::bind(&socket)).unwrap().unwrap();
    site.tend_until_reason("in use");
    assert_eq!(site.pids().len(), 1);

    site.found = Some(site.engine.clone().with_role(Some("monitor")));
    site.tend_until_reason("need an SQL superuser");
    assert_eq!(site.pids(), []);

    site.orders.policy.port = site.engine.port - 1;
    site.tend_until_reason("include the engine's own");
}

#[test]
fn a_server_with_no_socket_or_an_unusual_one_gets_poolers() {
    let mut site = Site::new(
        "local all all trust\nhost all app all scram-sha-256\nhost all all all trust\n",
        &[APP],
    );
    site.cluster.stop();
    for directories in [String::new(), ".".into(), format!("@numasteer-test-{}", site.engine.port)]
    {
        site.cluster.configure(&format!("unix_socket_directories = '{directories}'"));
        site.cluster.start_without_a_session();
        site.found = Some(Postmaster::of(&site.data_dir()).unwrap().unwrap().endpoint());
        site.start_poolers();
        let pid = backend(&mut site.login(site.pooler_port(), "app", "right").unwrap());
        site.tend_until("the backend is known", |it| it.node_of(pid).is_some());
        site.cluster.stop();
    }
}

/// Put a newer PgBouncer first on `PATH` to see the other answer.
#[test]
fn a_prepared_statement_outlives_its_transaction_where_that_is_promised() {
    let mut site = Site::new(PASSWORDS_OVER_TCP, &[APP]);
    site.start_poolers();
    let is_promised = PgBouncer::find(&site.engine.account).unwrap().keeps_prepared_statements();
    let mut client = site.login(site.pooler_port(), "app", "right").unwrap();
    let statement = client.prepare("SELECT $1::int").unwrap();
    for number in 0..3 {
        let answer = client.query_one(&statement, &[&number]).map(|row| row.get::<_, i32>(0));
        assert_eq!(answer.ok(), is_promised.then_some(number));
    }
}
