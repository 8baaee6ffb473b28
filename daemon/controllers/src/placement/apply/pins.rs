//! Holding backends in their pools: by cpuset in our own unit, and by affinity anywhere else,
//! so that no process ever leaves the cgroup that its manager gave it.
//!
//! A process's CPUs are read before they are changed. If they are not what we left, they are the
//! operator's, and stay.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use numasteer_linux::steering::affinity;
use numasteer_linux::steering::cpuset::{Delegated, Group};
use numasteer_linux::steering::limits::Cpuset;
use numasteer_linux::steering::process::{self, Process};
use numasteer_linux::{Error, Result};
use numasteer_model::status::Pinning;
use numasteer_model::{CpuSet, Pid, PoolId, PoolSet};
use numasteer_postgres::launch;

use super::undo::Undo;
use crate::placement::reconcile::by_hand::ByHand;
use crate::placement::reconcile::pins::{Command, Held, Place};

/// Thousands of new backends are pinned over several ticks, rather than holding up one.
const TIME_A_TICK: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Pinner {
    pub held: Held,
    pub by_hand: ByHand,
    /// The CPUs that the operator gives the server, and the cpuset under which they were read.
    allowed: CpuSet,
    cpuset: Cpuset,
    is_any_cpu_offline: bool,
    unit: Option<Delegated>,
    /// Tells each member from a later process with its pid.
    processes: BTreeMap<Pid, Process>,
    /// One refusal may only mean that the backend is exiting.
    refused_once: BTreeSet<Pid>,
}

impl Pinner {
    /// The CPUs that the operator gives the server. When they change, every pin is taken back.
    pub fn allowed_cpus(&mut self, undo: &mut Undo) -> Result<&CpuSet> {
        let postmaster = undo.postmaster();
        let cpuset = cpuset_of(postmaster)?;
        if cpuset != self.cpuset || affinity::get(postmaster)? != *self.unpinned() {
            self.start_afresh(undo)?;
            (self.allowed, self.cpuset) = (affinity::get(postmaster)?, cpuset);
            self.is_any_cpu_offline = affinity::is_any_cpu_offline();
            let narrower = !self.cpuset.cpus.is_subset(&self.allowed);
            undo.set_original_cpus(narrower.then(|| affinity::mask(postmaster)).transpose()?);
        }
        Ok(&self.allowed)
    }

    /// Looks at some of `backends`, which is in pid order, for masks that are not ours.
    pub fn check(&mut self, backends: &[Pid], undo: &mut Undo) -> Result<()> {
        for pid in self.by_hand.due(backends) {
            self.is_as_we_left_it(pid);
        }
        self.drop_overruled(undo)
    }

    /// Returns the backends that have changed pool.
    pub fn execute(&mut self, commands: Vec<Command>, undo: &mut Undo) -> Result<Vec<Pid>> {
        let outcome = self.run(commands, undo);
        // Without a record no pool can be widened, so no backend may stay in one.
        if outcome.is_err() && undo.is_unwritable() {
            self.free(undo)?;
        }
        outcome
    }

    fn run(&mut self, commands: Vec<Command>, undo: &mut Undo) -> Result<Vec<Pid>> {
        let refused_before = std::mem::take(&mut self.refused_once);
        let mut joined = Ok(Vec::new());
        for command in commands {
            match command {
                Command::FreeAll => self.free(undo)?,
                Command::Begin { limit } => self.begin(limit, undo)?,
                Command::Shape { pool, cpus } => self.shape(pool, cpus)?,
                Command::Release(pid) => self.release(pid, undo),
                Command::Pin(joiners) => joined = self.pin(joiners, &refused_before, undo),
            }
        }
        self.drop_overruled(undo).and(joined)
    }

    pub fn free(&mut self, undo: &mut Undo) -> Result<()> {
        (self.held, self.unit, self.processes) = Default::default();
        undo.free_cpus()
    }

    /// For when something other than the operator may have changed any mask.
    pub fn start_afresh(&mut self, undo: &mut Undo) -> Result<()> {
        (self.by_hand, self.cpuset) = Default::default();
        self.free(undo)
    }

    pub fn mechanism(&self) -> Pinning {
        match self.unit {
            _ if !self.held.has_begun => Pinning::None,
            Some(_) => Pinning::Cpuset,
            None => Pinning::Affinity,
        }
    }

    /// Every CPU on which some backend may run now.
    pub fn reachable_cpus(&self) -> CpuSet {
        self.by_hand.masks().values().chain([self.unpinned()]).flat_map(CpuSet::iter).collect()
    }

    /// What a process in no pool runs on.
    fn unpinned(&self) -> &CpuSet {
        self.held.limit.as_ref().unwrap_or(&self.allowed)
    }

    fn is_as_we_left_it(&mut self, pid: Pid) -> bool {
        let Ok(seen) = affinity::get(pid) else { return false };
        let pinned = self.held.members.get(&pid).map(|place| &*place.cpus);
        let expected = pinned.or(self.held.limit.as_ref()).unwrap_or(&self.allowed);
        self.by_hand.note(pid, seen, expected, pinned.is_some());
        !self.by_hand.contains(pid)
    }

