//! What each backend has been touching, as counts of samples that fade with time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::connections::{Card, Flow};
use super::samples::{Identity, Load, Subject, Target};
use super::situation::Situation;
use crate::observation::Cluster;
use crate::{Bytes, NodeId, Pid, PoolId, PoolSet};

/// Counts for a bounded number of keys; a new key takes the place of the faintest.
#[derive(Clone, Debug)]
pub struct Tally<K>(Vec<(K, f32)>);

impl<K> Default for Tally<K> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<K: Copy + PartialEq> Tally<K> {
    const MOST_KEYS: usize = 32;
    const FADED: f32 = 0.05;

    fn count(&mut self, key: K) {
        if let Some((_, count)) = self.0.iter_mut().find(|(known, _)| *known == key) {
            *count += 1.0;
        } else if self.0.len() < Self::MOST_KEYS {
            self.0.push((key, 1.0));
        } else if let Some(faintest) = self.0.iter_mut().min_by(|a, b| a.1.total_cmp(&b.1)) {
            *faintest = (key, 1.0);
        }
    }

    fn fade(&mut self, factor: f32) {
        self.0.retain_mut(|(_, count)| {
            *count *= factor;
            *count > Self::FADED
        });
    }

    pub fn entries(&self) -> &[(K, f32)] {
        &self.0
    }

    pub fn total(&self) -> f64 {
        self.0.iter().map(|(_, count)| f64::from(*count)).sum()
    }
}

/// A client backend, together with its parallel workers.
#[derive(Clone, Debug)]
pub struct Member {
    pub pid: Pid,
    pub identity: Identity,
    pub pooler: Option<NodeId>,
    pub born_on: Option<NodeId>,
    /// The pools that its operator has it run on, if they have set its CPUs.
    pub by_hand: Option<PoolSet>,
    pub touched: Tally<Subject>,
    /// Where the data that it touched was.
    pub data_on: Tally<NodeId>,
    /// In the last second.
    pub load: Load,
    /// Over the last several.
    pub demand: f64,
    /// The pools that its group was last given.
    pub home: Option<Arc<PoolSet>>,
    pub pool: Option<PoolId>,
    pub in_pool_since: Duration,
    /// Set if its client is on another host.
    pub flow: Option<Flow>,
}

#[derive(Clone, Debug, Default)]
pub struct Evidence {
    /// In pid order.
    pub members: Vec<Member>,
    /// What backends touched that were too short-lived to become members.
    pub transient: Tally<Subject>,
    /// Data samples a second.
    pub traffic: f64,
    pub card: Card,
    census: BTreeMap<Option<Subject>, f64>,
    census_total: f64,
    segment_bytes: Bytes,
    last_update: Option<Duration>,
}

impl Evidence {
    /// Counts fade at the pace that leaves a busy backend about this many.
    const SAMPLES_A_BACKEND: f64 = 100.0;
    const MEMORY_SECONDS: (f64, f64) = (5.0, 400.0);
    const SMOOTHING: f64 = 0.3;

    pub fn update(&mut self, situation: &Situation) {
        let Situation { cluster, now, .. } = *situation;
        let elapsed = self.last_update.replace(now).map_or(1.0, |last| (now - last).as_secs_f64());
        self.follow_backends(situation);
        let looks = self.members.iter_mut().filter_map(|member| {
            Some((cluster.connections.get(&member.pid)?, member.flow.get_or_insert_default()))
        });
        self.card.learn(situation, looks);
        let data = cluster.touches.iter().filter(|touch| matches!(touch.target, Target::Data(_)));
        self.traffic += Self::SMOOTHING * (data.count() as f64 / elapsed.max(0.1) - self.traffic);
        self.fade(elapsed);
        self.count_touches(cluster);
        self.count_census(cluster);
    }

    pub fn index_of(&self, pid: Pid) -> Option<usize> {
        self.members.binary_search_by_key(&pid, |member| member.pid).ok()
    }

    pub fn load(&self) -> Load {
        self.members.iter().map(|member| member.load).sum()
    }

    pub fn demand(&self) -> f64 {
        self.members.iter().map(|member| member.demand).sum()
    }

    pub fn busy_members(&self) -> usize {
        self.members.iter().filter(|member| member.demand > 0.002).count()
    }

