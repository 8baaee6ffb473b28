//! Several clusters under one daemon. An enclosure hides the machine's own.

use std::collections::BTreeMap;

use nix::sys::signal::Signal;
use numasteer_testkit::{Cluster, Enclosure, Place, Site, assert_fails, run, send};
use serde_json::{Value, json};

const ALL: &str = "version: 1\nclusters: all\n";

/// Each is named after its directory, `data`, and so all but the first get their port too.
pub fn start<const N: usize>(
    site: &Site,
    enclosure: &Enclosure,
    places: [Place; N],
) -> [Cluster; N] {
    std::array::from_fn(|at| {
        let mut cluster = Cluster::create(site, &format!("server{at}"), places[at], None, &[]);
        cluster.start_through(enclosure.enter());
        cluster
    })
}

fn each(status: &Value, pointer: &str) -> Value {
    let entry =
        |it: &Value| (it["name"].as_str().unwrap().to_owned(), it.pointer(pointer).cloned());
    json!(status["clusters"].as_array().unwrap().iter().map(entry).collect::<BTreeMap<_, _>>())
}

fn wait_for_states(site: &Site, states: Value) -> Value {
    site.wait_for(&states.to_string(), |status| each(status, "/engine/state") == states)
}

pub fn they_come_and_go_and_a_frozen_one_delays_no_other() {
    let (mut site, enclosure) = (Site::new(ALL), Enclosure::start());
    site.start_with(enclosure.around(&site.daemon_command()));
    assert_eq!(site.status()["clusters"], json!([]));
    assert!(site.ctl(&["status"]).contains("No cluster is running"));
    assert_fails(&site.try_ctl(&["engine", "stop"]), 2, "no cluster is running");

    let [frozen, mut contained] = start(&site, &enclosure, [Place::Host, Place::Container]);
    let status = wait_for_states(&site, json!({"data": "running", "data-5432": "running"}));
    assert_eq!(status["engine"], status["clusters"][0]["engine"]);
    assert_eq!(each(&status, "/engine/data_dir")["data-5432"], json!(contained.data_dir));

    send(frozen.pid().0.into(), Signal::SIGSTOP);
    contained.stop();
    wait_for_states(&site, json!({"data": "running", "data-5432": "stopped"}));
    contained.start_through(enclosure.enter());
    let status =
        site.wait_for("its new segment", |it| each(it, "/segment")["data-5432"].is_object());
    send(frozen.pid().0.into(), Signal::SIGCONT);
    assert_eq!(each(&status, "/limitations")["data-5432"], json!([]));
}

pub fn commands_are_about_the_one_that_is_named() {
    let (mut site, enclosure) = (Site::new(ALL), Enclosure::start());
    let _clusters = start(&site, &enclosure, [Place::Host, Place::Namespace]);
    site.start_with(enclosure.around(&site.daemon_command()));
    wait_for_states(&site, json!({"data": "running", "data-5432": "running"}));
    let pin = ["pin", "--database", "postgres", "--node", "0"];
    for command in [&pin[..], &["engine", "stop"], &["waits"]] {
        assert_fails(&site.try_ctl(command), 2, "--cluster: data, data-5432");
    }
    assert_fails(&site.try_ctl(&["status", "--cluster", "dta"]), 2, "did you mean `data`");
    assert_fails(&site.try_ctl(&["rollback", "--cluster", "data"]), 2, "leave out --cluster");

    for command in [&pin[..], &["pause"], &["set", "placement.strategy", "off"]] {
        site.ctl(&[command, &["--cluster", "data-5432"]].concat());
    }
    let noted = site.ctl(&["set", "placement.strategy", "interleave"]);
    assert!(noted.contains("data-5432 keeps its own value"), "{noted}");
    enclosure.kill("TERM", &site.status()["daemon_pid"]);
    // nsenter ends when the daemon does.
    site.stop(Signal::SIGCONT);
    site.start_with(enclosure.around(&site.daemon_command()));
    let status = wait_for_states(&site, json!({"data": "running", "data-5432": "running"}));
    assert_eq!(status["clusters"][0]["name"], "data", "an adjustment changed which is first");
    assert_eq!(each(&status, "/paused"), json!({"data": false, "data-5432": true}));
    assert_eq!(
        each(&status, "/placement/strategy"),
        json!({"data": "interleave", "data-5432": "off"})
    );
    assert_eq!(each(&status, "/pins/0/database"), json!({"data": null, "data-5432": "postgres"}));
    let one = site.json(&["status", "--cluster", "data-5432"]);
    assert_eq!((&one["paused"], one["clusters"].as_array().unwrap().len()), (&json!(true), 1));

    site.ctl(&["resume"]);
    site.ctl(&["reset", "--cluster", "data-5432"]);
    let status = site.status();
    assert_eq!(status["overrides"], json!({"placement.strategy": "interleave"}));
    assert_eq!(each(&status, "/paused"), json!({"data": false, "data-5432": false}));
    assert_eq!(each(&status, "/pins"), json!({"data": [], "data-5432": []}));
}

pub fn huge_pages_are_planned_for_all_even_before_they_start() {
    let (mut site, enclosure) =
        (Site::new(&format!("{ALL}host: {{hugepages: auto}}")), Enclosure::start());
    let mut clusters = start(&site, &enclosure, [Place::Host, Place::Host]);
    let pages =
        |it: &Cluster| it.sql("SHOW shared_memory_size_in_huge_pages").parse::<u64>().unwrap();
    let needed = clusters.iter().map(pages).sum::<u64>() << 21;
    let assert_planned = |site: &Site| {
        let plan =
            run(&mut enclosure.around(site.ctl_command().args(["plan", "policy.yaml", "--json"])));
        let planned =
            serde_json::from_str::<Value>(&plan).unwrap()["hugepages"]["total_bytes"].as_u64();
        assert!(
            (needed..needed * 21 / 20).contains(&planned.unwrap()),
            "{needed} are needed: {plan}"
        );
    };
    assert_planned(&site);
    site.start_with(enclosure.around(&site.daemon_command()));
    wait_for_states(&site, json!({"data": "running", "data-5432": "running"}));
    clusters.iter_mut().for_each(Cluster::stop);
    assert_planned(&site);
}
