"""Host settings on a real kernel: crashes, rollback, drift, and what the host forbids."""

import json
from functools import partial
from pathlib import Path

from guest import kernel
from guest.check import eventually, expect, expect_equal
from guest.daemon import STATE_DIR, launch_policy, write_policy
from guest.machine import Guest
from guest.postgres import LAUNCH_DATA_DIR, start_debian_cluster
from guest.scenario import scenario
from guest.shell import run
from scenarios.host_tracer import kill_before
from scenarios.host_values import differences, expect_values, values

JOURNAL = STATE_DIR / "journal.json"
SWAPPINESS = Path("/proc/sys/vm/swappiness")

EVERY_KIND = """
extends: postgres-oltp
host:
  transparent_hugepages_defrag: never
  swappiness: 3
  dirty_bytes: 256MB
  sched_migration_cost_ns: 5000000
  cpu_latency: 5us
  disk_readahead: 2MB
  disks: vda
  hugepages: 64MB
  sysctl:
    net.ipv4.tcp_rmem: 8192 262144 8388608
    vm.min_free_kbytes: {at_least: 20MB}
  sysfs:
    /sys/kernel/mm/transparent_hugepage/khugepaged/scan_sleep_millisecs: 20000
"""


def _is_step(number: int, steps: list[str]) -> bool:
    return len(steps) == number


def _is_confirmed(steps: list[str]) -> bool:
    """Whether the last step is the one that makes the finished journal durable."""
    if steps[-1] != f"fsync {STATE_DIR}" or not JOURNAL.exists():
        return False
    journal = json.loads(JOURNAL.read_text())
    return not any(entry["pending"] for entry in journal["settings"] + journal["pools"])


def _is_step_or_last(number: int, steps: list[str]) -> bool:
    return _is_step(number, steps) or _is_confirmed(steps)


@scenario()
def rollback_is_exact_after_a_kill_at_each_step(guest: Guest) -> None:
    """The daemon is killed before each write, fsync and rename of an apply."""
    kernel.BALANCING_FILE.write_text("3")
    policy = write_policy(EVERY_KIND)
    daemon = ["numasteerd", "--policy", str(policy)]
    original = values()
    steps = kill_before(daemon, _is_confirmed)
    changed = differences(original, values())
    print(f"{len(steps)} steps change {len(changed)} settings")
    expect(len(changed) >= 14, f"the policy should change more than {changed}")
    guest.daemon.ctl("verify", policy)
    guest.daemon.ctl("rollback")
    expect_values(original, "after a whole apply and a rollback")

    number, finished = 0, False
    while not finished:
        number += 1
        steps = kill_before(daemon, partial(_is_step_or_last, number))
        step, finished = steps[-1], _is_confirmed(steps)
        if number % 4 == 0:
            # A second apply meets half-tuned values, and must keep the first originals.
            guest.daemon.ctl("apply", policy)
        guest.daemon.ctl("rollback")
        expect_values(original, f"after a kill before step {number} ({step}) and a rollback")
    print(f"killed before each of {number} steps")
    expect(number > len(changed), "there should be more steps than settings")


@scenario()
def a_killed_rollback_is_finished_by_the_next(guest: Guest) -> None:
    """`rollback` is killed before each of its own steps."""
    policy = write_policy(EVERY_KIND)
    original = values()
    rollback = ["numasteerctl", "rollback"]
    guest.daemon.ctl("apply", policy)
    steps = kill_before(rollback, lambda steps: steps[-1] == f"unlink {JOURNAL}")
    guest.daemon.ctl("rollback")
    for number, step in enumerate(steps, start=1):
        guest.daemon.ctl("apply", policy)
        kill_before(rollback, partial(_is_step, number))
        guest.daemon.ctl("rollback")
        expect_values(original, f"after a rollback killed before {step}, and another")


@scenario(groups=["ci"])
def a_refused_value_undoes_the_apply(guest: Guest) -> None:
    """The kernel refuses the last value, and every earlier write is taken back."""
    original = values()
    policy = write_policy(EVERY_KIND.replace("20000", "soon"))
    refused = guest.daemon.ctl("apply", policy, check=False)
    expect_equal(refused.returncode, 1, "the exit status")
    expect("Invalid argument" in refused.stderr and "undone" in refused.stderr, refused.stderr)
    expect_values(original, "after the failed apply")
    expect(not JOURNAL.exists(), "the journal should be gone")


