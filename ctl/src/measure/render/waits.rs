//! The table of waits, their remedies, and the hottest shared structures.

use std::collections::BTreeSet;

use numasteer_model::NodeId;
use numasteer_model::analysis::waits::RankedWait;
use numasteer_model::text::printable;
use numasteer_model::watch::amount;

use super::{UNAVAILABLE, percent};
use crate::measure::waits::Outcome;
use crate::output::Table;

const EVENTS_SHOWN: usize = 2;
const REGIONS_SHOWN: usize = 8;

pub fn text(outcome: &Outcome) -> String {
    let sampled = format!("{} samples in {:.1} s", outcome.samples, outcome.seconds);
    let waits = match &outcome.waits[..] {
        [] => format!("No session was busy in {sampled}.\n"),
        waits => {
            format!("{sampled}; sessions are averages.\n\n{}\n{}", table(waits), remedies(waits))
        }
    };
    format!("{waits}\n{}{}", other_processes(outcome), regions(outcome))
}

fn other_processes(outcome: &Outcome) -> String {
    let mut table = Table::new(["CROWDING THE CPUS", ">PROCESSES", ">CPUS", "UNIT"]);
    for other in &outcome.other_processes {
        let unit = other.who.unit.clone().unwrap_or_default();
        table.row([other.command().into(), other.processes.to_string(), amount(other.cpus), unit]);
    }
    if outcome.other_processes.is_empty() { String::new() } else { format!("{table}\n") }
}

fn table(waits: &[RankedWait]) -> Table {
    let nodes: BTreeSet<&NodeId> =
        waits.iter().flat_map(|wait| wait.sessions_by_node.keys()).collect();
    let by_node = nodes.iter().map(|node| format!(">NODE {node}"));
    let first = ["WAIT", ">SHARE", ">SESSIONS"].map(String::from);
    let mut table = Table::new(first.into_iter().chain(by_node).chain(["EVENTS".into()]));
    for wait in waits {
        let first = [wait.name.into(), percent(wait.share), format!("{:.1}", wait.sessions)];
        let on = |node: &&NodeId| format!("{:.1}", wait.sessions_by_node.get(node).unwrap_or(&0.0));
        let events = wait.events[..wait.events.len().min(EVENTS_SHOWN)].join(", ");
        table.row(first.into_iter().chain(nodes.iter().map(on)).chain([events]));
    }
    table
}

fn remedies(waits: &[RankedWait]) -> String {
    waits.iter().map(|wait| format!("{}: {}\n", wait.name, wait.remedy)).collect()
}

fn regions(outcome: &Outcome) -> String {
    let Some(regions) = &outcome.regions else {
        let why = printable(outcome.regions_reason.as_deref().unwrap_or_default());
        return format!("Hottest shared structures: {UNAVAILABLE} ({why})");
    };
    let mut table = Table::new(["HOTTEST SHARED STRUCTURES", ">SHARE", ">REMOTE"]);
    for region in regions.iter().take(REGIONS_SHOWN) {
        table.row([region.name.clone(), percent(region.share), percent(region.remote_share)]);
    }
    table.to_string()
}
