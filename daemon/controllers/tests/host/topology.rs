//! Odd machines, and what `pools` and `placement` make of them.

use std::fs;

use numasteer_model::layout::Layout;
use numasteer_model::{Bytes, CpuId, NodeId};

use crate::fake::{CPUS, Fake, NODES, assert_says};

const DEFAULTS: &str = "version: 1";

fn pools(layout: &Layout) -> Vec<String> {
    layout
        .pools
        .iter()
        .map(|pool| format!("{}:{}@{}", pool.node, pool.cpus, pool.memory_node))
        .collect()
}

/// Gives hwloc the files that it needs: each CPU's core and package, as masks.
fn describe(fake: &Fake, cores: &[u32], packages: &[u32]) {
    for cpu in 0..cores.iter().sum::<u32>().count_ones() {
        let dir = format!("{CPUS}/cpu{cpu}/topology");
        for (masks, siblings, id) in [
            (cores, "thread_siblings", "core_id"),
            (packages, "core_siblings", "physical_package_id"),
        ] {
            let at = masks.iter().position(|mask| mask >> cpu & 1 == 1).unwrap();
            fake.put(&format!("{dir}/{siblings}"), &format!("{:08x}", masks[at]));
            fake.put(&format!("{dir}/{id}"), &at.to_string());
        }
    }
}

#[test]
fn sparse_nodes_and_their_distances_are_keyed_by_id() {
    let fake = Fake::with_nodes(&[(0, "0-1", 8), (8, "2-3", 8), (255, "4-5", 8)]);
    fake.put(&format!("{NODES}/node8/distance"), "40 10 80");
    let topology = fake.topology();
    assert_eq!(topology.distance(NodeId(8), NodeId(0)), 40);
    assert_eq!(topology.distance(NodeId(8), NodeId(255)), 80);
    assert_eq!(pools(&fake.layout(DEFAULTS)), ["0:0-1@0", "8:2-3@8", "255:4-5@255"]);
}

#[test]
fn a_host_may_have_only_node_1() {
    let fake = Fake::with_nodes(&[(1, "1,3", 8)]);
    fake.put(&format!("{NODES}/possible"), "0-1");
    fake.put(&format!("{NODES}/node1/distance"), "21 10");
    assert_eq!(fake.topology().distance(NodeId(1), NodeId(1)), 10);
    assert_eq!(pools(&fake.layout(DEFAULTS)), ["1:1,3@1"]);
}

#[test]
fn a_node_without_memory_uses_the_nearest_by_distance_not_by_id() {
    let fake = Fake::with_nodes(&[(0, "0", 0), (1, "1", 8), (2, "2", 8), (3, "3", 8)]);
    fake.put(&format!("{NODES}/node0/distance"), "10 21 11 21");
    assert_eq!(pools(&fake.layout(DEFAULTS)), ["0:0@2", "1:1@1", "2:2@2", "3:3@3"]);
    assert_eq!(pools(&fake.layout("placement: {nodes: 1-2}"))[0], "0:0@2");
}

#[test]
fn no_node_need_have_both_cpus_and_memory() {
    let fake = Fake::with_nodes(&[(0, "0", 0), (1, "1", 0), (2, "", 8), (3, "", 8), (4, "", 8)]);
    fake.put(&format!("{NODES}/node0/distance"), "10 20 30 12 80");
    fake.put(&format!("{NODES}/node1/distance"), "20 10 12 30 80");
    let layout = fake.layout(DEFAULTS);
    assert_eq!(pools(&layout), ["0:0@3", "1:1@2"]);
    assert_eq!(layout.memory_nodes.to_string(), "2-3");
}

#[test]
fn dozens_of_gpu_nodes_count_only_when_named() {
    let mut nodes = vec![(0, "0-3", 64), (1, "4-7", 64)];
    nodes.extend((2..66).map(|id| (id, "", 16)));
    let fake = Fake::with_nodes(&nodes);
    let plan = fake.plan("host: {hugepages: 8GB}");
    assert_eq!(plan.placement.nodes.to_string(), "0-1");
    assert_eq!(plan.changes.len(), 2);
    assert_eq!(fake.layout("placement: {nodes: '0,65'}").memory_nodes.to_string(), "0,65");
}

#[test]
fn a_named_node_must_have_what_it_is_named_for() {
    let fake = Fake::with_nodes(&[(0, "0-3", 8), (1, "4-7", 0), (2, "", 8)]);
    assert_says(fake.bad_policy("placement:\n  nodes: 0-1"), &[":2:", "node 1 has no memory now"]);
    assert_says(fake.bad_policy("host: {hugepages: {size: 1GB, nodes: 1}}"), &["no memory now"]);
    assert_says(fake.bad_policy("pools: {nodes: 2}"), &["node 2 has no CPU"]);
    assert_says(fake.bad_policy("pools: {cpus: 6-9}"), &["no CPU 8-9"]);
    assert_says(fake.bad_policy("pools: {reserve: 4}"), &["leave node 0 no core"]);
    let rule = "pools:\n  nodes: 0\n  rules:\n    - {role: a, node: 0}\n    - {role: b, node: 1}";
    assert_says(fake.bad_policy(rule), &[":5:", "node 1 has no pool"]);
    assert_says(fake.bad_policy("pools: {pooler: {port: 65535}}"), &["past port 65535"]);
}

