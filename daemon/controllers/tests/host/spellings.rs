//! The many ways in which people and their tools write the same policy.

use numasteer_model::policy::Selection;

use crate::fake::{Fake, assert_says};

#[track_caller]
fn assert_same(template: &str, spellings: &[&str]) {
    let fake = Fake::new();
    let policies = spellings.iter().map(|spelling| fake.policy(&template.replace('@', spelling)));
    let policies: Vec<_> = policies.collect();
    for (policy, spelling) in policies.iter().zip(spellings) {
        assert_eq!(policy, &policies[0], "{spelling}");
        assert_ne!(policy, &Default::default());
    }
}

#[test]
fn every_spelling_of_off_is_the_same() {
    assert_same(
        "host: {numa_balancing: @, autogroup: @, hugepages: @, transparent_hugepages: @, smt: @}\n\
         placement: {strategy: @}\npools: {pooler: @}",
        &["off", "Off", "OFF", "false", "False", "no", "0", "\"off\"", "'0'"],
    );
    assert_same("placement: {strategy: @}", &["interleave", "Interleave", "'INTERLEAVE'"]);
}

#[test]
fn a_node_list_is_the_set_that_was_meant() {
    let fake = Fake::new();
    let lists = [
        ("0", "0"),
        ("0-3", "0-3"),
        ("0,2", "0,2"),
        ("\"0, 2\"", "0,2"),
        ("[0, 2]", "0,2"),
        ("[0-3]", "0-3"),
    ];
    for (written, meant) in lists.into_iter().chain([("\n  - 2\n  - 0-1", "0-2")]) {
        let nodes = fake.policy(&format!("pools:\n  nodes: {written}")).pools.nodes;
        assert_eq!(nodes, Selection::Only(meant.parse().unwrap()), "{written}");
    }
}

#[test]
fn every_spelling_of_a_size_is_the_same() {
    assert_same(
        "host: {hugepages: @, dirty_bytes: @, sysctl: {kernel.shmmax: @}}\n\
         engine: {settings: {shared_buffers: @}}\nplacement: {move_budget: @/s}",
        &["8GB", "8 GB", "8gb", "8GiB", "8G", "8192MB"],
    );
    assert_same(
        "host: {hugepages: @, dirty_bytes: @, somaxconn: @, sysctl: {fs.file-max: @}}",
        &["67108864", "6.7108864e+07", "67108864.0", "67_108_864"],
    );
    assert_same(
        "host: {hugepages: @}\nengine: {settings: {work_mem: @}}",
        &["64GB", "25%", "25 %"],
    );
    assert_says(Fake::new().bad_policy("host: {hugepages: 4096}"), &["not as a count"]);
}

#[test]
fn settings_reach_postgresql_as_it_spells_them() {
    let policy = Fake::new().policy(
        "engine:\n  settings:\n    synchronous_commit: off\n    JIT: false\n    shared_buffers: 8g\n    \
         wal_buffers: -1\n    random_page_cost: 1.10\n    unix_socket_permissions: 0770\n    \
         cluster_name: 'no'\n    search_path: [a, b]\n    log_line_prefix: '%m [%p] '",
    );
    let settings = policy.server_settings();
    let pairs: Vec<String> =
        settings.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let wanted = "cluster_name=no|jit=off|log_line_prefix=%m [%p] |random_page_cost=1.10|search_path=a, b|\
                  shared_buffers=8GB|synchronous_commit=off|unix_socket_permissions=0770|wal_buffers=-1";
    assert_eq!(pairs.join("|"), wanted);
}

#[test]
fn untidy_files_read_like_the_clean_one() {
    let clean = "host:\n  swappiness: 3\n  autogroup: off\n";
    assert_same(
        "@",
        &[
            clean,
            &format!("\u{feff}{clean}"),
            &clean.replace('\n', "\r\n"),
            &format!("%YAML 1.1\n---\n{clean}...\n"),
            &format!("---\n{clean}---\n"),
            "# why\nhost: # what\n  swappiness: 3 # how much\n\n  autogroup: off",
            "x-base: &base {swappiness: 60, autogroup: off}\nhost:\n  swappiness: 3\n  <<: *base",
            "x-a: &a {swappiness: &n 3}\nx-b: &b {swappiness: 9, autogroup: no}\nhost: {<<: [*a, *b]}",
            &format!(
                "extends:\n{clean}  sysctl:\nengine:\npools:\n  rules:\n  pooler:\nplacement: {{}}\nwhen:"
            ),
            "{\"host\": {\"swappiness\": \"3\", \"autogroup\": false}, \"pools\": null}",
        ],
    );
    let fake = Fake::new();
    let utf16: Vec<u8> =
        format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(fake.load(utf16).unwrap(), fake.policy(clean));
}

