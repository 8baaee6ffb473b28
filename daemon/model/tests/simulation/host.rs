//! An imaginary host for the `Decider`: tenants with noisy loads, a fair scheduler, a sampler,
//! and pages that move as fast as the budget allows.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use numasteer_model::bounds::Bounds;
use numasteer_model::ids::Oid;
use numasteer_model::layout::Layout;
use numasteer_model::observation::{self, Cluster, Observation};
use numasteer_model::packets::{SteeringRequest, SteeringState};
use numasteer_model::placement::decide::{Decider, SteeringPolicy};
use numasteer_model::placement::{
    Backend, Change, Connection, Identity, Load, Pacing, Plan, Relation, Subject, Target, Touch,
};
use numasteer_model::policy::ClusterPolicy;
use numasteer_model::status::Pace;
use numasteer_model::topology::Topology;
use numasteer_model::{Bytes, ClusterName, CpuSet, NodeId, NodeSet, Pid, PoolId, Rate};

/// Pages move in lumps of this size, which keeps a terabyte cheap to simulate.
const LUMP: Bytes = Bytes::mib(32);
const FILES_A_TENANT: u32 = 6;

/// SplitMix64.
pub struct Dice(pub u64);

impl Dice {
    pub fn unit(&mut self) -> f64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ mixed >> 31) >> 11) as f64 / (1u64 << 53) as f64
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.unit() * bound as f64) as usize
    }
}

pub struct Tenant {
    pub database: u32,
    pub pids: Vec<Pid>,
    /// The CPUs that its backends want in all.
    pub demand: f64,
    identity: Identity,
}

/// How clients' packets reach the backends.
#[derive(Clone, Copy)]
pub enum Card {
    /// To the node that this gives for the backend's pid.
    Hashes(fn(u32) -> u32),
    Follows,
}

pub struct Host {
    /// With none, the clients are local.
    pub card: Option<Card>,
    pub blocks_a_packet: f64,
    /// The share of the blocks in which a row is changed.
    pub changed_share: f64,
    /// The share of the backends that ran away from their packets in the last second.
    pub away: f64,
    pub steering: Option<SteeringRequest>,
    pub refuses_steering: bool,
    /// The share that a node idles at least, as when its clients are slow to answer.
    pub least_idle: BTreeMap<NodeId, f64>,
    pub policy: ClusterPolicy,
    pub topology: Arc<Topology>,
    layout: Layout,
    /// The backends whose CPUs the operator has set.
    pub by_hand: BTreeMap<Pid, CpuSet>,
    pub tenants: Vec<Tenant>,
    /// The share of every tenant's accesses that go to one table in database 1.
    pub common_share: f64,
    /// Samples a second on data, when every CPU is busy.
    pub sample_rate: f64,
    pub sampling: Pace,
    sample_share: f64,
    /// The share of the budget at which pages may move.
    move_pace: f64,
    /// Multiplies throughput, by the plan in force.
    pub speed: fn(&Plan) -> f64,
    pub plan: Plan,
    pub changes: Vec<(u64, Change)>,
    pub second: u64,
    pub moved: Bytes,
    pub remote: f64,
    /// CPUs' worth of waiting that idle CPUs could have served.
    pub wasted: f64,
    pub lumps: BTreeMap<Subject, Vec<NodeId>>,
    decider: Decider,
    pacing: Pacing,
    settled: bool,
    dice: Dice,
    next_pid: u32,
}

fn subject(database: u32, file: u32) -> Subject {
    Subject::Relation(Relation { database: Oid(database), file: Oid(file) })
}

fn node_of(pool: PoolId) -> NodeId {
    let PoolId::Node(node) = pool else { panic!("this host's pools are nodes") };
    node
}

impl Host {
    pub fn new(topology: Topology, policy: &ClusterPolicy, seed: u64) -> Self {
        let layout = Layout::resolve(policy, &topology).unwrap();
        let lumps = BTreeMap::from([(subject(1, 1), layout.memory_nodes.iter().collect())]);
        Self {
            card: None,
            blocks_a_packet: 4.0,
            changed_share: 0.0,
            away: 0.0,
            steering: None,
            refuses_steering: false,
            least_idle: BTreeMap::new(),
            policy: policy.clone(),
            topology: topology.into(),
            layout,
            by_hand: BTreeMap::new(),
            tenants: Vec::new(),
            common_share: 0.0,
            sample_rate: 800.0,
            sampling: Pace::Full,
            sample_share: 1.0,
            move_pace: 0.0,
            speed: |_| 1.0,
            plan: Plan::default(),
            changes: Vec::new(),
            second: 0,
            moved: Bytes::ZERO,
            remote: 1.0,
            wasted: 0.0,
            lumps,
            decider: Decider::default(),
            pacing: Pacing::default(),
            settled: true,
            dice: Dice(seed),
            next_pid: 100,
        }
    }

