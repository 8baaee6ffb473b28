//! Several clusters on an imaginary host, under noisy loads and a fair scheduler.

use std::collections::BTreeMap;
use std::time::Duration;

use numasteer_model::bounds::Bounds;
use numasteer_model::observation::{Cluster, Host, Observation};
use numasteer_model::placement::decide::{Decider, DesiredCluster, SteeringPolicy};
use numasteer_model::placement::{Backend, Load};
use numasteer_model::policy::{ClusterPolicy, PoolsBy, Strategy};
use numasteer_model::topology::{Cache, Topology};
use numasteer_model::{Bytes, ClusterName, CpuSet, NodeId, NodeSet, Pid};

use crate::host::Dice;

const BACKENDS: u32 = 12;
const CPUS_A_NODE: u32 = 4;
const NODE_MEMORY: Bytes = Bytes::gib(16);

struct Server {
    policy: ClusterPolicy,
    demand: f64,
    seen: Cluster,
    desired: Option<DesiredCluster>,
}

struct Simulation {
    topology: Topology,
    servers: BTreeMap<ClusterName, Server>,
    decider: Decider,
    dice: Dice,
    second: u64,
    changes: usize,
    /// CPUs' worth of waiting that idle CPUs could have served, in the last second.
    wasted: f64,
    /// The share of its time that each CPU of node 0 loses between one backend and the next.
    wake_up_delay: f64,
}

impl Simulation {
    /// Each with a segment of 1 GB that lies evenly on all nodes.
    fn new(nodes: u32, demands: &[f64], seed: u64) -> Self {
        let topology = Topology::uniform(nodes, CPUS_A_NODE, NODE_MEMORY);
        let server = |(at, &demand): (usize, &f64)| {
            let bounds = Bounds { cpus: topology.online_cpus(), memory: None };
            let mut seen = Cluster { bounds, can_move_pages: true, ..Cluster::default() };
            spread(&mut seen, Bytes::gib(1), &(0..nodes).map(NodeId).collect());
            (name(at), Server { policy: ClusterPolicy::default(), demand, seen, desired: None })
        };
        let servers = demands.iter().enumerate().map(server).collect();
        Self {
            topology,
            servers,
            decider: Decider::default(),
            dice: Dice(seed),
            second: 0,
            changes: 0,
            wasted: 0.0,
            wake_up_delay: 0.0,
        }
    }

    fn server(&mut self, at: usize) -> &mut Server {
        self.servers.get_mut(&name(at)).unwrap()
    }

    fn homes(&self) -> Vec<String> {
        let home = |it: &Server| {
            let holding = it.seen.segment_on.iter().filter(|(_, bytes)| **bytes > Bytes::ZERO);
            holding.map(|(&node, _)| node).collect::<NodeSet>().to_string()
        };
        self.servers.values().map(home).collect()
    }

    fn run(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.second += 1;
            let observation = self.observe();
            let policies = self.servers.iter().map(|(name, server)| (name, &server.policy));
            let policy = SteeringPolicy::new(&ClusterPolicy::default(), policies);
            for (name, desired) in self.decider.decide(&policy, &observation).clusters {
                let (server, desired) = (self.servers.get_mut(&name).unwrap(), desired.unwrap());
                self.changes += desired.changes.len();
                if let Some(pages) = desired.plan.pages.as_ref().filter(|it| !it.moves_nothing()) {
                    let size = server.seen.segment_bytes;
                    spread(&mut server.seen, size, &pages.spread);
                }
                server.desired = Some(desired);
            }
        }
    }

    /// Each CPU's time goes in small, equal turns to the backends that may use it and want more.
    fn observe(&mut self) -> Observation {
        let mut backends: Vec<(CpuSet, Load)> = Vec::new();
        for Server { demand, seen, desired, .. } in self.servers.values() {
            let each = demand / f64::from(BACKENDS) * (0.9 + 0.2 * self.dice.unit());
            for pid in (0..BACKENDS).map(Pid) {
                let pins = desired.as_ref().map(|desired| &desired.pins);
                let pool = pins.and_then(|pins| pins.pools.get(pins.members.get(&pid)?));
                let cpus = pool.map_or(&seen.bounds.cpus, |pool| &pool.cpus).clone();
                backends.push((cpus, Load { running: 0.0, waiting: each }));
            }
        }
        let mut idle: BTreeMap<_, f64> =
            self.topology.online_cpus().iter().map(|it| (it, 1.0)).collect();
        for _ in 0..50 {
            for (cpus, load) in &mut backends {
                let idlest = cpus.iter().max_by(|a, b| idle[a].total_cmp(&idle[b])).unwrap();
                let turn = idle[&idlest].min(load.waiting).min(0.02);
                idle.insert(idlest, idle[&idlest] - turn);
                *load = Load { running: load.running + turn, waiting: load.waiting - turn };
            }
        }
        self.wasted =
            backends.iter().map(|(_, it)| it.waiting).sum::<f64>().min(idle.values().sum());
        idle.values_mut().take(CPUS_A_NODE as usize).for_each(|it| *it += self.wake_up_delay);
        for (server, own) in self.servers.values_mut().zip(backends.chunks(BACKENDS as usize)) {
            let backend = |(pid, &(_, load))| Backend {
                pid: Pid(pid),
                identity: Default::default(),
                leader: None,
                pooler: None,
                born_on: None,
                load,
            };
            server.seen.backends = (0..).zip(own).map(backend).collect();
            server.seen.tps = Some(own.iter().map(|(_, load)| 1000.0 * load.running).sum());
        }
        let used = |node| self.servers.values().map(|server| server.seen.bytes_on(node)).sum();
        let room =
            self.topology.nodes.iter().map(|it| (it.id, NODE_MEMORY.saturating_sub(used(it.id))));
        Observation {
            at: Duration::from_secs(self.second),
            unix_time: 0,
            host: Host {
                topology: self.topology.clone().into(),
                caches: self.topology.nodes.iter().flat_map(|node| halves_of(&node.cpus)).collect(),
                idle,
                room: room.collect(),
                ..Host::default()
            },
            clusters: self
                .servers
                .iter()
                .map(|(name, it)| (name.clone(), it.seen.clone()))
                .collect(),
        }
    }

    #[track_caller]
    fn assert_rests(&mut self) {
        let changes = self.changes;
        self.run(200);
        assert_eq!((self.changes - changes, self.wasted < 0.3), (0, true), "{:?}", self.homes());
    }
}

