//! The kernel settings that are worth a comparison. To add one, add a row.

use crate::host::report::{Effect, Plan};
use crate::host::{Target, catalog};

/// Idle states that take longer than this to leave are what `cpu_latency` rules out.
const QUICK_WAKE_US: u64 = 10;

#[derive(Debug)]
pub struct HostSetting {
    /// Under `host`.
    pub key: &'static str,
    pub value: &'static str,
    /// Whether it is tried only where `doctor`'s check of the same name finds something.
    pub follows_finding: bool,
}

const fn remedy(key: &'static str, value: &'static str) -> HostSetting {
    HostSetting { key, value, follows_finding: true }
}

const fn guess(key: &'static str, value: &'static str) -> HostSetting {
    HostSetting { key, value, follows_finding: false }
}

/// Time slices are not among them: no length has shown a gain.
pub const HOST_SETTINGS: &[HostSetting] = &[
    remedy("numa_balancing", "0"),
    remedy("zone_reclaim", "0"),
    remedy("transparent_hugepages", "never"),
    guess("cpu_governor", "performance"),
    guess("cpu_energy_preference", "performance"),
    guess("cpu_energy_bias", "performance"),
    guess("cpu_latency", "10us"),
    guess("autogroup", "off"),
    guess("sched_migration_cost_ns", "5000000"),
];

/// A setting that this host has, at another value.
#[derive(Clone, Debug)]
pub struct Offer {
    pub setting: &'static HostSetting,
    pub evidence: String,
    pub why: &'static str,
    /// Other programs and files that set it.
    pub owners: Vec<String>,
}

impl HostSetting {
    /// `plan` is that of a policy with only this key. `slowest_wake_us` is `None` on a host
    /// without idle states.
    pub fn offer(&'static self, plan: &Plan, slowest_wake_us: Option<u64>) -> Option<Offer> {
        let target: Target = catalog::by_key(self.key)?.target();
        let name = target.to_string();
        let is_its = |key: &str| key.split('[').next() == Some(&name);
        let rows = plan.changes.iter().filter(|row| row.effect == Effect::Live && is_its(&row.key));
        let rows = Vec::from_iter(rows);
        let mut evidence = format!("{name} is {}", rows.first()?.current.as_ref()?);
        if self.key == "cpu_latency" {
            let wake = slowest_wake_us.filter(|wake| *wake > QUICK_WAKE_US)?;
            evidence = format!("the deepest idle state takes {wake} µs to leave");
        }
        let owners = rows.iter().find(|row| !row.owners.is_empty()).map(|row| row.owners.clone());
        Some(Offer {
            setting: self,
            evidence,
            why: target.why(),
            owners: owners.unwrap_or_default(),
        })
    }
}
