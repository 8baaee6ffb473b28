//! Finding each setting on a host, and saying why where it cannot be set.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use numasteer_model::host::report::{Effect, Verdict};

use crate::fake::{CPUS, Fake, SWAPPINESS, THP, assert_says, keys};

#[test]
fn a_scheduler_knob_is_found_wherever_the_kernel_keeps_it() {
    let fake = Fake::new();
    let policy = "host: {sysctl: {kernel.sched_migration_cost_ns: 5000000}}";
    let why_not = || fake.plan(policy).unsupported[0].note.clone().unwrap();
    assert_says(why_not(), &["moved to /sys/kernel/debug/sched/migration_cost_ns", "not mounted"]);
    fake.put("sys/kernel/debug/sched/features", "");
    assert_says(why_not(), &["absent from this kernel"]);
    let moved = "sys/kernel/debug/sched/migration_cost_ns";
    fake.put(moved, "500000");
    fake.put("sys/kernel/security/lockdown", "none [integrity] confidentiality");
    assert_says(why_not(), &["locked down (integrity"]);

    fake.put("sys/kernel/security/lockdown", "[none] integrity confidentiality");
    assert_says(fake.apply(policy).changed[0].note.as_ref().unwrap(), &["moved to"]);
    assert_eq!(fake.get(moved), "5000000");
    fake.put("proc/sys/kernel/sched_migration_cost_ns", "500000");
    fake.apply(policy);
    assert_eq!(fake.get("proc/sys/kernel/sched_migration_cost_ns"), "5000000");
}

#[test]
fn a_misspelt_sysctl_is_a_bad_policy_and_only_a_known_one_is_skipped() {
    let fake = Fake::new();
    let misspelt = "host:\n  swappiness: 3\n  sysctl:\n    kernel.shmax: 1";
    assert_says(fake.bad_policy(misspelt), &["policy.yaml:4:", "did you mean `kernel.shmmax`"]);
    assert_says(fake.bad_policy("host: {sysctl: {kernel.swappiness: 1}}"), &["`vm.swappiness`"]);
    let report = fake.apply("host: {swappiness: 3, sysctl: {vm.compaction_proactiveness: 0}}");
    assert_eq!(
        (keys(&report.changed), keys(&report.skipped)),
        (vec!["vm.swappiness"], vec!["vm.compaction_proactiveness"])
    );

    fs::remove_dir_all(fake.path("proc/sys")).unwrap();
    assert_says(fake.load(misspelt).unwrap_err().to_string(), &["kernel.shmmax"]);
    assert_eq!(fake.plan("host: {sysctl: {kernel.yama.ptrace_scope: 1}}").unsupported.len(), 1);
}

#[test]
fn dots_and_slashes_name_the_same_sysctl() {
    let fake = Fake::new();
    let file = "proc/sys/net/ipv6/conf/eth0.103/disable_ipv6";
    fake.put(file, "0");
    let [dotted, slashed] =
        ["net.ipv6.conf.eth0/103.disable_ipv6", "net/ipv6/conf/eth0.103/disable_ipv6"];
    let policy = |name| format!("host: {{sysctl: {{{name}: 1}}}}");
    assert_eq!(fake.policy(&policy(dotted)), fake.policy(&policy(slashed)));
    assert_says(
        fake.bad_policy(&format!("host: {{sysctl: {{{dotted}: 1, {slashed}: 0}}}}")),
        &["duplicate"],
    );
    assert_eq!(keys(&fake.apply(&policy(slashed)).changed), [dotted]);
    assert_eq!(fake.get(file), "1");
}

#[test]
fn tabs_and_a_raised_minimum_are_no_drift() {
    let fake = Fake::new();
    let policy =
        "host: {sysctl: {net.ipv4.tcp_rmem: 1  2 3, vm.min_free_kbytes: {at_least: 128MB}}}";
    let applied = fake.apply(policy);
    assert_eq!(fake.get("proc/sys/vm/min_free_kbytes"), "131072");
    fake.put("proc/sys/net/ipv4/tcp_rmem", "1\t2\t3");
    fake.put("proc/sys/vm/min_free_kbytes", "180224");
    assert_eq!((fake.host().drift(&applied), fake.apply(policy).changed), (vec![], vec![]));
}

