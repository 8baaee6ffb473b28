//! What the runtime gives a worker.

use std::path::Path;
use std::sync::Arc;

use numasteer_model::policy::{ClusterPolicy, Policy};
use serde::Serialize;

use super::watchdog::Watchdog;
use crate::clusters::Clusters;
use crate::clusters::cluster::Cluster;

#[derive(Clone)]
pub struct Context {
    pub(super) controller: &'static str,
    pub clusters: Arc<Clusters>,
    pub watchdog: Arc<Watchdog>,
}

#[derive(Clone)]
pub struct ClusterContext {
    pub host: Context,
    pub cluster: Arc<Cluster>,
}

impl Context {
    pub fn state_dir(&self) -> &Path {
        &self.clusters.state_dir
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.clusters.policy()
    }

    /// Call this before making a change. An error says why none may be made.
    pub fn permit(&self) -> Result<(), String> {
        self.permit_unless(self.clusters.why_suspended(None))
    }

    fn permit_unless(&self, suspended: Option<&str>) -> Result<(), String> {
        suspended.map_or(Ok(()), |why| Err(why.to_owned()))?;
        self.watchdog.start().map_err(|why| format!("{why:#}"))
    }

    /// Sets the controller's section of the status.
    pub fn publish(&self, section: &impl Serialize) {
        self.clusters.status.with(|status| status.sections.set(self.controller, section));
    }
}

impl ClusterContext {
    pub fn state_dir(&self) -> &Path {
        &self.cluster.state_dir
    }

    pub fn policy(&self) -> Arc<ClusterPolicy> {
        self.cluster.policy.get()
    }

    pub fn why_suspended(&self) -> Option<&'static str> {
        self.host.clusters.why_suspended(Some(&self.cluster.name))
    }

    /// Call this before making a change. An error says why none may be made.
    pub fn permit(&self) -> Result<(), String> {
        self.host.permit_unless(self.why_suspended())
    }

    /// Sets the controller's section of the cluster's status.
    pub fn publish(&self, section: &impl Serialize) {
        self.cluster.status.with(|status| status.sections.set(self.host.controller, section));
    }

    /// Sets what `status` lists as not possible here. What is new is logged.
    pub fn set_limitations(&self, limitations: Vec<String>) {
        self.cluster.set_limitations(self.host.controller, limitations);
    }
}
