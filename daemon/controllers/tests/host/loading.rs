//! Policies for a fleet: `extends`, drop-ins, conditions, overrides, and who may write them.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use numasteer_controllers::host::snapshot;
use numasteer_linux::tuning::Root;
use numasteer_linux::tuning::policy_files::{Loader, Writers};
use numasteer_model::host::Target;
use numasteer_model::policy::{EngineMode, HostPolicy, Strategy, shipped};
use numasteer_model::tune::{DropIn, Entry, Keys};

use crate::fake::{Fake, assert_says};

#[test]
fn later_layers_win_key_by_key() {
    let fake = Fake::new();
    fake.put(
        "fleet/base.yaml",
        "extends: [postgres-oltp, rack.yaml]\nhost: {swappiness: 10, dirty_ratio: 5}",
    );
    fake.put("fleet/rack.yaml", "engine: {settings: {jit: off, work_mem: 8MB}, prewarm: [a, b]}");
    fake.put("policy.yaml", "extends: fleet/base.yaml\nhost: {autogroup: null, dirty_bytes: 1GB}");
    fake.put("policy.d/20-b.yml", "host: {sysctl: {vm.swappiness: 2}}");
    fake.put(
        "policy.d/10-a.yaml",
        "host: {swappiness: 1}\nengine: {settings: {jit: ~}, prewarm: c}",
    );
    fake.put("policy.d/30-off.yaml", "# host: {swappiness: 9}");
    fake.put("policy.d/40-old.yaml.dpkg-old", "nonsense");
    let loaded =
        Loader::default().load(fake.path("policy.yaml").to_str().unwrap(), &fake.root()).unwrap();
    assert_eq!(loaded.files.len(), 6);
    let flat = "host: {numa_balancing: 0, transparent_hugepages: never, zone_reclaim: 0, swappiness: 2, \
                hugepages: transparent, dirty_bytes: 1GB}\nengine: {settings: {work_mem: 8MB}, prewarm: [c]}";
    assert_eq!(loaded.policy.defaults, Fake::new().policy(flat));
}

#[test]
fn what_tune_has_written_gives_way_to_a_key_that_the_operator_sets_later() {
    let fake = Fake::new();
    let keys =
        Keys::one(None, "host.swappiness", 1).with(&Keys::one(None, "host.autogroup", "off"));
    let entry = Entry { title: "kept".into(), evidence: Vec::new(), keys };
    fs::create_dir(fake.path("policy.d")).unwrap();
    fs::write(fake.path("policy.d/tuned.yaml"), DropIn { entries: vec![entry] }.text()).unwrap();
    let flat = |text| Fake::new().policy(text);
    assert_eq!(fake.policy("version: 1"), flat("host: {swappiness: 1, autogroup: off}"));
    assert_eq!(
        fake.policy("host: {sysctl: {vm.swappiness: 30}}"),
        flat("host: {swappiness: 30, autogroup: off}")
    );
}

#[test]
fn an_extends_cycle_is_named() {
    let fake = Fake::new();
    fake.put("a.yaml", "version: 1\nextends: ./policy.yaml");
    assert_says(fake.bad_policy("extends: a.yaml"), &["a.yaml:2:", "cycle", "policy.yaml -> "]);
}

#[test]
fn conditions_test_nodes_memory_architecture_and_virtualisation() {
    let fake = Fake::new();
    fake.put("proc/sys/kernel/arch", "aarch64");
    let holds = |test: &str| {
        let policy = fake.policy(&format!("when: [{{if: {{{test}}}, host: {{swappiness: 1}}}}]"));
        !policy.host.settings.is_empty()
    };
    for test in [
        "nodes: 2",
        "nodes: {at_least: 2, at_most: 4}",
        "memory: {at_least: 256GB}",
        "arch: [s390x, arm64]",
        "virtual: no",
    ] {
        assert!(holds(test), "{test}");
    }
    for test in [
        "nodes: 1",
        "memory: {at_most: 64GB}",
        "arch: x86_64",
        "virtual: yes",
        "nodes: 2, arch: amd64",
    ] {
        assert!(!holds(test), "{test}");
    }
    fake.put("proc/cpuinfo", "flags : fpu hypervisor lm");
    assert!(holds("virtual: true"));
}

