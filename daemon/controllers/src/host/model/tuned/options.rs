//! What each option of TuneD's plug-ins is called here.

use crate::host::catalog::{self, Kind};
use crate::host::{Target, sysctls};

/// The setting and its value, still with TuneD's `>` for "at least"; or why there is none.
pub(super) fn translate(plugin: &str, key: &str, value: &str) -> Result<(Target, String), String> {
    if value.contains("${") {
        return Err("it uses a TuneD function, or a variable from another file".into());
    }
    let named = |name: &str, value: &str| {
        let setting = catalog::by_key(name).ok_or("numasteer has no such setting")?;
        Ok((setting.target(), value.to_string()))
    };
    let mut alternatives = value.split('|').map(str::trim);
    match (plugin, key) {
        ("sysctl", _) => Ok((Target::sysctl(key)?, value.into())),
        ("sysfs", _) => Ok((Target::sysfs(key)?, value.into())),
        ("vm", "transparent_hugepages" | "transparent_hugepage") => {
            named("transparent_hugepages", value)
        }
        ("vm", "transparent_hugepage.defrag") => named("transparent_hugepages_defrag", value),
        ("vm", "dirty_bytes" | "dirty_background_bytes") => match value.strip_suffix('%') {
            Some(ratio) => named(&key.replace("bytes", "ratio"), ratio),
            None => named(key, value),
        },
        ("vm", "dirty_ratio" | "dirty_background_ratio") => named(key, value),
        ("cpu", "governor") => named("cpu_governor", alternatives.next().unwrap_or(value)),
        ("cpu", "energy_performance_preference") => {
            named("cpu_energy_preference", alternatives.next().unwrap_or(value))
        }
        ("cpu", "energy_perf_bias") => named(
            "cpu_energy_bias",
            &alternatives.next().unwrap_or(value).replace("powersave", "power"),
        ),
        ("cpu", "min_perf_pct") => named("cpu_min_performance", value),
        ("cpu", "max_perf_pct" | "no_turbo") => {
            Ok((Target::Sysfs(format!("devices/system/cpu/intel_pstate/{key}")), value.into()))
        }
        ("cpu", "force_latency") => match alternatives.find(|value| value.parse::<u32>().is_ok()) {
            Some(microseconds) => named("cpu_latency", microseconds),
            None => Err("`cpu_latency` takes microseconds, not a C-state's name".into()),
        },
        ("cpu", "pm_qos_resume_latency_us") => named(
            "cpu_latency",
            match value {
                "n/a" => "0",
                "0" => "unlimited",
                microseconds => microseconds,
            },
        ),
        ("disk", "elevator") => named("disk_scheduler", value),
        ("disk", "readahead") => named("disk_readahead", &readahead(value)),
        ("scheduler", _) if sysctls::in_debugfs(&format!("kernel/{key}")).is_some() => {
            Ok((Target::Sysctl(format!("kernel/{key}")), value.into()))
        }
        ("bootloader", _) => Err("numasteer does not edit the kernel's command line".into()),
        ("script", _) => Err("numasteer runs no scripts, since it could not undo them".into()),
        _ => Err("numasteer has no such setting".into()),
    }
}

/// TuneD counts in kilobytes, or with an `s` in sectors.
fn readahead(value: &str) -> String {
    let (floor, amount) = value.split_at(usize::from(value.starts_with('>')));
    match amount.strip_suffix('s').and_then(|sectors| sectors.trim().parse::<u64>().ok()) {
        Some(sectors) => format!("{floor}{}", sectors / 2),
        None => value.into(),
    }
}

/// The value as a policy writes it.
pub(super) fn to_yaml(target: &Target, value: &str) -> Result<serde_yaml::Value, String> {
    let plain = |text: &str| match (text.trim().parse::<u64>(), target.kind()) {
        (Ok(number), Kind::Microseconds) => format!("{number}us").into(),
        (Ok(bytes), Kind::Size { unit: 1 }) if bytes > 0 => crate::Bytes(bytes).to_string().into(),
        (Ok(number), _) => serde_yaml::Value::from(number),
        _ => text.trim().into(),
    };
    match value.strip_prefix('>') {
        Some(floor) => {
            Ok(serde_yaml::Mapping::from_iter([("at_least".into(), plain(floor))]).into())
        }
        None if value.starts_with('<') => Err("a policy has `at_least`, but no upper bound".into()),
        None => Ok(plain(value)),
    }
}
