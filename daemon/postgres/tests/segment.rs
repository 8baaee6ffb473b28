//! Launching real servers, and reading their segments.

use nix::unistd::Uid;
use numasteer_linux::steering::load;
use numasteer_linux::steering::maps::Segment;
use numasteer_linux::steering::sampler::{RegisterSampler, Sampler};
use numasteer_model::policy::ClusterPolicy;
use numasteer_postgres::discover::{Phase, Postmaster};
use numasteer_postgres::launch::{self, Launch};
use numasteer_postgres::prewarm;
use numasteer_testkit::launched::{Launched, check_segment_map, table};
use numasteer_testkit::wait_for;

#[test]
fn the_segment_map_agrees_with_pg_buffercache() {
    check_segment_map(None, None);
}

#[test]
fn samples_land_on_the_table_being_scanned_or_the_permission_is_named() {
    let mut sampler = match RegisterSampler::open(&load::online_cpus().unwrap()) {
        Ok(sampler) => sampler,
        Err(why) => {
            return assert!(
                why.to_string().contains("needs root") && !Uid::effective().is_root(),
                "{why}"
            );
        }
    };
    let server = Launched::launch(None, &[]);
    server.add_tenant("shop", 4);
    let (mut client, (segment, map)) = (server.session("shop"), server.map());
    let (ours, mut indexes) = (table(&mut client), Vec::new());
    client.batch_execute("SELECT count(*) FROM t").unwrap();
    sampler.drain(&segment, &|_| false);
    wait_for("samples", || {
        client
            .batch_execute("SELECT (SELECT sum(n + g) FROM t) FROM generate_series(1, 50) g")
            .unwrap();
        indexes.extend(
            sampler
                .drain(&segment, &|_| false)
                .iter()
                .filter_map(|sample| map.buffer_at(sample.offset)),
        );
        (indexes.len() >= 100).then_some(())
    });
    let held = map.read(&segment, &indexes).unwrap();
    let on_the_table = held.iter().flatten().filter(|buffer| buffer.relation == ours).count();
    assert!(on_the_table >= indexes.len() * 9 / 10, "{on_the_table} of {}", indexes.len());
}

#[test]
fn prewarming_keeps_tenants_apart_stops_when_full_and_installs_nothing() {
    let mut server = Launched::launch(None, &[]);
    ["first", "second"].iter().for_each(|name| server.add_tenant(name, 16));
    server.stop();
    let launch = Launch::plan(&server.policy, server.state.path()).unwrap();
    launch.start().unwrap();
    server.postmaster = wait_for("the restart", || {
        Postmaster::of(&launch.data_dir).unwrap().filter(|server| server.phase == Phase::Ready)
    });

    let databases = ["first", "absent", "second"].map(String::from);
    let problems = prewarm::load(&server.postmaster.endpoint(), &databases, &|| true);
    assert!(
        problems[0].contains("\"absent\" does not exist")
            && problems[1].contains("buffers are full"),
        "{problems:?}"
    );
    let (segment, map) = server.map();
    let held = map.read(&segment, &(0..map.buffers()).collect::<Vec<_>>()).unwrap();
    let [first, second] = ["first", "second"].map(|name| {
        let mut client = server.session(name);
        assert_eq!(
            client.query("SELECT FROM pg_proc WHERE proname = 'prewarm'", &[]).unwrap().len(),
            0
        );
        let ours = table(&mut client);
        (0..held.len())
            .filter(|&at| held[at].is_some_and(|buffer| buffer.relation == ours))
            .collect::<Vec<_>>()
    });
    assert!(
        first.len() > 2000 && second.len() > 500,
        "{} and {} buffers",
        first.len(),
        second.len()
    );
    assert!(first.last() < second.first());
}

#[test]
fn settings_arrive_as_text_and_changes_to_them_wait_for_a_restart() {
    let prefix = "%m $HOME 'a' \"b\"; -c fsync=on";
    let server = Launched::launch(None, &[("log_line_prefix", prefix)]);
    let shown = |name: &str| -> String {
        server.session("postgres").query_one("SELECT current_setting($1)", &[&name]).unwrap().get(0)
    };
    assert_eq!(
        [shown("log_line_prefix"), shown("fsync"), shown("listen_addresses")],
        [prefix, "off", ""]
    );
    assert!(launch::is_ours(&server.postmaster) && !server.postmaster.owner.uid.is_root());

    let mut policy = server.policy.clone();
    let plan = |policy: &ClusterPolicy| Launch::plan(policy, server.state.path()).unwrap();
    assert!(plan(&policy).pending_restart(&server.postmaster).is_empty());
    let (now, size) = (
        Segment::find(server.postmaster.pid).unwrap().size(),
        plan(&policy).segment_size().unwrap(),
    );
    assert!((now.0..now.0 + (2 << 20)).contains(&size.0), "{size} for a segment of {now}");
    policy.engine.settings.insert("shared_buffers".into(), "1GB".into());
    assert_eq!(
        plan(&policy).pending_restart(&server.postmaster),
        ["engine.settings.shared_buffers"]
    );
    assert!(plan(&policy).segment_size().unwrap().0 > 1 << 30);

    server.stop();
    assert!(launch::was_shut_down(&server.postmaster));
}
