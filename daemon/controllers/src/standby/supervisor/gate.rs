//! Letting readers in to the standby, and turning them away.

use numasteer_model::NodeId;
use numasteer_postgres::discover::Postmaster;

use crate::clusters::cluster::Cluster;
use crate::standby::server::{Primary, readers};

#[derive(Default)]
pub struct Gate {
    /// The readers' connection string, and the node and the primary's port that it was made for.
    entrance: Option<((NodeId, u16), String)>,
    failure: Option<String>,
}

impl Gate {
    pub fn connection_string(&self) -> Option<String> {
        self.entrance.as_ref().map(|(_, reads)| reads.clone())
    }

    /// Makes the entrance for readers on the standby's node, once steering has given it one.
    pub fn make_entrance(&mut self, standby: &Cluster, source: &Cluster, primary: &Primary) {
        let node =
            standby.status.with(|it| it.segment.as_ref().and(it.pools.first()).map(|it| it.node));
        let Some(place) = node.map(|node| (node, primary.server.port)) else { return };
        if self.entrance.as_ref().is_none_or(|(known, _)| *known != place) {
            let made = readers::entrance(primary, &source.state_dir, &standby.state_dir, place.0);
            self.failure = made.as_ref().err().map(ToString::to_string);
            self.entrance = made.ok().map(|reads| (place, reads));
        }
    }

    /// Returns why a server that is `fit` gets no readers all the same.
    pub fn set(&self, standby: &Cluster, fit: Option<&Postmaster>) -> Option<String> {
        let state_dir = &standby.state_dir;
        let outcome =
            fit.map_or_else(|| readers::withdraw(state_dir), |it| readers::admit(state_dir, it));
        let no_way = (fit.is_some() && self.entrance.is_none())
            .then(|| self.failure.clone().unwrap_or_else(|| "it has no node yet".into()));
        outcome.err().map(|why| why.to_string()).or(no_way)
    }
}
