//! What is shown of the neighbours.

use numasteer_model::facts::Fact;
use numasteer_model::history::EventKind;
use numasteer_model::neighbours::NeighbourStatus;
use numasteer_model::series::{Series, gauge};
use numasteer_model::status::Status;
use numasteer_model::text::{Block, known};

pub const NAME: &str = "neighbours";

fn all(status: &Status) -> Vec<NeighbourStatus> {
    status.sections.get(NAME).unwrap_or_default()
}

pub fn series(status: &Status) -> Vec<Series> {
    let all = all(status);
    let each = |value: fn(&NeighbourStatus) -> Option<f64>| {
        all.iter().map(move |it| (vec![("unit", it.unit.clone())], value(it)))
    };
    vec![
        gauge("neighbour_limited", "Whether the unit has all that the policy gives it.")
            .samples(each(|it| Some(it.reason.is_none().into())))
            .plotted_as("Neighbours that had their limits"),
        gauge("neighbour_running", "Whether the unit runs.")
            .samples(each(|it| it.is_running.map(f64::from)))
            .plotted_as("Neighbours that ran"),
        gauge("neighbour_weight", "The CPU weight that the kernel shows for the unit.")
            .samples(each(|it| it.weight.map(|weight| weight.0.into()))),
    ]
}

pub fn facts(status: &Status) -> Vec<Fact> {
    let fact = |NeighbourStatus { unit, reason, .. }| {
        let state = if reason.is_none() { "has" } else { "lacks" };
        Fact::new(EventKind::Host, format!("the neighbour {unit} {state} its limits"))
    };
    all(status).into_iter().map(fact).collect()
}

pub fn text(status: &Status) -> Vec<Block> {
    let all = all(status);
    let row = |it: &NeighbourStatus| {
        [
            it.unit.clone(),
            known(it.is_running, |runs| if runs { "running" } else { "not running" }.into()),
            known(it.weight, |weight| weight.to_string()),
            known(it.cpus.as_ref(), ToString::to_string),
        ]
    };
    let warning = |whom: &str, it: &NeighbourStatus| {
        Some(Block::Line { label: "Warning", text: format!("{whom}: {}", it.reason.as_ref()?) })
    };
    let warnings: Vec<Block> = match &all[..] {
        [first, _, ..] if all.iter().all(|it| it.reason == first.reason) => {
            Vec::from_iter(warning("every neighbour", first))
        }
        _ => all.iter().filter_map(|it| warning(&it.unit, it)).collect(),
    };
    let table = Block::table(["NEIGHBOUR", "STATE", ">WEIGHT", "CPUS"], all.iter().map(row));
    table.into_iter().chain(warnings).collect()
}
