//! The network cards' files in /sys and /proc.

use std::collections::BTreeMap;

use numasteer_linux::tuning::Root;
use numasteer_linux::{Error, Result};
use numasteer_model::packets::{Card, Setting};

const CARDS: &str = "sys/class/net";
const FLOW_TABLE: &str = "proc/sys/net/core/rps_sock_flow_entries";

/// The names of the real cards, by the kernel's index. A card keeps that when it is renamed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cards(BTreeMap<u32, String>);

impl Cards {
    pub fn all(root: &Root) -> Self {
        let real = root.list(CARDS).into_iter();
        let real = real.filter(|name| root.exists(&format!("{CARDS}/{name}/device")));
        let indexed = |name: String| Some((root.parse(&format!("{CARDS}/{name}/ifindex"))?, name));
        Self(real.filter_map(indexed).collect())
    }

    pub fn in_use(root: &Root) -> Self {
        let is_up = |name: &str| {
            root.read(&format!("{CARDS}/{name}/carrier")).is_ok_and(|carrier| carrier == "1")
        };
        Self(Self::all(root).0.into_iter().filter(|(_, name)| is_up(name)).collect())
    }

    pub fn describe(&self, root: &Root) -> Vec<Card> {
        self.0.iter().map(|(&index, name)| describe(root, index, name)).collect()
    }

    /// `None` if its card has gone. The kernel has then dropped the setting, and may have given
    /// the interrupt's number to another device.
    pub fn file(&self, setting: Setting) -> Option<String> {
        let queues = |card| Some(format!("{CARDS}/{}/queues", self.0.get(&card)?));
        Some(match setting {
            Setting::FlowTable => FLOW_TABLE.into(),
            Setting::Rfs { card, queue } => format!("{}/rx-{queue}/rps_flow_cnt", queues(card)?),
            Setting::Xps { card, queue } => format!("{}/tx-{queue}/xps_cpus", queues(card)?),
            Setting::Interrupt { card, number } => {
                queues(card).map(|_| format!("proc/irq/{number}/smp_affinity_list"))?
            }
        })
    }
}

pub fn has_flow_table(root: &Root) -> bool {
    root.read(FLOW_TABLE).is_ok_and(|entries| entries != "0")
}

/// Whether the kernel shows this value. It pads a mask with zeros.
pub fn shows(root: &Root, file: &str, value: &str) -> bool {
    root.read(file).is_ok_and(|shown| match file.ends_with("xps_cpus") {
        true => unpadded(&shown) == unpadded(value),
        false => shown == value,
    })
}

/// Writes, and fails unless the kernel then shows the same.
pub fn put(root: &Root, file: &str, value: &str) -> Result<()> {
    root.write(file, value)?;
    match shows(root, file, value) {
        true => Ok(()),
        false => {
            Err(Error::invalid(format!("/{file}"), format!("the kernel did not keep {value}")))
        }
    }
}

fn unpadded(mask: &str) -> &str {
    mask.trim_start_matches(['0', ','])
}

fn describe(root: &Root, index: u32, name: &str) -> Card {
    let queues = format!("{CARDS}/{name}/queues");
    let is_set = |pattern: &str| {
        let files = root.glob(&format!("{queues}/{pattern}"));
        files.iter().any(|file| root.read(file).is_ok_and(|value| !unpadded(&value).is_empty()))
    };
    // A virtio card's interrupts are those of the PCI device above it.
    let numbers = ["device", "device/.."].map(|it| format!("{CARDS}/{name}/{it}/msi_irqs"));
    let numbers = numbers.iter().find(|dir| root.exists(dir)).map(|dir| root.numbered(dir, ""));
    let as_the_driver_left = |number: u32| {
        let read = |file: &str| root.read(&format!("proc/irq/{number}/{file}")).ok();
        let (hint, mask) = (read("affinity_hint")?, read("smp_affinity")?);
        let cpus = read("smp_affinity_list")?.parse().ok()?;
        (unpadded(&hint) == unpadded(&mask)).then_some((number, cpus))
    };
    Card {
        index,
        receive_queues: root.numbered(&queues, "rx-"),
        send_queues: root.numbered(&queues, "tx-"),
        steers_received: is_set("rx-*/rps_flow_cnt") || is_set("rx-*/rps_cpus"),
        steers_sent: is_set("tx-*/xps_cpus") || is_set("tx-*/xps_rxqs"),
        interrupts: numbers.into_iter().flatten().filter_map(as_the_driver_left).collect(),
    }
}