#[test]
fn overrides_are_read_like_the_file() {
    let fake = Fake::new();
    let with = |pairs: &[(&str, &str)]| {
        let overrides: Vec<_> =
            pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        Loader::new(overrides, Writers::Anyone)
            .load("postgres-oltp", &fake.root())
            .map(|loaded| loaded.policy.defaults)
            .map_err(|e| e.to_string())
    };
    let policy = with(&[
        ("placement.strategy", "interleave"),
        ("host.sysctl.vm.swappiness", "3"),
        ("engine.settings.auto_explain.log_analyze", "on"),
        ("pools.rules", "[{database: billing, node: 1}]"),
        ("pools.pooler.port", "7000"),
        ("metrics.listen", "9477"),
    ]);
    let file = "extends: postgres-oltp\nplacement: {strategy: interleave}\nhost: {swappiness: 3}\n\
                engine: {settings: {auto_explain.log_analyze: on}}\nmetrics: {listen: '127.0.0.1:9477'}\n\
                pools: {rules: [{database: billing, node: 1}], pooler: {port: 7000}}";
    assert_eq!(policy, Ok(fake.policy(file)));
    for (key, value, cause) in [
        ("placement.stratgy", "off", "did you mean `strategy`"),
        ("pools.reserve", "many", "whole number"),
        ("pools.reserve", "", "missing"),
        ("host.sysctl.kernel.shmax", "1", "kernel.shmmax"),
        ("extends", "demo", "unknown key"),
    ] {
        assert_says(with(&[(key, value)]).unwrap_err(), &[key, cause]);
    }
}

#[test]
fn a_policy_that_others_can_change_is_refused() {
    let fake = Fake::new();
    fake.put("etc/policy.yaml", "extends: ../fleet/current.yaml");
    fake.put("releases/1.yaml", "version: 1");
    fake.link("fleet/current.yaml", "../releases/1.yaml");
    fake.put("etc/policy.d/local.yaml", "version: 1");
    let files = ["etc/policy.yaml", "releases/1.yaml", "etc/policy.d/local.yaml"];
    let dirs = ["", "etc", "etc/policy.d", "fleet", "releases"];
    let chmod = |path: &str, mode| {
        fs::set_permissions(fake.path(path), PermissionsExt::from_mode(mode)).unwrap()
    };
    files.iter().chain(&dirs).for_each(|path| chmod(path, 0o755));
    let source = fake.path(files[0]).display().to_string();
    let trusted = || Loader::new([], Writers::Trusted).load(&source, &fake.root());
    for path in files.iter().chain(&dirs) {
        trusted().unwrap();
        chmod(path, 0o757);
        assert_says(trusted().unwrap_err().to_string(), &["writable by everyone"]);
        Loader::default().load(&source, &fake.root()).unwrap();
        chmod(path, 0o755);
    }
    chmod("etc", 0o1777);
    trusted().unwrap();
    chmod("etc/policy.d", 0o1777);
    assert!(trusted().unwrap_err().is_bad_policy());
}

#[test]
fn shipped_policies_load_here_and_set_neither_smt_nor_interrupts() {
    let policy = |name| Loader::default().load(name, &Root::live()).unwrap().policy.defaults;
    for name in shipped::names() {
        let keys: Vec<String> = policy(name).host.settings.keys().map(Target::to_string).collect();
        assert!(!keys.iter().any(|key| key == "smt" || key == "irq_affinity"), "{name}");
    }
    let observe = policy("observe-only");
    assert_eq!(observe.host, HostPolicy::default());
    assert_eq!(
        (observe.engine.mode, observe.placement.strategy),
        (EngineMode::Attach, Strategy::Off)
    );
    assert_eq!(policy("demo").host, policy("postgres-oltp").host);
}

#[test]
fn a_snapshot_keeps_secrets_out() {
    let fake = Fake::new();
    let secret = "proc/sys/net/ipv4/tcp_fastopen_key";
    fake.put(secret, "secret");
    fs::set_permissions(fake.path(secret), PermissionsExt::from_mode(0o600)).unwrap();
    fake.put("proc/sys/kernel/hostname", "secret");
    fake.put("proc/cmdline", "password=secret hugepages=9");
    let contents = snapshot::capture(&fake.root(), None).unwrap().into_values().filter_map(
        |item| match item {
            snapshot::Item::File { content, .. } => String::from_utf8(content).ok(),
            _ => None,
        },
    );
    let everything: String = contents.collect();
    assert!(everything.contains("hugepages=9") && !everything.contains("secret"));
}
