//! `record` with no daemon, and `replay`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use numasteer_testkit::{Enclosure, PLAIN, Place, Site, assert_fails, run, wait_until};
use serde_json::Value;

use crate::clusters::start;

pub fn a_recording_replays_for_anyone_and_can_leave_names_out() {
    let (site, enclosure) = (Site::new(PLAIN), Enclosure::start());
    let record =
        |options: &[&str]| enclosure.around(site.ctl_command().arg("record").args(options));
    assert_fails(&record(&["--duration=1", "-o", "none"]).output().unwrap(), 1, "no cluster ran");
    let [cluster] = start(&site, &enclosure, [Place::Host]);
    cluster.sql("CREATE DATABASE private_db");
    cluster.sql("CREATE TABLE t AS SELECT 'private row'");
    let mut psql = cluster.program("psql");
    psql.arg("-h").arg(site.path("server0")).args(["-Xc", "SELECT pg_sleep(600)", "private_db"]);
    let mut client =
        psql.env("PGAPPNAME", "private_app").stderr(std::process::Stdio::null()).spawn().unwrap();

    let recorded = |file: &str, options: &[&str]| {
        let mut text = String::new();
        wait_until("the client is in a recording", || {
            let _ = fs::remove_file(site.path(file));
            run(record(&["--duration=6s", "-o", file]).args(options));
            text = run(Command::new("zcat").arg(site.path(file)));
            text.contains(r#""application":""#)
        });
        text
    };
    let (named, nameless) = (recorded("named", &[]), recorded("nameless", &["--no-names"]));
    client.kill().and_then(|()| client.wait()).unwrap();
    assert!(named.contains("private_app") && !named.contains("private row"));
    assert!(!nameless.contains("private") && !nameless.contains("postgres"), "{nameless}");
    assert_fails(&record(&["-o", "named"]).output().unwrap(), 2, "exists already");
    assert!(!site.path("none").exists() && !site.path("state").exists());

    assert_eq!(fs::metadata(site.path("named")).unwrap().permissions().mode() & 0o077, 0);
    fs::set_permissions(site.path("named"), PermissionsExt::from_mode(0o644)).unwrap();
    fs::copy(site.ctl_command().get_program(), site.path("ctl")).unwrap();
    site.write("rules.yaml", "pools: {rules: [{application: private_app, node: 0}]}");
    let mut replay = cluster.owner.command(site.path("ctl"));
    let replayed = run(replay
        .args(["replay", "--json"])
        .args(["named", "rules.yaml"].map(|it| site.path(it))));
    let replayed: Value = serde_json::from_str(&replayed).unwrap();
    assert_eq!(replayed["decisions"][0]["action"], "assign application private_app to node 0");
}
