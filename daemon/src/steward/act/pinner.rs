//! Holding backends in their pools: by cpuset in our own unit, and by affinity anywhere else,
//! so that no process ever leaves the cgroup that its manager gave it.
//!
//! A process's CPUs are read before they are changed. If they are not what we left, they are the
//! operator's, and stay.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

use numasteer_linux::steering::affinity;
use numasteer_linux::steering::cpuset::{Delegated, Group};
use numasteer_linux::steering::limits::Cpuset;
use numasteer_linux::steering::process::{self, Process};
use numasteer_linux::{Error, Result};
use numasteer_model::layout::Layout;
use numasteer_model::placement::Plan;
use numasteer_model::status::Pinning;
use numasteer_model::{CpuSet, NodeId, Pid};
use numasteer_postgres::launch;

use super::by_hand::ByHand;
use super::imprint::Imprint;

/// Thousands of new backends are pinned over several ticks, rather than holding up one.
const TIME_A_TICK: Duration = Duration::from_millis(200);

#[derive(Clone)]
struct Member {
    process: Process,
    pool: NodeId,
    cpus: Rc<CpuSet>,
}

#[derive(Default)]
pub struct Pinner {
    pub mechanism: Pinning,
    pub by_hand: ByHand,
    /// The CPUs that the operator gives the server, and the cpuset under which they were read.
    allowed: CpuSet,
    cpuset: Cpuset,
    unit: Option<Delegated>,
    /// The CPUs that the postmaster and its helpers are held to.
    limit: Option<CpuSet>,
    pools: BTreeMap<NodeId, Rc<CpuSet>>,
    /// One refusal may only mean that the backend is exiting.
    refused_once: BTreeSet<Pid>,
    /// Only what the kernel has confirmed.
    members: BTreeMap<Pid, Member>,
}

impl Pinner {
    /// The CPUs that the operator gives the server. When they change, every pin is taken back.
    pub fn allowed_cpus(&mut self, imprint: &mut Imprint) -> Result<&CpuSet> {
        let postmaster = imprint.postmaster();
        let cpuset = cpuset_of(postmaster)?;
        if cpuset != self.cpuset || affinity::get(postmaster)? != *self.unpinned() {
            self.start_afresh(imprint)?;
            (self.allowed, self.cpuset) = (affinity::get(postmaster)?, cpuset);
            let narrower = !self.cpuset.cpus.is_subset(&self.allowed);
            imprint.set_original_cpus(narrower.then(|| affinity::mask(postmaster)).transpose()?);
        }
        Ok(&self.allowed)
    }

    /// Looks at some of `backends`, which is in pid order, for masks that are not ours.
    pub fn check(&mut self, backends: &[Pid], imprint: &mut Imprint) -> Result<()> {
        for pid in self.by_hand.due(backends) {
            self.is_as_we_left_it(pid);
        }
        self.drop_overruled(imprint)
    }

    /// Returns the backends that have changed pool.
    pub fn apply(
        &mut self,
        plan: &Plan,
        layout: &Layout,
        imprint: &mut Imprint,
    ) -> Result<Vec<Pid>> {
        let limit = layout.limits_cpus.then_some(&layout.engine_cpus);
        // With one pool, every backend is in it as it is.
        let divides = layout.pools.len() > 1 && !plan.pools.is_empty();
        let needed = divides || limit.is_some();
        if self.mechanism != Pinning::None && (!needed || self.limit.as_ref() != limit) {
            self.free(imprint)?;
        }
        if !needed {
            return Ok(Vec::new());
        }
        if self.mechanism == Pinning::None {
            self.begin(limit, imprint)?;
        }
        self.shape_pools(plan, layout)?;
        self.drop_leavers(plan, imprint);
        let joined = if divides { self.add_joiners(plan, imprint) } else { Ok(Vec::new()) };
        self.drop_overruled(imprint).and(joined)
    }

    pub fn free(&mut self, imprint: &mut Imprint) -> Result<()> {
        (self.mechanism, self.unit, self.limit, self.pools, self.members) = Default::default();
        imprint.free_cpus()
    }

    /// For when something other than the operator may have changed any mask.
    pub fn start_afresh(&mut self, imprint: &mut Imprint) -> Result<()> {
        (self.by_hand, self.cpuset) = Default::default();
        self.free(imprint)
    }

    pub fn pool_of(&self, pid: Pid) -> Option<NodeId> {
        self.members.get(&pid).map(|member| member.pool)
    }

    pub fn cpus_of(&self, pool: NodeId) -> Option<&CpuSet> {
        self.pools.get(&pool).map(|cpus| &**cpus)
    }