#[test]
fn switches_are_spelt_as_each_file_spells_them() {
    let fake = Fake::new();
    let files = [("a", "N", "Y"), ("b", "false", "true"), ("c", "0", "1"), ("d", "off", "on")];
    files.iter().for_each(|(name, off, _)| fake.put(&format!("sys/module/m/{name}"), off));
    fake.apply("host: {sysfs: {/sys/module/m/*: yes}}");
    files
        .iter()
        .for_each(|(name, _, on)| assert_eq!(fake.get(&format!("sys/module/m/{name}")), *on));
}

#[test]
fn sysfs_is_confined_to_sys_and_actions_are_refused() {
    let fake = Fake::new();
    fake.put("etc/precious", "kept");
    fake.link("sys/kernel/way_out", fake.path("etc/precious"));
    for (path, why) in [
        ("/etc/precious", "not a plain path under /sys"),
        ("/sys/../etc/precious", "not a plain path under /sys"),
        ("/sys/kernel/way_out", "leads out of /sys"),
        ("/sys/kernel/mm", "is a directory"),
        ("/sys/kernel/mm/transparent_hugepage/enabld", "did you mean `enabled`"),
        (
            "/sys/devices/system/node/node0/hugepages/hugepages-2048kB/nr_hugepages",
            "host.hugepages",
        ),
    ] {
        assert_says(fake.bad_policy(&format!("host: {{sysfs: {{{path}: 1}}}}")), &[why]);
    }
    assert_says(
        fake.bad_policy("host: {sysctl: {vm/../../../etc/precious: 1}}"),
        &["not the name"],
    );
    assert_says(fake.bad_policy("host: {sysctl: {vm.drop_caches: 3}}"), &["could not undo"]);
    assert_eq!(fake.get("etc/precious"), "kept");
}

#[test]
fn a_forbidden_setting_is_named_and_the_rest_goes_on() {
    let fake = Fake::new();
    fs::set_permissions(fake.path(THP), PermissionsExt::from_mode(0o444)).unwrap();
    let report = fake.apply("extends: postgres-oltp");
    assert_says(&report.skipped_reasons()[0], &["transparent_hugepages", "read-only"]);
    assert_eq!((report.changed.len(), fake.host().drift(&report)), (3, vec![]));
    let verified = fake.host().verify(&fake.policy("extends: postgres-oltp"), &fake.needs).unwrap();
    let verdicts: Vec<Verdict> = verified.rows.iter().map(|row| row.verdict).collect();
    // This host has no shmem_enabled.
    assert_eq!(
        verdicts,
        [Verdict::Ok, Verdict::Ok, Verdict::Differs, Verdict::Unsupported, Verdict::Ok]
    );
}

#[test]
fn cpu_settings_go_to_each_cpu_and_keep_to_what_is_offered() {
    let fake = Fake::new();
    let driver = |file: &str| format!("{CPUS}/cpufreq/policy0/{file}");
    let latency = format!("{CPUS}/cpu3/power/pm_qos_resume_latency_us");
    fake.put(&driver("scaling_governor"), "powersave");
    fake.put(&driver("scaling_available_governors"), "performance powersave");
    fake.put(&driver("energy_performance_preference"), "balance_power");
    fake.put(&latency, "0");
    fake.put(&format!("{CPUS}/smt/control"), "on");
    fake.put("proc/irq/24/smp_affinity_list", "0-7");
    fake.put("sys/fs/cgroup/cpuset/cpuset.memory_spread_page", "0");
    assert_says(
        fake.bad_policy("host: {cpu_governor: performence}"),
        &["did you mean `performance`"],
    );
    assert_says(fake.bad_policy("host: {irq_affinity: 8}"), &["no CPU 8"]);
    assert_says(
        &fake.apply("host: {cpu_governor: ondemand}").skipped_reasons()[0],
        &["offers only"],
    );

    let report = fake.apply(
        "host: {smt: off, irq_affinity: [0, 4], cpu_latency: 0, page_cache_spread: on,
          cpu_energy_preference: performance, cpu_governor: Performance}",
    );
    let order = ["cpu_governor[policy0]", "cpu_energy_preference[policy0]", "cpu_latency[cpu3]"];
    assert_eq!(
        keys(&report.changed),
        [order, ["page_cache_spread", "irq_affinity[24]", "smt"]].concat()
    );
    assert_eq!(
        (fake.get(&latency), fake.get("proc/irq/24/smp_affinity_list")),
        ("n/a".into(), "0,4".into())
    );
}