#[test]
fn each_mistake_is_named_with_its_file_and_line() {
    let fake = Fake::new();
    for (yaml, line, cause) in [
        ("host:\n  numa_balancng: off", 2, "did you mean `numa_balancing`"),
        ("hosts:\n  swappiness: 3", 1, "did you mean `host`"),
        ("placement:\n  strategy: adaptiv", 2, "did you mean `adaptive`"),
        ("host:\n  swappiness: 3\n  swappiness: 4", 3, "duplicate key `swappiness`; line 2"),
        ("host:\n  swappiness: 3\n  sysctl: {vm.swappiness: 4}", 3, "duplicate key"),
        ("host:\n\tswappiness: 3", 2, "tab"),
        ("host:\n  autogroup: off\n\tswappiness: 3", 3, "tab"),
        ("host: {swappiness: 3}\npools:\n  nodes: 0,7", 3, "no node 7; it has 0-1"),
        ("version: 1\nextends: postgres-olpt", 2, "did you mean `postgres-oltp`"),
        ("host:\n  swappiness:\u{a0}3", 2, "line 2 has a no-break space"),
        ("```yaml\nversion: 1\n```", 1, "Markdown code fence"),
        ("version: 2", 1, "version: 1"),
        ("host:\n  swappiness: 201", 2, "from 0 to 200"),
        ("host:\n  swappiness:\n", 2, "a value is missing"),
        ("host: {}\n---\npools: {}", 3, "second YAML document"),
        ("pools:\n  rules:\n    - {node: 1}", 3, "needs a `database`"),
        ("pools:\n  rules:\n    - {role: a}", 3, "needs a `node`"),
        ("engine:\n  data_dir: pg", 2, "absolute"),
        ("engine:\n  settings:\n    'a b': 1", 3, "not the name of a PostgreSQL setting"),
        ("engine:\n  settings:\n    a: \"x\\ny\"", 3, "line break"),
        ("engine:\n  settings:\n    a: \"x\\0\"", 3, "NUL"),
        ("host: {hugepages: auto}\nengine:\n  settings: {huge_pages: try}", 3, "contradicts"),
        ("host: {hugepages: off}\nengine:\n  settings: {huge_pages: on}", 3, "contradicts"),
        ("metrics:\n  listen: somewhere", 2, "address and port"),
        ("when:\n  - if: {nodes: 99}\n    host: {swapiness: 3}", 3, "did you mean `swappiness`"),
        ("when:\n  - host: {swappiness: 3}", 2, "needs an `if`"),
    ] {
        assert_says(fake.bad_policy(yaml), &[&format!("policy.yaml:{line}:"), cause]);
    }
}

#[test]
fn an_empty_or_half_written_file_is_no_policy() {
    let fake = Fake::new();
    for yaml in [
        "",
        "\n",
        "# a header\n",
        "---\n",
        "hos",
        "host:\n  swapp",
        "pools: {nodes: [0,",
        "host:\n\0\0\0",
    ] {
        assert_says(fake.bad_policy(yaml), &["policy.yaml"]);
    }
    fake.put("policy.d/10-local.yaml", "");
    assert_says(fake.bad_policy("version: 1"), &["10-local.yaml", "empty"]);
}

#[test]
fn oversized_policies_are_refused() {
    let fake = Fake::new();
    assert_says(fake.bad_policy(&format!("version: 1\n#{}", "x".repeat(1 << 20))), &["1 MiB"]);
    let nested = |depth| format!("x-deep: {}{}", "[".repeat(depth), "]".repeat(depth));
    fake.policy(&nested(64));
    for yaml in [nested(65), nested(400_000), "- ".repeat(400_000)] {
        assert_says(fake.bad_policy(&yaml), &["more than 64 deep"]);
    }
    let level =
        |n: usize, width| format!("x-{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(width));
    let aliased = |levels, width| {
        (1..levels).fold("x-0: &a0 [lol]\n".into(), |text: String, n| text + &level(n, width))
    };
    assert_says(fake.bad_policy(&aliased(30, 9)), &["aliases"]);
    assert_says(fake.bad_policy(&aliased(70, 1)), &["more than 64 deep"]);
}
