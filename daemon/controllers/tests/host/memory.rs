//! The huge page pool, and the checks before it grows.

use std::time::Duration;

use numasteer_linux::tuning::hugetlb_limit;
use numasteer_model::Bytes;
use numasteer_model::host::memory::{AfterRest, Pace};
use numasteer_model::host::report::Effect;
use numasteer_model::status::SegmentStatus;

use crate::fake::{Fake, SWAPPINESS, assert_says, pool_file};

const AUTO: &str = "host: {hugepages: auto}";

fn needing(segment: Bytes) -> Fake {
    let mut fake = Fake::new();
    fake.needs.segment_bytes = Some(segment);
    fake
}

fn running(size_bytes: Bytes, page_size_bytes: Bytes) -> Option<SegmentStatus> {
    Some(SegmentStatus {
        size_bytes,
        page_size_bytes,
        huge_pages: page_size_bytes >= Bytes::mib(2),
    })
}

#[test]
fn a_hugetlb_limit_below_the_segment_is_refused() {
    let fake = Fake::new();
    let check = |size| hugetlb_limit::check(&fake.root(), size, None).map_err(|e| e.to_string());
    fake.put("proc/self/cgroup", "0::/pods/db");
    fake.put("sys/fs/cgroup/pods/db/hugetlb.2MB.max", "max");
    assert_eq!(check(Bytes::gib(8)), Ok(()));
    fake.put("sys/fs/cgroup/pods/hugetlb.2MB.max", "1073741824");
    assert_eq!(check(Bytes::gib(1)), Ok(()));
    assert_says(
        check(Bytes::gib(8)).unwrap_err(),
        &["pods/hugetlb.2MB.max", "1 GB", "8 GB", "SIGBUS"],
    );

    fake.put("sys/fs/cgroup/pods/hugetlb.512MB.max", "536870912");
    let on_arm = hugetlb_limit::check(&fake.root(), Bytes::gib(1), Some(Bytes::mib(512)));
    assert_says(on_arm.unwrap_err().to_string(), &["hugetlb.512MB.max"]);

    fake.put("proc/self/cgroup", "3:hugetlb:/v1\n2:cpu:/other");
    fake.put("sys/fs/cgroup/hugetlb/v1/hugetlb.2MB.limit_in_bytes", "0");
    assert_says(check(Bytes::mib(2)).unwrap_err(), &["limit_in_bytes"]);
}

#[test]
fn the_pool_is_sized_by_the_segment_not_by_shared_buffers() {
    let fake = needing(Bytes::mib(117_555));
    let engine = "engine: {mode: launch, settings: {shared_buffers: 112GB}}\n";
    let plan = fake.plan(&format!("{engine}{AUTO}"));
    assert_eq!(plan.hugepages.unwrap().pages.values().collect::<Vec<_>>(), [&29_389, &29_389]);
    let too_small = fake.bad_policy(&format!("{engine}host: {{hugepages: 112GB}}"));
    assert_says(too_small, &["112 GB cannot hold", "114.8 GB"]);
}

#[test]
fn auto_without_an_engine_is_skipped_with_the_reason() {
    let mut fake = Fake::new();
    fake.needs.reason = Some("no PostgreSQL is running".into());
    assert_says(&fake.apply(AUTO).skipped_reasons()[0], &["hugepages", "no PostgreSQL is running"]);
    let attached = fake.policy(&format!("{AUTO}\nengine: {{mode: attach}}"));
    assert!(!fake.host().verify(&attached, &fake.needs).unwrap().ok);
}

