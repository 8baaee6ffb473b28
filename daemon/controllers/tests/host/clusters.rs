//! The `clusters` section.

use numasteer_linux::tuning::policy_files::{Loader, Writers};
use numasteer_model::ClusterName;
use numasteer_model::policy::{EngineMode, Policy, PoolsBy, Strategy};

use crate::fake::{Fake, assert_says};

fn load(fake: &Fake, yaml: &str, overrides: &[(&str, &str)]) -> Policy {
    fake.put("policy.yaml", yaml);
    let overrides: Vec<_> =
        overrides.iter().map(|&(key, value)| (key.into(), value.into())).collect();
    let source = fake.path("policy.yaml").display().to_string();
    Loader::new(overrides, Writers::Anyone).load(&source, &fake.root()).unwrap().policy
}

#[test]
fn a_cluster_has_the_final_defaults_under_its_own_keys() {
    let fake = Fake::new();
    fake.put(
        "policy.d/a.yaml",
        "pools: {reserve: 1}\nclusters: {old: null, 1.10: {pools: {nodes: 1}}}",
    );
    let yaml = "engine: {settings: {jit: off}}\nplacement: {strategy: confine}\nclusters:\n  old:\n  \
                main:\n    engine: {mode: launch, settings: {work_mem: 8MB}}\n    pools: {reserve: 0}\n  1.10:";
    let policy = load(&fake, yaml, &[("clusters.1.10.placement.strategy", "off")]);
    let [(main, launched), (other, attached)] = &policy.named[..] else { panic!("{policy:?}") };
    assert_eq!([main, other].map(ClusterName::as_str), ["main", "1.10"]);
    let flat = "engine: {mode: launch, settings: {jit: off, work_mem: 8MB}}\nplacement: {strategy: confine}";
    assert_eq!(*launched, Fake::new().policy(flat));
    let flat = "engine: {mode: attach, settings: {jit: off}}\nplacement: {strategy: off}\npools: {reserve: 1, nodes: 1}";
    assert_eq!(*attached, Fake::new().policy(flat));
    assert!(policy.overruling("placement.strategy").eq([other]));
    assert_eq!(policy.of(&ClusterName::like("stranger")), None);
}

#[test]
fn all_attaches_to_any_cluster_and_a_later_entry_adjusts_one() {
    let policy = load(&Fake::new(), "clusters: ALL", &[("clusters.db.placement.strategy", "off")]);
    let of = |name| {
        policy.of(&ClusterName::like(name)).map(|it| (it.engine.mode, it.placement.strategy))
    };
    assert_eq!(of("db"), Some((EngineMode::Attach, Strategy::Off)));
    assert_eq!(of("any"), Some((EngineMode::Attach, Strategy::Adaptive)));
    assert!(!load(&Fake::new(), "clusters: all", &[("clusters", "null")]).has_clusters);
}

#[test]
fn each_mistake_is_named_with_its_place() {
    let many: String = (0..257).map(|number| format!("\n  c{number}:")).collect();
    for (yaml, place, cause) in [
        ("cluster: all", "1:1", "did you mean `clusters`"),
        ("clusters: every", "1:11", "is `all`, or has a `NAME:` entry"),
        ("clusters: [a, b]", "1:1", "not a list"),
        ("clusters:\n  a:\n    host: {}", "3:5", "unknown key `host` in `clusters.a`"),
        ("clusters:\n  a:\n    pools: {rules: [{node: 0, rol: x}]}", "3:31", "did you mean `role`"),
        ("clusters:\n  a:\n    engine: {port: x}", "3:20", "whole number"),
        ("clusters:\n  a: attach", "2:6", "expected `key: value`"),
        ("clusters:\n  all: {}", "2:3", "write `clusters: all`"),
        ("clusters:\n  engine: {}", "2:3", "name of a section"),
        ("clusters:\n  \"a\\e\": {}", "2:3", "control character"),
        ("clusters:\n  a:\n    placement: {move_budget: 1GB/s}", "3:30", "one move budget"),
        ("engine: {data_dir: /a}\nclusters: {a: {}, b: {}}", "1:20", "the same data_dir"),
        (
            "clusters:\n  a: {pools: {pooler: on}}\n  b: {pools: {pooler: {port: 6433}}}",
            "3:15",
            "port 6433",
        ),
        ("engine: {mode: launch}\nclusters: all", "1:16", "attaches to every cluster"),
        ("pools: {pooler: on}\nclusters: all", "1:17", "under one cluster's name"),
        (&format!("clusters:{many}"), "258:3", "at most 256"),
    ] {
        assert_says(Fake::new().bad_policy(yaml), &[&format!("policy.yaml:{place}:"), cause]);
    }
}

#[test]
fn a_standby_is_launched_and_only_where_the_policy_says_so() {
    let yaml = "pools: {by: Cache}\nclusters:\n  main:\n  reads:\n    engine: {standby_of: main, port: 5433}";
    let policy = load(&Fake::new(), yaml, &[]);
    let [main, reads] = ["main", "reads"].map(ClusterName::like);
    let both = [&main, &reads].map(|name| policy.of(name).unwrap());
    assert_eq!(both.map(|it| it.engine.standby_of.as_ref()), [None, Some(&main)]);
    assert_eq!(both.map(|it| it.pools.by), [PoolsBy::Cache; 2]);
    assert_eq!(policy.of(&reads).unwrap().engine.mode, EngineMode::Launch);
}

#[test]
fn a_standby_that_could_not_work_is_refused_at_its_line() {
    let under = |engine: &str| format!("clusters:\n  main:\n  reads:\n    engine: {{{engine}}}");
    for (yaml, words) in [
        (under("standby_of: mian, port: 5433"), "did you mean `main`?"),
        (under("standby_of: reads, port: 5433"), "standby of itself"),
        (under("standby_of: main"), "needs an `engine.port`"),
        (under("standby_of: main, port: 5433, mode: attach"), "needs `engine.mode: launch`"),
        ("\n\n\nengine: {standby_of: main}".into(), "a cluster of its own"),
    ] {
        let fake = Fake::new();
        fake.put("policy.yaml", &yaml);
        let source = fake.path("policy.yaml").display().to_string();
        let loaded = Loader::default().load(&source, &fake.root());
        let why = loaded.err().unwrap().to_string();
        assert!(why.contains("policy.yaml:4:") && why.contains(words), "{why}");
    }
}
