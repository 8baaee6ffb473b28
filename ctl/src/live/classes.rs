//! Classes and neighbours, as `status` and `top` show them.

use numasteer_model::classes::{ClassStatus, Weighing};
use numasteer_model::neighbours::NeighbourStatus;
use numasteer_model::protocol::ClusterStatus;

use super::wording::{cpus, known};

pub const HEADINGS: [&str; 6] =
    ["CLASS", ">WEIGHT", ">BACKENDS", ">LIFTED", ">RUNNING", ">WAITING"];
pub const NEIGHBOUR_HEADINGS: [&str; 4] = ["NEIGHBOUR", "STATE", ">WEIGHT", "CPUS"];

pub fn row(class: &ClassStatus) -> [String; 6] {
    [
        class.name.clone(),
        class.weight.to_string(),
        known(class.backends, |count| count.to_string()),
        known(class.backends, |_| class.lifted.to_string()),
        known(class.running, cpus),
        known(class.waiting, cpus),
    ]
}

/// Every cluster's, each under the cluster's name.
pub fn rows_of_all(clusters: &[ClusterStatus]) -> impl Iterator<Item = [String; 6]> {
    clusters.iter().flat_map(|cluster| {
        let named = |class: &ClassStatus| ClassStatus {
            name: format!("{}/{}", cluster.name, class.name),
            ..class.clone()
        };
        cluster.classes.iter().map(move |class| row(&named(class)))
    })
}

/// Whether the weights are in force, under a policy that has classes.
pub fn state(ClusterStatus { classes, weights, .. }: &ClusterStatus) -> Option<String> {
    classes.first()?;
    let state = match (&weights.reason, weights.by) {
        (Some(why), _) => format!("not in force: {why}"),
        (None, Some(Weighing::Autogroup)) => "in force, through autogroups".into(),
        (None, _) => "in force, through nice values".into(),
    };
    Some(match weights.by_hand {
        0 => state,
        1 => format!("{state}; 1 process keeps a priority set by hand"),
        count => format!("{state}; {count} processes keep a priority set by hand"),
    })
}

pub fn neighbour_row(neighbour: &NeighbourStatus) -> [String; 4] {
    [
        neighbour.unit.clone(),
        known(neighbour.is_running, |is| if is { "running" } else { "not running" }.into()),
        known(neighbour.weight, |weight| weight.to_string()),
        known(neighbour.cpus.as_ref(), ToString::to_string),
    ]
}
