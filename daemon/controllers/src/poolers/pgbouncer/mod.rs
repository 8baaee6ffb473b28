//! A PgBouncer pooler for each node, in front of the engine.
//!
//! The engine sees the pooler's address and system user, not the client's, so the pooler must
//! make the engine's decision for it. [`facts`] asks the server, [`hba`] reads its rules,
//! [`admission`] turns both into a list of who may come in, and [`config`] into PgBouncer's
//! settings. [`PoolerSet`] keeps the running programs in step with those.
//!
//! That work is done by a [`keeper`] process, which needs no daemon. The daemon gives it
//! [`Orders`], and reads its [`Report`].

mod admission;
mod config;
mod console;
mod facts;
mod files;
mod hba;
mod instance;
pub mod keeper;
mod loaded_rules;
mod node;
mod orders;
mod program;
mod set;
mod sharing;
mod sizing;
mod slot;

pub use orders::{NodeReport, Orders, PoolerNode, Report, SignedReport};
pub use program::PgBouncer;
pub use set::PoolerSet;