    /// Its pages start out interleaved.
    pub fn add_tenant(&mut self, database: u32, backends: usize, demand: f64, size: Bytes) {
        let nodes = &self.layout.memory_nodes;
        let first_file = 100 + FILES_A_TENANT * self.tenants.len() as u32;
        let lumps = (size.0 / LUMP.0).div_ceil(FILES_A_TENANT.into()) as usize;
        for file in 0..FILES_A_TENANT {
            let spread = nodes.iter().cycle().skip(self.dice.below(nodes.len())).take(lumps);
            self.lumps.insert(subject(database, first_file + file), spread.collect());
        }
        let identity = Identity {
            database: Some(format!("db{database}").into()),
            role: Some("app".into()),
            application: None,
        };
        self.tenants.push(Tenant { database, pids: vec![Pid(0); backends], demand, identity });
        self.reconnect(self.tenants.len() - 1);
    }

    pub fn reconnect(&mut self, tenant: usize) {
        for pid in &mut self.tenants[tenant].pids {
            (*pid, self.next_pid) = (Pid(self.next_pid), self.next_pid + 1);
        }
    }

    /// As when the daemon is restarted: backends are freed, and only the pages remember anything.
    pub fn restart(&mut self) {
        self.decider = Decider::default();
        self.sample_share = 1.0;
        self.plan = Plan::default();
        self.moved = Bytes::ZERO;
    }

    pub fn size(&self) -> Bytes {
        Bytes(self.lumps.values().map(|lumps| lumps.len() as u64 * LUMP.0).sum())
    }

    pub fn pools_of(&self, tenant: usize) -> NodeSet {
        self.tenants[tenant].pids.iter().filter_map(|pid| self.node_of(*pid)).collect()
    }

    fn node_of(&self, backend: Pid) -> Option<NodeId> {
        self.plan.pools.get(&backend).copied().map(node_of)
    }

    pub fn run(&mut self, seconds: u64) {
        for _ in 0..seconds {
            let observation = self.observe();
            self.decide(&observation);
            self.move_pages();
        }
    }

    pub fn decide(&mut self, observation: &Observation) {
        let name = ClusterName::default();
        let mut policy = SteeringPolicy::new(&self.policy, [(&name, &self.policy)]);
        policy.move_budget = Some(self.policy.placement.move_budget);
        let mut all = self.decider.decide(&policy, observation);
        let desired = all.clusters.remove(&name).unwrap().unwrap();
        self.steering = all.packets;
        self.plan = desired.plan;
        self.sampling = desired.sampling;
        self.sample_share = desired.sample_share;
        self.move_pace = desired.pace;
        self.changes.extend(desired.changes.into_iter().map(|change| (self.second, change)));
    }

