//! Classes, as `status` and `top` show them.

use numasteer_model::classes::{ClassStatus, Weighing};
use numasteer_model::status::{ClusterStatus, Status};
use numasteer_model::text::{Block, cpus, known};

pub const HEADINGS: [&str; 6] =
    ["CLASS", ">WEIGHT", ">BACKENDS", ">LIFTED", ">RUNNING", ">WAITING"];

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

pub(super) fn blocks(status: &Status) -> Vec<Block> {
    let line = |text| Block::Line { label: "Weights", text };
    if let [only] = &status.clusters[..] {
        let table = Block::table(HEADINGS, only.classes.iter().map(row));
        return table.into_iter().chain(state(only).map(line)).collect();
    }
    let named = |it: &ClusterStatus| Some(line(format!("{}: {}", it.name, state(it)?)));
    let table = Block::table(HEADINGS, rows_of_all(&status.clusters));
    table.into_iter().chain(status.clusters.iter().filter_map(named)).collect()
}
