//! The machine, and how busy and full it is.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use numasteer_linux::steering::limits;
use numasteer_linux::steering::load::{self, CpuTicks};
use numasteer_linux::tuning::{Root, topology};
use numasteer_model::observation::Host;
use numasteer_model::topology::{Cache, Topology};
use numasteer_model::{Bytes, CpuId, CpuSet, NodeId, Pid};

/// The share of time that tasks may stall for memory before moves stop, and for how long they do.
const PRESSURE: f64 = 0.10;
const AFTER_PRESSURE: Duration = Duration::from_secs(10);
/// A CPU is listed as online a moment before the cpusets allow it.
const HOTPLUG_SETTLING: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Machine {
    pub topology: Arc<Topology>,
    caches: Arc<[Cache]>,
    pub online: CpuSet,
    /// The CPUs that the kernel was told to leave undisturbed.
    pub shielded: CpuSet,
    second_look: Option<Instant>,
    node_of: BTreeMap<CpuId, NodeId>,
    ticks: BTreeMap<CpuId, CpuTicks>,
    /// The share of the last interval that each CPU idled.
    idle: BTreeMap<CpuId, f64>,
    memory: BTreeMap<NodeId, load::NodeMemory>,
    stall: Option<(Duration, Instant)>,
    pressed_at: Option<Instant>,
}

impl Machine {
    /// Returns whether the topology has changed.
    pub fn refresh(&mut self) -> numasteer_linux::Result<bool> {
        let online = load::online_cpus()?;
        let mut changed = online != self.online;
        if changed || self.second_look.take_if(|at| Instant::now() >= *at).is_some() {
            let (topology, caches) = topology::read_with_caches(&Root::live())?;
            let topology = topology.without_our_limits();
            self.second_look = changed.then(|| Instant::now() + HOTPLUG_SETTLING);
            changed |= topology != *self.topology;
            (self.topology, self.caches) = (topology.into(), caches.into());
            let nodes = self.topology.nodes.iter();
            self.node_of =
                nodes.flat_map(|node| node.cpus.iter().map(|cpu| (cpu, node.id))).collect();
            (self.online, self.shielded) = (online, limits::shielded_cpus());
        }
        self.read_cpus()?;
        let nodes = self.topology.nodes.iter();
        self.memory =
            nodes.filter_map(|node| Some((node.id, load::node_memory(node.id).ok()?))).collect();
        self.read_pressure();
        Ok(changed)
    }

    /// Whether a backend can be away from anything: it has several nodes, or several caches.
    pub fn has_distances(&self) -> bool {
        self.topology.nodes.len() > 1 || self.caches.len() > 1
    }

    /// Reads only how busy the CPUs are. Returns whether they are still the same ones.
    pub fn has_same_cpus(&mut self) -> numasteer_linux::Result<bool> {
        self.read_cpus()?;
        Ok(self.ticks.keys().copied().eq(self.online.iter()))
    }

    /// The share of each node's CPUs, and then of each cache's.
    pub fn idle_shares(&self) -> Vec<f64> {
        let nodes = self.topology.nodes.iter().map(|node| &node.cpus);
        let sets = nodes.chain(self.caches.iter().map(|it| &it.cpus)).filter(|it| !it.is_empty());
        sets.filter_map(|cpus| Some(self.idle(cpus)? / cpus.len() as f64)).collect()
    }

    pub fn observation(&self) -> Host {
        Host {
            topology: self.topology.clone(),
            caches: self.caches.clone(),
            idle: self.idle.clone(),
            room: self.topology.nodes.iter().map(|node| (node.id, self.room(node.id))).collect(),
            is_short_of_memory: self.under_memory_pressure(Instant::now()),
            reachable_memory: limits::memory_nodes(Pid(std::process::id())).ok().flatten(),
            ..Host::default()
        }
    }

    pub fn node_of(&self, cpu: CpuId) -> Option<NodeId> {
        self.node_of.get(&cpu).copied()
    }

    /// CPUs' worth of idle time among `cpus`; `None` until there are two readings.
    pub fn idle(&self, cpus: &CpuSet) -> Option<f64> {
        cpus.iter().map(|cpu| self.idle.get(&cpu)).sum()
    }

    pub fn is_quiet(&self) -> bool {
        self.idle(&self.online).is_some_and(|idle| self.online.len() as f64 - idle < 0.03)
    }

    pub fn free(&self, node: NodeId) -> Option<Bytes> {
        self.memory.get(&node).map(|memory| memory.free)
    }

    /// What can be moved to a node without bringing it near its watermarks.
    fn room(&self, node: NodeId) -> Bytes {
        let (Some(memory), Some(about)) = (self.memory.get(&node), self.topology.node(node)) else {
            return Bytes::ZERO;
        };
        let reserve = Bytes(about.memory_bytes.0 / 32).max(Bytes::mib(64));
        (memory.free + Bytes(memory.reclaimable.0 / 2)).saturating_sub(reserve)
    }

    fn under_memory_pressure(&self, now: Instant) -> bool {
        self.pressed_at.is_some_and(|at| now < at + AFTER_PRESSURE)
    }

    fn read_cpus(&mut self) -> numasteer_linux::Result<()> {
        let ticks = load::cpu_ticks()?;
        let idle_share = |(cpu, now): (&CpuId, &CpuTicks)| {
            let before = self.ticks.get(cpu)?;
            match now.total.saturating_sub(before.total) {
                0 => self.idle.get(cpu).map(|share| (*cpu, *share)),
                total => Some((
                    *cpu,
                    (now.idle.saturating_sub(before.idle) as f64 / total as f64).min(1.0),
                )),
            }
        };
        self.idle = ticks.iter().filter_map(idle_share).collect();
        self.ticks = ticks;
        Ok(())
    }

    /// A kernel without pressure figures leaves the free memory on each node as the only brake.
    fn read_pressure(&mut self) {
        if let Ok(stall) = load::memory_stall() {
            self.note_stall(stall, Instant::now());
        }
    }

    fn note_stall(&mut self, stall: Duration, at: Instant) {
        if let Some((before, then)) = self.stall.replace((stall, at))
            && stall.saturating_sub(before).as_secs_f64()
                > PRESSURE * (at - then).as_secs_f64().max(1.0)
        {
            self.pressed_at = Some(at);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stalling_for_memory_stops_moves_until_it_has_long_passed() {
        let (mut machine, start) = (Machine::default(), Instant::now());
        let mut pressed_after = |second, stalled_ms| {
            let now = start + Duration::from_secs(second);
            machine.note_stall(Duration::from_millis(stalled_ms), now);
            machine.under_memory_pressure(now)
        };
        let seen = [(0, 9000), (1, 9050), (2, 9400), (11, 9400), (12, 9400)]
            .map(|(at, ms)| pressed_after(at, ms));
        assert_eq!(seen, [false, false, true, true, false]);
    }
}