    /// The backends that work for a client on another host now.
    pub fn busy_flows(&self) -> impl Iterator<Item = (&Member, &Flow)> {
        let busy = self.members.iter().filter(|member| member.load.running > 0.0);
        busy.filter_map(|member| Some((member, member.flow.as_ref()?)))
    }

    /// The share of those that last ran in another pool than their packets arrived in.
    pub fn away_from_packets(&self) -> Option<f64> {
        let all = self.busy_flows().count();
        let away = self.busy_flows().filter(|(_, flow)| flow.is_away).count();
        (all > 0).then(|| away as f64 / all as f64)
    }

    /// An estimate of the buffers that it fills.
    pub fn size_of(&self, subject: Subject) -> Bytes {
        let share = self.census.get(&Some(subject)).map_or(0.0, |count| count / self.census_total);
        Bytes((share * self.segment_bytes.0 as f64) as u64)
    }

    fn follow_backends(&mut self, &Situation { setting, cluster, now, .. }: &Situation) {
        let mut leaders: Vec<_> =
            cluster.backends.iter().filter(|one| one.leader.is_none()).collect();
        leaders.sort_unstable_by_key(|backend| backend.pid);
        let mut known = std::mem::take(&mut self.members).into_iter().peekable();
        self.members.reserve(leaders.len());
        for backend in leaders {
            while known.next_if(|member| member.pid < backend.pid).is_some() {}
            let mut member =
                known.next_if(|member| member.pid == backend.pid).unwrap_or_else(|| Member {
                    pid: backend.pid,
                    identity: Identity::default(),
                    pooler: None,
                    born_on: backend.born_on,
                    by_hand: None,
                    touched: Tally::default(),
                    data_on: Tally::default(),
                    load: Load::default(),
                    demand: backend.load.demand(),
                    home: None,
                    pool: None,
                    in_pool_since: now,
                    flow: None,
                });
            if member.identity != backend.identity {
                member.identity = backend.identity.clone();
            }
            (member.pooler, member.load) = (backend.pooler, backend.load);
            member.by_hand = cluster
                .by_hand
                .get(&member.pid)
                .map(|cpus| cpus.iter().filter_map(|cpu| setting.pool_of_cpu(cpu)).collect());
            self.members.push(member);
        }
        for worker in &cluster.backends {
            if let Some(leader) = worker.leader.and_then(|pid| self.index_of(pid)) {
                self.members[leader].load += worker.load;
            }
        }
        for member in &mut self.members {
            member.demand += Self::SMOOTHING * (member.load.demand() - member.demand);
        }
    }

    /// One pace for all, so that counts stay in proportion to real use.
    fn fade(&mut self, elapsed: f64) {
        let (shortest, longest) = Self::MEMORY_SECONDS;
        let wanted = Self::SAMPLES_A_BACKEND * self.busy_members().max(1) as f64;
        let memory = (wanted / self.traffic.max(1e-9)).clamp(shortest, longest);
        let factor = (-elapsed / memory).exp() as f32;
        self.transient.fade(factor);
        for member in &mut self.members {
            member.touched.fade(factor);
            member.data_on.fade(factor);
        }
    }

    fn count_touches(&mut self, cluster: &Cluster) {
        let workers = cluster.backends.iter().filter_map(|one| Some((one.pid, one.leader?)));
        let leader_of: BTreeMap<Pid, Pid> = workers.collect();
        for touch in &cluster.touches {
            let Target::Data(subject) = touch.target else { continue };
            match self.index_of(*leader_of.get(&touch.pid).unwrap_or(&touch.pid)) {
                Some(at) => {
                    self.members[at].touched.count(subject);
                    self.members[at].data_on.count(touch.memory_node);
                }
                None => self.transient.count(subject),
            }
        }
    }

    fn count_census(&mut self, cluster: &Cluster) {
        self.segment_bytes = cluster.segment_bytes;
        self.census.retain(|_, count| {
            *count *= 0.9;
            *count > 0.2
        });
        for &occupant in &cluster.census {
            *self.census.entry(occupant).or_default() += 1.0;
        }
        self.census_total = self.census_total * 0.9 + cluster.census.len() as f64;
    }
}
