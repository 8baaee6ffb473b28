//! Where backends and shared memory should be.
//!
//! Each second a cluster's `Planner` takes its observation and returns a [`Plan`]: the state that is
//! wanted. The daemon then works towards that state.

mod accesses;
mod allocate;
mod backends;
mod benefit;
mod budget;
mod change;
mod cluster;
mod confine;
mod connections;
mod crossing;
pub mod decide;
mod evidence;
mod groups;
mod guard;
mod homes;
pub(crate) mod keys;
mod members;
mod pacing;
mod pages;
mod parallel;
mod partition;
mod passes;
mod plan;
mod planner;
mod samples;
mod sampling;
mod setting;
mod situation;
mod spreading;
pub(crate) mod status;
mod staying;
mod streak;
mod tenants;
mod widen;
mod with_packets;

pub use self::backends::Backends;

pub use accesses::{Accesses, Heat};
pub use budget::SharedBudget;
pub use change::{Action, Change, ChangeKind, Reason};
pub(crate) use confine::NewPools;
pub use connections::Connection;
pub(crate) use guard::Guard;
pub use guard::Reading as GuardReading;
pub use pacing::{BATCH_CAP, Pacing, default_budget};
pub use pages::{Mixing, PageMove, PagePlan, claim, moves_in_slice, range_of};
pub use passes::{Pass, Passes};
pub use plan::{PacketPlan, Plan, Reach, Tenant};
pub(crate) use planner::{Allotment, ClusterDemand, Planner};
pub use samples::{Backend, Buffer, Identity, Load, Relation, Subject, Target, Touch};
pub use sampling::{Activity, SamplingPace, cpus_to_sample};
pub use setting::{Pool, Setting};
pub(crate) use situation::Situation;
pub(crate) use streak::Streak;
