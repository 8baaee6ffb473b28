//! Launching, sizing and the segment map on each version of PostgreSQL. One is skipped unless
//! `NUMASTEER_TEST_PGnn_BIN` names its programs.

use std::path::PathBuf;

use libtest_mimic::{Arguments, Trial};
use numasteer_controllers::host::needs::engine_needs;
use numasteer_linux::steering::maps::Segment;
use numasteer_model::policy::{ClusterPolicy, EngineMode, HugePages, HugePool};
use numasteer_postgres::launch::{self, Launch};

use numasteer_testkit::launched::{Launched, check_segment_map};

fn check_sizing(bin_dir: Option<PathBuf>, major: Option<u32>) {
    let server = Launched::launch(bin_dir, &[("max_connections", "400"), ("wal_buffers", "24MB")]);
    let launch = Launch::plan(&server.policy, server.state.path()).unwrap();
    assert_eq!(Some(launch.installation.major), major);
    assert!(launch::is_ours(&server.postmaster));

    let mut attaching = ClusterPolicy::default();
    attaching.host.hugepages = Some(HugePages::Pool(HugePool::default()));
    attaching.engine.mode = EngineMode::Attach;
    attaching.engine.data_dir = Some(launch.data_dir.clone());
    let attached = engine_needs(&attaching, server.state.path()).unwrap();
    let real = Segment::find(server.postmaster.pid).unwrap().size();
    for size in [launch.segment_size().unwrap(), attached.segment_bytes.unwrap()] {
        assert!((real.0..real.0 + (4 << 20)).contains(&size.0), "{size} for a segment of {real}");
    }
}

fn main() {
    type Check = fn(Option<PathBuf>, Option<u32>);
    let checks: [(&str, Check); 2] = [
        ("the_segment_map_agrees_with_pg_buffercache", check_segment_map),
        ("the_segment_is_sized_before_a_launch_and_when_attached", check_sizing),
    ];
    let trials = (15..=18).flat_map(|major| {
        checks.map(|(name, check)| {
            let bin_dir = std::env::var_os(format!("NUMASTEER_TEST_PG{major}_BIN"));
            let is_absent = bin_dir.is_none();
            let trial = Trial::test(format!("on_{major}::{name}"), move || {
                check(bin_dir.map(Into::into), Some(major));
                Ok(())
            });
            trial.with_ignored_flag(is_absent)
        })
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit();
}
