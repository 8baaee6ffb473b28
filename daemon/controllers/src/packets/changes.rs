//! Changing the cards' settings, and the record from which they are restored.

use std::path::Path;

use numasteer_linux::Result;
use numasteer_linux::ledger::{self, Record};
use numasteer_linux::tuning::Root;
use numasteer_model::CpuSet;
use numasteer_model::host::report::{Effect, Row};
use numasteer_model::packets::{self, PacketsStatus, Setting, SteeringRequest};
use numasteer_model::policy::HostPolicy;
use serde::{Deserialize, Serialize};

use super::cards::{self, Cards};
use crate::host::rivals;

const WHY: &str = "Keeps a connection's packets on the node of its backend.";

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Changes {
    changes: Vec<Change>,
    /// Why something that is wanted is left as it is.
    #[serde(skip)]
    obstacle: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Change {
    setting: Setting,
    original: String,
    written: String,
}

impl Record for Changes {
    const FILE: &str = "packets.json";
    const VERSION: u32 = 1;

    fn restore(self) -> Result<Option<Self>> {
        self.restore_in(&Root::live()).map(|()| None)
    }
}

impl Changes {
    /// Looks at a host that has no setting of ours.
    pub fn plan(root: &Root, cards: &Cards, request: &SteeringRequest, host: &HostPolicy) -> Self {
        let online: CpuSet = root.parse("sys/devices/system/cpu/online").unwrap_or_default();
        let wanted =
            packets::settings(request, &cards.describe(root), cards::has_flow_table(root), &online);
        let (mut plan, owners_of) = (Self::default(), rivals::owners(root, host));
        let mut lacks_table = false;
        for (setting, written) in wanted {
            let Some(file) = cards.file(setting) else { continue };
            let original = match owners_of(&file).first() {
                Some(owner) => Err(format!("/{file} is left to its owner: {owner}")),
                None => root.read(&file).map_err(|why| why.to_string()),
            };
            match original {
                Ok(_) if lacks_table && matches!(setting, Setting::Rfs { .. }) => {}
                Ok(original) => plan.changes.push(Change { setting, original, written }),
                Err(why) => {
                    lacks_table |= setting == Setting::FlowTable;
                    plan.obstacle.get_or_insert(why);
                }
            }
        }
        plan
    }

    pub fn rows(&self, cards: &Cards) -> Vec<Row> {
        let row = |change: &Change| {
            let file = cards.file(change.setting)?;
            Some(Row {
                key: file.trim_start_matches("sys/class/").trim_start_matches("proc/").into(),
                path: Some(format!("/{file}")),
                current: Some(change.original.clone()),
                wanted: change.written.clone(),
                effect: Effect::Live,
                why: WHY.into(),
                note: None,
                owners: Vec::new(),
            })
        };
        self.changes.iter().filter_map(row).collect()
    }

    /// Nothing is written unless it is on record.
    pub fn apply(&mut self, root: &Root, cards: &Cards, state_dir: &Path) -> Result<()> {
        if !self.changes.is_empty() {
            ledger::write(state_dir, self)?;
        }
        for Change { setting, written, .. } in &self.changes {
            if let Some(Err(why)) = cards.file(*setting).map(|it| cards::put(root, &it, written)) {
                self.obstacle.get_or_insert(why.to_string());
            }
        }
        Ok(())
    }

    /// What the kernel shows of them now.
    pub fn status(&self, root: &Root, cards: &Cards) -> PacketsStatus {
        let mut status = PacketsStatus { reason: self.obstacle.clone(), ..Default::default() };
        let has_table = cards::has_flow_table(root);
        for Change { setting, written, .. } in &self.changes {
            let Some(file) = cards.file(*setting) else { continue };
            match setting {
                _ if !cards::shows(root, &file, written) => {
                    status.reason.get_or_insert(format!("something else has changed /{file}"));
                }
                Setting::FlowTable => {}
                Setting::Rfs { .. } => status.rfs_queues += usize::from(has_table),
                Setting::Xps { .. } => status.xps_queues += 1,
                Setting::Interrupt { .. } => status.interrupts += 1,
            }
        }
        status
    }

    /// Goes on after a failure, and returns the first.
    fn restore_in(&self, root: &Root) -> Result<()> {
        let cards = Cards::all(root);
        let restore = |Change { setting, original, written }: &Change| {
            let ours = cards.file(*setting).filter(|file| cards::shows(root, file, written));
            ours.map_or(Ok(()), |file| cards::put(root, &file, original))
        };
        let outcomes: Vec<Result<()>> = self.changes.iter().rev().map(restore).collect();
        outcomes.into_iter().collect()
    }
}

/// Restores and forgets the settings that `host` has an owner for. Call it before that policy is
/// applied, or its journal would take a steered value for the original.
pub fn hand_over(root: &Root, host: &HostPolicy, state_dir: &Path) -> Result<()> {
    let Some(Changes { changes, .. }) = ledger::read(state_dir)? else { return Ok(()) };
    let (cards, owners_of) = (Cards::all(root), rivals::owners(root, host));
    let (theirs, ours): (Vec<_>, _) = changes.into_iter().partition(|change| {
        cards.file(change.setting).is_some_and(|file| !owners_of(&file).is_empty())
    });
    if theirs.is_empty() {
        return Ok(());
    }
    Changes { changes: theirs, obstacle: None }.restore_in(root)?;
    ledger::write(state_dir, &Changes { changes: ours, obstacle: None })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use numasteer_model::host::{Target, Wanted};

    use super::*;

    const TABLE: &str = "proc/sys/net/core/rps_sock_flow_entries";
    const RFS: [&str; 2] = [
        "sys/class/net/eth0/queues/rx-0/rps_flow_cnt",
        "sys/class/net/eth0/queues/rx-1/rps_flow_cnt",
    ];
    const XPS: &str = "sys/class/net/eth0/queues/tx-1/xps_cpus";
    const INTERRUPT: &str = "proc/irq/31/smp_affinity_list";
    const INDEX: &str = "sys/class/net/eth0/ifindex";

    struct Host(tempfile::TempDir);

    impl Host {
        fn new() -> Self {
            let host = Self(tempfile::tempdir().unwrap());
            let files = [
                (TABLE, "0"),
                (RFS[0], "0"),
                (RFS[1], "0"),
                (XPS, "0"),
                (INTERRUPT, "1"),
                (INDEX, "2"),
                ("proc/irq/31/smp_affinity", "2"),
                ("proc/irq/31/affinity_hint", "2"),
                ("sys/class/net/eth0/queues/tx-0/xps_cpus", "0"),
                ("sys/class/net/eth0/device/msi_irqs/31", "msix"),
                ("sys/class/net/eth0/carrier", "1"),
                ("sys/devices/system/cpu/online", "0-1"),
            ];
            files.into_iter().for_each(|(file, value)| host.set(file, value));
            host
        }

        fn root(&self) -> Root {
            Root::at(self.0.path()).unwrap()
        }

        fn set(&self, file: &str, value: &str) {
            let path = self.0.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, value).unwrap();
        }

        fn values(&self) -> [String; 5] {
            [TABLE, RFS[0], RFS[1], XPS, INTERRUPT].map(|file| self.root().read(file).unwrap())
        }

        /// For a server that is confined to CPU 0.
        fn steer(&self, state_dir: &Path) -> Result<Changes> {
            let (root, pools) = (self.root(), "0".parse::<CpuSet>().unwrap());
            let request = SteeringRequest { brings: true, used_nodes: pools.clone(), pools };
            let cards = Cards::in_use(&root);
            let mut changes = Changes::plan(&root, &cards, &request, &HostPolicy::default());
            changes.apply(&root, &cards, state_dir).map(|()| changes)
        }
    }

    #[test]
    fn what_was_set_is_restored_unless_somebody_has_changed_it() {
        let host = Host::new();
        let changes = host.steer(host.0.path()).unwrap();
        assert_eq!(host.values(), ["65536", "32768", "32768", "2", "0"]);
        host.set(RFS[1], "512");
        let status = changes.status(&host.root(), &Cards::all(&host.root()));
        assert_eq!((status.rfs_queues, status.xps_queues, status.interrupts), (1, 2, 1));
        assert!(status.reason.unwrap().contains("rx-1"));
        changes.restore_in(&host.root()).unwrap();
        assert_eq!(host.values(), ["0", "0", "512", "0", "1"]);
    }

    #[test]
    fn a_setting_that_the_policy_takes_over_has_its_original_first_and_is_then_left() {
        let (host, mut policy) = (Host::new(), HostPolicy::default());
        host.steer(host.0.path()).unwrap();
        let table = Target::Sysctl("net/core/rps_sock_flow_entries".into());
        policy.settings.insert(table, Wanted::Exactly("65536".into()));
        hand_over(&host.root(), &policy, host.0.path()).unwrap();
        assert_eq!(host.values(), ["0", "32768", "32768", "2", "0"]);
        host.set(TABLE, "65536");
        let left: Changes = ledger::read(host.0.path()).unwrap().unwrap();
        left.restore_in(&host.root()).unwrap();
        assert_eq!(host.values(), ["65536", "0", "0", "0", "1"]);
    }

    #[test]
    fn a_card_that_came_back_is_another_card() {
        let host = Host::new();
        let changes = host.steer(host.0.path()).unwrap();
        host.set(INDEX, "3");
        changes.restore_in(&host.root()).unwrap();
        assert_eq!(host.values(), ["0", "32768", "32768", "2", "0"]);
    }

    #[test]
    fn what_the_operator_or_irqbalance_sets_is_left() {
        let host = Host::new();
        host.set("etc/sysctl.d/net.conf", "net.core.rps_sock_flow_entries = 0");
        host.set("proc/77/comm", "irqbalance");
        host.set(XPS, "3");
        let changes = host.steer(host.0.path()).unwrap();
        assert_eq!(host.values(), ["0", "0", "0", "3", "1"]);
        assert!(changes.obstacle.unwrap().contains("net.conf"));
    }

    #[test]
    fn nothing_changes_that_cannot_be_recorded() {
        let host = Host::new();
        assert!(host.steer(&host.0.path().join(TABLE)).is_err());
        assert_eq!(host.values(), ["0", "0", "0", "0", "1"]);
    }
}
