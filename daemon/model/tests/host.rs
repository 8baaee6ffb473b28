//! Properties of what a policy is made of, its schema, and `doctor`'s view of a server.

use std::time::Duration;

use numasteer_model::doctor::{Checkpoints, HostEvidence, Review, ServerEvidence, WalWritten};
use numasteer_model::host::tuned::{self, Profile};
use numasteer_model::policy::{self, ClusterPolicy, Document, Draft, Facts, PolicyError, shipped};
use numasteer_model::status::SegmentStatus;
use numasteer_model::topology::Topology;
use numasteer_model::{Bytes, CpuId, CpuSet, Rate};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

fn facts() -> Facts {
    Facts { nodes: 2, memory: Bytes::gib(64), arch: Some("x86_64".into()), is_virtual: false }
}

fn read(text: &str) -> Result<ClusterPolicy, PolicyError> {
    let (facts, document) = (facts(), Document::parse("test", text)?);
    document.extends()?;
    let mut draft = Draft::new(&facts);
    draft.merge(&document)?;
    draft.finish().map(|policy| policy.defaults)
}

/// Every dotted key that the schema names.
fn keys(schema: &serde_json::Value, prefix: &str) -> Vec<String> {
    let properties = schema["properties"].as_object().into_iter().flatten();
    let below =
        |(key, schema)| [keys(schema, &format!("{prefix}{key}.")), vec![format!("{prefix}{key}")]];
    properties.flat_map(below).flatten().collect()
}

const SCRAPS: &str = "[\n\t :,#&*!|>'\"%@{}\\[\\]<~.0-9a-zé\u{feff}\u{85}-]{0,12}";

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 512, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn cpu_lists_and_masks_give_back_the_set(ids in prop::collection::btree_set(0..2100u32, 0..40)) {
        let set: CpuSet = ids.iter().copied().map(CpuId).collect();
        prop_assert_eq!(&set.to_string().parse::<CpuSet>().unwrap(), &set);
        let word = |at: u32| ids.range(at * 32..at * 32 + 32).fold(0u32, |word, id| word | 1 << (id % 32));
        let mask: Vec<String> = (0..66).rev().map(|at| format!("{:08x}", word(at))).collect();
        prop_assert_eq!(CpuSet::from_mask(&mask.join(",")).unwrap(), set);
    }

    #[test]
    fn ranges_in_any_order_give_their_union(ranges in prop::collection::vec((0..200u32, 0..30u32), 1..8)) {
        let text: Vec<String> = ranges.iter().map(|(low, more)| format!("{low}-{}", low + more)).collect();
        let union: CpuSet = ranges.iter().flat_map(|(low, more)| *low..=low + more).map(CpuId).collect();
        prop_assert_eq!(text.join(", ").parse::<CpuSet>().unwrap(), union);
    }

    #[test]
    fn sizes_come_back_exactly(number in any::<u64>(), shift in 0..64u32, unit in 0..4usize) {
        let size = Bytes(number >> shift << (shift / 2));
        prop_assert_eq!(size.to_string().parse(), Ok(size));
        prop_assert_eq!(Rate(size).to_string().parse(), Ok(Rate(size)));
        let scaled = format!("{} {}", size.0, ["kB", "mib", "G", "TiB"][unit]).parse::<Bytes>();
        prop_assert_eq!(scaled.ok(), size.0.checked_mul(1 << (10 * (unit + 1))).map(Bytes));
    }

    #[test]
    fn a_damaged_policy_is_read_or_explained(
        name in select(shipped::names().collect::<Vec<_>>()),
        edits in prop::collection::vec((any::<Index>(), 0..9usize, SCRAPS), 1..4),
    ) {
        let mut text: Vec<char> = shipped::text(name).unwrap().chars().collect();
        for (at, cut, scrap) in edits {
            let at = at.index(text.len());
            text.splice(at..(at + cut).min(text.len()), scrap.chars());
        }
        if let Err(error) = read(&String::from_iter(text)) {
            prop_assert!(error.to_string().starts_with("test:"), "{error}");
        }
    }

    #[test]
    fn any_text_is_read_or_explained(text in ".{0,60}") {
        if let Err(error) = read(&text) {
            prop_assert!(error.to_string().starts_with("test:"), "{error}");
        }
    }

    #[test]
    fn any_value_for_any_key_is_read_or_explained(
        key in select(keys(policy::json_schema().as_value(), "")),
        value in prop_oneof![SCRAPS, "-?[0-9]{1,22}(e[0-9]{1,3})?(GB|%|us|/s|-9)?"],
    ) {
        let facts = facts();
        let mut draft = Draft::new(&facts);
        if let Err(error) = draft.set(&key, &value).and_then(|()| draft.finish()) {
            prop_assert!(error.to_string().contains(&key), "{error}");
        }
    }

    #[test]
    fn any_imported_profile_is_a_valid_policy(
        section in select(&["sysctl", "vm", "cpu", "disk", "sysfs"][..]),
        key in select(&["vm.swappiness", "a.b", "dirty_bytes", "readahead", "governor", "/sys/x"][..]),
        value in SCRAPS,
    ) {
        let profile = Profile::parse(&format!("[{section}]\n{key}={value}"));
        // Not counted as a case, so a parser that took nothing would fail the test.
        prop_assume!(profile.is_ok());
        let import = tuned::import("any", &profile.unwrap(), &|_| Ok(()));
        prop_assert!(read(&import.policy).is_ok(), "{}", import.policy);
    }
}

