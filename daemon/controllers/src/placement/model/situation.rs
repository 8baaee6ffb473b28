//! Everything that one decision may look at.

use std::time::Duration;

use super::setting::Setting;
use crate::observation::{Cluster, Host};
use crate::{Bytes, NodeId, PoolId};

pub struct Situation<'a> {
    pub setting: &'a Setting,
    pub host: &'a Host,
    pub cluster: &'a Cluster,
    /// The time since any fixed moment. It never goes back.
    pub now: Duration,
}

impl Situation<'_> {
    /// CPUs' worth of idle time in the pool.
    pub fn idle(&self, pool: PoolId) -> f64 {
        self.setting.pool(pool).and_then(|pool| self.host.idle_among(&pool.cpus)).unwrap_or(0.0)
    }

    /// The most of the segment that a node could hold.
    pub fn space_on(&self, node: NodeId) -> Bytes {
        self.host.room_on(node) + self.cluster.bytes_on(node)
    }
}