#[test]
fn disk_settings_go_to_the_devices_under_the_data_directory() {
    let mut fake = Fake::new();
    for (disk, number) in [("sda", "8:0"), ("sdb", "8:16"), ("nvme0n1", "259:0"), ("dm-0", "253:0")]
    {
        fake.put(&format!("sys/devices/d/{disk}/queue/read_ahead_kb"), "128");
        fake.put(&format!("sys/devices/d/{disk}/queue/scheduler"), "[mq-deadline] none");
        fake.link(&format!("sys/block/{disk}"), format!("../devices/d/{disk}"));
        fake.link(&format!("sys/dev/block/{number}"), format!("../../devices/d/{disk}"));
    }
    fake.put("sys/devices/d/sdb/sdb1/partition", "1");
    fake.link("sys/class/block/sdb1", "../../devices/d/sdb/sdb1");
    fake.link("sys/devices/d/dm-0/slaves/sdb1", "../../sdb/sdb1");
    fake.put(
        "proc/self/mountinfo",
        "1 0 8:0 / / rw - ext4 /dev/sda rw\n\
         2 1 253:0 / /srv/my\\040pg rw - xfs /dev/mapper/pg rw\n\
         3 2 259:0 / /srv/my\\040pg/main/pg_wal rw - xfs /dev/nvme0n1 rw",
    );
    let policy = "host: {disk_readahead: 4MB, disk_scheduler: none}";
    assert_says(&fake.apply(policy).skipped_reasons()[0], &["no data directory"]);
    fake.needs.data_dir = Some("/srv/my pg/main".into());
    let schedulers = ["disk_scheduler[nvme0n1]", "disk_scheduler[sdb]"];
    let read_ahead = ["disk_readahead[dm-0]", "disk_readahead[nvme0n1]", "disk_readahead[sdb]"];
    assert_eq!(keys(&fake.apply(policy).changed), [&schedulers[..], &read_ahead].concat());
    assert_eq!(fake.get("sys/block/sdb/queue/read_ahead_kb"), "4096");
    assert_eq!(
        keys(&fake.plan("host: {disk_readahead: 4MB, disk_scheduler: none, disks: [sda]}").changes)
            .len(),
        2
    );
}

#[test]
fn plan_names_other_owners_and_writes_nothing() {
    let fake = Fake::new();
    fake.put(
        "etc/sysctl.d/30-db.conf",
        "# vm.swappiness = 1\n-vm/swappiness = 10\nvm.dirty_ratio=5",
    );
    fake.put("usr/lib/sysctl.d/30-db.conf", "net.core.somaxconn = 1");
    fake.put("etc/tuned/active_profile", "fast");
    fake.put("usr/lib/tuned/fast/tuned.conf", "[vm]\ntransparent_hugepages=always");
    fake.put("proc/irq/24/smp_affinity_list", "0-7");
    for (pid, name) in [(70, "tuned"), (71, "numad"), (72, "irqbalance")] {
        fake.put(&format!("proc/{pid}/comm"), name);
    }
    let before = fake.values();
    let plan = fake.plan(
        "{extends: postgres-oltp, host: {swappiness: 3, dirty_bytes: 1GB, somaxconn: 999, irq_affinity: 0}}",
    );
    let row = |key: &str| plan.changes.iter().find(|row| row.key == key).unwrap();
    assert_eq!(row("vm.swappiness").owners, ["/etc/sysctl.d/30-db.conf:2 sets vm/swappiness = 10"]);
    assert_says(&row("vm.dirty_bytes").owners[0], &["30-db.conf:3"]);
    assert_eq!(row("transparent_hugepages").owners, ["TuneD (profile fast) sets always"]);
    assert_says(&row("kernel.numa_balancing").owners[0], &["numad"]);
    assert_eq!(row("irq_affinity[24]").owners, ["irqbalance"]);
    let somaxconn = row("net.core.somaxconn");
    assert_eq!((somaxconn.owners.len(), somaxconn.effect), (0, Effect::NeedsRestart));
    assert!(fake.values() == before && !fake.path("state").exists());
}