#[test]
fn page_sizes_are_read_never_assumed() {
    for (page_kb, pages) in [(524_288, 4), (1_048_576, 2)] {
        let fake = Fake::new();
        fake.meminfo(&[("Hugepagesize", page_kb)]);
        [0, 1].iter().for_each(|node| fake.pool(*node, page_kb, 0, 0));
        fake.apply("host: {hugepages: 3.5GB}");
        assert_eq!((fake.pages(page_kb), fake.pages(2048)), ([pages; 2], [0; 2]));
        fake.apply("host: {hugepages: {size: 8MB, page_size: 2MB, nodes: 1}}");
        assert_eq!((fake.pages(page_kb), fake.pages(2048)), ([0; 2], [0, 4]));
    }
    let absent = Fake::new().bad_policy("host: {hugepages: {size: 4GB, page_size: 1GB}}");
    assert_says(absent, &["no 1GB pages, only 2MB"]);
}

#[test]
fn too_few_pages_are_reported_by_node_and_the_apply_is_undone() {
    let fake = Fake::new();
    // Whatever is written to node 1 then reads back as no page in the pool.
    fake.link(&pool_file(1, 2048, "surplus"), "nr_hugepages");
    let error = fake.try_apply("host: {swappiness: 3, hugepages: 1GB}").unwrap_err();
    assert_says(error.to_string(), &["node 0 has 256 of 256", "node 1 has 0 of 256", "undone"]);
    assert_eq!((fake.pages(2048)[0], fake.get(SWAPPINESS)), (0, "60".into()));
    assert_eq!(fake.policy(AUTO).server_settings()["huge_pages"], "on");
}

#[test]
fn more_pages_than_memory_is_a_bad_policy() {
    assert_says(
        Fake::new().bad_policy("host:\n  hugepages: 300GB"),
        &[":2:", "150 GB on node 0", "128 GB"],
    );
}

#[test]
fn a_pool_that_would_starve_the_host_or_a_node_is_refused_with_the_figures() {
    let fake = Fake::new();
    let policy = "host: {swappiness: 3, hugepages: 100GB}";
    fake.node_memory(1, 128, 40);
    assert_says(
        fake.refusal(policy, false),
        &["50 GB more", "starve node 1", "40 GB of its 128 GB"],
    );
    fake.meminfo(&[("MemAvailable", 105 << 20)]);
    assert_says(
        fake.refusal(policy, false),
        &["100 GB more", "starve the host", "105 GB", "12.8 GB"],
    );
    assert_eq!(fake.plan(policy).refusals.len(), 1);
}

#[test]
fn a_commit_limit_under_what_is_committed_is_refused() {
    let fake = Fake::new();
    fake.meminfo(&[("Committed_AS", 100 << 20), ("SwapTotal", 2 << 20)]);
    let figures = ["CommitLimit would be 80 GB", "100 GB", "Committed_AS"];
    assert_says(fake.refusal("host: {hugepages: 100GB, overcommit: never}", false), &figures);
    assert!(fake.plan("host: {hugepages: 100GB}").refusals.is_empty());
    fake.put("proc/sys/vm/overcommit_memory", "2");
    assert_says(fake.refusal("host: {hugepages: 100GB}", false), &figures);
    assert_says(fake.refusal("host: {overcommit_ratio: 10}", false), &["CommitLimit"]);
    assert!(fake.plan("host: {hugepages: 100GB, overcommit_ratio: 90}").refusals.is_empty());
}

#[test]
fn the_pool_does_not_grow_under_pressure() {
    let fake = Fake::new();
    fake.put("proc/pressure/memory", "some avg10=70.00 total=9\nfull avg10=55.10 total=8");
    assert_says(fake.refusal("host: {hugepages: 1GB}", false), &["55%"]);
    assert_eq!(fake.apply("host: {swappiness: 3}").changed.len(), 1);
}

#[test]
fn steps_shrink_when_slow_and_stop_when_others_stall() {
    let (page, millis) = (Bytes::mib(2), Duration::from_millis);
    let mut pace = Pace::default();
    assert_eq!((pace.after_step(millis(10), millis(0)), pace.pages(page)), (None, 64));
    assert_eq!(
        (pace.after_step(millis(900), millis(800)), pace.pages(page)),
        (Some(millis(800)), 32)
    );
    assert_eq!(pace.after_rest(millis(800), millis(10)), AfterRest::GoOn);
    let rests: Vec<_> = (0..7).map(|_| pace.after_rest(millis(100), millis(60))).collect();
    assert_eq!(rests[..2], [AfterRest::Rest(millis(100)), AfterRest::Rest(millis(200))]);
    assert_eq!((&rests[6], pace.pages(page)), (&AfterRest::GiveUp, 1));
}

