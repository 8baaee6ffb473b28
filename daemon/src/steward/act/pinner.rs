//! Holding backends in their pools: by cpuset in our own unit, and by affinity anywhere else,
//! so that no process ever leaves the cgroup that its manager gave it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use numasteer_linux::Result;
use numasteer_linux::steering::cpuset::{Delegated, Group};
use numasteer_linux::steering::{affinity, process};
use numasteer_model::layout::Layout;
use numasteer_model::placement::Plan;
use numasteer_model::status::Pinning;
use numasteer_model::{CpuSet, NodeId, Pid};
use numasteer_postgres::launch;

use super::imprint::Imprint;

/// Thousands of new backends are pinned over several ticks, rather than holding up one.
const TIME_A_TICK: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Pinner {
    pub mechanism: Pinning,
    unit: Option<Delegated>,
    /// The CPUs that the postmaster and its helpers are held to.
    limit: Option<CpuSet>,
    /// Each pool's CPUs: as asked for, and as the kernel gave them.
    pools: BTreeMap<NodeId, (CpuSet, CpuSet)>,
    /// One refusal may only mean that the backend is exiting.
    refused_once: BTreeSet<Pid>,
    /// Only what the kernel has confirmed.
    pub members: BTreeMap<Pid, NodeId>,
}

impl Pinner {
    /// Returns the backends that have changed pool.
    pub fn apply(
        &mut self,
        plan: &Plan,
        layout: &Layout,
        imprint: &mut Imprint,
    ) -> Result<Vec<Pid>> {
        let limit = layout.limits_cpus.then(|| layout.engine_cpus.clone());
        let divides = layout.pools.len() > 1 && !plan.pools.is_empty();
        let lifted = self.limit.is_some() && limit.is_none();
        if self.mechanism != Pinning::None && (lifted || !divides && limit.is_none()) {
            self.free(imprint)?;
        }
        if !divides && limit.is_none() {
            // With one pool and no limit, every backend is in it as it is.
            self.members = plan.pools.clone();
            return Ok(Vec::new());
        }
        imprint.declare(|changed| {
            (changed.backends, changed.helpers) = (true, changed.helpers || limit.is_some())
        })?;
        if self.mechanism == Pinning::None {
            self.begin(imprint.postmaster())?;
        }
        if let Some(limit) = limit.filter(|limit| self.limit.as_ref() != Some(limit)) {
            self.hold_engine_to(limit, imprint.postmaster())?;
        }
        self.shape_pools(plan, layout)?;
        self.drop_leavers(plan, imprint);
        self.add_joiners(plan)
    }

    pub fn free(&mut self, imprint: &mut Imprint) -> Result<()> {
        *self = Self::default();
        imprint.free_cpus()
    }

    /// After CPUs come or go, the kernel may have changed anything.
    pub fn distrust(&mut self) {
        self.pools.clear();
        self.limit = self.limit.take().map(|_| CpuSet::new());
    }

    pub fn cpus_of(&self, pool: NodeId) -> Option<&CpuSet> {
        self.pools.get(&pool).map(|(_, given)| given)
    }

    fn begin(&mut self, postmaster: Pid) -> Result<()> {
        self.members.clear();
        self.unit = Delegated::of(postmaster, launch::UNIT);
        let Some(unit) = &self.unit else {
            self.mechanism = Pinning::Affinity;
            return Ok(());
        };
        unit.prepare(postmaster)?;
        // Those that an earlier daemon put in a pool would be pinned by it again, unasked.
        for pool in unit.pools() {
            for pid in unit.members(Group::Pool(pool))? {
                let _ended_meanwhile = unit.add(Group::Main, pid);
            }
        }
        self.mechanism = Pinning::Cpuset;
        Ok(())
    }

