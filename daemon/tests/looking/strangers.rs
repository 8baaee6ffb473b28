//! Root lends nothing to an ordinary user's server. An enclosure hides the machine's own servers.

use std::process::Command;

use numasteer_postgres::account::Account;
use numasteer_testkit::{Cluster, Enclosure, Place, Site, run, wait_until};
use serde_json::{Value, json};

use crate::classes::{Session, assert_nice, await_nice};
use crate::clusters::start;

/// `nobody` is no system account: its number lies above those of ordinary users.
fn start_stranger(site: &Site, enclosure: &Enclosure, shared_buffers: &str) -> Cluster {
    let mut cluster = Cluster::create(site, "theirs", Place::Host, None, &["--username=nobody"]);
    cluster.configure(&format!("shared_buffers = {shared_buffers}"));
    cluster.owner = Account::named("nobody").unwrap();
    run(Command::new("chown").args(["-R", "nobody"]).arg(site.path("theirs")));
    cluster.start_through(enclosure.enter());
    cluster
}

pub fn no_priority_is_gained_until_root_names_the_server() {
    let policy = "version: 1\nclusters: all\nclasses: [{name: up, application: up, weight: 1000},
                  {name: down, application: down, weight: 1}]";
    let (mut site, enclosure) = (Site::new(policy), Enclosure::start());
    let vouched = start(&site, &enclosure, [Place::Host, Place::Container]);
    let stranger = start_stranger(&site, &enclosure, "16MB");
    let [up, down] = ["up", "down"].map(|it| Session::open(&stranger, it));
    let others = vouched.each_ref().map(|cluster| Session::open(cluster, "up"));
    site.start_with(enclosure.around(&site.daemon_command()));
    others.iter().for_each(|session| await_nice(session.pid, -10));
    await_nice(down.pid, 19);
    assert_nice(up.pid, 0);

    let is_it = |it: &&Value| it["engine"]["data_dir"] == json!(stranger.data_dir);
    let status = site.status();
    let name = status["clusters"].as_array().unwrap().iter().find(is_it).unwrap()["name"].as_str();
    let ctl = |words: &[&str]| site.ctl(&[words, &["--cluster", name.unwrap()]].concat());
    wait_until("status says why", || ctl(&["status", "--json"]).contains("ordinary user's server"));
    ctl(&["set", "placement.strategy", "off"]);
    assert_nice(up.pid, 0);
    ctl(&["set", "engine.data_dir", stranger.data_dir.to_str().unwrap()]);
    await_nice(up.pid, -10);
}

pub fn no_huge_pages_are_planned_and_no_attachment_is_taken() {
    let (mut site, enclosure) = (Site::new("version: 1\nclusters: all"), Enclosure::start());
    let [vouched] = start(&site, &enclosure, [Place::Host]);
    let planned = |site: &Site| {
        ["clusters: all", "engine: {mode: attach}"].map(|which| {
            site.write("pool.yaml", &format!("version: 1\n{which}\nhost: {{hugepages: auto}}"));
            let plan = run(&mut enclosure.around(site.ctl_command().args([
                "plan",
                "pool.yaml",
                "--json",
            ])));
            serde_json::from_str::<Value>(&plan).unwrap()["hugepages"]["total_bytes"].as_u64()
        })
    };
    let alone = planned(&site);
    assert!(alone.iter().all(Option::is_some));
    let mut stranger = start_stranger(&site, &enclosure, "1GB");
    site.start_with(enclosure.around(&site.daemon_command()));
    site.wait_for("both are known", |status| status["clusters"][1]["segment"].is_object());
    assert_eq!(planned(&site), alone);

    site.write("policy.yaml", "version: 1\nengine: {mode: attach}");
    site.wait_for("it attaches to the right one", |status| {
        status["clusters"][0]["name"] == "default"
            && status["engine"]["data_dir"] == json!(vouched.data_dir)
    });
    stranger.stop();
    assert_eq!(planned(&site), alone);
}
