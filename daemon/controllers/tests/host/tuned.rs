//! `import-tuned`, and `doctor`'s view of the host.

use numasteer_controllers::host::{evidence, tuned};
use numasteer_model::doctor::Review;

use crate::fake::{Fake, assert_says};

const BASE: &str = "
[main]
summary=A base
[variables]
swap = 10
[cpu]
governor=performance|schedutil
energy_perf_bias=performance
[disk]
readahead=>8192s
[sysctl]
vm.dirty_ratio = 40
vm.swappiness=${swap}   # a comment
net.core.somaxconn=>2048
kernel.shmmax=1
[sysctl.arm]
type=sysctl
uname_regex=aarch64
kernel.numa_balancing=0
[vm.amd]
type=vm
cpuinfo_regex=AMD
transparent_hugepages=always
[bootloader]
cmdline=skew_tick=1";

const SITE: &str = "
[main]
include=base, -optional
[cpu]
replace=1
force_latency=cstate.id:1|3
[vm]
transparent_hugepages=never
[sysctl]
drop=kernel.shmmax
vm.dirty_ratio = 0
vm.dirty_bytes = 536870912
net.ipv4.tcp_rmem=\"4096 87380 16777216\"
kernel.shmax=5
vm.min_free_kbytes=${f:exec:calculate}
[scheduler]
sched_migration_cost_ns = 50000000
[audio]
enabled=false
timeout=10";

#[test]
fn a_profile_and_its_includes_become_a_policy() {
    let fake = Fake::new();
    fake.put("usr/lib/tuned/base/tuned.conf", BASE);
    fake.put("usr/lib/tuned/site/tuned.conf", SITE);
    fake.put("etc/tuned/site/tuned.conf", "[main]\r\ninclude=site\r\n[variables]\r\nswap=3\r");
    let import = tuned::import(&fake.root(), "site").unwrap();
    let wanted = "host:
      cpu_latency: 3us
      disk_readahead: {at_least: 4MB}
      disks: all
      dirty_bytes: 512MB
      swappiness: 3
      somaxconn: {at_least: 2048}
      transparent_hugepages: never
      sched_migration_cost_ns: 50000000
      sysctl: {net.ipv4.tcp_rmem: 4096 87380 16777216}";
    assert_eq!(fake.policy(&import.policy), fake.policy(wanted));
    fake.put("proc/sys/kernel/arch", "aarch64");
    assert_eq!(
        fake.policy(&import.policy),
        fake.policy(&format!("{wanted}\n      numa_balancing: off"))
    );

    let left_out: Vec<&str> = import.left_out.iter().map(|left| left.option.as_str()).collect();
    assert_eq!(
        left_out,
        ["kernel.shmax", "vm.min_free_kbytes", "transparent_hugepages", "cmdline"]
    );
    assert_says(
        &import.policy,
        &["# Left out: [sysctl] kernel.shmax=5", "kernel.shmmax", "cpuinfo_regex"],
    );
}

#[test]
fn a_missing_or_broken_profile_is_named() {
    let fake = Fake::new();
    fake.put("usr/lib/tuned/site/tuned.conf", "[main]\ninclude=gone");
    fake.put("usr/lib/tuned/broken/tuned.conf", "[main]\nwhat");
    let why = |name| tuned::import(&fake.root(), name).unwrap_err().to_string();
    assert_says(why("sight"), &["no TuneD profile `sight`"]);
    assert_says(why("site"), &["no TuneD profile `gone`"]);
    assert_says(why("broken"), &["broken/tuned.conf", "line 2"]);
}

#[test]
fn doctor_finds_each_fault_of_a_host_and_none_once_it_is_tuned() {
    let fake = Fake::new();
    let review = || Review::of(&evidence::gather(&fake.root()).unwrap(), &[]);
    fake.apply("extends: postgres-oltp");
    assert_eq!((review().findings, review().unavailable[0].check), (vec![], "clocksource"));

    fake.host().rollback(&[]).unwrap();
    let clock = "sys/devices/system/clocksource/clocksource0";
    fake.put(&format!("{clock}/current_clocksource"), "hpet");
    fake.put(&format!("{clock}/available_clocksource"), "tsc hpet");
    fake.node_memory(0, 128, 1);
    fake.put("etc/sysctl.conf", "vm.nr_hugepages = 900");
    fake.pool(1, 2048, 450, 0);
    fake.put("proc/71/comm", "numad");
    let expected = [
        ("numa_balancing", "is 1"),
        ("transparent_hugepages", "always"),
        ("zone_reclaim", "is 1"),
        ("clocksource", "hpet"),
        ("free_memory", "node 0 has 1 GB free of 128 GB"),
        ("hugepage_pool", "/etc/sysctl.conf:1 asks for 900 pages; node 0 has 0, node 1 has 450"),
        ("rival_tuner", "numad runs as pid 71"),
    ];
    let findings = review().findings;
    assert_eq!(findings.len(), expected.len());
    for (finding, (check, evidence)) in findings.iter().zip(expected) {
        assert_eq!(finding.check, check);
        assert_says(&finding.evidence, &[evidence]);
    }
}