#[test]
fn correcting_drift_touches_only_the_keys_that_are_due() {
    let fake = Fake::new();
    let policy = "host: {swappiness: 3, zone_reclaim: 0, drift: correct}";
    let applied = fake.apply(policy);
    fake.put(SWAPPINESS, "10");
    fake.put("proc/sys/vm/zone_reclaim_mode", "4");
    assert_eq!(fake.host().drift(&applied).len(), 2);
    fake.host().correct(&fake.policy(policy), &fake.needs, &["vm.swappiness".into()]).unwrap();
    assert_eq!(fake.host().drift(&applied)[0].key, "vm.zone_reclaim_mode");
    fake.host().rollback(&[]).unwrap();
    assert_eq!(fake.get(SWAPPINESS), "60");
}

#[test]
fn deadline_is_the_kernels_alias_for_mq_deadline() {
    let fake = Fake::new();
    let scheduler = "sys/block/sda/queue/scheduler";
    let named = "host: {disk_scheduler: deadline, disks: [sda]}";
    for policy in [named, "host: {sysfs: {/sys/block/sd*/queue/scheduler: deadline}}"] {
        fake.put(scheduler, "[none] mq-deadline kyber");
        let applied = fake.apply(policy);
        assert_eq!(fake.get(scheduler), "mq-deadline");
        fake.put(scheduler, "none [mq-deadline] kyber");
        assert!(fake.host().verify(&fake.policy(policy), &fake.needs).unwrap().ok);
        assert_eq!((fake.plan(policy).unchanged.len(), fake.host().drift(&applied)), (1, vec![]));
    }
    fake.put(scheduler, "[noop] deadline cfq");
    assert_eq!(fake.plan(named).changes[0].wanted, "deadline");
}

#[test]
fn a_plan_says_what_rollback_cannot_undo() {
    let fake = Fake::new();
    let sysctl = |name: &str, value| {
        fake.put(&format!("proc/sys/{}", name.replace('.', "/")), "0");
        format!("host: {{sysctl: {{{name}: {value}}}}}")
    };
    assert_says(fake.bad_policy(&sysctl("kernel.modules_disabled", 1)), &["could not undo"]);
    for (name, one_way) in
        [("kernel.unprivileged_bpf_disabled", 1), ("kernel.yama.ptrace_scope", 3)]
    {
        let plan = fake.plan(&sysctl(name, one_way));
        assert_says(plan.warnings.concat(), &[name, "rollback cannot undo it"]);
        assert_says(plan.changes[0].note.as_ref().unwrap(), &["rollback cannot undo it"]);
        let plan = fake.plan(&sysctl(name, 2));
        assert_eq!((plan.warnings.len(), &plan.changes[0].note), (0, &None));
    }
}

#[test]
fn a_pattern_that_goes_round_in_circles_is_refused() {
    let fake = Fake::new();
    for link in ["subsystem", "device", "driver", "module"] {
        fake.link(&format!("sys/devices/round/{link}"), ".");
    }
    let policy = format!("host: {{sysfs: {{'/sys/{}x': 1}}}}", "*/".repeat(14));
    assert_says(fake.load(policy).unwrap_err().to_string(), &["more than 100000 paths"]);
}
