//! A reader gets from the standby what the primary would give it.

use std::net::TcpListener;

use numasteer_testkit::wait_until;
use serde_json::{Value, json};

use crate::pair::{PORT, Pair};

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// The standby listens on a TCP port of its own, which is returned.
fn start_on_tcp(pair: &mut Pair) -> u16 {
    let port = free_port();
    let standby = json!({"standby_of": "main", "port": port,
        "settings": {"listen_addresses": "127.0.0.1"}});
    let clusters = json!({"main": {"engine": {"data_dir": pair.primary.data_dir}}, "reads": {"engine": standby}});
    pair.site.write("policy.yaml", &json!({"version": 1, "clusters": clusters}).to_string());
    pair.site.start();
    pair.serving();
    port
}

pub fn the_settings_of_a_launched_primary_reach_the_standby() {
    let mut pair = Pair::prepare(None, "");
    pair.primary.stop();
    let settings = json!({"search_path": "shop, public", "datestyle": "SQL, DMY", "work_mem": "7MB",
        "statement_timeout": "77s", "jit": "off", "app.region": "north"});
    let main = json!({"mode": "launch", "data_dir": pair.primary.data_dir, "settings": settings});
    let clusters = json!({"main": {"engine": main}, "reads": {"engine": {"standby_of": "main", "port": PORT}}});
    pair.site.write("policy.yaml", &json!({"version": 1, "clusters": clusters}).to_string());
    pair.site.start();
    pair.wait_for("readers", |it| it["standby"]["takes_readers"] == true);
    let show = |name: &String| {
        (name.clone(), json!(pair.read_through(&pair.direct(), &format!("SHOW {name}"))))
    };
    let shown: Value = settings.as_object().unwrap().keys().map(show).collect();
    pair.site.ctl(&["engine", "stop", "--cluster", "main"]);
    assert_eq!(shown, settings);
}

pub fn keepalives_are_the_primarys() {
    let mut pair = Pair::prepare(None, "tcp_keepalives_idle = 300");
    pair.shell("echo 'host all all 127.0.0.1/32 trust' | cat - data/pg_hba.conf >hba; mv hba data/pg_hba.conf");
    let tcp = format!("host=127.0.0.1 port={}", start_on_tcp(&mut pair));
    assert_eq!(pair.read_through(&tcp, "SHOW tcp_keepalives_idle").unwrap(), "300");
}

pub fn serializable_readers_go_to_the_primary() {
    let mut pair = Pair::new();
    let scopes = ["SYSTEM", "DATABASE postgres"];
    for scope in scopes {
        pair.serving();
        let change = |statement: String| {
            pair.primary.sql(&statement);
            pair.primary.sql("SELECT pg_reload_conf()");
        };
        change(format!("ALTER {scope} SET default_transaction_isolation = 'Serializable'"));
        pair.wait_for_reason("serializable");
        assert_eq!(pair.read("SELECT pg_is_in_recovery() FROM ledger LIMIT 1").unwrap(), "f");
        change(format!("ALTER {scope} RESET default_transaction_isolation"));
    }
    pair.serving();
}

pub fn status_names_the_unlogged_tables() {
    let pair = Pair::prepare(None, "");
    pair.primary.sql("CREATE UNLOGGED TABLE \"My cache\" (id int PRIMARY KEY)");
    let pair = pair.start();
    let name = "postgres.public.\"My cache\"";
    pair.wait_for("the table's name", |it| it["standby"]["unlogged"] == json!([name]));
    assert!(pair.site.ctl(&["status"]).contains("cannot be read on the standby"));
}

const CERTIFICATES: &str = r#"
    key='-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes'
    printf '[ca]\ndefault_ca=d\n[d]\ndatabase=index\ndefault_md=sha256\ndefault_crl_days=9\n' >ca.cnf
    touch index
    openssl req -x509 $key -subj /CN=ca -keyout ca.key -out data/root.crt
    for name in first second $USER; do
        openssl req $key -subj /CN=$name -keyout $name.key |
            openssl x509 -req -CA data/root.crt -CAkey ca.key -CAcreateserial -out $name.crt
    done
    openssl ca -config ca.cnf -cert data/root.crt -keyfile ca.key -gencrl -out data/root.crl
    echo 'hostssl all all 127.0.0.1/32 cert' | cat - data/pg_hba.conf >hba; mv hba data/pg_hba.conf
    cp first.key data/server.key"#;

/// Also returns a client's connection string, less the name that it expects of the server.
fn with_certificates(install: &str) -> (Pair, String) {
    let mut pair = Pair::prepare(None, "");
    pair.shell(&format!("{CERTIFICATES}\n{install} $PWD/first.crt data/server.crt"));
    pair.primary.alter(&[("ssl_ca_file", "root.crt"), ("ssl_crl_file", "root.crl"), ("ssl", "on")]);
    let port = start_on_tcp(&mut pair);
    let (home, user) = (pair.home().display(), &pair.primary.owner.name);
    let client = format!(
        "hostaddr=127.0.0.1 port={port} sslmode=verify-full sslrootcert={home}/data/root.crt \
         sslcert={home}/{user}.crt sslkey={home}/{user}.key"
    );
    assert!(gets_in(&pair, &client, "first"));
    (pair, client)
}

fn gets_in(pair: &Pair, client: &str, server: &str) -> bool {
    pair.read_through(&format!("{client} host={server}"), "SELECT 1").is_some()
}

pub fn a_revoked_certificate_is_refused() {
    let (pair, client) = with_certificates("cp");
    pair.shell(
        "ca='openssl ca -config ca.cnf -cert data/root.crt -keyfile ca.key'
         $ca -revoke $USER.crt; $ca -gencrl -out data/root.crl",
    );
    pair.primary.sql("SELECT pg_reload_conf()");
    wait_until("the client is refused", || !gets_in(&pair, &client, "first"));
    assert_eq!(pair.read("SELECT pg_is_in_recovery()").unwrap(), "t");
}

pub fn a_certificate_that_is_a_link_is_served_and_renewed() {
    let (pair, client) = with_certificates("ln -s");
    pair.shell("ln -sf $PWD/second.crt data/server.crt; cp second.key data/server.key");
    pair.primary.sql("SELECT pg_reload_conf()");
    wait_until("the new certificate is served", || gets_in(&pair, &client, "second"));
}

pub fn a_standby_that_may_not_stream_stops_rather_than_keep_old_passwords() {
    let mut pair = Pair::new();
    pair.serving();
    pair.shell("sed -i /replication/d data/pg_hba.conf");
    pair.primary.alter(&[]);
    pair.primary.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_replication");
    pair.wait_for_reason("does not let it stream");
    assert_eq!(pair.standby(), None);
}

pub fn a_name_that_makes_the_socket_too_long_is_refused_with_the_cause() {
    let mut pair = Pair::prepare(None, "");
    let name = "a".repeat(54);
    let clusters = json!({&name: {"engine": {"data_dir": pair.primary.data_dir}},
        "reads": {"engine": {"standby_of": name, "port": PORT}}});
    pair.site.write("policy.yaml", &json!({"version": 1, "clusters": clusters}).to_string());
    pair.site.start();
    pair.wait_for_reason("is too long");
    assert!(!pair.copy.exists());
}
