//! Nothing moves without an expected gain, and what the operator has pinned is planned around.

use numasteer_model::policy::{ClusterPolicy, Selection, Strategy};
use numasteer_model::status::Shape;
use numasteer_model::{Bytes, NodeId, NodeSet};

use crate::host::{Dice, Host};
use crate::{TENANT, assert_rests, host, machine, nodes, saturated};

fn place_all(host: &mut Host, mut node: impl FnMut() -> u32) {
    host.lumps.values_mut().flatten().for_each(|lump| *lump = NodeId(node()));
}

fn share_on(host: &Host, node: u32) -> f64 {
    let all = host.lumps.values().flatten();
    all.clone().filter(|lump| **lump == NodeId(node)).count() as f64 / all.count() as f64
}

#[test]
fn a_database_that_first_touch_has_spread_is_left_as_it_is() {
    for seed in 0..6 {
        let (mut host, mut dice) = (host(2, seed), Dice(seed));
        host.add_tenant(10, 16, 12.0, Bytes::gib(12));
        place_all(&mut host, || dice.below(2) as u32);
        host.run(300);
        assert_eq!((host.moved, host.plan.pools.len()), (Bytes::ZERO, 0), "seed {seed}");
    }
}

#[test]
fn one_that_lies_on_a_single_node_is_spread_and_still_not_pinned() {
    let mut host = host(2, 1);
    host.add_tenant(10, 16, 12.0, Bytes::gib(3));
    place_all(&mut host, || 0);
    host.run(5);
    assert_eq!((host.plan.shape, host.moved), (Shape::Unmanaged, Bytes::ZERO));
    host.run(55);
    assert_eq!((host.plan.shape, host.plan.pools.len()), (Shape::Interleaved, 0));
    assert!((share_on(&host, 0) - 0.5).abs() < 0.05);
    assert_rests(&mut host, 120);
}

#[test]
fn a_restart_over_a_good_partition_moves_nothing_not_even_an_idle_tenant() {
    for (count, seed) in [(2, 1), (4, 2), (16, 3)] {
        let mut host = saturated(count, &ClusterPolicy::default(), seed, |tenant| 10 + tenant);
        host.add_tenant(99, 2, 0.5, TENANT);
        host.run(200);
        host.tenants.last_mut().unwrap().demand = 0.0;
        host.restart();
        host.run(120);
        assert!(host.remote <= 0.02, "{count} nodes: {:.2} remote", host.remote);
        assert_eq!(host.moved, Bytes::ZERO, "{count} nodes");
    }
}

#[test]
fn a_restart_over_a_confined_server_moves_nothing() {
    let mut host = host(4, 9);
    host.add_tenant(10, 32, 3.0, Bytes::gib(6));
    host.run(200);
    let pools = host.pools_of(0);
    host.restart();
    host.run(120);
    assert_eq!(
        (host.plan.shape, host.pools_of(0), host.moved),
        (Shape::Confined, pools, Bytes::ZERO)
    );
}

#[test]
fn pages_leave_the_nodes_that_the_policy_does_not_name() {
    let mut policy = ClusterPolicy::default();
    policy.placement.nodes = Selection::Only(nodes("1"));
    let mut host = Host::new(machine(2), &policy, 2);
    host.add_tenant(10, 16, 12.0, TENANT);
    place_all(&mut host, || 0);
    host.run(10);
    assert_eq!(share_on(&host, 1), 1.0);
}

fn pin_by_hand(host: &mut Host, tenant: usize, backends: usize, node: &NodeSet) {
    let pids = host.tenants[tenant].pids.iter().take(backends);
    let cpus = &host.topology.node(node.first().unwrap()).unwrap().cpus;
    host.by_hand = pids.map(|&pid| (pid, cpus.clone())).collect();
}

#[test]
fn a_tenant_that_is_pinned_by_hand_draws_its_data_after_it() {
    for node in ["0", "1"].map(nodes) {
        let mut host = saturated(2, &ClusterPolicy::default(), 3, |tenant| 10 + tenant);
        pin_by_hand(&mut host, 0, 6, &node);
        host.run(60);
        assert!(host.tenants[0].pids[..6].iter().all(|pid| !host.plan.pools.contains_key(pid)));
        assert_eq!(
            (host.pools_of(0), host.pools_of(1)),
            (node.clone(), nodes("0-1").difference(&node))
        );
    }
}

#[test]
fn a_light_load_that_is_pinned_by_hand_is_not_confined_away_from() {
    let mut host = host(2, 4);
    host.add_tenant(10, 4, 1.0, TENANT);
    pin_by_hand(&mut host, 0, 4, &nodes("1"));
    host.run(1);
    assert_rests(&mut host, 120);
}

#[test]
fn observing_gives_the_floor_that_steering_would() {
    let mut policy = ClusterPolicy::default();
    policy.placement.strategy = Strategy::Off;
    let mut host = Host::new(machine(4), &policy, 5);
    host.add_tenant(10, 32, 24.0, TENANT);
    host.run(20);
    assert!((host.plan.reach.unwrap().floor(&Default::default()).0 - 0.75).abs() < 1e-6);
}
