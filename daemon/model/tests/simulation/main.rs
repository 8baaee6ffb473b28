//! Seeded simulations of the `Decider`: it converges, keeps its budget and does not oscillate.

mod clusters;
mod forecast;
mod harmless;
mod host;
mod live;
mod packets;
mod tune;

use host::{Dice, Host};
use numasteer_model::placement::{Action, ChangeKind};
use numasteer_model::policy::{Assign, ClusterPolicy, Rule, Strategy};
use numasteer_model::status::{Pace, Shape};
use numasteer_model::topology::Topology;
use numasteer_model::{Bytes, NodeId, NodeSet};

const CPUS_A_NODE: u32 = 4;
const TENANT: Bytes = Bytes::mib(768);

fn machine(nodes: u32) -> Topology {
    Topology::uniform(nodes, CPUS_A_NODE, Bytes::gib(16))
}

fn host(nodes: u32, seed: u64) -> Host {
    Host::new(machine(nodes), &ClusterPolicy::default(), seed)
}

/// One tenant for each node, each wanting more than its node has.
fn saturated(nodes: u32, policy: &ClusterPolicy, seed: u64, database: impl Fn(u32) -> u32) -> Host {
    let mut host = Host::new(machine(nodes), policy, seed);
    (0..nodes).for_each(|tenant| host.add_tenant(database(tenant), 8, 6.0, TENANT));
    host
}

/// Nothing is decided for `seconds`, and under 1% of the segment moves.
#[track_caller]
fn assert_rests(host: &mut Host, seconds: u64) {
    let (moved, changes) = (host.moved, host.changes.len());
    host.run(seconds);
    assert_eq!(host.changes[changes..], []);
    assert!(
        host.moved.0 - moved.0 <= host.size().0 / 100,
        "{} moved",
        host.moved.saturating_sub(moved)
    );
}

fn nodes(list: &str) -> NodeSet {
    list.parse().unwrap()
}

#[test]
fn tenants_separate_within_the_budget_and_then_nothing_moves() {
    for (count, seed) in [(2, 1), (4, 2), (16, 3), (64, 4)] {
        let mut host = saturated(count, &ClusterPolicy::default(), seed, |tenant| 10 + tenant);
        let budget = host.policy.placement.move_budget.0;
        for _ in 0..30 + host.size().0 / budget.0 {
            host.run(1);
            assert!(host.moved.0 <= budget.0 * host.second + Bytes::mib(32).0);
        }
        assert!(host.remote <= 0.02, "{count} nodes: {:.2} remote", host.remote);
        assert!(host.moved.0 <= host.size().0 * 11 / 10, "{count} nodes: {} moved", host.moved);
        assert_rests(&mut host, 60);
        assert_eq!(host.sampling, Pace::Resting);
    }
}

#[test]
fn tenants_that_share_a_database_a_role_and_a_table_separate_too() {
    for seed in 0..6 {
        let mut host = saturated(4, &ClusterPolicy::default(), seed, |_| 1);
        host.common_share = 0.2;
        host.run(60);
        let (floor, why) = host.plan.reach.as_ref().unwrap().floor(&Default::default());
        assert!((floor - 0.15).abs() < 0.03 && why.contains("same data"), "{floor:.2}: {why}");
        assert!(host.remote < 0.21, "seed {seed}: {:.2} remote", host.remote);
        assert_rests(&mut host, 120);
    }
}

#[test]
fn thousands_of_backends_with_few_samples_each_separate() {
    let mut host =
        Host::new(Topology::uniform(4, 32, Bytes::gib(16)), &ClusterPolicy::default(), 5);
    (0..4).for_each(|_| host.add_tenant(1, 400, 40.0, TENANT));
    host.run(90);
    assert!(host.remote <= 0.05, "{:.2} remote", host.remote);
}

#[test]
fn a_tenant_that_reconnects_lands_at_its_home() {
    for database in [|tenant| 10 + tenant, |_| 1] {
        let mut host = saturated(4, &ClusterPolicy::default(), 6, database);
        host.run(60);
        let (home, moved) = (host.pools_of(2), host.moved);
        host.reconnect(2);
        host.run(5);
        assert_eq!(host.pools_of(2), home);
        assert!(
            host.moved.0 - moved.0 <= TENANT.0 / 4,
            "{} moved",
            host.moved.saturating_sub(moved)
        );
    }
}

