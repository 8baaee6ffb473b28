//! Which settings of the network cards bring packets to the backends. Only those are changed that
//! nobody has set.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{CpuId, CpuSet};

/// Room for the busy connections of any one server, in 256 kB.
const FLOWS: usize = 65_536;

/// What placement wants while it holds backends that have clients on other hosts.
#[derive(Clone, Debug, PartialEq)]
pub struct SteeringRequest {
    /// Whether packets are to be brought to backends. Otherwise the backends go to their packets,
    /// and only their replies need a queue nearby.
    pub brings: bool,
    /// All CPUs of the nodes that have a pool in use.
    pub used_nodes: CpuSet,
    pub pools: CpuSet,
}

/// Whether packets are being brought to backends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SteeringState {
    #[default]
    Off,
    On,
    /// It was asked for, and the host or the operator does not allow it.
    Unavailable,
}

/// A card as it is with no setting of ours.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Card {
    /// The kernel's index, which a card that was removed does not get again.
    pub index: u32,
    pub receive_queues: Vec<u32>,
    pub send_queues: Vec<u32>,
    /// Whether any queue has RPS or RFS, and whether any has XPS.
    pub steers_received: bool,
    pub steers_sent: bool,
    /// Those that are still where the driver put them, each with its CPUs.
    pub interrupts: Vec<(u32, CpuSet)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Setting {
    FlowTable,
    Rfs { card: u32, queue: u32 },
    Xps { card: u32, queue: u32 },
    Interrupt { card: u32, number: u32 },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PacketsStatus {
    /// The settings of ours that the kernel shows.
    pub rfs_queues: usize,
    pub xps_queues: usize,
    pub interrupts: usize,
    /// Why something that is wanted is not set.
    pub reason: Option<String>,
}

impl SteeringState {
    pub fn is_off(&self) -> bool {
        *self == Self::Off
    }
}

/// Each setting with its value, in the order in which they are written.
pub fn settings(
    request: &SteeringRequest,
    cards: &[Card],
    has_flow_table: bool,
    online: &CpuSet,
) -> Vec<(Setting, String)> {
    let mut all = Vec::new();
    let bare = || cards.iter().filter(|card| request.brings && !card.steers_received);
    if !has_flow_table && bare().next().is_some() {
        all.push((Setting::FlowTable, FLOWS.to_string()));
    }
    for Card { index: card, receive_queues: queues, .. } in bare() {
        let flows = FLOWS.div_ceil(queues.len().max(1)).next_power_of_two().to_string();
        all.extend(
            queues.iter().map(|&queue| (Setting::Rfs { card: *card, queue }, flows.clone())),
        );
    }
    for card in cards.iter().filter(|card| !card.steers_sent && card.send_queues.len() > 1) {
        // In runs, so that a queue's CPUs are neighbours.
        let (queues, cpus) = (card.send_queues.len(), online.len());
        for (at, &queue) in card.send_queues.iter().enumerate() {
            let own = online.iter().enumerate().filter(|(nth, _)| nth * queues / cpus == at);
            let own: BTreeSet<CpuId> = own.map(|(_, cpu)| cpu).collect();
            all.extend(mask(&own).map(|mask| (Setting::Xps { card: card.index, queue }, mask)));
        }
    }
    let mut targets = Vec::from_iter(request.pools.iter()).into_iter().cycle();
    for card in cards.iter().filter(|_| request.brings) {
        for (number, cpus) in &card.interrupts {
            if cpus.intersection(&request.used_nodes).is_empty() {
                let setting = Setting::Interrupt { card: card.index, number: *number };
                all.extend(targets.next().map(|cpu| (setting, cpu.to_string())));
            }
        }
    }
    all
}

/// In words of 32 bits, the highest first, as the kernel reads it.
fn mask(cpus: &BTreeSet<CpuId>) -> Option<String> {
    let word = |at: u32| {
        let bits = cpus.iter().filter(|cpu| cpu.0 / 32 == at).map(|cpu| 1u32 << (cpu.0 % 32));
        format!("{:08x}", bits.sum::<u32>())
    };
    let words: Vec<String> = (0..=cpus.last()?.0 / 32).rev().map(word).collect();
    Some(words.join(",").trim_start_matches('0').into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cpus(list: &str) -> CpuSet {
        list.parse().unwrap()
    }

    fn planned(brings: bool, used: &str, card: &Card) -> Vec<String> {
        let request = SteeringRequest { brings, used_nodes: cpus(used), pools: cpus(used) };
        let all = settings(&request, std::slice::from_ref(card), false, &cpus("0-39"));
        all.into_iter().map(|(_, value)| value).collect()
    }

    #[test]
    fn only_what_nobody_has_set_and_what_is_needed_is_planned() {
        let bare = Card {
            receive_queues: vec![0, 1, 2],
            send_queues: vec![0, 1],
            interrupts: vec![(30, cpus("0")), (31, cpus("20"))],
            ..Card::default()
        };
        let (rfs, xps) = (["65536", "32768", "32768", "32768"], ["fffff", "ff,fff00000"]);
        assert_eq!(planned(false, "0-19", &bare), xps);
        assert_eq!(planned(true, "0-39", &bare), [&rfs[..], &xps].concat());
        assert_eq!(planned(true, "20-39", &bare), [&rfs[..], &xps, &["20"]].concat());
        let tuned = Card { steers_received: true, steers_sent: true, ..bare };
        assert_eq!(planned(true, "0-39", &tuned), [""; 0]);
    }
}
