//! One guarded server: which of its backends to read, and signalling one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::Signal;
use numasteer_linux::root::Root;
use numasteer_linux::steering::headroom::Headroom;
use numasteer_linux::steering::maps::Segment;
use numasteer_linux::steering::pidfd::Pidfd;
use numasteer_linux::steering::process;
use numasteer_model::classes::Weight;
use numasteer_model::memory_guard::{
    Backend, GuardMode, GuardStatus, Held, Holder, LEAST_TO_END, LimitWatch, Signals, Standing,
    Step,
};
use numasteer_model::policy::ClusterPolicy;
use numasteer_model::{Bytes, Pid};
use numasteer_postgres::discover::Postmaster;

use super::family::Family;
use super::identity::Identity;
use crate::runtime::context::ClusterContext;
use crate::threads::Shared;

/// So many of the largest backends are judged at one look. The rest follow as these go.
const MOST_JUDGED: usize = 256;
/// For ranking. A class's limit and a signal go by a new reading.
const IDENTITY_LASTS: Duration = Duration::from_secs(1);

/// What the worker hands to a guard.
#[derive(Clone)]
pub struct Ward {
    pub context: ClusterContext,
    pub postmaster: Postmaster,
    pub status: Arc<Shared<GuardStatus>>,
}

pub struct Server {
    pub ward: Ward,
    /// `None` until it could be read.
    pub headroom: Option<Headroom>,
    pub family: Family,
    /// `None` unless a class has a limit.
    pub limits: Option<LimitWatch>,
    pub signals: Signals,
    /// The large ones, and all that have been chosen, as last read.
    pub backends: Vec<Backend>,
    /// The number of the last action on each backend that has been chosen.
    pub actions: BTreeMap<Pid, u64>,
    policy: Arc<ClusterPolicy>,
    identities: BTreeMap<Pid, (Duration, Identity)>,
    segment: Option<Segment>,
}

pub enum Sent {
    Yes,
    /// Why not.
    No(String),
    /// A last look showed that it is no longer what was judged.
    Stale,
}

/// Why nothing of a cluster's is to be ended now.
pub fn why_not_ending(context: &ClusterContext) -> Option<&'static str> {
    match context.policy().memory.guard {
        GuardMode::Off => Some("the policy has `memory.guard: off`"),
        GuardMode::Report => Some("the policy has `memory.guard: report`"),
        GuardMode::On => context.why_suspended(),
    }
}

impl Server {
    pub fn new(ward: Ward, acts: bool) -> Self {
        Self {
            headroom: None,
            family: Family::new(ward.postmaster.pid),
            limits: None,
            signals: Signals::new(acts),
            backends: Vec::new(),
            actions: BTreeMap::new(),
            policy: Arc::default(),
            identities: BTreeMap::new(),
            segment: None,
            ward,
        }
    }

    pub fn follow_policy(&mut self) {
        let policy = self.ward.context.policy();
        if !Arc::ptr_eq(&policy, &self.policy) {
            self.limits =
                policy.classes.iter().filter_map(|it| it.memory).min().map(LimitWatch::new);
            self.identities.clear();
            self.policy = policy;
        }
    }

    pub fn find_scopes(&mut self) {
        let found = match &mut self.headroom {
            Some(headroom) => headroom.find_scopes(),
            None => Headroom::of(&Root::live(), self.ward.postmaster.pid)
                .map(|it| self.headroom = Some(it)),
        };
        if let Err(why) = found {
            self.ward.status.with(|status| status.unavailable_reason = Some(why.to_string()));
        }
    }

    pub fn read_all(&mut self, now: Duration, tolerance: Bytes, allocated: Bytes) {
        let tolerance = self.limits.map_or(tolerance, |limits| tolerance.min(limits.tolerance()));
        if self.family.read_all(tolerance).is_err() {
            // The server has gone, and the worker is about to say so.
            self.family = Family::new(self.ward.postmaster.pid);
        }
        let least = self.limits.map_or(LEAST_TO_END, |it| it.large_from().min(LEAST_TO_END));
        let largest = self.family.largest(least).into_iter().enumerate();
        let is_near_limit = |size| self.limits.is_some_and(|it| size >= it.large_from());
        let judged =
            largest.filter(|(rank, (size, _))| *rank < MOST_JUDGED || is_near_limit(*size));
        let mut pids = Vec::from_iter(judged.map(|(_, (_, pid))| pid));
        let chosen = self.backends.iter().map(|it| it.pid).filter(|pid| self.signals.has(*pid));
        pids.extend(Vec::from_iter(chosen.filter(|pid| !pids.contains(pid))));
        self.limits.iter_mut().for_each(|limits| limits.has_read_all(allocated));
        self.describe(now, pids, allocated);
    }

    /// Reads again those that are near a limit, have been chosen, or may grow at a stroke.
    pub fn read_large(&mut self, now: Duration, allocated: Bytes) {
        for backend in &self.backends {
            let is_near_limit = self.limits.is_some_and(|it| backend.size >= it.large_from());
            if is_near_limit || self.signals.has(backend.pid) || backend.dynamic > Bytes::ZERO {
                self.family.read_group(backend.pid);
            }
        }
        self.describe(now, self.backends.iter().map(|it| it.pid).collect(), allocated);
    }

