//! The same logins and queries, sent direct, through a pooler and to the standby, while rules,
//! roles, files and settings change. Every route must come to give the server's own answers.

mod routes;

use nix::sys::signal::Signal;

use crate::routes::Routes;

enum Change {
    Sql(&'static str),
    Setting(&'static str, &'static str),
    FirstHbaLine(&'static str),
    NewCertificate,
}

/// Each alters some answer of the server itself, or the test fails.
const CHANGES: [Change; 11] = [
    Change::Sql("ALTER ROLE a SET datestyle = 'SQL, DMY'"),
    Change::Sql("ALTER DATABASE shop SET timezone = 'Asia/Tokyo'"),
    Change::Setting("work_mem", "7MB"),
    Change::Setting("search_path", "archive"),
    Change::Sql("ALTER ROLE a PASSWORD 'second'"),
    Change::FirstHbaLine("host shop b 127.0.0.1/32 reject"),
    Change::FirstHbaLine(""),
    Change::Sql("REVOKE CONNECT ON DATABASE shop FROM b"),
    Change::Sql("ALTER ROLE b NOLOGIN"),
    Change::Sql("ALTER ROLE a SET role = owners"),
    Change::NewCertificate,
];

fn compare(end_of_daemon: Option<Signal>) {
    let mut routes = Routes::start();
    let mut answers = routes.await_agreement("the start");
    if let Some(signal) = end_of_daemon {
        routes.end_daemon(signal);
    }
    for (number, change) in CHANGES.iter().enumerate() {
        match change {
            Change::Sql(statement) => _ = routes.primary.sql(statement),
            Change::Setting(name, value) => routes.primary.alter(&[(name, value)]),
            Change::FirstHbaLine(line) => routes.put_first_in_hba(line),
            Change::NewCertificate => routes.renew_certificate(),
        }
        let after = routes.await_agreement(&format!("change {number}"));
        assert_ne!(after, answers, "change {number} changed no answer");
        answers = after;
    }
}

#[test]
fn with_the_daemon_running() {
    compare(None);
}

#[test]
fn with_the_daemon_stopped() {
    compare(Some(Signal::SIGTERM));
}

#[test]
fn with_the_daemon_killed() {
    compare(Some(Signal::SIGKILL));
}