#[test]
fn the_committed_schema_is_current() {
    let committed = include_str!("../../../policies/policy.schema.json");
    let committed: serde_json::Value = serde_json::from_str(committed).unwrap();
    let mend = "run: numasteerctl schema > policies/policy.schema.json";
    assert!(committed == *policy::json_schema().as_value(), "{mend}");
}

#[test]
fn the_manual_names_every_key() {
    let manual =
        concat!(include_str!("../../../docs/policy.md"), include_str!("../../../docs/host.md"));
    for key in keys(policy::json_schema().as_value(), "") {
        let name = key.rsplit('.').next().unwrap();
        assert!(
            manual.contains(&format!("{name}`")) || manual.contains(&format!("{name}:")),
            "{key}"
        );
    }
}

#[test]
fn doctor_finds_each_fault_of_a_server_and_none_of_a_sound_one() {
    let mut host =
        HostEvidence { topology: Topology::uniform(2, 8, Bytes::gib(64)), ..Default::default() };
    let segment = |huge_pages| {
        Some(SegmentStatus {
            size_bytes: Bytes::gib(32),
            page_size_bytes: Bytes::kib(4),
            huge_pages,
        })
    };
    let (counted_for, timeout) = (Duration::from_secs(3600), Duration::from_secs(300));
    let checkpoints = |timed, requested| Checkpoints {
        timed,
        requested,
        counted_for,
        timeout,
        completion_target: 0.9,
    };
    let wal = |bytes, buffers_still_fill| {
        Some(WalWritten {
            bytes,
            records: 1_000_000,
            buffers_full: 90_000,
            buffers_still_fill,
            counted_for,
        })
    };
    // It has had a bulk load, and many base backups.
    let sound = ServerEvidence {
        name: "/srv/pg".into(),
        segment: segment(true),
        huge_pages: "try".into(),
        connections: 60,
        active_connections: 20,
        shared_buffers: Bytes::gib(32),
        wal_buffers: Bytes::mib(16),
        wal: wal(Bytes::gib(3), false),
        checkpoints: checkpoints(11, 30),
        max_wal_size: Bytes::gib(1),
        track_counts: true,
        ..ServerEvidence::default()
    };
    assert_eq!(Review::of(&host, std::slice::from_ref(&sound)).findings, []);

    host.topology.nodes[0].cores = vec!["0-3".parse().unwrap(), "4-7".parse().unwrap()];
    let faulty = ServerEvidence {
        segment: segment(false),
        connections: 384,
        active_connections: 300,
        wal: wal(Bytes::gib(46), true),
        checkpoints: checkpoints(2, 88),
        track_counts: false,
        ..sound
    };
    let findings = Review::of(&host, &[faulty]).findings;
    let checks: Vec<&str> = findings.iter().map(|finding| finding.check).collect();
    assert_eq!(
        checks,
        ["huge_pages", "connections", "wal_buffers", "checkpoints", "track_counts", "smt"]
    );
    assert!(
        findings[3].evidence.contains("88 requested and 2 timed in 3600 s"),
        "{:?}",
        findings[3]
    );
}