    /// Every CPU on which some backend may run now.
    pub fn reachable_cpus(&self) -> CpuSet {
        self.by_hand.masks().values().chain([self.unpinned()]).flat_map(CpuSet::iter).collect()
    }

    /// What a process in no pool runs on.
    fn unpinned(&self) -> &CpuSet {
        self.limit.as_ref().unwrap_or(&self.allowed)
    }

    fn is_as_we_left_it(&mut self, pid: Pid) -> bool {
        let Ok(seen) = affinity::get(pid) else { return false };
        let pinned = self.members.get(&pid).map(|member| &*member.cpus);
        let expected = pinned.or(self.limit.as_ref()).unwrap_or(&self.allowed);
        self.by_hand.note(pid, seen, expected, pinned.is_some());
        !self.by_hand.contains(pid)
    }

    fn begin(&mut self, limit: Option<&CpuSet>, imprint: &mut Imprint) -> Result<()> {
        let postmaster = imprint.postmaster();
        // Cpusets would wipe out a mask that the operator gave the whole server.
        let unit =
            Delegated::of(postmaster, launch::UNIT).filter(|_| imprint.original_cpus().is_none());
        match (&unit, limit) {
            (Some(unit), _) => {
                imprint.declare(|changed| changed.cpusets = true)?;
                divide_unit(unit, postmaster, limit)?;
            }
            (None, Some(limit)) => hold_engine_to(limit, &self.allowed, imprint)?,
            (None, None) => {}
        }
        limit.map_or(Ok(()), |limit| confirm(postmaster, limit))?;
        self.mechanism = if unit.is_some() { Pinning::Cpuset } else { Pinning::Affinity };
        (self.unit, self.limit) = (unit, limit.cloned());
        Ok(())
    }

    fn shape_pools(&mut self, plan: &Plan, layout: &Layout) -> Result<()> {
        self.pools.retain(|&node, _| layout.pools.iter().any(|pool| pool.node == node));
        for pool in &layout.pools {
            let lent =
                |node| plan.borrowed.get(&pool.node).is_some_and(|nodes| nodes.contains(node));
            let reach =
                layout.pools.iter().filter(|other| other.node == pool.node || lent(other.node));
            let wanted: Rc<CpuSet> = Rc::new(reach.flat_map(|other| other.cpus.iter()).collect());
            if self.pools.get(&pool.node) == Some(&wanted) {
                continue;
            }
            if let Some(unit) = &self.unit {
                let given =
                    unit.keeping_masks(|| unit.set_cpus(Group::Pool(pool.node), &wanted))?;
                is_as_asked(format_args!("the pool of node {}", pool.node), &given, &wanted)?;
                let members = self.members.values_mut().filter(|member| member.pool == pool.node);
                members.for_each(|member| member.cpus = wanted.clone());
            }
            self.pools.insert(pool.node, wanted);
        }
        Ok(())
    }

    /// One that the plan no longer has is gone, or else is to run anywhere again.
    fn drop_leavers(&mut self, plan: &Plan, imprint: &Imprint) {
        let leavers = self.members.values().filter(|it| !plan.pools.contains_key(&it.process.pid));
        for process in leavers.map(|member| member.process).collect::<Vec<_>>() {
            let pid = process.pid;
            if process.is_alive() {
                if !self.is_as_we_left_it(pid) {
                    continue;
                }
                let _ended_meanwhile = match (&self.unit, &self.limit) {
                    (Some(unit), _) => unit.add(Group::Main, pid),
                    (None, Some(limit)) => affinity::set(pid, limit),
                    (None, None) => imprint.restore(pid),
                };
            }
            self.members.remove(&pid);
        }
    }

    /// Backends whose pin the operator has replaced leave their pools, with the mask that they have.
    fn drop_overruled(&mut self, imprint: &mut Imprint) -> Result<()> {
        let by_hand = self.by_hand.masks().keys().copied();
        let overruled: Vec<Pid> = by_hand.filter(|pid| self.members.contains_key(pid)).collect();
        // A cpuset that has just changed changes masks too. They are still ours to take back.
        if overruled.is_empty() || cpuset_of(imprint.postmaster())? != self.cpuset {
            return Ok(());
        }
        self.members.retain(|pid, _| !overruled.contains(pid));
        let Some(unit) = &self.unit else { return self.declare(&[], imprint) };
        unit.keeping_masks(|| {
            overruled.iter().for_each(|&pid| drop(unit.add(Group::Main, pid)));
            Ok(())
        })
    }

