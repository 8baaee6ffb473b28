//! Who gets in.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use nix::sys::signal::Signal;
use numasteer_controllers::poolers::pgbouncer::PoolerSet;
use numasteer_linux::steering::process::Process;
use numasteer_testkit::{run, wait_until};

use crate::site::{PASSWORDS_OVER_TCP, Site};

const APP: &str = "CREATE ROLE app LOGIN PASSWORD 'right'";
const AS_APP: &str = "user=app password=right";

#[track_caller]
fn assert_same_answers(site: &Site, cases: &[(&str, bool)]) {
    for &(keywords, admitted) in cases {
        assert_eq!(site.admits(site.engine.port, keywords), admitted, "engine: {keywords}");
        assert_eq!(site.admits(site.pooler_port(), keywords), admitted, "pooler: {keywords}");
    }
}

#[test]
fn the_pooler_answers_each_client_as_the_engine_does() {
    let hba = r#"
        local all       all    peer
        host  all       banned 127.9.9.9/8  reject
        host  all       "all"  127.0.0.1/32 trust
        host  all       older  127.0.0.1/32 md5
        host  sameuser  narrow 127.0.0.1/32 scram-sha-256
        host  all       narrow all          reject
        host  all       all    127.0.0.1/32 scram-sha-256
    "#;
    let roles = r#"
        CREATE ROLE "all" LOGIN;
        CREATE ROLE dba LOGIN SUPERUSER PASSWORD 'right';
        CREATE ROLE banned LOGIN PASSWORD 'right';
        CREATE ROLE narrow LOGIN PASSWORD 'right';
        CREATE ROLE "odd ""name" LOGIN PASSWORD 'right';
        CREATE ROLE locked NOLOGIN PASSWORD 'right';
        CREATE ROLE limited LOGIN CONNECTION LIMIT 0 PASSWORD 'right';
        CREATE ROLE expired LOGIN PASSWORD 'right' VALID UNTIL '2001-01-01';
        SET password_encryption = md5;
        CREATE ROLE older LOGIN PASSWORD 'right';
        CREATE ROLE weak LOGIN PASSWORD 'right'"#;
    let databases = [
        "CREATE DATABASE narrow",
        "CREATE DATABASE \"caf\u{e9} = 1\"",
        "CREATE DATABASE private",
        "REVOKE ALL ON DATABASE private FROM PUBLIC",
    ];
    let mut site = Site::new(hba, &[&[APP, roles], &databases[..]].concat());
    site.start_poolers();
    assert_same_answers(
        &site,
        &[
            (AS_APP, true),
            ("user=app password=wrong", false),
            ("user=app", false),
            ("user=app password=right dbname='caf\u{e9} = 1'", true),
            ("user=app password=right dbname=private", false),
            ("user=app password=right dbname=template0", false),
            ("user=app password=right dbname=pgbouncer", false),
            ("user=app password=right host=SOCKET", false),
            ("user=pgbouncer dbname=pgbouncer", false),
            ("user=nobody_at_all password=right", false),
            ("user='odd \"name' password=right", true),
            ("user=all", true),
            ("user=dba password=right", true),
            ("user=banned password=right", false),
            ("user=locked password=right", false),
            ("user=limited password=right", false),
            ("user=expired password=right", false),
            ("user=older password=right", true),
            ("user=older password=wrong", false),
            ("user=weak password=right", false),
            ("user=narrow password=right dbname=narrow", true),
            ("user=narrow password=right", false),
            // The owner has no password, and only its own system user may use `peer`.
            ("host=SOCKET dbname=private", true),
            ("dbname=private password=md5", false),
            ("dbname=private", false),
        ],
    );
    assert!(site.login(site.pooler_port(), &site.engine.role, "").is_err());
    let secrets = fs::metadata(site.state_dir().join("poolers/users.txt")).unwrap();
    assert_eq!((secrets.uid(), secrets.mode() & 0o777), (site.engine.account.uid.as_raw(), 0o400));
}

