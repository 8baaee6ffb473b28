//! One PgBouncer for each node.

pub mod keeper_process;
pub mod pgbouncer;
pub mod worker;
