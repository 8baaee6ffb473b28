//! Figures that a controller declares once, for the metrics, the history and the report.
//!
//! Labels hold node ids, fixed words and names from the policy, never a name from inside a
//! database, so the number of series is bounded. What is unknown is left out, never 0.

use serde::Serialize;

use crate::status::{ClusterStatus, Status};
use crate::{Bytes, ClusterName, NodeId};

pub type Labels = Vec<(&'static str, String)>;

#[derive(Clone, Debug)]
pub struct Series {
    /// Without `numasteer_` and `_total`.
    pub name: &'static str,
    pub help: &'static str,
    pub is_counter: bool,
    /// The title of its plot in the report. The history keeps only those that have one.
    pub plot: Option<&'static str>,
    pub samples: Vec<Sample>,
}

#[derive(Clone, Debug)]
pub struct Sample {
    /// `None` for a figure of the whole host.
    pub cluster: Option<ClusterName>,
    pub labels: Labels,
    pub value: f64,
}

pub fn gauge(name: &'static str, help: &'static str) -> Series {
    Series { name, help, is_counter: false, plot: None, samples: Vec::new() }
}

pub fn counter(name: &'static str, help: &'static str) -> Series {
    Series { is_counter: true, ..gauge(name, help) }
}

pub fn bytes(size: Bytes) -> f64 {
    size.0 as f64
}

/// The series that `of` declares, with the samples of every cluster.
pub fn per_cluster(status: &Status, of: fn(&ClusterStatus) -> Vec<Series>) -> Vec<Series> {
    let mut all = of(&status.no_cluster);
    if status.has_clusters || !status.clusters.is_empty() {
        all.iter_mut().for_each(|series| series.samples.clear());
    }
    for cluster in &status.clusters {
        for (all, its) in all.iter_mut().zip(of(cluster)) {
            let named = |sample| Sample { cluster: Some(cluster.name.clone()), ..sample };
            all.samples.extend(its.samples.into_iter().map(named));
        }
    }
    all
}

impl Series {
    pub fn plotted_as(self, title: &'static str) -> Self {
        Self { plot: Some(title), ..self }
    }

    pub fn samples(mut self, samples: impl IntoIterator<Item = (Labels, Option<f64>)>) -> Self {
        let known = samples
            .into_iter()
            .filter_map(|(labels, value)| Some(Sample { cluster: None, labels, value: value? }));
        self.samples.extend(known);
        self
    }

    pub fn value(self, value: impl Into<Option<f64>>) -> Self {
        self.samples([(Labels::new(), value.into())])
    }

    pub fn flag(self, is_set: bool) -> Self {
        self.value(f64::from(is_set))
    }

    pub fn count(self, count: usize) -> Self {
        self.value(count as f64)
    }

    pub fn by_node(self, values: impl Iterator<Item = (NodeId, Option<f64>)>) -> Self {
        self.samples(values.map(|(node, value)| (vec![("node", node.to_string())], value)))
    }

    /// One series a choice, spelt as in JSON; the current one is 1.
    pub fn one_of<T: Serialize + PartialEq>(
        self,
        label: &'static str,
        choices: impl IntoIterator<Item = T>,
        current: T,
    ) -> Self {
        self.samples(choices.into_iter().filter_map(|choice| {
            let word = serde_json::to_value(&choice).ok()?.as_str()?.to_owned();
            Some((vec![(label, word)], Some(f64::from(choice == current))))
        }))
    }
}