#[test]
fn a_trusted_path_to_the_engine_lends_clients_nothing() {
    let hba = "local all all trust\nhost all all 127.0.0.1/32 scram-sha-256\n";
    let mut site = Site::new(hba, &[APP, "CREATE ROLE bare LOGIN"]);
    site.start_poolers();
    assert_same_answers(
        &site,
        &[(AS_APP, true), ("user=app password=wrong", false), ("user=bare", false), ("", false)],
    );
    assert!(site.login(site.pooler_port(), "bare", "").is_err());

    // A role that PgBouncer has once seen stays known to it, with an empty password.
    site.sql("ALTER ROLE app NOLOGIN");
    site.tend_until("NOLOGIN holds", |site| {
        site.login(site.pooler_port(), "app", "right").is_err()
    });
    assert!(site.login(site.pooler_port(), "app", "").is_err());
    assert!(!site.admits(site.pooler_port(), "user=app host=SOCKET"));
}

#[test]
fn changes_to_a_role_hold_although_its_server_connections_are_open() {
    let mut site = Site::new(PASSWORDS_OVER_TCP, &[APP]);
    site.start_poolers();
    for (change, password, admitted) in [
        ("SELECT", "right", true),
        ("ALTER ROLE app PASSWORD 'new'", "right", false),
        ("SELECT", "new", true),
        ("REVOKE CONNECT ON DATABASE postgres FROM PUBLIC", "new", false),
        ("GRANT CONNECT ON DATABASE postgres TO app", "new", true),
        ("ALTER ROLE app VALID UNTIL 'yesterday'", "new", false),
    ] {
        site.sql(change);
        let keywords = format!("user=app password={password}");
        site.tend_until(change, |site| site.admits(site.pooler_port(), &keywords) == admitted);
    }
}

