//! Upgrades drop no client.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::process::Command;

use nix::sys::signal::Signal;
use numasteer_testkit::{program, run, wait_until};

use crate::pooled::{AS_A, AS_B, POOLER, Pooled};

/// As the last release without a keeper wrote them, with this test's values left to fill in.
const OLD_SETTINGS: &str = include_str!("../fixtures/pooler-v0/node0.ini");
const OLD_RULES: &str = include_str!("../fixtures/pooler-v0/hba.conf");

#[test]
fn a_pooler_from_before_there_was_a_keeper_is_adopted_with_its_clients() {
    let mut pooled = Pooled::new("");
    let (dir, owner) = (pooled.site.path("state/poolers"), pooled.cluster.owner.clone());
    fs::create_dir_all(&dir).unwrap();
    let loaded_at = "SELECT (extract(epoch FROM pg_conf_load_time()) * 1000000)::int8";
    let loaded_at = pooled.cluster.sql(loaded_at);
    let fill = |text: &str| {
        text.replace("@SITE@/", pooled.site.path("").to_str().unwrap())
            .replace("@UID@", &owner.uid.to_string())
            .replace("@OWNER@", &owner.name)
            .replace("@CHECKED@", &(loaded_at.parse::<f64>().unwrap() / 1e6 + 0.001).to_string())
    };
    let users = r#"SELECT format('"%s" "%s"', rolname, rolpassword) FROM pg_authid
                    WHERE rolpassword IS NOT NULL"#;
    for (name, text) in [("hba.conf", fill(OLD_RULES)), ("users.txt", pooled.cluster.sql(users))] {
        fs::write(dir.join(name), text + "\n").unwrap();
        fs::set_permissions(dir.join(name), Permissions::from_mode(0o400)).unwrap();
        chown(dir.join(name), Some(owner.uid.as_raw()), None).unwrap();
    }
    fs::write(dir.join("node0.ini"), fill(OLD_SETTINGS)).unwrap();
    let rules = pooled.cluster.data_dir.join("pg_hba.conf");
    fs::copy(&rules, dir.join(format!("loaded-at-{loaded_at}.conf"))).unwrap();
    // Only that copy says what the server goes by.
    fs::write(&rules, "local all all reject\n").unwrap();
    let mut pgbouncer = owner.command("sh");
    pgbouncer
        .args(["-c", r#"PATH=$PATH:/usr/sbin exec pgbouncer "$0""#])
        .arg(dir.join("node0.ini"));
    let mut old = pgbouncer.stderr(File::create(dir.join("node0.log")).unwrap()).spawn().unwrap();
    wait_until("the old pooler serves", || pooled.lets_in(AS_A));

    let mut client = pooled.connect(POOLER, AS_B);
    let backend = client.ask("BEGIN; SELECT pg_backend_pid()");
    let tenant =
        |pooled: &Pooled| pooled.ask(POOLER, AS_A, "SELECT current_setting('app.tenant', true)");
    pooled.ask(POOLER, AS_A, "SET app.tenant = 'a'").unwrap();
    assert_eq!(tenant(&pooled).unwrap(), "a");

    assert_eq!(pooled.start().pid.0, old.id());
    assert_eq!(client.ask("SELECT pg_backend_pid(); COMMIT"), backend);
    assert_eq!(client.ask("SELECT 1"), "1");
    wait_until("what its clients left is gone", || tenant(&pooled).unwrap().is_empty());

    pooled.stop_daemon(Signal::SIGKILL);
    pooled.keeper().signal(Signal::SIGKILL).unwrap();
    wait_until("it has ended with its new keeper", || old.try_wait().unwrap().is_some());
}

#[test]
fn a_new_build_takes_over_from_the_keeper_whose_program_it_replaced() {
    let mut pooled = Pooled::new("");
    let installed = pooled.site.path("numasteerd");
    let install = || run(Command::new("install").arg(program("numasteerd")).arg(&installed));
    let start = |pooled: &mut Pooled| {
        let mut daemon = Command::new(&installed);
        daemon.current_dir(pooled.site.path("")).args(pooled.site.daemon_command().get_args());
        pooled.site.start_with(daemon);
    };
    install();
    start(&mut pooled);
    let (pooler, old) = (pooled.pooler(), pooled.keeper());
    let mut client = pooled.connect(POOLER, AS_B);
    assert_eq!(client.ask("BEGIN; SELECT 1"), "1");

    pooled.stop_daemon(Signal::SIGTERM);
    install();
    pooled.put_first_in_hba("local all a reject");
    pooled.wait_until_refused(AS_A);

    start(&mut pooled);
    wait_until("the old keeper has ended", || {
        assert!(pooled.lets_in(AS_B));
        !old.is_alive()
    });
    pooled.put_first_in_hba("");
    wait_until("the new one keeps the rules", || pooled.lets_in(AS_A));
    assert_eq!((pooled.pooler(), client.ask("SELECT 2; COMMIT")), (pooler, "2".into()));
}