#[test]
fn tenants_whose_load_is_not_yet_known_go_home_beside_a_light_session() {
    let mut host = saturated(2, &ClusterPolicy::default(), 6, |tenant| 10 + tenant);
    host.add_tenant(12, 1, 0.05, Bytes::mib(32));
    host.run(60);
    let homes = [0, 1].map(|tenant| host.pools_of(tenant));
    (0..2).for_each(|tenant| host.reconnect(tenant));
    // A backend has samples a second before its first load.
    let mut observation = host.observe();
    let backends = observation.clusters.values_mut().flat_map(|it| &mut it.backends);
    backends.take(16).for_each(|backend| backend.load = Default::default());
    host.decide(&observation);
    assert_eq!([0, 1].map(|tenant| host.pools_of(tenant)), homes);
}

#[test]
fn one_saturated_database_is_neither_moved_nor_pinned() {
    let mut host = host(4, 7);
    host.add_tenant(10, 32, 24.0, Bytes::gib(3));
    host.run(10);
    assert_rests(&mut host, 300);
    assert_eq!(
        (host.plan.shape, host.pools_of(0), host.moved),
        (Shape::Interleaved, NodeSet::new(), Bytes::ZERO)
    );
    assert!((host.plan.reach.unwrap().floor(&Default::default()).0 - 0.75).abs() < 1e-6);
}

#[test]
fn tenants_that_part_ways_while_sampling_rests_are_still_separated() {
    for seed in 0..4 {
        let mut host = saturated(2, &ClusterPolicy::default(), seed, |tenant| 10 + tenant);
        host.common_share = 1.0;
        for _ in 0..300 {
            host.run(1);
            if host.sampling == Pace::Resting {
                break;
            }
        }
        assert_eq!((host.plan.shape, host.sampling), (Shape::Interleaved, Pace::Resting));
        host.common_share = 0.0;
        host.run(90);
        assert!(host.remote <= 0.05, "seed {seed}: {:.2} remote", host.remote);
    }
}

#[test]
fn an_idle_server_is_left_alone() {
    let mut host = host(2, 8);
    host.add_tenant(10, 8, 0.001, TENANT);
    host.run(1);
    assert_rests(&mut host, 120);
}

#[test]
fn a_light_load_is_confined_and_widened_within_seconds() {
    let mut host = host(4, 9);
    host.add_tenant(10, 32, 1.0, TENANT);
    host.run(30);
    assert_eq!((host.plan.shape, host.pools_of(0).len(), host.remote), (Shape::Confined, 1, 0.0));
    assert_rests(&mut host, 60);
    host.tenants[0].demand = 24.0;
    host.run(6);
    assert_eq!(host.plan.pools.len(), 0, "backends run anywhere again");
    assert!(host.wasted < 0.5, "{:.1} CPUs wasted", host.wasted);
}

#[test]
fn a_segment_too_large_for_one_node_is_confined_to_the_nearest_two() {
    let mut topology = machine(4);
    for node in &mut topology.nodes {
        node.distances.insert(NodeId(node.id.0 ^ 2), 12);
    }
    let mut policy = ClusterPolicy::default();
    policy.placement.strategy = Strategy::Confine;
    let mut host = Host::new(topology, &policy, 10);
    host.add_tenant(10, 8, 1.0, Bytes::gib(20));
    host.run(5);
    assert!([nodes("0,2"), nodes("1,3")].contains(&host.plan.pages.unwrap().spread));
}

#[test]
fn a_load_that_swings_every_half_minute_is_not_chased() {
    let mut host = host(2, 11);
    host.add_tenant(10, 16, 1.0, TENANT);
    for swing in 0..60 {
        host.tenants[0].demand = if swing % 2 == 0 { 1.0 } else { 10.0 };
        host.run(30);
    }
    let confinements = host
        .changes
        .iter()
        .filter(|(_, change)| matches!(change.action, Action::Confine(_)))
        .count();
    assert!((1..=6).contains(&confinements), "confined {confinements} times");
}

#[test]
fn a_dominant_tenant_never_waits_beside_idle_cpus() {
    for (count, seed) in [(2, 12), (4, 13), (8, 14)] {
        let mut host = host(count, seed);
        let all = 1.3 * f64::from(count * CPUS_A_NODE);
        host.add_tenant(10, 12 * count as usize, 0.85 * all, TENANT);
        host.add_tenant(11, 4 * count as usize, 0.15 * all, TENANT);
        host.run(30);
        let wasted: f64 = (0..100).map(|_| (host.run(1), host.wasted).1).sum();
        assert!(wasted / 100.0 < 0.03 * all, "{count} nodes: {:.2} CPUs wasted", wasted / 100.0);
    }
}