@scenario()
def interrupts_and_disks_are_set_and_restored(guest: Guest) -> None:
    """Movable interrupts move, only the data's disk is tuned, and `plan` needs no root."""
    original = values()
    host = {"irq_affinity": "1", "disk_scheduler": "none", "disk_readahead": "1MB", "smt": "off"}
    debugfs = {"sched_migration_cost_ns": 1000000, "sched_min_granularity_ns": 4000000}
    policy = write_policy({"engine": {"data_dir": str(LAUNCH_DATA_DIR)}, "host": host | debugfs})
    plan = guest.daemon.ctl("plan", policy, user="nobody").stdout
    print(plan)
    expect("only root can read" in plan and "disk_readahead[vda]" in plan, "see the plan above")
    print(guest.daemon.ctl("apply", policy).stdout)
    changed = differences(values(), original)
    expect_equal(changed["/sys/block/vda/queue/read_ahead_kb"][0], "1024", "the read-ahead")
    expect(not any("vdb" in path for path in changed), f"another disk changed: {changed}")
    expect(any(path.startswith("/proc/irq") for path in changed), "no interrupt moved")
    guest.daemon.ctl("verify", policy)
    expect_equal(guest.daemon.json("apply", policy)["changed"], [], "a second apply's changes")
    guest.daemon.ctl("rollback")
    expect_values(original, "after the rollback")


@scenario()
def drift_is_reported_and_corrected_only_on_request(guest: Guest) -> None:
    """An operator's change is reported and survives a rollback; `drift: correct` undoes it."""
    guest.daemon.start({"host": {"swappiness": 3, "zone_reclaim": 1}})
    SWAPPINESS.write_text("42")

    def is_reported() -> None:
        drift = guest.daemon.status()["host"]["drift"]
        expect_equal(
            [(row["key"], row["current"]) for row in drift], [("vm.swappiness", "42")], "drift"
        )

    eventually("the drift to be reported", is_reported)
    left_alone = guest.daemon.json("rollback")["left_alone"]
    expect_equal([row["key"] for row in left_alone], ["vm.swappiness"], "left alone")
    expect_equal(kernel.read_setting(SWAPPINESS), "42", "the operator's value")
    expect_equal(kernel.read_setting("/proc/sys/vm/zone_reclaim_mode"), "0", "zone reclaim")

    guest.daemon.ctl("apply", write_policy({"host": {"swappiness": 3, "drift": "correct"}}))
    SWAPPINESS.write_text("43")
    eventually("the correction", lambda: expect_equal(kernel.read_setting(SWAPPINESS), "3", "it"))


@scenario()
def a_sandbox_is_named_and_the_database_starts(guest: Guest) -> None:
    """With /sys/kernel/mm read-only and seccomp refusing calls, the rest is applied."""
    policy = write_policy(launch_policy(host={"swappiness": 3}))
    sandbox = (
        "ReadOnlyPaths=/sys/kernel/mm",
        "SystemCallFilter=~perf_event_open mbind move_pages",
        "SystemCallErrorNumber=EPERM",
    )
    options = [f"--property={setting}" for setting in sandbox]
    run("systemd-run", "--unit=sandboxed", "--collect", *options, "numasteerd", "--policy", policy)
    try:
        guest.daemon.wait_for_engine()

        def both_are_named() -> None:
            status = guest.daemon.status()
            skipped = " ".join(status["host"]["skipped"])
            expect("transparent_hugepages" in skipped and "read-only" in skipped, skipped)
            limits = f"{status['limitations']} {status['remote_share_reason']}"
            expect("not permitted" in limits or "CAP_" in limits, limits)

        eventually("the missing permissions to be named", both_are_named)
        expect_equal(kernel.read_setting(SWAPPINESS), "3", "swappiness")
    finally:
        run("systemctl", "stop", "sandboxed")


@scenario()
def doctor_finds_what_was_planted(guest: Guest) -> None:
    """A slow clock, zone reclaim, numad and a badly set server are each found."""
    clock = Path("/sys/devices/system/clocksource/clocksource0/current_clocksource")
    usual_clock = clock.read_text()
    start_debian_cluster({"track_counts": "off", "wal_buffers": "64kB"})
    Path("/proc/sys/vm/zone_reclaim_mode").write_text("1")
    run("systemctl", "start", "numad")
    clock.write_text("acpi_pm")
    try:
        print(guest.daemon.ctl("doctor").stdout)
        found = {finding["check"] for finding in guest.daemon.json("doctor")["findings"]}
    finally:
        clock.write_text(usual_clock)
    planted = {"clocksource", "zone_reclaim", "rival_tuner", "track_counts", "wal_buffers"}
    usual = {"numa_balancing", "transparent_hugepages", "huge_pages"}
    expect_equal((planted | usual) - found, set(), "what doctor missed")


def _after_the_reboot(guest: Guest) -> None:
    SWAPPINESS.write_text("3")
    report = guest.daemon.json("rollback")
    expect("last boot" in report["notes"][0] and not report["restored"], str(report))
    expect_equal(kernel.read_setting(SWAPPINESS), "3", "this boot's own value")


@scenario(own_boot=True)
def a_journal_from_before_a_reboot_is_stale(guest: Guest) -> None:
    """The journal survives a power cut, and is then not believed."""
    guest.daemon.ctl("apply", write_policy({"host": {"swappiness": 3}}))
    guest.reboot(then=_after_the_reboot, crash=True)
