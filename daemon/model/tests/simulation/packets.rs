//! Clients on another host: which shape wins, and that no node idles for the packets' sake.

use numasteer_model::placement::{Action, ChangeKind};
use numasteer_model::policy::{ClusterPolicy, Rule};
use numasteer_model::status::{Pace, Shape};
use numasteer_model::{Bytes, NodeId, PoolId};

use crate::host::{Card, Host};
use crate::{TENANT, assert_rests, host, saturated};

const EVEN: Card = Card::Hashes(|pid| pid % 2);

fn one_database(card: Card, demand: f64) -> Host {
    let mut host = host(2, 1);
    host.add_tenant(10, 32, demand, TENANT);
    host.card = Some(card);
    host
}

fn two_databases(card: Card, steers: bool) -> Host {
    let mut policy = ClusterPolicy::default();
    policy.placement.steer_packets = steers;
    let mut host = saturated(2, &policy, 2, |tenant| 10 + tenant);
    host.card = Some(card);
    host
}

fn brings(host: &Host) -> bool {
    host.steering.as_ref().is_some_and(|request| request.brings)
}

/// The mean share of backends away from their packets, and of CPUs that idle beside a queue.
fn mean(host: &mut Host, seconds: u32) -> (f64, f64) {
    (0..seconds).fold((0.0, 0.0), |(away, wasted), _| {
        host.run(1);
        (away + host.away / f64::from(seconds), wasted + host.wasted / f64::from(seconds))
    })
}

#[test]
fn backends_join_their_packets_and_no_page_moves() {
    for mut host in [one_database(EVEN, 12.0), two_databases(EVEN, true)] {
        host.run(10);
        assert_eq!((host.plan.shape, host.away), (Shape::WithPackets, 0.0));
        assert_rests(&mut host, 120);
        assert_eq!((host.moved, host.sampling, brings(&host)), (Bytes::ZERO, Pace::Resting, false));
        host.reconnect(0);
        host.run(2);
        assert_eq!(host.away, 0.0);
    }
}

#[test]
fn a_card_that_follows_leaves_the_choice_to_the_data() {
    let (mut one, mut two) =
        (one_database(Card::Follows, 12.0), two_databases(Card::Follows, true));
    one.run(60);
    two.run(60);
    assert_eq!((one.plan.pools.len(), two.plan.shape), (0, Shape::Partitioned));
    assert_eq!([one.steering, two.steering], [None, None]);
}

#[test]
fn behind_a_card_that_follows_a_crowded_servers_backends_stay_in_even_pools() {
    let mut host = one_database(Card::Follows, 24.0);
    host.run(40);
    assert_eq!((host.plan.shape, host.plan.pools.len()), (Shape::WithPackets, 32));
    assert_rests(&mut host, 120);
    let on_first = host.plan.pools.values().filter(|it| **it == PoolId::Node(NodeId(0))).count();
    assert!((14..=18).contains(&on_first), "{on_first} of 32");
    assert_eq!((host.moved, host.wasted < 0.01, &host.steering), (Bytes::ZERO, true, &None));

    host.tenants[0].demand = 7.0;
    host.run(4);
    assert_eq!(host.plan.pools.len(), 0);
    host.tenants[0].demand = 24.0;
    assert_rests(&mut host, 30);
    host.run(15);
    assert_eq!(host.plan.pools.len(), 32);
}

#[test]
fn staying_ends_if_others_take_much_of_a_node_for_long_but_not_while_pages_move() {
    let held_after = |seconds, is_settled| {
        let mut host = one_database(Card::Follows, 24.0);
        host.run(40);
        for _ in 0..seconds {
            let mut seen = host.observe();
            let cluster = seen.clusters.values_mut().next().unwrap();
            cluster.is_settled = is_settled;
            let on_first = |pid| host.plan.pools.get(&pid) == Some(&PoolId::Node(NodeId(0)));
            for backend in cluster.backends.iter_mut().filter(|it| on_first(it.pid)) {
                backend.load.running /= 2.0;
            }
            host.decide(&seen);
        }
        host.plan.pools.len()
    };
    assert_eq!([held_after(10, true), held_after(20, true), held_after(20, false)], [32, 0, 32]);
}

#[test]
fn staying_gives_way_to_a_hash_a_partition_and_harm_and_is_not_for_local_clients() {
    let after = |change: fn(&mut Host)| {
        let mut host = one_database(Card::Follows, 24.0);
        host.run(40);
        change(&mut host);
        host.run(60);
        host
    };
    let hashed = after(|host| host.card = Some(EVEN));
    assert_eq!((hashed.plan.shape, hashed.away), (Shape::WithPackets, 0.0));
    let shared = after(|host| host.add_tenant(11, 32, 24.0, TENANT));
    assert_eq!((shared.plan.shape, shared.pools_of(0).len()), (Shape::Partitioned, 1));
    let local = after(|host| {
        host.card = None;
        host.reconnect(0);
    });
    assert_eq!(local.plan.pools.len(), 0);

    let mut hurt = one_database(Card::Follows, 24.0);
    hurt.speed = |plan| if plan.pools.is_empty() { 1.0 } else { 0.4 };
    hurt.run(60);
    assert_eq!((hurt.changes.last().unwrap().1.kind, hurt.plan.pools.len()), (ChangeKind::Undo, 0));
}