fn name(at: usize) -> ClusterName {
    ClusterName::like(&format!("c{at:02}"))
}

fn spread(seen: &mut Cluster, size: Bytes, nodes: &NodeSet) {
    seen.segment_on = nodes.iter().map(|node| (node, Bytes(size.0 / nodes.len() as u64))).collect();
    (seen.segment_bytes, seen.is_settled) = (size, true);
}

#[test]
fn like_clusters_are_dealt_out_evenly_and_then_nothing_changes() {
    for (nodes, clusters, demand) in
        [(2, 2, 7.0), (2, 2, 0.5), (4, 4, 6.0), (4, 12, 1.0), (2, 20, 0.1)]
    {
        let mut simulation = Simulation::new(nodes, &vec![demand; clusters], u64::from(nodes));
        simulation.run(40);
        let homes = simulation.homes();
        for node in 0..nodes {
            let here = homes.iter().filter(|home| **home == node.to_string()).count();
            assert_eq!(here, clusters / nodes as usize, "{homes:?}");
        }
        simulation.assert_rests();
    }
}

#[test]
fn a_longer_queue_that_gets_no_more_cpu_time_keeps_no_cluster_on_two_nodes() {
    let mut simulation = Simulation::new(2, &[7.5, 4.5], 3);
    simulation.run(40);
    assert_eq!(simulation.homes(), ["0", "1"]);
    simulation.assert_rests();
}

#[test]
fn a_cluster_that_outgrows_its_node_gets_idle_cpus_in_seconds_and_later_gives_them_back() {
    let mut simulation = Simulation::new(2, &[1.1, 1.1, 1.1], 1);
    simulation.run(40);
    assert!(simulation.homes().iter().all(|home| home.len() == 1));
    simulation.server(0).demand = 5.2;
    simulation.run(1);
    assert!(simulation.wasted > 1.0, "the load does not call for more");
    simulation.run(5);
    assert!(simulation.wasted < 0.3, "{}", simulation.wasted);
    simulation.run(90);
    simulation.assert_rests();
    simulation.server(0).demand = 1.1;
    simulation.run(90);
    assert_eq!(
        simulation.server(0).desired.as_ref().unwrap().pins.members.len(),
        BACKENDS as usize
    );
    simulation.assert_rests();
}

#[test]
fn a_node_that_its_own_workers_want_is_not_lent_for_the_gaps_between_them() {
    let mut simulation = Simulation::new(4, &[8.0; 4], 5);
    simulation.run(40);
    simulation.wake_up_delay = 0.25;
    simulation.assert_rests();
}

#[test]
fn the_others_keep_clear_of_one_that_its_operator_binds_and_nothing_idle_or_off_moves() {
    let mut simulation = Simulation::new(2, &[3.0, 3.0, 0.0, 0.2, 0.2], 2);
    let bound = &mut simulation.server(1).seen;
    bound.bounds.cpus = "0-3".parse().unwrap();
    spread(bound, Bytes::gib(1), &"0".parse().unwrap());
    simulation.server(3).policy.placement.strategy = Strategy::Off;
    simulation.server(4).seen.is_paused = true;
    simulation.run(40);
    assert_eq!(simulation.homes(), ["1", "0", "0-1", "0-1", "0-1"]);
    simulation.assert_rests();
}