    fn describe(&mut self, now: Duration, pids: Vec<Pid>, allocated: Bytes) {
        let sized = pids.into_iter().filter_map(|pid| self.family.backend(now, pid));
        self.backends = sized.collect();
        self.identify(now, false);
        self.limits.iter_mut().for_each(|limits| limits.has_read_large(allocated, &self.backends));
        for pid in self.signals.follow(now, &self.backends) {
            let number = self.actions.remove(&pid);
            self.ward.status.with(|status| {
                let its = status.actions.iter_mut().filter(|it| Some(it.number) == number);
                its.for_each(|action| action.is_freed = true);
            });
        }
        self.actions.retain(|pid, _| self.signals.has(*pid));
    }

    /// Fills in the class and the state: of all that are judged, or only where a step may be due.
    pub fn identify(&mut self, now: Duration, is_for_all: bool) {
        let (feed, classes) = (&self.ward.context.cluster.feed, &self.policy.classes);
        let mut known = std::mem::take(&mut self.identities);
        for backend in &mut self.backends {
            let is_past_a_limit = self.limits.is_some_and(|it| backend.size > it.smallest_limit());
            let is_chosen = self.signals.has(backend.pid);
            let is_changing = is_chosen || is_past_a_limit && backend.is_growing();
            let is_good =
                |(at, _): &(Duration, _)| *at == now || !is_changing && now < *at + IDENTITY_LASTS;
            let read = || (now, Identity::read(backend.pid, feed, classes, is_past_a_limit));
            let is_needed = is_for_all || is_past_a_limit || is_chosen;
            let found = known.remove(&backend.pid).filter(is_good).or_else(|| is_needed.then(read));
            let Some((at, identity)) = found else { continue };
            let class = identity.class.and_then(|at| classes.get(at));
            backend.weight = class.map_or(Weight::PLAIN, |class| class.weight);
            backend.limit = class.and_then(|class| class.memory);
            backend.is_idle = identity.is_idle;
            backend.is_protected = identity.is_protected;
            self.identities.insert(backend.pid, (at, identity));
        }
    }

    pub fn standings(
        &self,
        now: Duration,
        is_urgent: bool,
    ) -> impl Iterator<Item = (&Backend, Standing)> {
        self.backends.iter().map(move |it| (it, self.signals.standing(now, it, is_urgent)))
    }

    pub fn holder(&self, backend: &Backend) -> Holder {
        let read = || {
            Identity::read(
                backend.pid,
                &self.ward.context.cluster.feed,
                &self.policy.classes,
                false,
            )
        };
        let identity = self.identities.get(&backend.pid).map_or_else(read, |(_, it)| it.clone());
        let class = identity.class.and_then(|at| self.policy.classes.get(at));
        Holder {
            culprit: identity.culprit,
            class: class.map(|class| class.name.clone()),
            size_bytes: backend.size,
            workers: backend.workers,
        }
    }

    pub fn held(&mut self) -> Held {
        // Pages of a reserved pool are no part of the room.
        let touched = |it: &Segment| match it.has_huge_pages() {
            true => it.is_confirmed().then_some(Bytes::ZERO),
            false => it.signs().ok().map(|signs| signs.allocated),
        };
        let segments = self.segment.as_ref().and_then(touched).or_else(|| {
            self.segment = Segment::find(self.ward.postmaster.pid).ok();
            self.segment.as_ref().and_then(touched)
        });
        Held { backends: self.family.held_by_clients(), segments: segments.unwrap_or_default() }
    }

    pub fn send(&mut self, backend: &Backend, step: Step) -> Sent {
        let (pid, Ward { context, postmaster, .. }) = (backend.pid, &self.ward);
        // Opened first, so that all which is checked below is true of the process that it signals.
        let pidfd = Pidfd::open(pid);
        let is_past = backend.passed_limit().is_some();
        let identity = Identity::read(pid, &context.cluster.feed, &self.policy.classes, is_past);
        let limit = identity.class.and_then(|at| self.policy.classes.get(at)?.memory);
        let is_as_judged = self.family.confirm(pid)
            && !identity.is_protected
            && (!is_past || limit == backend.limit)
            && (identity.is_idle || !backend.is_idle)
            && process::owner(pid).is_ok_and(|owner| owner == postmaster.owner.uid);
        if !is_as_judged {
            self.identities.remove(&pid);
            self.signals.forget(pid);
            return Sent::Stale;
        }
        match why_not_ending(context) {
            Some(why) => return Sent::No(why.into()),
            // The guard that is to take over from this one will see to it.
            None if !self.signals.are_sent() => return Sent::Stale,
            None => {}
        }
        let signal = if step == Step::Cancel { Signal::SIGINT } else { Signal::SIGTERM };
        pidfd
            .and_then(|it| it.send(signal))
            .map_or_else(|why| Sent::No(why.to_string()), |()| Sent::Yes)
    }
}