#[test]
fn high_cpu_and_node_ids_are_kept() {
    let fake = Fake::with_nodes(&[(63, "1020-1027", 8), (64, "2048", 8), (255, "8191", 8)]);
    fs::remove_file(fake.path(&format!("{NODES}/node64/cpulist"))).unwrap();
    fake.put(&format!("{NODES}/node64/cpumap"), &format!("1{}", ",00000000".repeat(64)));
    let layout = fake.layout("pools: {cpus: [1024-1027, 2048, 8191]}");
    assert_eq!(pools(&layout), ["63:1024-1027@63", "64:2048@64", "255:8191@255"]);
}

#[test]
fn offline_cpus_are_left_out_even_when_named() {
    let fake = Fake::new();
    let policy = "pools: {cpus: 1-7}";
    assert_eq!(pools(&fake.layout(policy)), ["0:1-3@0", "1:4-7@1"]);
    fake.apply("extends: postgres-oltp");
    fake.put(&format!("{CPUS}/online"), "0-1,3");
    assert_eq!(pools(&fake.layout(policy)), ["0:1,3@0"]);
    assert_eq!(fake.topology().node_of(CpuId(2)), None);
    assert!(fake.apply("extends: postgres-oltp").changed.is_empty());
}

#[test]
fn a_cpu_that_goes_offline_blocks_neither_apply_nor_rollback() {
    let fake = Fake::new();
    let file = |cpu: u32| format!("{CPUS}/cpufreq/policy{cpu}/scaling_governor");
    [0, 1].iter().for_each(|cpu| fake.put(&file(*cpu), "powersave"));
    let applied = fake.apply("host: {cpu_governor: performance}");
    fs::remove_file(fake.path(&file(1))).unwrap();
    assert_eq!(fake.host().drift(&applied), []);
    fake.apply("host: {cpu_governor: performance}");
    let report = fake.host().rollback(&[]).unwrap();
    assert_eq!((report.restored.len(), report.left_alone.len(), report.failed.len()), (1, 1, 0));
}

#[test]
fn reserve_takes_whole_cores() {
    let fake = Fake::with_nodes(&[(0, "0-1,4-5", 8), (1, "2-3,6-7", 8)]);
    describe(&fake, &[0x11, 0x22, 0x44, 0x88], &[0x33, 0xcc]);
    let layout = fake.layout("pools: {reserve: 1}");
    assert_eq!(pools(&layout), ["0:1,5@0", "1:3,7@1"]);
    assert!(layout.limits_cpus && layout.no_pinning.is_none());
    assert!(!fake.layout(DEFAULTS).limits_cpus);
}

#[test]
fn nodes_that_overlap_or_cut_across_packages_get_a_warning_and_no_pinning() {
    let overlapping = Fake::with_nodes(&[(0, "0-3", 8), (1, "2-5", 8)]);
    let cutting = Fake::new();
    describe(&cutting, &[1, 2, 4, 8, 16, 32, 64, 128], &[0x33, 0xcc]);
    for (fake, why) in [(overlapping, "both claim CPUs 2-3"), (cutting, "cuts across")] {
        assert_says(fake.layout(DEFAULTS).no_pinning.unwrap(), &[why]);
        assert_says(&fake.plan(DEFAULTS).warnings[0], &[why, "no pinning"]);
    }
}

#[test]
fn the_quirks_of_old_kernels_are_read() {
    let fake = Fake::new();
    let clean = fake.topology();
    fs::write(fake.path(&format!("{NODES}/node0/cpulist")), "0-3\n\0").unwrap();
    fs::remove_file(fake.path(&format!("{NODES}/node1/cpulist"))).unwrap();
    fake.put(&format!("{NODES}/node1/cpumap"), "00000000,000000f0");
    fake.put(&format!("{NODES}/node1/meminfo"), "\nNode 1 MemTotal:  134217728 kB");
    fake.put(&format!("{NODES}/has_cpu"), "");
    assert_eq!(fake.topology(), clean);
}

#[test]
fn a_kernel_without_numa_has_one_node() {
    let fake = Fake::new();
    fs::remove_dir_all(fake.path(NODES)).unwrap();
    assert_eq!(pools(&fake.layout(DEFAULTS)), ["0:0-7@0"]);
    assert_eq!(fake.topology().nodes[0].memory_bytes, Bytes::gib(256));
}

#[test]
fn the_last_level_caches_are_the_ones_that_the_kernel_lists_last() {
    let read = |index: &std::path::Path, file| std::fs::read_to_string(index.join(file)).unwrap();
    let indexes = std::fs::read_dir("/sys/devices/system/cpu/cpu0/cache").into_iter().flatten();
    let indexes = indexes.map(|entry| entry.unwrap().path()).filter(|index| index.is_dir());
    let last = indexes.max_by_key(|index| read(index, "level"));
    let listed = last.map(|index| read(&index, "shared_cpu_list").trim().to_owned());
    let root = numasteer_linux::tuning::Root::live();
    let (_, caches) = numasteer_linux::tuning::topology::read_with_caches(&root).unwrap();
    assert_eq!(caches.first().map(|cache| cache.cpus.to_string()), listed);
}
