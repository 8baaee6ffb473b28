use std::path::Path;

use nix::sys::signal::Signal;
use numasteer_model::policy::EnginePolicy;
use numasteer_postgres::account::Account;
use numasteer_postgres::discover::Postmaster;
use numasteer_postgres::install::Installation;
use numasteer_testkit::{PLAIN, Site, assert_fails, complaint, send};
use serde_json::json;

fn running_pid(site: &Site, unlike: u64) -> u64 {
    let status = site.wait_for("the engine runs", |status| {
        status["engine"]["state"] == "running" && status["engine"]["pid"] != unlike
    });
    status["engine"]["pid"].as_u64().unwrap()
}

fn show(data_dir: &Path, setting: &str) -> String {
    let server = Postmaster::of(data_dir).unwrap().unwrap();
    let mut session = server.endpoint().connect("postgres").unwrap();
    session.query_one("SELECT current_setting($1)", &[&setting]).unwrap().get(0)
}

#[test]
fn a_launched_engine_is_adopted_adjusted_and_revived() {
    let policy = "version: 1\nengine: {mode: launch, settings: {shared_buffers: 16MB}}\n";
    let mut site = Site::running(policy);
    let data_dir = site.path("state/cluster");
    let first = running_pid(&site, 0);
    assert!(site.stop(Signal::SIGTERM).success());
    assert_eq!(show(&data_dir, "shared_buffers"), "16MB");
    site.start();
    assert_eq!(running_pid(&site, 0), first);

    site.ctl(&["set", "engine.settings.wal_level", "plenty"]);
    assert_fails(&site.try_ctl(&["engine", "restart"]), 1, "nothing was stopped");
    site.ctl(&["reset"]);
    assert_eq!(running_pid(&site, 0), first);

    let reply = site.ctl(&["set", "engine.settings.shared_buffers", "24MB"]);
    assert!(reply.contains("engine restart`: engine.settings.shared_buffers"), "{reply}");
    assert_eq!(show(&data_dir, "shared_buffers"), "16MB");
    assert_eq!(site.json(&["engine", "restart"])["pending_restart"], json!([]));
    assert_eq!(show(&data_dir, "shared_buffers"), "24MB");

    let second = running_pid(&site, first);
    send(second, Signal::SIGQUIT);
    running_pid(&site, second);
    assert_eq!(site.status()["engine"]["restarts"], 1);

    site.ctl(&["engine", "stop"]);
    assert_eq!(site.status()["engine"]["state"], "stopped");
    assert_eq!(Postmaster::of(&data_dir).unwrap(), None);
    site.ctl(&["engine", "start"]);
    assert_eq!(site.status()["engine"]["state"], "running");
}

#[test]
fn an_attached_cluster_stays_its_managers() {
    let mut site = Site::new(PLAIN);
    let owner = Account::for_engine(&EnginePolicy::default()).unwrap();
    let (home, data_dir) = (site.path("theirs"), site.path("theirs/data"));
    owner.create_dir(&home, 0o700).unwrap();
    let program = Installation::find(None, None).unwrap().program("pg_ctl");
    let pg_ctl = |arguments: &[&str]| {
        let mut command = owner.command(&program);
        command.arg("-D").arg(&data_dir).arg("-l").arg(home.join("log"));
        let output = command.args(arguments).output().unwrap();
        assert!(output.status.success(), "{}", complaint(&output));
    };
    pg_ctl(&["init", "-o", "--no-sync --auth=peer"]);
    let options = format!("-c listen_addresses= -c fsync=off -k {}", home.display());
    let policy = json!({"version": 1, "engine": {"mode": "attach", "data_dir": data_dir}});
    site.write("policy.yaml", &policy.to_string());
    site.start();

    pg_ctl(&["start", "-o", &options]);
    let first = running_pid(&site, 0);
    for action in ["stop", "restart"] {
        assert_fails(&site.try_ctl(&["engine", action]), 1, "attach");
    }
    assert_eq!(running_pid(&site, 0), first);
    pg_ctl(&["restart"]);
    let second = running_pid(&site, first);

    // A server that accepts connections and never answers must not hold up a change, or a stop.
    send(second, Signal::SIGSTOP);
    site.ctl(&["set", "placement.strategy", "interleave"]);
    site.wait_for_strategy("interleave");
    assert!(site.stop(Signal::SIGTERM).success());
    send(second, Signal::SIGCONT);
    assert_eq!(show(&data_dir, "fsync"), "off");
}
