//! Real machines, from the test data of the hwloc project (tests/hwloc/linux).
//!
//! The archives are not in the checkout, so this runs only when asked:
//! `NUMASTEER_TOPOLOGIES=DIR cargo test -p numasteer-linux --test tuning -- --ignored`

use std::path::PathBuf;
use std::process::Command;

use numasteer_controllers::host::Tuner;
use numasteer_linux::tuning::{Root, policy_files, topology};
use numasteer_model::policy::shipped;
use numasteer_model::status::EngineNeeds;
use numasteer_model::{Bytes, CpuSet, NodeSet};

/// The archive, its nodes, those with pools, those for the segment, and the CPUs of its last pool.
const MACHINES: [[&str; 5]; 9] = [
    ["40intel64-4n10c+pci-conflicts", "0-3", "0-3", "0-3", "3,7,11,15,19,23,27,31,35,39"],
    [
        "memorysidecaches",
        "0-3",
        "0-3",
        "0-3",
        "3,7,11,15,19,23,27,31,35,39,43,47,51,55,59,63,67,71,75,79",
    ],
    ["128arm-2pa2n8cluster4co", "0-3", "0-3", "0-3", "96-127"],
    ["nvidiagpunumanodes", "0,8,250-255", "0,8", "0,8", "88-103"],
    ["48amd64-4pa2n6c-sparse", SPARSE, SPARSE, SPARSE, "42-47"],
    ["256ia64-64n2s2c", "0-63", "0-63", "0-63", "252-255"],
    ["offline-cpu0-node0", "1", "1", "1", "5,7,9,11,13,15,17,19"],
    ["32amd64-4s2n4c-cgroup2", "0-7", "0-1", "0-5", "4-5"],
    ["8em64t-2s2ca2c-buggynuma", "0-7", "0-7", "0-7", "0-7"],
];
const SPARSE: &str = "0-2,33-34,45,72-73";

#[test]
#[ignore = "needs hwloc's captures in $NUMASTEER_TOPOLOGIES"]
fn each_capture_gives_its_topology_and_a_sound_plan() {
    let folder = std::env::var_os("NUMASTEER_TOPOLOGIES").expect("NUMASTEER_TOPOLOGIES is not set");
    let folder = PathBuf::from(folder);
    assert!(folder.is_dir(), "no captures in {}", folder.display());
    for machine in MACHINES {
        let dir = tempfile::tempdir().unwrap();
        let mut tar = Command::new("tar");
        tar.arg("-xf").arg(folder.join(format!("{}.tar.bz2", machine[0])));
        assert!(
            tar.args(["--strip-components=1", "-C"]).arg(dir.path()).status().unwrap().success()
        );
        check(&Root::at(&dir).unwrap(), machine);
    }
}

fn check(root: &Root, [name, nodes, pools, memory, last_cpus]: [&str; 5]) {
    let (topology, caches) = topology::read_with_caches(root).unwrap();
    let cached: Vec<_> = caches.iter().flat_map(|cache| cache.cpus.iter()).collect();
    // Each online CPU has one, where the capture lists any.
    assert!(
        cached.is_empty() || cached.len() >= topology.online_cpus().len(),
        "{name}: {caches:?}"
    );
    assert_eq!(cached.iter().copied().collect::<CpuSet>().len(), cached.len(), "{name}");
    assert_eq!(topology.nodes.iter().map(|node| node.id).collect::<NodeSet>().to_string(), nodes);
    assert_eq!(topology.unreliable.is_some(), name.contains("buggy"), "{name}");
    for node in &topology.nodes {
        assert!(node.memory_bytes > Bytes::gib(1), "{name}: {node:?}");
        assert_eq!(
            (node.distances.len(), node.distances[&node.id]),
            (topology.nodes.len(), 10),
            "{name}"
        );
    }
    let host = Tuner::new(root.clone(), root.path("state"));
    let plan = |source, overrides: &[(String, String)]| {
        let policy = policy_files::Loader::new(overrides.to_vec(), Default::default())
            .load(source, root)
            .unwrap()
            .policy
            .defaults;
        host.plan(&policy, &EngineNeeds::default()).unwrap()
    };
    for source in shipped::names() {
        let plan = plan(source, &[]);
        assert_eq!(
            [plan.pools.nodes.to_string(), plan.placement.nodes.to_string()],
            [pools, memory]
        );
        assert_eq!(plan.pools.cpus.values().last().unwrap().to_string(), last_cpus, "{name}");
        assert!(plan.refusals.is_empty(), "{name}: {:?}", plan.refusals);
    }
    let plan = plan("postgres-oltp", &[("host.hugepages".into(), "1GB".into())]);
    match plan.hugepages {
        Some(pool) => {
            assert_eq!(pool.total_bytes, Bytes::gib(1), "{name}");
            let nodes: NodeSet =
                pool.pages.iter().filter(|(_, n)| **n > 0).map(|(id, _)| *id).collect();
            assert_eq!(nodes.to_string(), memory, "{name}");
        }
        None => assert!(plan.unsupported.iter().any(|row| row.key == "hugepages"), "{name}"),
    }
}
