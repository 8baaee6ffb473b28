//! `hugepages: auto` against the segment that the server then really makes.

use numasteer_linux::steering::maps::Segment;
use numasteer_model::Bytes;
use numasteer_testkit::{Cluster, PLAIN, Place, Site, complaint, programs_of};
use serde_json::Value;

/// Plans for this machine, whose pool is only read. It may be too small to go ahead.
fn plan(site: &Site, cluster: &Cluster, mode: &str) -> Value {
    site.write("policy.yaml", &cluster.policy(mode).to_string());
    let output = site.try_ctl(&["plan", "policy.yaml", "--json"]);
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{}", complaint(&output)))
}

#[track_caller]
fn assert_fits(plan: &Value, cluster: &Cluster, slack: Bytes) {
    let pool = &plan["hugepages"];
    let planned = Bytes(pool["total_bytes"].as_u64().unwrap_or_else(|| panic!("{plan}")));
    let made = Segment::find(cluster.pid()).unwrap().size();
    assert!(made <= planned, "{planned} for a segment of {made}");
    // A pool that the machine has already is kept; otherwise each node rounds its share up.
    let is_new = |row: &Value| row["current"] == "0";
    if plan["changes"].as_array().unwrap().iter().any(is_new) {
        let rounding = Bytes::mib(2 * pool["pages"].as_object().unwrap().len() as u64);
        assert!(planned <= made + rounding + slack, "{planned} for a segment of {made}");
    }
}

fn restart(cluster: &mut Cluster) {
    cluster.stop();
    cluster.start();
}

pub fn pending_changes_are_provided_for(place: Place) {
    let site = Site::new(PLAIN);
    let mut cluster = Cluster::running(&site, place);
    // A container's programs are not run, so its growth is estimated.
    let slack = Bytes::mib(if place == Place::Container { 64 } else { 0 });
    let changes: [&[_]; 2] = [
        &[("shared_buffers", "2GB")],
        &[
            ("max_connections", "600"),
            ("max_locks_per_transaction", "200"),
            ("wal_buffers", "64MB"),
        ],
    ];
    for change in changes {
        cluster.alter(change);
        let planned = plan(&site, &cluster, "attach");
        restart(&mut cluster);
        assert_fits(&planned, &cluster, slack);
    }
    cluster.alter(&[("shared_buffers", "16MB")]);
    assert_fits(&plan(&site, &cluster, "attach"), &cluster, slack);
}

pub fn a_server_that_takes_no_huge_pages_gets_none(place: Place) {
    let site = Site::new(PLAIN);
    let cluster = Cluster::running(&site, place);
    for (name, value) in [("shared_memory_type", "sysv"), ("huge_pages", "off")] {
        cluster.alter(&[(name, value)]);
        let plan = plan(&site, &cluster, "attach");
        assert!(plan["hugepages"].is_null(), "{plan}");
        let note = plan["unsupported"][0]["note"].as_str().unwrap();
        assert!(note.contains(&format!("{name} = {value}")), "{note}");
    }
}

pub fn the_servers_page_size_is_used(place: Place) {
    let site = Site::new(PLAIN);
    let cluster = Cluster::running(&site, place);
    cluster.alter(&[("huge_page_size", "1GB")]);
    assert_eq!(plan(&site, &cluster, "attach")["hugepages"]["page_size_bytes"], 1 << 30);
}

pub fn large_wal_segments_are_counted() {
    let site = Site::new(PLAIN);
    let mut cluster = Cluster::create(&site, "theirs", Place::Host, None, &["--wal-segsize=64"]);
    cluster.start();
    cluster.alter(&[("shared_buffers", "2GB")]);
    let plans = ["attach", "launch"].map(|mode| plan(&site, &cluster, mode));
    restart(&mut cluster);
    assert_eq!(cluster.sql("SHOW wal_buffers"), "64MB");
    plans.iter().for_each(|plan| assert_fits(plan, &cluster, Bytes::ZERO));
}

pub fn other_versions_are_sized_running_and_stopped(major: u32) {
    let site = Site::new(PLAIN);
    let mut cluster = Cluster::create(&site, "theirs", Place::Host, programs_of(major), &[]);
    cluster.configure("shared_preload_libraries = pg_stat_statements");
    cluster.start();
    cluster.alter(&[("shared_buffers", "1GB"), ("pg_stat_statements.max", "100000")]);
    let running = plan(&site, &cluster, "attach");
    cluster.stop();
    let stopped = plan(&site, &cluster, "attach");
    cluster.start();
    [running, stopped].iter().for_each(|plan| assert_fits(plan, &cluster, Bytes::ZERO));
}