#[test]
fn shifting_loads_are_followed_and_each_shift_comes_to_rest() {
    for (count, seed) in [(4, 15), (8, 16), (16, 17)] {
        let (mut host, mut dice) = (host(count, seed), Dice(seed));
        (0..3 * count).for_each(|tenant| host.add_tenant(10 + tenant, 8, 1.0, Bytes::mib(384)));
        for _ in 0..3 {
            host.tenants.iter_mut().for_each(|tenant| tenant.demand = 0.2 + 1.6 * dice.unit());
            host.run(200);
            let (moved, mut remote, mut wasted) = (host.moved, 0.0, 0.0);
            for _ in 0..60 {
                host.run(1);
                (remote, wasted) = (remote + host.remote / 60.0, wasted + host.wasted / 60.0);
            }
            assert!(remote < 0.1, "{count} nodes: {remote:.2} remote");
            assert!(
                wasted < 0.02 * f64::from(count * CPUS_A_NODE),
                "{count} nodes: {wasted:.2} CPUs wasted"
            );
            assert!(
                host.moved.0 - moved.0 <= host.size().0 / 20,
                "{count} nodes: {} moved",
                host.moved.saturating_sub(moved)
            );
        }
    }
}

#[test]
fn a_change_that_hurts_is_undone_and_tried_ever_more_seldom() {
    let mut host = saturated(2, &ClusterPolicy::default(), 18, |tenant| 10 + tenant);
    host.speed = |plan| if plan.shape == Shape::Partitioned { 0.4 } else { 1.0 };
    host.run(900);
    let undone: Vec<u64> = host
        .changes
        .iter()
        .filter(|(_, change)| change.kind == ChangeKind::Undo)
        .map(|(at, _)| *at)
        .collect();
    let gaps: Vec<u64> = undone.windows(2).map(|pair| pair[1] - pair[0]).collect();
    assert!(
        undone[0] < 45 && gaps.len() >= 2 && gaps.windows(2).all(|pair| pair[1] > pair[0] * 3 / 2),
        "{undone:?}"
    );
    assert_eq!(host.plan.shape, Shape::Interleaved);
}

#[test]
fn a_rule_takes_a_tenant_and_its_data_along() {
    let mut host = saturated(2, &ClusterPolicy::default(), 19, |tenant| 10 + tenant);
    host.run(30);
    let elsewhere = host.pools_of(1);
    let node = elsewhere.first().unwrap();
    host.policy.pools.rules =
        vec![Rule { database: Some("db10".into()), role: None, application: None, node }];
    host.run(60);
    assert_eq!(host.pools_of(0), elsewhere);
    assert_ne!(host.pools_of(1), elsewhere, "the other tenant makes room");
    assert!(host.remote <= 0.02, "{:.2} remote", host.remote);
}

#[test]
fn the_policy_can_say_how_backends_are_grouped() {
    let pools_under = |assign, strategy| {
        let mut policy = ClusterPolicy::default();
        (policy.pools.assign, policy.placement.strategy) = (assign, strategy);
        let mut host = saturated(2, &policy, 20, |tenant| 10 + tenant);
        host.run(30);
        (host.pools_of(0).len(), host.moved > Bytes::ZERO)
    };
    assert_eq!(pools_under(Assign::Database, Strategy::Adaptive), (1, true));
    assert_eq!(pools_under(Assign::Database, Strategy::Off), (1, false));
    assert_eq!(pools_under(Assign::Role, Strategy::Adaptive), (2, false));
    assert_eq!(pools_under(Assign::Spread, Strategy::Adaptive), (2, false));
    assert_eq!(pools_under(Assign::Auto, Strategy::Interleave), (2, false));
    assert_eq!(pools_under(Assign::Auto, Strategy::Off), (0, false));
}

#[test]
fn a_tenant_goes_where_it_fits() {
    let mut topology = machine(2);
    topology.nodes[0].memory_bytes = Bytes::gib(3);
    let mut host = Host::new(topology, &ClusterPolicy::default(), 21);
    host.add_tenant(10, 8, 6.5, Bytes::gib(4));
    host.add_tenant(11, 8, 5.5, TENANT);
    host.run(40);
    assert_eq!((host.pools_of(0), host.pools_of(1)), (nodes("1"), nodes("0")));
}