#[test]
fn beside_a_server_on_small_pages_a_restart_and_its_cost_are_named() {
    let mut fake = needing(Bytes::gib(8));
    fake.needs.running = running(Bytes::gib(8), Bytes::kib(4));
    let plan = fake.plan(AUTO);
    assert!(plan.changes.iter().all(|row| row.effect == Effect::NeedsRestart));
    assert_says(plan.hugepages.unwrap().restart.unwrap(), &["next restart", "8 GB lies unused"]);
}

#[test]
fn auto_counts_the_engines_own_pages_once_and_keeps_those_of_others() {
    let mut fake = needing(Bytes::mib(400));
    [0, 1].iter().for_each(|node| fake.pool(*node, 2048, 100, 100));
    fake.needs.running = running(Bytes::mib(400), Bytes::mib(2));
    assert_eq!(fake.plan(AUTO).changes, []);
    fake.needs.running = None;
    assert_eq!(fake.plan(AUTO).hugepages.unwrap().total_bytes, Bytes::mib(800));

    [0, 1].iter().for_each(|node| fake.pool(*node, 2048, 500, 0));
    assert_eq!(fake.plan(AUTO).changes, []);
}

#[test]
fn pages_that_moved_are_no_drift_and_rollback_allows_for_them() {
    let mut fake = needing(Bytes::mib(400));
    let applied = fake.apply(AUTO);
    assert_eq!(fake.pages(2048), [100, 100]);
    fake.needs.running = running(Bytes::mib(400), Bytes::mib(2));
    fake.pool(0, 2048, 170, 170);
    fake.pool(1, 2048, 30, 30);
    assert_eq!((fake.host().drift(&applied), fake.apply(AUTO).changed), (vec![], vec![]));

    fake.pool(0, 2048, 170, 0);
    fake.pool(1, 2048, 30, 0);
    assert!(fake.host().verify(&fake.policy(AUTO), &fake.needs).unwrap().ok);
    fake.host().rollback(&[]).unwrap();
    assert_eq!(fake.pages(2048), [0, 0]);
}

#[test]
fn a_pool_that_a_server_cannot_start_without_stays_until_a_later_rollback() {
    let fake = Fake::new();
    fake.apply("host: {hugepages: 400MB, swappiness: 3}");
    let user = numasteer_controllers::host::rollback::PoolUser {
        data_dir: "/srv/shop".into(),
        page_size: Bytes::mib(2),
        is_certain: true,
    };
    let report = fake.host().rollback(&[user]).unwrap();
    assert!(report.is_complete() && report.restored.len() == 1, "{report:?}");
    assert!(report.left_alone[0].note.as_ref().unwrap().contains("/srv/shop has huge_pages = on"));
    assert_eq!(fake.pages(2048), [100, 100]);
    fake.host().rollback(&[]).unwrap();
    assert_eq!(fake.pages(2048), [0, 0]);
}

#[test]
fn a_pool_that_an_operator_shrank_is_drift_and_is_left_alone() {
    let fake = Fake::new();
    let applied = fake.apply("host: {hugepages: 400MB}");
    fake.pool(0, 2048, 7, 0);
    assert_eq!(fake.host().drift(&applied)[0].current.as_deref(), Some("107"));
    assert_eq!(fake.host().rollback(&[]).unwrap().left_alone[0].key, "hugepages[2MB]");
    assert_eq!(fake.pages(2048), [7, 100]);
    assert!(fake.apply("host: {hugepages: off}").changed.is_empty());
}

