use serde::{Deserialize, Serialize};

use crate::{NodeId, Pid};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PoolerStatus {
    pub node: NodeId,
    pub port: u16,
    /// Set while it runs.
    pub pid: Option<Pid>,
    /// Why it does not run, or lets no new client in.
    pub reason: Option<String>,
    pub restarts: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PoolSize {
    pub node: NodeId,
    /// The server connections that its pooler may have for each database and role.
    pub backends: u32,
}

impl PoolerStatus {
    pub fn is_accepting(&self) -> bool {
        self.pid.is_some() && self.reason.is_none()
    }
}
