//! Where backends and shared memory should be.
//!
//! [`Controller::decide`] takes a [`Snapshot`] each second and returns a [`Plan`]: the state that
//! is wanted, and the reason for each change in it. The daemon then works towards that state.

mod accesses;
mod allocate;
mod benefit;
mod caches;
mod change;
mod cluster;
mod compat;
mod confine;
mod controller;
mod evidence;
mod groups;
mod guard;
mod homes;
mod members;
mod pacing;
mod pages;
mod parallel;
mod partition;
mod passes;
mod plan;
mod sampling;
mod situation;
mod snapshot;
mod spreading;
mod streak;
mod tenants;
mod widen;

pub use accesses::{Accesses, Heat};
pub use change::{Action, Change, Reason};
#[allow(deprecated)]
pub use compat::Attention;
pub(crate) use confine::NewNodes;
pub use controller::Controller;
pub(crate) use controller::{Allotment, Standing};
pub use pacing::{BATCH_CAP, Pacing, default_budget};
pub use pages::{Mixing, PageMove, PagePlan, claim, moves_in_slice, range_of};
pub use passes::{Pass, Passes};
pub use plan::{Event, EventKind, Plan, Reach, Tenant};
pub use sampling::{Activity, SamplingPace, cpus_to_sample};
pub use situation::Setting;
pub use snapshot::{
    Backend, Buffer, Identity, Load, NodeState, Relation, Snapshot, Subject, Target, Touch,
};
pub(crate) use streak::Streak;