    fn begin(&mut self, limit: Option<CpuSet>, undo: &mut Undo) -> Result<()> {
        let (postmaster, limit) = (undo.postmaster(), limit.as_ref());
        // Cpusets would wipe out a mask that the operator gave the whole server.
        let unit =
            Delegated::of(postmaster, launch::UNIT).filter(|_| undo.original_cpus().is_none());
        match (&unit, limit) {
            (Some(unit), _) => {
                undo.declare(|changed| changed.cpusets = true)?;
                divide_unit(unit, postmaster, limit)?;
            }
            (None, Some(limit)) => hold_engine_to(limit, &self.allowed, undo)?,
            (None, None) => {}
        }
        limit.map_or(Ok(()), |limit| confirm(postmaster, limit))?;
        (self.unit, self.held.has_begun, self.held.limit) = (unit, true, limit.cloned());
        Ok(())
    }

    fn shape(&mut self, pool: PoolId, cpus: Arc<CpuSet>) -> Result<()> {
        if let Some(unit) = &self.unit {
            let given = unit.keeping_masks(|| unit.set_cpus(Group::Pool(pool), &cpus))?;
            is_as_asked(format_args!("the pool of {}", PoolSet::single(pool)), &given, &cpus)?;
            let members = self.held.members.values_mut().filter(|place| place.pool == pool);
            members.for_each(|place| place.cpus = cpus.clone());
        }
        self.held.pools.insert(pool, cpus);
        Ok(())
    }

    fn release(&mut self, pid: Pid, undo: &Undo) {
        if self.processes.get(&pid).is_some_and(Process::is_alive) {
            if !self.is_as_we_left_it(pid) {
                return;
            }
            let _ended_meanwhile = match (&self.unit, &self.held.limit) {
                (Some(unit), _) => unit.add(Group::Main, pid),
                (None, Some(limit)) => affinity::set(pid, limit),
                (None, None) => undo.restore(pid),
            };
        }
        self.held.members.remove(&pid);
    }

    /// Backends whose pin the operator has replaced leave their pools, with the mask that they have.
    fn drop_overruled(&mut self, undo: &mut Undo) -> Result<()> {
        let by_hand = self.by_hand.masks().keys().copied();
        let overruled: Vec<Pid> =
            by_hand.filter(|pid| self.held.members.contains_key(pid)).collect();
        // A cpuset that has just changed changes masks too. They are still ours to take back.
        if overruled.is_empty() || cpuset_of(undo.postmaster())? != self.cpuset {
            return Ok(());
        }
        self.held.members.retain(|pid, _| !overruled.contains(pid));
        let Some(unit) = &self.unit else { return self.declare(&[], undo) };
        unit.keeping_masks(|| {
            overruled.iter().for_each(|&pid| drop(unit.add(Group::Main, pid)));
            Ok(())
        })
    }

    fn pin(
        &mut self,
        mut joiners: Vec<(Pid, Place)>,
        refused_before: &BTreeSet<Pid>,
        undo: &mut Undo,
    ) -> Result<Vec<Pid>> {
        self.processes.retain(|pid, _| self.held.members.contains_key(pid));
        joiners.retain(|(pid, place)| match self.held.members.get(pid) {
            // A cpuset takes its members along when it is reshaped.
            Some(present) => present != place,
            None => Process::find(*pid).map(|it| self.processes.insert(*pid, it)).is_ok(),
        });
        self.declare(&joiners, undo)?;
        let (started, mut joined, mut refusal) = (Instant::now(), Vec::new(), None);
        for (pid, place) in joiners.into_iter().take_while(|_| started.elapsed() < TIME_A_TICK) {
            let pool = place.pool;
            if !self.is_as_we_left_it(pid) {
                continue;
            }
            let pinned = match &self.unit {
                Some(unit) => unit.add(Group::Pool(pool), pid),
                None => affinity::set(pid, &place.cpus),
            };
            if let Err(why) = pinned.and_then(|()| confirm(pid, &place.cpus)) {
                self.refused_once.insert(pid);
                refusal = refusal.or(refused_before.contains(&pid).then_some(why));
            } else if self.held.members.insert(pid, place).is_none_or(|before| before.pool != pool)
            {
                joined.push(pid);
            }
        }
        // Now that they have arrived, the masks that they had before are no longer ours.
        self.declare(&[], undo)?;
        refusal.filter(|_| joined.is_empty()).map_or(Ok(joined), Err)
    }

    fn declare(&self, joiners: &[(Pid, Place)], undo: &mut Undo) -> Result<()> {
        if self.unit.is_some() {
            return Ok(());
        }
        let places =
            self.held.members.iter().chain(joiners.iter().map(|(pid, place)| (pid, place)));
        let pins =
            places.filter_map(|(pid, place)| Some((*self.processes.get(pid)?, &*place.cpus)));
        let cut_short = self.is_any_cpu_offline.then(|| self.allowed.clone());
        undo.declare(|changed| {
            changed.masks.set_pins(pins);
            changed.masks.cut_short = cut_short.or(changed.masks.cut_short.take());
        })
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
fn hold_engine_to(limit: &CpuSet, allowed: &CpuSet, undo: &mut Undo) -> Result<()> {
    let postmaster = undo.postmaster();
    let children_on = |cpus: &CpuSet| -> Result<Vec<Pid>> {
        let children = process::children(postmaster)?.into_iter();
        Ok(children.filter(|&pid| affinity::get(pid).is_ok_and(|seen| seen == *cpus)).collect())
    };
    let spared = children_on(limit)?.into_iter().filter_map(|pid| Process::find(pid).ok());
    undo.declare(|changed| {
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