    fn hold_engine_to(&mut self, limit: CpuSet, postmaster: Pid) -> Result<()> {
        if let Some(unit) = &self.unit {
            unit.set_cpus(Group::Main, &limit)?;
        } else {
            affinity::set(postmaster, &limit)?;
            for pid in process::children(postmaster)?
                .into_iter()
                .filter(|pid| !self.members.contains_key(pid))
            {
                let _ended_meanwhile = affinity::set(pid, &limit);
            }
        }
        let given = affinity::get(postmaster)?;
        if !given.is_subset(&limit) {
            let why = format!("asked for {limit}, the kernel gave {given}");
            return Err(numasteer_linux::Error::invalid("the postmaster's CPUs", why));
        }
        self.limit = Some(limit);
        Ok(())
    }

    fn shape_pools(&mut self, plan: &Plan, layout: &Layout) -> Result<()> {
        self.pools.retain(|&node, _| layout.pools.iter().any(|pool| pool.node == node));
        for pool in &layout.pools {
            let lent =
                |node| plan.borrowed.get(&pool.node).is_some_and(|nodes| nodes.contains(node));
            let reach =
                layout.pools.iter().filter(|other| other.node == pool.node || lent(other.node));
            let wanted: CpuSet = reach.flat_map(|other| other.cpus.iter()).collect();
            if self.pools.get(&pool.node).is_some_and(|(asked, _)| *asked == wanted) {
                continue;
            }
            let given = match &self.unit {
                Some(unit) => unit.set_cpus(Group::Pool(pool.node), &wanted)?,
                None => {
                    self.members.retain(|&pid, node| {
                        *node != pool.node || set_affinity(pid, &wanted).is_ok()
                    });
                    wanted.clone()
                }
            };
            self.pools.insert(pool.node, (wanted, given));
        }
        Ok(())
    }

    /// One that the plan no longer has is gone, or else is to run anywhere again.
    fn drop_leavers(&mut self, plan: &Plan, imprint: &Imprint) {
        let is_child =
            |pid| process::stat(pid).is_ok_and(|stat| stat.parent == imprint.postmaster());
        self.members.retain(|&pid, _| {
            let stays = plan.pools.contains_key(&pid);
            if !stays && is_child(pid) {
                let _ended_meanwhile = match (&self.unit, &self.limit) {
                    (Some(unit), _) => unit.add(Group::Main, pid),
                    (None, Some(limit)) => affinity::set(pid, limit),
                    (None, None) => imprint.restore(pid),
                };
            }
            stays
        });
    }

    fn add_joiners(&mut self, plan: &Plan) -> Result<Vec<Pid>> {
        let (started, mut joined, mut refusal) = (Instant::now(), Vec::new(), None);
        let refused_before = std::mem::take(&mut self.refused_once);
        for (&pid, &pool) in &plan.pools {
            if self.members.get(&pid) == Some(&pool) || started.elapsed() > TIME_A_TICK {
                continue;
            }
            let Some((_, cpus)) = self.pools.get(&pool) else { continue };
            let pinned = match &self.unit {
                Some(unit) => unit.add(Group::Pool(pool), pid).and_then(|()| confirm(pid, cpus)),
                None => set_affinity(pid, cpus),
            };
            match pinned {
                Ok(()) => {
                    self.members.insert(pid, pool);
                    joined.push(pid);
                }
                Err(why) => {
                    self.refused_once.insert(pid);
                    refusal = refusal.or(refused_before.contains(&pid).then_some(why));
                }
            }
        }
        refusal.filter(|_| joined.is_empty()).map_or(Ok(joined), Err)
    }
}

fn set_affinity(pid: Pid, cpus: &CpuSet) -> Result<()> {
    affinity::set(pid, cpus).and_then(|()| confirm(pid, cpus))
}

fn confirm(pid: Pid, cpus: &CpuSet) -> Result<()> {
    let given = affinity::get(pid)?;
    if given.is_subset(cpus) {
        return Ok(());
    }
    Err(numasteer_linux::Error::invalid(
        format_args!("process {pid}"),
        format_args!("runs on CPUs {given}, not {cpus}"),
    ))
}