    pub fn observe(&mut self) -> Observation {
        self.second += 1;
        let mut wants = Vec::new();
        for (tenant, about) in self.tenants.iter().enumerate() {
            let each = about.demand / about.pids.len() as f64 * (0.85 + 0.3 * self.dice.unit());
            for &pid in &about.pids {
                wants.push((tenant, pid, self.node_of(pid), each * (0.5 + self.dice.unit())));
            }
        }
        let schedule = Schedule::of(self, wants.iter().map(|&(_, _, pool, want)| (pool, want)));
        let capacity = self.layout.engine_cpus.len() as f64;
        // The remote share is judged on all that the full rate would give, also while sampling rests.
        let (sample_rate, share, mut touches) = (self.sample_rate, self.sample_share, Vec::new());
        let mut cluster = Cluster {
            bounds: Bounds { cpus: self.topology.online_cpus(), memory: None },
            by_hand: self.by_hand.clone(),
            can_move_pages: true,
            segment_bytes: self.size(),
            is_settled: self.settled,
            ..Cluster::default()
        };
        for (tenant, pid, pool, want) in wants {
            let running = want * schedule.served(pool);
            let (identity, load) =
                (self.tenants[tenant].identity.clone(), Load { running, waiting: want - running });
            cluster.backends.push(Backend {
                pid,
                identity,
                leader: None,
                pooler: None,
                born_on: None,
                load,
            });
            if let Some(card) = self.card {
                let runs_on = schedule.draw_node(pool, &mut self.dice);
                cluster.connections.insert(pid, self.connection(card, pid, runs_on, running));
            }
            for _ in 0..(sample_rate * running / capacity + self.dice.unit()) as usize {
                let cpu_node = schedule.draw_node(pool, &mut self.dice);
                touches.push(self.touch(tenant, pid, cpu_node));
            }
        }
        let load: Load = cluster.backends.iter().map(|backend| backend.load).sum();
        let connections = || cluster.connections.values();
        let away = connections().filter(|it| it.arrives_on != it.runs_on).count();
        self.away = away as f64 / cluster.backends.len() as f64;
        cluster.blocks = Some(connections().map(|it| it.packets * self.blocks_a_packet).sum());
        cluster.changed_blocks = cluster.blocks.map(|blocks| blocks * self.changed_share);
        self.wasted = load.waiting.min(capacity - load.running);
        let remote = touches.iter().filter(|touch| touch.cpu_node != touch.memory_node).count();
        self.remote = remote as f64 / touches.len().max(1) as f64;
        touches.retain(|_| share == 1.0 || self.dice.unit() < share);
        cluster.touches = touches;
        (cluster.remote_share, cluster.tps) =
            (Some(self.remote), Some(1000.0 * load.running * (self.speed)(&self.plan)));
        let host = self.describe_host(&mut cluster, &schedule);
        let (at, clusters) =
            (Duration::from_secs(self.second), [(ClusterName::default(), cluster)]);
        Observation { at, unix_time: self.second, host, clusters: clusters.into() }
    }

    fn packet_steering(&self) -> SteeringState {
        match &self.steering {
            _ if self.refuses_steering => SteeringState::Unavailable,
            Some(request) if request.brings => SteeringState::On,
            _ => SteeringState::Off,
        }
    }

    fn connection(&self, card: Card, pid: Pid, runs_on: NodeId, running: f64) -> Connection {
        let cpu = |node: u32| self.topology.nodes[node as usize].cpus.first().unwrap();
        let arrives_on = match card {
            Card::Hashes(hash) if self.packet_steering() != SteeringState::On => hash(pid.0),
            _ => runs_on.0,
        };
        let packets = 40_000.0 * running / self.blocks_a_packet;
        Connection { arrives_on: cpu(arrives_on), runs_on: cpu(runs_on.0), packets }
    }

    fn touch(&mut self, tenant: usize, pid: Pid, cpu_node: NodeId) -> Touch {
        let file = (self.dice.unit().powi(2) * f64::from(FILES_A_TENANT)) as u32;
        let own =
            subject(self.tenants[tenant].database, 100 + FILES_A_TENANT * tenant as u32 + file);
        let touched = if self.dice.unit() < self.common_share { subject(1, 1) } else { own };
        let lumps = &self.lumps[&touched];
        Touch {
            pid,
            cpu_node,
            memory_node: lumps[self.dice.below(lumps.len())],
            target: Target::Data(touched),
        }
    }

    fn describe_host(&mut self, cluster: &mut Cluster, schedule: &Schedule) -> observation::Host {
        let all: Vec<(Subject, NodeId)> = self
            .lumps
            .iter()
            .flat_map(|(&subject, lumps)| lumps.iter().map(move |&node| (subject, node)))
            .collect();
        for &(_, node) in &all {
            *cluster.segment_on.entry(node).or_default() += LUMP;
        }
        let mut host = observation::Host { topology: self.topology.clone(), ..Default::default() };
        host.packet_steering = self.packet_steering();
        for node in &self.topology.nodes {
            host.room.insert(node.id, node.memory_bytes.saturating_sub(cluster.bytes_on(node.id)));
            let idle = schedule.idle(node.id) / node.cpus.len() as f64;
            let idle = self.least_idle.get(&node.id).map_or(idle, |least| idle.max(*least));
            host.idle.extend(node.cpus.iter().map(|cpu| (cpu, idle)));
        }
        cluster.census = (0..128).map(|_| Some(all[self.dice.below(all.len())].0)).collect();
        host
    }

