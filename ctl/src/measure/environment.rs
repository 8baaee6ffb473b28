//! What a result depends on, recorded so that a comparison can say what changed.

use std::collections::BTreeMap;
use std::fs;

use numasteer_linux::tuning::{Root, policy_files, topology};
use numasteer_model::analysis::sweep::Environment;
use numasteer_model::placement::Backends;
use numasteer_model::status::Status;
use numasteer_postgres::sql::Verbatim;
use serde::Serialize;

use super::target::Target;

const HOST_FILES: [(&str, &str); 13] = [
    ("kernel", "/proc/sys/kernel/osrelease"),
    ("numa_balancing", "/proc/sys/kernel/numa_balancing"),
    ("autogroup", "/proc/sys/kernel/sched_autogroup_enabled"),
    ("zone_reclaim_mode", "/proc/sys/vm/zone_reclaim_mode"),
    ("swappiness", "/proc/sys/vm/swappiness"),
    ("dirty_bytes", "/proc/sys/vm/dirty_bytes"),
    ("dirty_ratio", "/proc/sys/vm/dirty_ratio"),
    ("nr_hugepages", "/proc/sys/vm/nr_hugepages"),
    ("transparent_hugepages", "/sys/kernel/mm/transparent_hugepage/enabled"),
    ("governor", "/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor"),
    ("smt", "/sys/devices/system/cpu/smt/control"),
    ("spectre_v2", "/sys/devices/system/cpu/vulnerabilities/spectre_v2"),
    ("clocksource", "/sys/devices/system/clocksource/clocksource0/current_clocksource"),
];

/// Results get passed around, so settings that may hold a secret are left out, with those of
/// extensions, whose meaning we do not know.
const SERVER_SETTINGS: &str = r"
    SELECT name, current_setting(name) FROM pg_settings
     WHERE (source NOT IN ('default', 'client', 'session', 'override')
            OR name IN ('server_version', 'shared_buffers', 'wal_buffers', 'huge_pages', 'fsync',
                        'synchronous_commit', 'wal_sync_method', 'commit_delay'))
       AND name !~* 'conninfo|command|pass|key|\.|^log_|^lc_|^ssl|_file$|director|style|zone'";

pub fn cores() -> anyhow::Result<u32> {
    let nodes = topology::read(&Root::live())?.nodes;
    Ok(nodes.iter().map(|node| node.cores.len() as u32).sum::<u32>().max(1))
}

pub fn record(target: &Target) -> anyhow::Result<Environment> {
    let policy = target.daemon.as_ref().map(policy).unwrap_or_default();
    let mut environment = Environment { host: host(), policy, ..Environment::default() };
    environment.set_topology(&topology::read(&Root::live())?);
    let mut session = target.settings_session()?;
    let mut view = Verbatim::begin(&mut session)?;
    for row in view.query(SERVER_SETTINGS, &[])? {
        environment.server.insert(row.try_get(0)?, view.shown(&row, 1)?);
    }
    Ok(environment)
}

/// A setting that this kernel lacks is left out.
fn host() -> BTreeMap<String, String> {
    let read = |&(name, path): &(&str, &str)| {
        let text = fs::read_to_string(path).ok()?;
        // "always [madvise] never"
        let chosen = text.split(['[', ']']).nth(1).unwrap_or(&text);
        Some((name.to_owned(), chosen.trim().to_owned()))
    };
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    let processor = model.map(|(_, name)| ("processor".into(), name.trim().into()));
    HOST_FILES.iter().filter_map(read).chain(processor).collect()
}

/// The host's and the server's parts of a policy show in their own sections, as they took effect.
fn policy(status: &Status) -> BTreeMap<String, String> {
    let mut facts = BTreeMap::new();
    let mut note = |key: &str, value: String| facts.insert(key.to_owned(), value);
    note("source", status.policy_source.clone());
    note("paused", status.first().paused.to_string());
    note("engine.mode", word(status.first().engine.mode));
    note("placement.strategy", word(status.first().placement.strategy));
    for pool in &status.first().pools {
        note(&format!("pools.node{}", pool.node), format!("CPUs {}", pool.cpus));
    }
    let mut loader = policy_files::Loader::new(status.overrides.clone(), Default::default());
    let Ok(loaded) = loader.load(&status.policy_source, &Root::live()) else {
        return facts;
    };
    let (pools, placement) = (loaded.policy.defaults.pools, loaded.policy.defaults.placement);
    note("placement.move_budget", placement.move_budget.to_string());
    note("pools.assign", word(pools.assign));
    for (number, rule) in (1..).zip(status.first().pins.iter().chain(&pools.rules)) {
        note(
            &format!("pools.rule{number}"),
            format!("{}: node {}", Backends::from(rule), rule.node),
        );
    }
    if let Some(pooler) = pools.pooler {
        let size = pooler.pool_size.map_or("by cores".into(), |size| size.to_string());
        note("pools.pooler", format!("pool size {size}"));
    }
    facts
}

/// A keyword as a policy spells it.
fn word(keyword: impl Serialize) -> String {
    let json = serde_json::to_value(keyword).unwrap_or_default();
    json.as_str().unwrap_or_default().into()
}
