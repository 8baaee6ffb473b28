//! States that a controller declares once. The history notes when each begins and ends.

use crate::ClusterName;
use crate::history::EventKind;
use crate::incident::Incident;
use crate::status::{ClusterStatus, Status};

#[derive(Clone, Debug, PartialEq)]
pub struct Fact {
    pub kind: EventKind,
    /// `None` for what is about the whole host.
    pub cluster: Option<ClusterName>,
    pub text: String,
    /// What to note when it no longer holds. None is needed where another fact takes its place.
    pub ending: Option<String>,
    pub incident: Option<Incident>,
}

impl Fact {
    pub fn new(kind: EventKind, text: impl Into<String>) -> Self {
        Self { kind, cluster: None, text: text.into(), ending: None, incident: None }
    }

    /// An entry for `why`. Declare it for a few seconds at least. One with the same `text` and
    /// start replaces it, so it may grow while it lasts.
    pub fn of_incident(text: impl Into<String>, incident: Incident) -> Self {
        Self { incident: Some(incident), ..Self::new(EventKind::Incident, text) }
    }

    pub fn until(self, ending: impl Into<String>) -> Self {
        Self { ending: Some(ending.into()), ..self }
    }
}

/// The facts that `of` finds in each cluster.
pub fn per_cluster(status: &Status, of: fn(&ClusterStatus) -> Vec<Fact>) -> Vec<Fact> {
    let named = |cluster: &ClusterStatus| {
        let name = Some(cluster.name.clone());
        of(cluster).into_iter().map(move |fact| Fact { cluster: name.clone(), ..fact })
    };
    status.clusters.iter().flat_map(named).collect()
}