#[test]
fn a_policy_that_drops_the_pool_leaves_the_pages_in_use() {
    let fake = Fake::new();
    fake.apply("host: {hugepages: 400MB}");
    [0, 1].iter().for_each(|node| fake.pool(*node, 2048, 100, 60));
    fake.apply("host: {hugepages: off}");
    assert_eq!(fake.pages(2048), [60, 60]);
    [0, 1].iter().for_each(|node| fake.pool(*node, 2048, 60, 0));
    fake.apply("host: {hugepages: off}");
    assert_eq!((fake.pages(2048), fake.journal()), ([0, 0], None));
}

#[test]
fn an_attached_server_is_provided_for_now_and_at_its_next_start() {
    let attached = format!("{AUTO}\nengine: {{mode: attach}}");
    for (now, next) in [(400, 800), (800, 400)] {
        let mut fake = needing(Bytes::mib(next));
        fake.needs.running = running(Bytes::mib(now), Bytes::kib(4));
        assert_eq!(fake.plan(&attached).hugepages.unwrap().total_bytes, Bytes::mib(800));
    }
}

#[test]
fn auto_gives_back_the_pages_of_a_server_that_will_not_use_them() {
    let mut fake = needing(Bytes::mib(400));
    fake.apply(AUTO);
    fake.needs.reason = Some("PostgreSQL is set to huge_pages = off".into());
    [0, 1].iter().for_each(|node| fake.pool(*node, 2048, 100, 100));
    fake.needs.running = running(Bytes::mib(400), Bytes::mib(2));
    assert_says(&fake.apply(AUTO).skipped_reasons()[0], &["huge_pages = off"]);
    assert_eq!(fake.pages(2048), [100, 100]);

    [0, 1].iter().for_each(|node| fake.pool(*node, 2048, 100, 0));
    fake.needs.running = running(Bytes::mib(400), Bytes::kib(4));
    fake.apply(AUTO);
    assert_eq!(fake.pages(2048), [0, 0]);
    let fixed = fake.plan("host: {hugepages: 8MB}\nengine: {mode: attach}").hugepages.unwrap();
    assert_says(fixed.restart.unwrap(), &["huge_pages = off", "unused"]);
}

const SHMEM: &str = "sys/kernel/mm/transparent_hugepage/shmem_enabled";
const TRANSPARENT: &str = "host: {hugepages: transparent}";

#[test]
fn transparent_replaces_only_the_kernels_default_and_is_rolled_back() {
    for (found, wanted) in [("never", "advise"), ("deny", "deny"), ("always", "always")] {
        let fake = Fake::new();
        fake.put(SHMEM, found);
        fake.pool(0, 2048, 300, 200);
        for _ in 0..2 {
            fake.apply(TRANSPARENT);
            assert_eq!((&*fake.get(SHMEM), fake.pages(2048)), (wanted, [300, 0]));
        }
        fake.apply("host: {hugepages: transparent, transparent_hugepages_shmem: within_size}");
        assert_eq!(fake.get(SHMEM), "within_size");
        fake.apply(TRANSPARENT);
        assert_eq!(fake.get(SHMEM), wanted);
        fake.host().rollback(&[]).unwrap();
        assert_eq!(fake.get(SHMEM), found);
    }
}

#[test]
fn a_shipped_policy_takes_no_pool_from_a_server() {
    let fake = Fake::new();
    fake.put("pool.yaml", AUTO);
    let pool_first = format!("extends: [{}, postgres-oltp]", fake.path("pool.yaml").display());
    for yaml in [pool_first, format!("extends: postgres-oltp\n{AUTO}")] {
        assert!(fake.policy(&yaml).host.huge_pool().is_some(), "{yaml}");
    }
    let own_pool = fake.policy("extends: postgres-oltp\nengine: {settings: {huge_pages: on}}");
    assert_eq!(own_pool.server_settings()["huge_pages"], "on");
    assert!(fake.policy("extends: postgres-oltp").server_settings().is_empty());
    assert_says(fake.bad_policy("host: {hugepages: transparant}"), &["mean `transparent`"]);
}