    fn add_joiners(&mut self, plan: &Plan, imprint: &mut Imprint) -> Result<Vec<Pid>> {
        let joiner = |(&pid, &pool): (&Pid, &NodeId)| {
            let cpus = self.pools.get(&pool).filter(|_| !self.by_hand.contains(pid))?;
            let process = match self.members.get(&pid) {
                Some(member) if (member.pool, &member.cpus) == (pool, cpus) => return None,
                Some(member) => member.process,
                None => Process::find(pid).ok()?,
            };
            Some(Member { process, pool, cpus: cpus.clone() })
        };
        let joiners: Vec<Member> = plan.pools.iter().filter_map(joiner).collect();
        let refused_before = std::mem::take(&mut self.refused_once);
        if joiners.is_empty() {
            return Ok(Vec::new());
        }
        self.declare(&joiners, imprint)?;
        let (started, mut joined, mut refusal) = (Instant::now(), Vec::new(), None);
        for joiner in joiners.into_iter().take_while(|_| started.elapsed() < TIME_A_TICK) {
            let (pid, pool) = (joiner.process.pid, joiner.pool);
            if !self.is_as_we_left_it(pid) {
                continue;
            }
            let pinned = match &self.unit {
                Some(unit) => unit.add(Group::Pool(pool), pid),
                None => affinity::set(pid, &joiner.cpus),
            };
            if let Err(why) = pinned.and_then(|()| confirm(pid, &joiner.cpus)) {
                self.refused_once.insert(pid);
                refusal = refusal.or(refused_before.contains(&pid).then_some(why));
            } else if self.members.insert(pid, joiner).is_none_or(|before| before.pool != pool) {
                joined.push(pid);
            }
        }
        // Now that they have arrived, the masks that they had before are no longer ours.
        self.declare(&[], imprint)?;
        refusal.filter(|_| joined.is_empty()).map_or(Ok(joined), Err)
    }

    fn declare(&self, joiners: &[Member], imprint: &mut Imprint) -> Result<()> {
        if self.unit.is_some() {
            return Ok(());
        }
        let pins =
            self.members.values().chain(joiners).map(|member| (member.process, &*member.cpus));
        imprint.declare(|changed| changed.masks.set_pins(pins))
    }
}

/// In a launched engine that is the unit's, since the cpusets inside it are ours.
fn cpuset_of(postmaster: Pid) -> Result<Cpuset> {
    Delegated::of(postmaster, launch::UNIT).map_or_else(|| Cpuset::of(postmaster), |it| it.cpuset())
}

fn divide_unit(unit: &Delegated, postmaster: Pid, limit: Option<&CpuSet>) -> Result<()> {
    unit.prepare(postmaster)?;
    unit.keeping_masks(|| {
        // Those that were in a pool before would be pinned by it again, unasked.
        for pool in unit.pools() {
            for pid in unit.members(Group::Pool(pool))? {
                let _ended_meanwhile = unit.add(Group::Main, pid);
            }
        }
        limit.map_or(Ok(()), |limit| unit.set_cpus(Group::Main, limit).map(drop))
    })
}

/// By affinity. Children that do not run on what is `allowed` have a mask of the operator's.
fn hold_engine_to(limit: &CpuSet, allowed: &CpuSet, imprint: &mut Imprint) -> Result<()> {
    let postmaster = imprint.postmaster();
    let children_on = |cpus: &CpuSet| -> Result<Vec<Pid>> {
        let children = process::children(postmaster)?.into_iter();
        Ok(children.filter(|&pid| affinity::get(pid).is_ok_and(|seen| seen == *cpus)).collect())
    };
    let spared = children_on(limit)?.into_iter().filter_map(|pid| Process::find(pid).ok());
    imprint.declare(|changed| {
        (changed.masks.limit, changed.masks.spared) = (Some(limit.clone()), spared.collect())
    })?;
    affinity::set(postmaster, limit)?;
    // Twice, because the kernel's list can skip a child while another exits.
    for _ in 0..2 {
        children_on(allowed)?.into_iter().for_each(|pid| drop(affinity::set(pid, limit)));
    }
    Ok(())
}

fn confirm(pid: Pid, cpus: &CpuSet) -> Result<()> {
    is_as_asked(format_args!("process {pid}"), &affinity::get(pid)?, cpus)
}

fn is_as_asked(what: impl std::fmt::Display, given: &CpuSet, asked: &CpuSet) -> Result<()> {
    if given == asked {
        return Ok(());
    }
    Err(Error::invalid(what, format_args!("asked for CPUs {asked}, the kernel gave {given}")))
}
