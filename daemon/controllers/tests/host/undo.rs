//! The journal: idempotence, failed writes, crashes, and rollback.

use std::fs;

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::RngSeed;

use crate::fake::{Fake, SWAPPINESS, THP, assert_says, keys};

const OLTP: &str = "extends: postgres-oltp";

#[test]
fn a_second_apply_writes_nothing() {
    let fake = Fake::new();
    assert_eq!(fake.apply(OLTP).changed.len(), 4);
    let modified = || {
        [fake.journal().unwrap(), fake.path(THP)].map(|f| f.metadata().unwrap().modified().unwrap())
    };
    let before = modified();
    let again = fake.apply(OLTP);
    assert_eq!((again.changed.len(), again.unchanged.len(), modified()), (0, 4, before));
}

#[test]
fn a_ratio_that_was_in_force_comes_back() {
    let fake = Fake::new();
    fake.apply("host: {sysctl: {vm.dirty_ratio: 0, vm.dirty_bytes: 536870912}}");
    // As the kernel does.
    fake.put("proc/sys/vm/dirty_ratio", "0");
    assert_eq!(fake.host().rollback(&[]).unwrap().restored[0].original, "dirty_ratio=20");
    assert_eq!(
        ["dirty_ratio", "dirty_bytes"].map(|f| fake.get(&format!("proc/sys/vm/{f}"))),
        ["20", "0"]
    );
    assert_says(
        fake.bad_policy("host: {dirty_bytes: 1GB, dirty_ratio: 5}"),
        &["cancel each other"],
    );
    assert_says(fake.bad_policy("host: {dirty_bytes: 0}"), &["refuses 0"]);
}

#[test]
fn numa_balancing_comes_back_as_it_was() {
    for mode in ["2", "3"] {
        let fake = Fake::new();
        fake.put("proc/sys/kernel/numa_balancing", mode);
        fake.apply(OLTP);
        fake.host().rollback(&[]).unwrap();
        assert_eq!(fake.get("proc/sys/kernel/numa_balancing"), mode);
    }
}

#[test]
fn a_failed_write_undoes_the_earlier_ones() {
    let fake = Fake::new();
    // It reads, but a write is refused: the file lies outside the tree.
    fake.put("elsewhere", "60");
    fake.link(SWAPPINESS, fake.path("elsewhere"));
    let failing = "{extends: postgres-oltp, host: {swappiness: 3, somaxconn: 999}}";
    assert_says(fake.refusal(failing, false), &["vm.swappiness", "was undone"]);

    let original = fake.values();
    fake.apply("host: {dirty_bytes: 1GB, hugepages: 8MB, numa_balancing: 2}");
    let earlier = fake.values();
    fake.try_apply(failing).unwrap_err();
    assert_eq!(fake.values(), earlier);
    fake.host().rollback(&[]).unwrap();
    assert_eq!(fake.values(), original);
}

#[test]
fn nothing_is_written_until_the_originals_are_safe() {
    let fake = Fake::new();
    fake.put("state", "a file where the directory should be");
    assert_says(fake.refusal(OLTP, false), &["undo journal"]);
}

#[test]
fn a_damaged_journal_is_kept_and_stops_an_apply() {
    let fake = Fake::new();
    fake.apply(OLTP);
    fs::write(fake.journal().unwrap(), "{\"version\": 1, \"sett").unwrap();
    let refusal = fake.try_apply("host: {swappiness: 3}").unwrap_err().to_string();
    assert_says(refusal, &["journal is damaged", "a reboot resets them", "delete the file"]);
    assert!(fake.host().rollback(&[]).is_err() && fake.journal().is_some());
    assert_eq!(fake.get(SWAPPINESS), "60");
}

/// Cuts the journal off inside its third entry.
fn truncate_journal(fake: &Fake) {
    let whole = fs::read_to_string(fake.journal().unwrap()).unwrap();
    let (cut, _) = whole.match_indices("\"written\"").nth(2).unwrap();
    fs::write(fake.journal().unwrap(), &whole[..cut]).unwrap();
}

#[test]
fn what_is_left_of_a_truncated_journal_is_restored() {
    let fake = Fake::new();
    fake.apply(OLTP);
    truncate_journal(&fake);
    let aside = fake.journal().unwrap().with_extension("json.damaged");
    assert_says(fake.try_apply(OLTP).unwrap_err().to_string(), &["`numasteerctl rollback`"]);
    assert_says(fake.plan(OLTP).refusals.concat(), &["`numasteerctl rollback`"]);

    let report = fake.host().rollback(&[]).unwrap();
    assert_eq!((report.restored.len(), report.is_complete()), (2, false));
    assert_eq!([fake.get("proc/sys/kernel/numa_balancing"), fake.get(THP)], ["1", "never"]);
    assert_says(report.failed[0].note.as_ref().unwrap(), &["json.damaged", "a reboot resets them"]);
    assert!(aside.exists());
    assert_eq!(fake.apply(OLTP).changed.len(), 2);
}

#[test]
fn a_truncated_journal_from_before_a_reboot_is_stale_too() {
    let fake = Fake::new();
    fake.apply(OLTP);
    truncate_journal(&fake);
    fake.put("proc/sys/kernel/random/boot_id", "second-boot");
    assert_says(&fake.apply(OLTP).notes[0], &["before the last boot"]);
}

