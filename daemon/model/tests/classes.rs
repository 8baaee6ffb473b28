//! `classes` and `neighbours`, as people write them.

use numasteer_model::classes::Weight;
use numasteer_model::policy::{Document, Draft, Facts, Policy};
use numasteer_model::topology::Topology;
use numasteer_model::{Bytes, ClusterName};

fn read(yaml: &str, overrides: &[(&str, &str)]) -> Result<Policy, String> {
    let facts = Facts::default();
    let mut draft = Draft::new(&facts);
    let merged = Document::parse("policy.yaml", yaml).and_then(|document| draft.merge(&document));
    let merged =
        merged.and_then(|()| overrides.iter().try_for_each(|(key, value)| draft.set(key, value)));
    merged.and_then(|()| draft.finish()).map_err(|error| error.to_string())
}

#[test]
fn a_mistake_in_a_class_is_named_with_its_line() {
    let long = format!("name: b, role: {}, weight: 1", "r".repeat(64));
    for (class, words) in [
        ("name: b, role: web, weight: 0", "from 1 to 10000"),
        ("name: b, role: web, weight: 10001", "from 1 to 10000"),
        ("name: b, backend: autovaccum, weight: 1", "did you mean `autovacuum`?"),
        ("name: b, role: bi, database: shop, weight: 1", "never match: `a` comes first"),
        ("name: b, backend: autovacuum, role: bi, weight: 1", "never match: autovacuum has"),
        ("name: b, application: Büro, weight: 1", "never match: PostgreSQL replaces"),
        (&long, "never match: PostgreSQL cuts"),
        ("name: a, role: web, weight: 1", "two classes are called `a`"),
        ("name: b, weight: 1", "needs a `database`"),
        ("name: b, role: web", "needs a `weight`"),
        ("name: b, role: [], weight: 1", "`role` needs a name"),
        ("name: b, role: [bi, bi], weight: 1", "never match: `a` comes first"),
        ("name: b, longer_than: 5, weight: 1", "not a time such as 5s"),
        ("name: b, role: web, memory: 2048", "not a size of 16MB or more"),
        ("name: b, rol: web, weight: 1", "did you mean `role`?"),
    ] {
        let yaml = format!("classes:\n  - {{name: a, role: bi, weight: 1}}\n  - {{{class}}}\n");
        let message = read(&yaml, &[]).unwrap_err();
        assert!(message.starts_with("policy.yaml:3:") && message.contains(words), "{message}");
    }
}

#[test]
fn a_cluster_has_its_own_list_or_the_top_levels_and_a_weight_can_be_set_in_either() {
    let yaml = "classes: {name: x, role: bi, weight: 5}
clusters: {a: {}, b.1: {classes: [{name: y, backend: client, weight: 7}, {name: x, backend: walsender, weight: 9}]}}";
    let weights = |overrides: &[(&str, &str)]| {
        let policy = read(yaml, overrides).unwrap();
        let of = |name: &str| &policy.of(&name.parse::<ClusterName>().unwrap()).unwrap().classes;
        of("a").iter().chain(of("b.1")).map(|class| class.weight.0).collect::<Vec<_>>()
    };
    assert_eq!(weights(&[]), [5, 7, 9]);
    assert_eq!(weights(&[("classes.x.weight", "2")]), [2, 7, 2]);
    assert_eq!(weights(&[("clusters.b.1.classes.x.weight", "2")]), [5, 7, 2]);
    assert!(
        read(yaml, &[("clusters.a.classes.y.weight", "2")])
            .unwrap_err()
            .contains("no class is called")
    );
    assert!(read(yaml, &[("classes.x.role", "web")]).unwrap_err().contains("a whole list"));
}

#[test]
fn a_neighbour_is_a_unit_with_processes_on_nodes_that_the_host_has() {
    let on_two_nodes = |neighbour: &str| {
        let policy = read(
            &format!("neighbours:\n  - {{unit: a.slice, weight: 1}}\n  - {{{neighbour}}}"),
            &[],
        )?;
        let all = policy.neighbours_on(&Topology::uniform(2, 4, Bytes::gib(1)));
        all.map(|mut all| all.remove(1)).map_err(|error| error.to_string())
    };
    let (backup, cpus) = on_two_nodes("unit: backup, weight: 10, nodes: 1").unwrap();
    assert_eq!(
        (&*backup.unit, backup.weight, cpus),
        ("backup.service", Some(Weight(10)), "4-7".parse().ok())
    );
    for (neighbour, words) in [
        ("unit: backup.timer, weight: 1", "did you mean `backup.service`?"),
        ("unit: ../backup, weight: 1", "not the name of a systemd unit"),
        ("unit: 'backup*', weight: 1", "not the name of a systemd unit"),
        ("unit: a.slice, weight: 2", "a neighbour already"),
        ("unit: backup", "needs a `weight` or `nodes`"),
        ("unit: backup, nodes: 2", "no CPU on node 2"),
    ] {
        let message = on_two_nodes(neighbour).unwrap_err();
        assert!(message.starts_with("policy.yaml:3:") && message.contains(words), "{message}");
    }
}

#[test]
fn a_policy_without_them_says_what_it_drops() {
    let running =
        read("{classes: {name: x, role: bi, weight: 5}, neighbours: {unit: a, weight: 1}}", &[])
            .unwrap();
    assert_eq!(read("version: 1", &[]).unwrap().drops_from(&running).len(), 2);
    assert_eq!(running.drops_from(&running), [""; 0]);
}