    fn move_pages(&mut self) {
        let Some(pages) = &self.plan.pages else { return };
        let budget = self.policy.placement.move_budget.0.0 as f64 * self.move_pace;
        self.pacing.refill(Rate(Bytes(budget as u64)), Duration::from_secs(self.second));
        self.settled = true;
        for (&subject, lumps) in &mut self.lumps {
            let homes = vec![Some(pages.home_of(subject)); lumps.len()];
            let nodes: Vec<_> = lumps.iter().copied().map(Some).collect();
            for one in numasteer_model::placement::moves_in_slice(0, &homes, &nodes) {
                if !pages.lets_move(one.from, pages.home_of(subject)) {
                    continue;
                }
                self.settled = false;
                if self.pacing.pages_allowed(LUMP, Duration::ZERO) == 0 {
                    return;
                }
                self.pacing.record_call(1, 0, LUMP, Duration::ZERO, Duration::ZERO);
                lumps[one.page as usize] = one.to;
                self.moved += LUMP;
            }
        }
    }
}

/// How a fair scheduler spreads each pool's demand over the nodes that it may use.
struct Schedule {
    /// For each pool, and for the unpinned as `None`: its share on each node.
    shares: BTreeMap<Option<NodeId>, Vec<(NodeId, f64)>>,
    /// For each node: the demand on it, and its CPUs.
    nodes: BTreeMap<NodeId, (f64, f64)>,
}

impl Schedule {
    fn of(host: &Host, wants: impl Iterator<Item = (Option<NodeId>, f64)>) -> Self {
        let mut demands: BTreeMap<Option<NodeId>, f64> = BTreeMap::new();
        wants.for_each(|(pool, want)| *demands.entry(pool).or_default() += want);
        let reach = |pool: Option<NodeId>| match pool {
            Some(node) => {
                let lenders = host.plan.borrowed.get(&PoolId::Node(node)).into_iter();
                lenders.flat_map(|it| it.iter().map(node_of)).chain([node]).collect()
            }
            None => host.layout.pool_nodes(),
        };
        let even =
            |nodes: NodeSet| nodes.iter().map(|node| (node, 1.0 / nodes.len() as f64)).collect();
        let shares = demands.keys().map(|&pool| (pool, even(reach(pool)))).collect();
        let nodes = host
            .layout
            .pools
            .iter()
            .map(|pool| (pool.node, (0.0, pool.cpus.len() as f64)))
            .collect();
        let mut schedule = Self { shares, nodes };
        for _ in 0..6 {
            schedule.add_up(&demands);
            for shares in schedule.shares.values_mut() {
                shares.iter_mut().for_each(|(node, share)| {
                    *share *= schedule.nodes[node].1 / (schedule.nodes[node].0 + 1e-9)
                });
                let total: f64 = shares.iter().map(|(_, share)| share).sum();
                shares.iter_mut().for_each(|(_, share)| *share /= total);
            }
        }
        schedule.add_up(&demands);
        schedule
    }

    fn add_up(&mut self, demands: &BTreeMap<Option<NodeId>, f64>) {
        self.nodes.values_mut().for_each(|(demand, _)| *demand = 0.0);
        for (pool, shares) in &self.shares {
            shares.iter().for_each(|(node, share)| {
                self.nodes.get_mut(node).unwrap().0 += share * demands[pool]
            });
        }
    }

    fn served(&self, pool: Option<NodeId>) -> f64 {
        self.shares[&pool]
            .iter()
            .map(|(node, share)| share * (self.nodes[node].1 / self.nodes[node].0).min(1.0))
            .sum()
    }

    fn idle(&self, node: NodeId) -> f64 {
        self.nodes.get(&node).map_or(0.0, |(demand, cpus)| (cpus - demand).max(0.0))
    }

    fn draw_node(&self, pool: Option<NodeId>, dice: &mut Dice) -> NodeId {
        let (shares, mut left) = (&self.shares[&pool], dice.unit());
        let drawn = shares.iter().find(|(_, share)| {
            left -= share;
            left < 0.0
        });
        drawn.unwrap_or(&shares[0]).0
    }
}