#[test]
fn a_segment_too_large_for_one_node_gets_two() {
    let mut simulation = Simulation::new(4, &[1.0, 1.0, 1.0], 3);
    spread(&mut simulation.server(0).seen, Bytes::gib(20), &"0-3".parse().unwrap());
    simulation.run(180);
    let sizes = simulation.homes().into_iter().map(|home| home.parse::<NodeSet>().unwrap().len());
    assert_eq!(sizes.collect::<Vec<_>>(), [2, 1, 1]);
    simulation.assert_rests();
}

#[test]
fn a_stranger_crowds_nobody_off_a_node_by_its_size_or_its_load() {
    for (size, demand) in [(Bytes::gib(14), 0.0), (Bytes::gib(21), 0.0), (Bytes::gib(1), 40.0)] {
        let mut alone = Simulation::new(2, &[2.0, 2.0], 1);
        let mut beside = Simulation::new(2, &[2.0, 2.0, demand], 1);
        // Few of its pages have been touched, and those are on node 0.
        let stranger = &mut beside.server(2).seen;
        spread(stranger, Bytes::mib(64), &NodeSet::single(NodeId(0)));
        (stranger.segment_bytes, stranger.is_stranger) = (size, true);
        stranger.bounds.memory = Some(NodeSet::single(NodeId(0)));
        stranger.can_move_pages = false;
        for host in [&mut alone, &mut beside] {
            for at in 0..2 {
                spread(&mut host.server(at).seen, Bytes::gib(4), &"0-1".parse().unwrap());
            }
            host.run(60);
        }
        let sorted = |host: &Simulation| {
            let mut homes = host.homes()[..2].to_vec();
            homes.sort();
            homes
        };
        assert_eq!(sorted(&alone), ["0", "1"]);
        assert_eq!(sorted(&beside), ["0", "1"], "{size}, {demand}");
    }
}

#[test]
fn a_new_daemon_leaves_each_cluster_where_its_pages_are() {
    let mut simulation = Simulation::new(4, &[3.0; 4], 4);
    for (at, node) in ["2", "0", "3", "1"].into_iter().enumerate() {
        spread(&mut simulation.server(at).seen, Bytes::gib(1), &node.parse().unwrap());
    }
    simulation.run(40);
    assert_eq!(simulation.homes(), ["2", "0", "3", "1"]);
}

fn halves_of(cpus: &CpuSet) -> [Cache; 2] {
    let first: CpuSet = cpus.iter().take(cpus.len() / 2).collect();
    [cpus.difference(&first), first].map(|cpus| Cache { cpus, size_bytes: None })
}

/// The CPUs of all of a cluster's pinned backends.
fn cpus_of(host: &mut Simulation, at: usize) -> String {
    let pins = &host.server(at).desired.as_ref().unwrap().pins;
    let each = pins.members.values().flat_map(|pool| pins.pools[pool].cpus.iter());
    each.collect::<CpuSet>().to_string()
}

#[test]
fn on_one_node_two_light_clusters_take_a_cache_each_if_asked_to() {
    let mut host = Simulation::new(1, &[0.8, 0.8], 1);
    host.run(60);
    assert_eq!([0, 1].map(|at| cpus_of(&mut host, at)), ["", ""]);
    host.servers.values_mut().for_each(|it| it.policy.pools.by = PoolsBy::Cache);
    host.run(60);
    let mut held = [0, 1].map(|at| cpus_of(&mut host, at));
    held.sort();
    assert_eq!(held, ["0-1", "2-3"]);
}

#[test]
fn a_primary_leaves_a_node_to_its_standby_but_borrows_what_idles_there() {
    let mut host = Simulation::new(2, &[2.0, 0.1], 1);
    host.server(1).policy.engine.standby_of = Some(name(0));
    host.run(30);
    assert_eq!((host.homes()[0].as_str(), cpus_of(&mut host, 0).as_str()), ("0", "0-3"));
    let standby = host.server(1).desired.clone().unwrap();
    assert_eq!(standby.pins.limit.unwrap().to_string(), "4-7");
    assert_eq!(standby.plan.pages.unwrap().spread.to_string(), "1");
    host.server(0).demand = 7.0;
    host.run(30);
    assert!(host.wasted < 0.1 && host.homes()[0] == "0", "{:.2} CPUs wasted", host.wasted);
}

#[test]
fn only_a_server_that_is_being_launched_has_its_first_pages_evened_out() {
    let homes = |is_starting| {
        let mut host = Simulation::new(2, &[0.0], 1);
        spread(&mut host.server(0).seen, Bytes::mib(12), &NodeSet::single(NodeId(0)));
        host.server(0).seen.is_starting = is_starting;
        host.run(1);
        host.homes()
    };
    assert_eq!([homes(true), homes(false)], [["0-1"], ["0"]]);
}