#[test]
fn an_uneven_hash_leaves_no_node_idle_and_parts_few_backends_from_their_packets() {
    for demand in [6.0, 7.5, 12.0, 30.0] {
        let mut host = one_database(Card::Hashes(|pid| u32::from(pid % 4 == 0)), demand);
        host.run(30);
        let (away, wasted) = mean(&mut host, 120);
        assert_eq!(host.plan.shape, Shape::WithPackets);
        assert!(away < 0.27 && wasted < 0.3, "{demand} CPUs: {away:.2} away, {wasted:.2} wasted");
    }
}

#[test]
fn a_full_pool_that_idles_for_a_moment_takes_no_backend_from_its_packets() {
    let mut host = one_database(Card::Hashes(|pid| u32::from(pid % 8 < 3)), 24.0);
    host.run(40);
    let mut away_after = |idle, seconds| {
        host.least_idle.insert(NodeId(1), idle);
        host.run(seconds);
        host.away
    };
    assert_eq!(
        [(0.12, 2), (0.0, 1), (0.12, 2)].map(|(idle, time)| away_after(idle, time)),
        [0.0; 3]
    );
    assert!(away_after(0.12, 4) > 0.0);
}

#[test]
fn one_queue_does_not_pull_a_full_server_to_its_node() {
    let mut host = one_database(Card::Hashes(|_| 0), 12.0);
    host.run(30);
    let (_, wasted) = mean(&mut host, 60);
    assert!(wasted < 0.1, "{wasted:.2} CPUs wasted");
}

#[test]
fn a_light_load_is_confined_only_where_its_packets_allow() {
    let mut at_the_queue = one_database(Card::Hashes(|_| 1), 1.0);
    at_the_queue.run(90);
    assert_eq!((at_the_queue.plan.shape, at_the_queue.away), (Shape::Confined, 0.0));

    let mut spread = one_database(EVEN, 1.0);
    spread.card = None;
    spread.run(40);
    assert_eq!(spread.plan.shape, Shape::Confined);
    spread.card = Some(EVEN);
    spread.run(40);
    assert_eq!((spread.plan.shape, spread.away), (Shape::WithPackets, 0.0));
    assert_rests(&mut spread, 300);
}

#[test]
fn backends_follow_a_queue_that_moves_and_are_freed_when_all_queues_meet() {
    let mut host = one_database(EVEN, 12.0);
    host.run(60);
    host.card = Some(Card::Hashes(|pid| (pid + 1) % 2));
    host.run(2);
    assert_eq!(host.away, 0.0);
    assert_rests(&mut host, 60);

    host.card = Some(Card::Hashes(|_| 0));
    host.blocks_a_packet = 60.0;
    host.run(30);
    assert!(matches!(host.changes.last().unwrap().1.action, Action::LeavePackets(_)));
    assert_eq!(host.plan.pools.len(), 0);
}

#[test]
fn where_data_costs_more_it_decides_and_the_packets_are_brought_if_they_may_be() {
    for (steers, is_refused) in [(true, false), (false, false), (true, true)] {
        let mut host = two_databases(EVEN, steers);
        (host.blocks_a_packet, host.refuses_steering) = (15.0, is_refused);
        host.run(60);
        let is_brought = steers && !is_refused;
        let shape = if is_brought { Shape::Partitioned } else { Shape::WithPackets };
        assert_eq!((host.plan.shape, brings(&host), host.away), (shape, is_brought, 0.0));
        assert_rests(&mut host, 120);
    }
}

/// pgbench's transaction has 7 requests, and changes 4 rows in about 35 blocks.
#[test]
fn tenants_that_write_are_partitioned_where_readers_of_as_many_blocks_follow_their_packets() {
    for (changed, shape) in [(4.0, Shape::Partitioned), (0.0, Shape::WithPackets)] {
        let mut host = two_databases(EVEN, true);
        (host.blocks_a_packet, host.changed_share) = (35.0 / 7.0, changed / 35.0);
        host.run(60);
        assert_eq!((host.plan.shape, host.away), (shape, 0.0));
        assert_rests(&mut host, 120);
    }
}

#[test]
fn the_shape_changes_with_the_load_and_steering_ends_with_the_partition() {
    let mut host = two_databases(EVEN, true);
    host.run(40);
    for (blocks, shape) in [(500.0, Shape::Partitioned), (2.0, Shape::WithPackets)] {
        host.blocks_a_packet = blocks;
        host.run(60);
        assert_eq!((host.plan.shape, host.away), (shape, 0.0));
        assert_eq!(brings(&host), shape == Shape::Partitioned);
        assert_rests(&mut host, 120);
    }
}

#[test]
fn a_rule_wins_over_the_packets_which_then_come_to_the_backends() {
    let mut host = two_databases(EVEN, true);
    host.run(40);
    let node = NodeId(1);
    host.policy.pools.rules =
        vec![Rule { database: Some("db10".into()), role: None, application: None, node }];
    host.run(30);
    assert_eq!((host.pools_of(0).first(), host.pools_of(0).len()), (Some(node), 1));
    assert!(brings(&host));
}

#[test]
fn following_packets_is_undone_if_it_hurts() {
    let mut host = one_database(EVEN, 12.0);
    host.speed = |plan| if plan.shape == Shape::WithPackets { 0.4 } else { 1.0 };
    host.run(45);
    assert_eq!((host.changes.last().unwrap().1.kind, host.plan.pools.len()), (ChangeKind::Undo, 0));
}
