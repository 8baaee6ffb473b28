//! Sockets, ports, passwords and databases.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;
use nix::unistd::Uid;
use numasteer_postgres::catalog;
use numasteer_testkit::wait_until;
use postgres::NoTls;

use crate::cluster::{Cluster, assert_reaches};

const TCP: &str = "listen_addresses = '127.0.0.1'\n";

#[test]
fn any_kind_of_socket_or_none_will_do() {
    let cluster = Cluster::create(None, "UTF8");
    let name = format!("@numasteer-test-{}", std::process::id());
    for (directories, more) in [(".", ""), ("..", ""), (&name, ""), ("", TCP)] {
        cluster.start(&format!("unix_socket_directories = '{directories}'\n{more}"));
        assert_reaches(&cluster.endpoint(), &cluster);
        cluster.stop();
    }
}

#[test]
fn a_second_socket_stands_in_for_one_that_was_cleaned_away() {
    let cluster = Cluster::create(None, "UTF8");
    cluster.start(&format!("unix_socket_directories = '{}, .'", cluster.home().display()));
    fs::remove_file(cluster.home().join(format!(".s.PGSQL.{}", cluster.port))).unwrap();
    assert_reaches(&cluster.endpoint(), &cluster);
}

#[test]
fn tcp_is_tried_where_the_socket_refuses_and_the_refusal_is_logged_once() {
    let cluster = Cluster::create(None, "UTF8");
    cluster.write("pg_hba.conf", "local all all reject\nhost all all 127.0.0.1/32 trust\n");
    cluster.start(TCP);
    (0..3).for_each(|_| assert_reaches(&cluster.endpoint(), &cluster));
    assert_eq!(cluster.log().matches("FATAL").count(), 1);
}

#[test]
fn the_owners_pgpass_is_used_unless_others_can_read_it() {
    let cluster = Cluster::running("UTF8");
    cluster.psql(b"postgres", &[b"ALTER ROLE CURRENT_USER PASSWORD 'a:b'"]);
    cluster.stop();
    cluster.write("pg_hba.conf", "local all all scram-sha-256\n");
    cluster.start("");
    let mut endpoint = cluster.endpoint();
    endpoint.account.home = cluster.data_dir();
    cluster.write(".pgpass", &format!("*:1:*:*:wrong\nlocalhost:{}:*:*:a\\:b\n", cluster.port));
    let set_mode = |mode| {
        fs::set_permissions(cluster.data_dir().join(".pgpass"), fs::Permissions::from_mode(mode))
    };
    set_mode(0o644).unwrap();
    let refusal = endpoint.connect_anywhere().err().unwrap().to_string();
    assert!(refusal.contains("~/.pgpass has none"), "{refusal}");
    set_mode(0o600).unwrap();
    assert_reaches(&endpoint, &cluster);
}

#[test]
fn any_database_will_do() {
    let cluster = Cluster::running("UTF8");
    cluster.psql(b"postgres", &[b"CREATE DATABASE shop"]);
    cluster.psql(b"shop", &[b"ALTER DATABASE postgres ALLOW_CONNECTIONS false"]);
    assert_reaches(&cluster.endpoint(), &cluster);

    let closing = b"ALTER DATABASE template1 ALLOW_CONNECTIONS false";
    cluster.psql(b"shop", &[b"DROP DATABASE postgres", closing]);
    let _client = cluster.endpoint().connect("shop").unwrap();
    assert_reaches(&cluster.endpoint(), &cluster);
}

#[test]
fn a_server_with_mounts_of_its_own_is_reached_through_its_links() {
    let cluster = Cluster::create(None, "UTF8");
    let [private, link] = ["private", "link"].map(|name| cluster.home().join(name));
    cluster.account.create_dir(&private, 0o755).unwrap();
    std::os::unix::fs::symlink(&private, &link).unwrap();
    let mut unshare = Command::new("unshare");
    let become_owner = if Uid::effective().is_root() {
        format!("--reuid={} --regid={} --clear-groups", cluster.account.uid, cluster.account.gid)
    } else {
        unshare.args(["--map-current-user", "--keep-caps"]);
        "--inh-caps=-all --ambient-caps=-all".into()
    };
    let script = format!(r#"mount -t tmpfs none "$1" && exec setpriv {become_owner} "$0" -D "$2""#);
    unshare.args(["-pfmn", "--mount-proc", "sh", "-c", &script]).stdout(Stdio::null());
    unshare.arg(cluster.program("postgres").get_program()).args([&private, &cluster.data_dir()]);
    cluster.start_by(unshare, &format!("unix_socket_directories = '{}'", link.display()));
    assert_eq!(fs::read_dir(&private).unwrap().count(), 0);
    assert_reaches(&cluster.endpoint(), &cluster);
}

#[test]
fn a_frozen_server_is_given_up_on() {
    let cluster = Cluster::running("UTF8");
    cluster.find().unwrap().process.signal(Signal::SIGSTOP).unwrap();
    let refusal = cluster.endpoint().connect_anywhere().err().unwrap().to_string();
    assert!(refusal.contains("did not answer"), "{refusal}");
}

#[test]
fn a_session_can_be_cancelled() {
    let cluster = Cluster::running("UTF8");
    let mut session = cluster.endpoint().connect_anywhere().unwrap();
    let token = session.cancel_token();
    let sleeper = std::thread::spawn(move || {
        session.batch_execute("SET statement_timeout = 0; SELECT pg_sleep(90)").unwrap_err()
    });
    wait_until("it is cancelled", || token.cancel_query(NoTls).is_err() || sleeper.is_finished());
    assert!(format!("{:?}", sleeper.join().unwrap()).contains("user request"));
}

#[test]
#[ignore = "needs NUMASTEER_TEST_PG14_BIN, which scripts/with-postgresql-versions sets"]
fn an_older_server_answers_and_what_needs_15_is_named() {
    let bin_dir = std::env::var_os("NUMASTEER_TEST_PG14_BIN").unwrap();
    let cluster = Cluster::create(Some(bin_dir.into()), "UTF8");
    cluster.start("");
    let mut session = cluster.endpoint().connect_anywhere().unwrap();
    assert_eq!(catalog::databases(&mut session).unwrap().names.len(), 3);
    let refusal = catalog::segment_layout(&mut session).unwrap_err().to_string();
    assert!(refusal.contains("needs PostgreSQL 15"), "{refusal}");
}