fn issue_certificate(site: &Site, name: &str) {
    let mut openssl = site.engine.account.command("openssl");
    openssl.current_dir(site.data_dir()).args(["req", "-x509", "-nodes", "-subj"]);
    openssl.arg(format!("/CN={name}"));
    openssl.args(["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]);
    run(openssl.args(["-keyout", "server.key", "-out", "server.crt"]));
}

#[test]
fn a_renewed_certificate_is_served_once_the_server_has_loaded_it() {
    let mut site = Site::new(PASSWORDS_OVER_TCP, &[APP, "ALTER SYSTEM SET ssl = on"]);
    let serves = |port: u16, name: &str| {
        let mut openssl = Command::new("openssl");
        openssl.args(["s_client", "-starttls", "postgres", "-connect"]);
        let shown = openssl.arg(format!("127.0.0.1:{port}")).output().unwrap().stdout;
        String::from_utf8_lossy(&shown).contains(name)
    };
    issue_certificate(&site, "first.example");
    site.reload();
    let pids = site.start_poolers();

    issue_certificate(&site, "second.example");
    site.sql("CREATE ROLE later LOGIN PASSWORD 'right'");
    site.tend_until("the pooler has reloaded", |site| {
        site.admits(site.pooler_port(), "user=later password=right sslmode=require")
    });
    assert!(serves(site.engine.port, "first.example"));
    assert!(serves(site.pooler_port(), "first.example"));

    // One that starts meanwhile has only the files to go by.
    Process::find(pids[1]).unwrap().signal(Signal::SIGKILL).unwrap();
    site.tend_until("it is back", |site| site.statuses()[1].restarts == 1);

    site.reload();
    site.tend_until("it is renewed", |site| serves(site.pooler_port(), "second.example"));
}

#[test]
fn tls_is_demanded_where_the_engine_demands_it() {
    let mut site = Site::new(PASSWORDS_OVER_TCP, &[APP, "ALTER SYSTEM SET ssl = on"]);
    issue_certificate(&site, "localhost");
    site.sql("ALTER SYSTEM SET ssl_min_protocol_version = 'TLSv1.3'");
    site.write_hba("local all all peer\nhostssl all all 127.0.0.1/32 scram-sha-256\n");
    site.reload();
    site.start_poolers();
    assert_same_answers(
        &site,
        &[
            ("user=app password=right sslmode=require", true),
            ("user=app password=right sslmode=disable", false),
            ("user=app password=right sslmode=require ssl_max_protocol_version=TLSv1.2", false),
            // The engine listens on 127.0.0.1 alone.
            ("user=app password=right sslmode=require host=127.0.0.2", false),
        ],
    );
}

#[test]
fn groups_are_expanded_and_followed() {
    let hba = "local all all peer map=local
               host all +banned all reject
               host samerole all samehost trust
               host all +readers 127.0.0.0/8 scram-sha-256";
    let roles =
        "CREATE ROLE readers; CREATE ROLE banned; CREATE ROLE team NOINHERIT IN ROLE readers;
                 GRANT team TO app; CREATE ROLE dba LOGIN SUPERUSER PASSWORD 'right'";
    let mut site = Site::new(PASSWORDS_OVER_TCP, &[APP, roles, "CREATE DATABASE team"]);
    let map = format!("local {0} {0}\n", site.engine.role);
    fs::write(site.data_dir().join("pg_ident.conf"), map).unwrap();
    site.write_hba(hba);
    site.reload();
    site.start_poolers();
    assert_same_answers(
        &site,
        &[
            (AS_APP, true),
            ("user=app", false),
            ("user=app dbname=team", true),
            ("user=dba password=right", false),
            ("user=dba dbname=team", false),
            ("user=app host=SOCKET", false),
        ],
    );
    for (change, admitted) in [
        ("REVOKE readers FROM team", false),
        ("GRANT readers TO app", true),
        ("GRANT banned TO team", false),
        ("DROP ROLE banned", true),
        ("DROP ROLE app", false),
    ] {
        site.sql(change);
        site.tend_until(change, |site| {
            site.login(site.pooler_port(), "app", "right").is_ok() == admitted
        });
    }
}

#[test]
fn a_line_that_pgbouncer_cannot_enforce_shuts_out_only_whom_it_could_match() {
    let hba = format!("host all odd 127.0.0.1/32 ident\n{PASSWORDS_OVER_TCP}");
    let mut site = Site::new(&hba, &[APP, "CREATE ROLE odd LOGIN PASSWORD 'right'"]);
    let pids = site.start_poolers();
    assert!(site.admits(site.pooler_port(), AS_APP));
    assert!(site.login(site.pooler_port(), "odd", "right").is_err());
    assert_eq!(
        site.poolers.report().limitations,
        [
            "poolers refuse the clients who may meet `host all odd`: PgBouncer cannot enforce the method `ident`"
        ]
    );

    site.write_hba(&format!("host all app localhost reject\n{PASSWORDS_OVER_TCP}"));
    site.reload();
    site.tend_until("the new rules hold", |site| {
        site.login(site.pooler_port(), "app", "right").is_err()
    });
    assert!(site.admits(site.pooler_port(), "user=odd password=right"));
    assert_eq!(site.pids(), pids);
}

#[test]
fn a_list_in_a_file_counts_as_the_server_loaded_it() {
    let mut site = Site::new(PASSWORDS_OVER_TCP, &[APP, "CREATE ROLE odd LOGIN PASSWORD 'right'"]);
    let list = site.data_dir().join("banned");
    fs::write(&list, "somebody, # a note\n\"odd\"\n").unwrap();
    site.write_hba(&format!("host all @banned all reject\n{PASSWORDS_OVER_TCP}"));
    site.reload();
    std::thread::sleep(std::time::Duration::from_millis(50));
    fs::write(&list, "odd\n").unwrap();
    site.tend_until_reason("banned has changed since the server read it");
    assert_eq!(site.pids(), []);

    site.reload();
    site.start_poolers();
    fs::write(&list, "app\n").unwrap();
    site.poolers = PoolerSet::adopt(&site.state_dir());
    site.start_poolers();
    assert_same_answers(&site, &[(AS_APP, true), ("user=odd password=right", false)]);
}

#[test]
#[ignore = "needs NUMASTEER_TEST_PG18_BIN, which scripts/with-postgresql-versions sets"]
fn includes_and_regular_expressions_are_followed() {
    let bin_dir = std::env::var_os("NUMASTEER_TEST_PG18_BIN").unwrap();
    let roles = "CREATE ROLE tmp_1 LOGIN PASSWORD 'right'; CREATE ROLE guest LOGIN";
    let mut site = Site::of_version(Some(bin_dir.as_ref()), PASSWORDS_OVER_TCP, &[APP, roles]);
    fs::create_dir(site.data_dir().join("hba.d")).unwrap();
    for (name, text) in [
        ("hba.d/1.conf", r#"host all "/^tmp_\d{1,2}$" all reject"#),
        ("hba.d/2.conf", "include ../rest"),
        ("hba.d/0.conf.off", "host all all all trust"),
        ("rest", "host /^post guest all trust\nhost all all all scram-sha-256"),
    ] {
        fs::write(site.data_dir().join(name), text).unwrap();
    }
    site.write_hba("local all all peer\ninclude_if_exists absent\ninclude_dir hba.d\n");
    site.reload();
    site.start_poolers();
    assert_same_answers(
        &site,
        &[
            (AS_APP, true),
            ("user=app", false),
            ("user=tmp_1 password=right", false),
            ("user=guest", true),
            ("user=guest dbname=template1", false),
        ],
    );
}

#[test]
fn a_name_that_is_not_utf8_gets_in_and_keeps_no_revoked_password_alive() {
    let old = "CREATE DATABASE old ENCODING LATIN1 TEMPLATE template0";
    let mut site = Site::new("local all all trust\nhost all all all scram-sha-256\n", &[APP, old]);
    site.start_poolers();
    run(&mut site.psql(b"old", b"CREATE ROLE ren\xe9 LOGIN PASSWORD 'right'"));
    run(&mut site.psql(b"old", b"CREATE DATABASE caf\xe9"));
    site.sql("ALTER ROLE app PASSWORD 'new'");
    site.tend_until("the new password holds", |site| {
        site.login(site.pooler_port(), "app", "new").is_ok()
    });
    assert_same_answers(&site, &[(AS_APP, false)]);

    let place = format!("host=127.0.0.1 port={} password=right ", site.pooler_port());
    run(&mut site.psql(&[place.as_bytes(), b"user=ren\xe9 dbname=caf\xe9"].concat(), b"SELECT"));
    let twin = [place.as_bytes(), b"user=ren\xe8 dbname=old"].concat();
    assert!(!site.psql(&twin, b"SELECT").output().unwrap().status.success());
}

#[test]
fn the_rules_in_force_count_and_not_the_file() {
    let mut site = Site::new(PASSWORDS_OVER_TCP, &[APP]);
    let pids = site.start_poolers();
    let sync_through = |site: &mut Site, role: &str| {
        site.sql(&format!("CREATE ROLE {role} LOGIN PASSWORD 'right'"));
        let keywords = format!("user={role} password=right");
        site.tend_until(role, |site| site.admits(site.pooler_port(), &keywords));
        assert_same_answers(site, &[(AS_APP, true), ("user=app", false)]);
    };
    site.write_hba("local all all peer\nhost all all all trust\n");
    sync_through(&mut site, "before_the_reload");
    site.write_hba("local all all peer\nhost all all all trust\nnonsense\n");
    site.reload();
    sync_through(&mut site, "after_a_failed_reload");

    // Edited again before we saw what the reload read: there is no telling, so nobody new.
    let mut client = site.login(site.pooler_port(), "app", "right").unwrap();
    site.write_hba(PASSWORDS_OVER_TCP);
    site.reload();
    std::thread::sleep(std::time::Duration::from_millis(50));
    site.write_hba("local all all peer\nhost all all all trust\n");
    site.tend_until_reason("reload the server");
    wait_until("the door is shut", || !site.admits(site.pooler_port(), AS_APP));
    client.simple_query("SELECT 1").unwrap();
    assert_eq!(site.pids(), pids);
}

#[test]
fn a_line_that_the_server_only_warns_of_does_not_hide_a_new_reject() {
    let mut site = Site::new("local all all trust\nhost all all all scram-sha-256\n", &[APP]);
    site.start_poolers();
    assert!(site.admits(site.pooler_port(), AS_APP));
    site.write_hba("local all all trust\nhostssl all all all md5\nhost all app all reject\n");
    site.reload();
    site.tend_until("it is rejected", |site| {
        site.login(site.pooler_port(), "app", "right").is_err()
    });
    assert_same_answers(&site, &[(AS_APP, false), ("user=app host=SOCKET", true)]);
}