#[test]
fn a_newer_journal_is_not_taken_for_a_damaged_one() {
    let fake = Fake::new();
    fake.apply(OLTP);
    let newer = fs::read_to_string(fake.journal().unwrap()).unwrap();
    let newer = newer.replace("\"version\": 1", "\"version\": 2");
    fs::write(fake.journal().unwrap(), newer).unwrap();
    assert_says(fake.host().rollback(&[]).unwrap_err().to_string(), &["newer numasteer"]);
    truncate_journal(&fake);
    assert!(
        fake.host().rollback(&[]).is_err() && fake.get("proc/sys/kernel/numa_balancing") == "0"
    );
}

/// The fixture is what an apply leaves when it is killed between two writes.
#[test]
fn a_version_1_journal_from_a_killed_apply_gives_the_first_originals() {
    for applies_again in [false, true] {
        let fake = Fake::new();
        let original = fake.values();
        fake.apply("host: {dirty_bytes: 512MB, swappiness: 3, hugepages: 8MB}");
        fs::write(fake.journal().unwrap(), include_str!("fixtures/journal-v1.json")).unwrap();
        if applies_again {
            fake.apply("host: {swappiness: 1, transparent_hugepages: never, hugepages: 16MB}");
        }
        assert!(fake.host().rollback(&[]).unwrap().is_complete());
        assert_eq!((fake.values(), fake.journal()), (original, None));
    }
}

#[test]
fn a_journal_from_before_a_reboot_is_stale() {
    let fake = Fake::new();
    let reboot = |id, swappiness| {
        fake.put("proc/sys/kernel/random/boot_id", id);
        fake.put(SWAPPINESS, swappiness);
    };
    fake.apply("host: {swappiness: 3}");
    reboot("second-boot", "30");
    fake.apply("host: {swappiness: 3}");
    assert_eq!(fake.host().rollback(&[]).unwrap().restored[0].original, "30");

    fake.apply("host: {swappiness: 3}");
    reboot("third-boot", "3");
    assert_says(&fake.host().rollback(&[]).unwrap().notes[0], &["before the last boot"]);
    assert_eq!(fake.get(SWAPPINESS), "3");
}

#[test]
fn an_operators_change_is_reported_and_left_alone() {
    let fake = Fake::new();
    let applied = fake.apply(OLTP);
    fake.put(THP, "always [madvise] never");
    assert_eq!(fake.host().drift(&applied)[0].current.as_deref(), Some("madvise"));
    let verified = fake.host().verify(&fake.policy(OLTP), &fake.needs).unwrap();
    assert_says(verified.rows[2].note.as_ref().unwrap(), &["something else changed it"]);
    let report = fake.host().rollback(&[]).unwrap();
    assert_eq!(
        (verified.ok, report.restored.len(), &*report.left_alone[0].key),
        (false, 3, "transparent_hugepages")
    );
    assert_eq!(fake.get(THP), "madvise");
}

#[test]
fn a_key_that_leaves_the_policy_goes_back() {
    let fake = Fake::new();
    fake.apply("host: {swappiness: 3, zone_reclaim: 0}");
    assert_eq!(keys(&fake.plan("host: {zone_reclaim: 0}").changes), ["vm.swappiness"]);
    fake.apply("host: {zone_reclaim: 0}");
    assert_eq!(fake.get(SWAPPINESS), "60");
    assert_eq!(fake.host().rollback(&[]).unwrap().restored.len(), 1);
}

#[test]
fn applies_at_the_same_time_never_interleave() {
    let fake = Fake::new();
    let original = fake.values();
    let policy = |n| {
        fake.policy(&format!("host: {{swappiness: {n}, somaxconn: {n}, overcommit_ratio: {n}}}"))
    };
    let policies = [1, 2, 3, 4].map(policy);
    for _ in 0..5 {
        std::thread::scope(|scope| {
            for policy in &policies {
                scope.spawn(|| fake.host().apply(policy, &fake.needs).unwrap());
            }
        });
        for file in ["proc/sys/net/core/somaxconn", "proc/sys/vm/overcommit_ratio"] {
            assert_eq!(fake.get(file), fake.get(SWAPPINESS));
        }
        fake.host().rollback(&[]).unwrap();
        assert_eq!(fake.values(), original);
    }
}

fn any_policy() -> impl Strategy<Value = String> {
    let keys = (0..100u32, select(&["always", "madvise", "never"][..]), any::<bool>());
    keys.prop_flat_map(|(n, mode, in_bytes)| {
        let lines = vec![
            format!("numa_balancing: {}", n % 4),
            format!("swappiness: {n}"),
            format!("transparent_hugepages: {mode}"),
            format!("somaxconn: {{at_least: {}}}", n * 4),
            format!(
                "hugepages: {{size: {}MB, nodes: {}}}",
                n * 7 + 1,
                ["0", "1", "all"][n as usize % 3]
            ),
            format!("sysctl: {{net.ipv4.tcp_rmem: [{n}, 2, 3]}}"),
            if in_bytes {
                format!("dirty_bytes: {}MB", n + 1)
            } else {
                format!("dirty_ratio: {n}")
            },
        ];
        subsequence(lines, 0..=7).prop_map(|lines| format!("host: {{{}}}", lines.join(", ")))
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn any_applies_then_a_rollback_restore_every_value(
        policies in prop::collection::vec(any_policy(), 1..4),
        pages in 0..40u64,
    ) {
        let fake = Fake::new();
        fake.pool(1, 2048, pages, 0);
        let original = fake.values();
        for policy in &policies {
            fake.apply(policy);
            prop_assert!(fake.host().verify(&fake.policy(policy), &fake.needs).unwrap().ok);
            prop_assert_eq!(fake.plan(policy).changes, []);
        }
        prop_assert!(fake.host().rollback(&[]).unwrap().is_complete());
        prop_assert_eq!((fake.values(), fake.journal()), (original, None));
    }
}
