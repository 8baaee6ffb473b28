//! A primary with a pooler and a standby, and what a client gets from each.

use std::fs;

use nix::sys::signal::Signal;
use numasteer_testkit::{Cluster, PLAIN, Place, Site, complaint, free_port, run, wait_for};
use serde_json::json;

const LOGINS: [&str; 5] = [
    "user=a password=first dbname=shop",
    "user=a password=second dbname=shop",
    "user=b password=first dbname=shop",
    "user=b password=first dbname=postgres",
    // It trusts only the first certificate.
    "user=a password=second dbname=shop sslmode=verify-ca sslrootcert=first.crt",
];

/// Each session leaves a setting behind, which the next must not find.
const QUERY: &str = "SELECT current_user, '01/02/2027'::date - '2027-01-01'::date, \
    current_setting('TimeZone'), current_setting('work_mem'), current_setting('search_path'), \
    to_regclass('orders')::oid, coalesce(current_setting('app.tenant', true), ''), \
    set_config('app.tenant', 'secret', false)";

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    Row(String),
    /// The server and PgBouncer word a refusal differently.
    Refused,
    NobodyListens,
    Failed(String),
}

pub struct Routes {
    pub primary: Cluster,
    site: Site,
    direct: u16,
    pooled: u16,
    standby: u16,
    has_daemon: bool,
}

impl Routes {
    pub fn start() -> Self {
        let site = Site::new(PLAIN);
        let [direct, pooled, standby] = [(); 3].map(|()| free_port());
        let mut primary = Cluster::create(&site, "primary", Place::Host, None, &[]);
        primary.listen_on(direct);
        primary
            .configure("wal_level = replica\nmax_wal_senders = 10\nshared_buffers = 8MB\nssl = on");
        make_certificate(&primary);
        fs::copy(primary.data_dir.join("server.crt"), site.path("first.crt")).unwrap();
        primary.start();
        for statement in [
            "CREATE ROLE owners; CREATE ROLE a LOGIN PASSWORD 'first' IN ROLE owners",
            "CREATE ROLE b LOGIN PASSWORD 'first'",
            "CREATE DATABASE shop",
            "REVOKE CONNECT ON DATABASE shop FROM public; GRANT CONNECT ON DATABASE shop TO a, b",
        ] {
            primary.sql(statement);
        }
        let tables =
            "CREATE TABLE orders (); CREATE SCHEMA archive AUTHORIZATION a CREATE TABLE orders ()";
        run(primary.psql().args(["-d", "shop", "-c", tables]));
        let clusters = json!({
            "main": {
                "engine": {"data_dir": primary.data_dir},
                "pools": {"nodes": 0, "pooler": {"port": pooled}},
            },
            "reads": {"engine": {"standby_of": "main", "port": standby}},
        });
        site.write("policy.yaml", &json!({"version": 1, "clusters": clusters}).to_string());
        let mut routes = Self { primary, site, direct, pooled, standby, has_daemon: true };
        routes.put_first_in_hba("");
        routes.site.start();
        routes
    }

    pub fn end_daemon(&mut self, signal: Signal) {
        self.site.stop(signal);
        self.has_daemon = false;
    }

    pub fn put_first_in_hba(&self, line: &str) {
        let rules = format!(
            "{line}\nlocal all all peer\nlocal replication all peer\n\
             host all all 127.0.0.1/32 scram-sha-256\n"
        );
        fs::write(self.primary.data_dir.join("pg_hba.conf"), rules).unwrap();
        self.primary.alter(&[]);
    }

    pub fn renew_certificate(&self) {
        make_certificate(&self.primary);
        self.primary.alter(&[]);
    }

    /// Returns the server's own answers. Without a daemon, the standby may instead have stopped.
    #[track_caller]
    pub fn await_agreement(&self, after: &str) -> [Answer; 5] {
        let direct = self.answers(self.direct);
        assert!(direct.iter().any(|it| matches!(it, Answer::Row(_))), "{direct:?}");
        for (route, port) in [("the pooler", self.pooled), ("the standby", self.standby)] {
            let may_stop = port == self.standby && !self.has_daemon;
            wait_for(&format!("after {after}, {route} answers {direct:#?}"), || {
                let answers = self.answers(port);
                let has_stopped = answers.iter().all(|it| *it == Answer::NobodyListens);
                let leak = |it: &&Answer| matches!(it, Answer::Row(row) if row.contains("secret|"));
                assert_eq!(answers.iter().find(leak), None, "{route} passed a session on");
                let agrees = answers == direct || may_stop && has_stopped;
                agrees.then_some(()).or_else(|| {
                    eprintln!("{route}: {answers:?}");
                    None
                })
            });
        }
        direct
    }

    fn answers(&self, port: u16) -> [Answer; 5] {
        LOGINS.map(|login| {
            let mut psql = self.primary.program("psql");
            psql.current_dir(self.site.path("")).env("PGCONNECT_TIMEOUT", "20");
            psql.args(["-XAtwc", QUERY, &format!("host=127.0.0.1 port={port} {login}")]);
            let output = psql.output().unwrap();
            match output.status.code() {
                Some(0) => Answer::Row(String::from_utf8_lossy(&output.stdout).trim().into()),
                Some(2) if complaint(&output).contains("Connection refused") => {
                    Answer::NobodyListens
                }
                Some(2) => Answer::Refused,
                _ => Answer::Failed(complaint(&output)),
            }
        })
    }
}

fn make_certificate(cluster: &Cluster) {
    let mut openssl = cluster.owner.command("openssl");
    openssl.current_dir(&cluster.data_dir).args(["req", "-x509", "-nodes", "-subj", "/CN=db"]);
    run(openssl.args(["-keyout", "server.key", "-out", "server.crt"]));
}
