"""numasteer beside TuneD, with Debian's `postgresql` profile."""

import importlib.util
import statistics
import time
from pathlib import Path

from guest import kernel
from guest.check import expect, expect_equal, wait_until
from guest.daemon import write_policy
from guest.machine import Guest
from guest.scenario import scenario
from guest.shell import run, unit_property
from scenarios.host_values import Values, differences, expect_values, host_wide_latency, values

ROUNDS = 5
PROFILE_SCHEDULER = {
    "/sys/kernel/debug/sched/migration_cost_ns": "50000000",
    "/sys/kernel/debug/sched/min_granularity_ns": "10000000",
}


def _import(guest: Guest) -> Path:
    return write_policy(guest.daemon.ctl("import-tuned", "postgresql").stdout)


def _start_tuned() -> None:
    """With no profile: by itself it would pick one for a virtual machine."""
    Path("/etc/tuned/profile_mode").write_text("manual\n")
    Path("/etc/tuned/active_profile").write_text("")
    run("systemctl", "start", "tuned")
    wait_until("TuneD to answer", lambda: run("tuned-adm", "off", check=False).returncode == 0)


def _with_latency() -> Values:
    """TuneD limits C-states for the whole host only; numasteer for each CPU as well."""
    settings = {path: value for path, value in values().items() if "pm_qos" not in path}
    return settings | {"/dev/cpu_dma_latency": str(host_wide_latency())}


@scenario()
def an_imported_profile_leaves_tuneds_values(guest: Guest) -> None:
    """Every setting is the same after either; then `plan` names TuneD as their owner."""
    original, untuned = values(), _with_latency()
    policy = _import(guest)
    guest.daemon.start()
    ours = _with_latency()
    guest.daemon.ctl("rollback")
    guest.daemon.stop()
    expect_values(original, "after the rollback")

    _start_tuned()
    run("tuned-adm", "profile", "postgresql")
    theirs = _with_latency()
    print(*differences(untuned, theirs).items(), sep="\n")
    expect(len(differences(untuned, theirs)) >= 9, "TuneD should have changed more")
    if importlib.util.find_spec("perf") is None:
        # TuneD's scheduler plug-in needs this module, which Debian 12 does not install with it.
        # TuneD then skips the profile's [scheduler] section, so the profile is the reference.
        theirs |= {path: value for path, value in PROFILE_SCHEDULER.items() if path in theirs}
    expect_equal(differences(theirs, ours), {}, "differences (TuneD, numasteer)")
    owners = {row["key"]: row["owners"] for row in guest.daemon.json("plan", policy)["unchanged"]}
    expect("TuneD (profile postgresql)" in owners["vm.swappiness"][0], str(owners))
    run("tuned-adm", "off")


def _seconds(*command: str | Path) -> float:
    started = time.monotonic()
    run(*command)
    elapsed = time.monotonic() - started
    expect_equal(kernel.read_setting("/proc/sys/vm/swappiness"), "3", f"swappiness by {command[0]}")
    return elapsed


def _resident_kb(pid: int) -> int:
    return int(kernel.process_status(pid)["VmRSS"].split()[0])


@scenario()
def benchmark_against_tuned(guest: Guest) -> None:
    """Time to apply the same settings, in alternation, and idle memory. Use release binaries."""
    policy = _import(guest)
    _start_tuned()
    ours, theirs = [], []
    for _ in range(ROUNDS):
        ours.append(_seconds("numasteerctl", "apply", policy))
        guest.daemon.ctl("rollback")
        theirs.append(_seconds("tuned-adm", "profile", "postgresql"))
        run("tuned-adm", "off")

    # A fresh TuneD, so that the rounds above do not count against it.
    run("tuned-adm", "profile", "postgresql")
    run("systemctl", "restart", "tuned")
    guest.daemon.start()
    time.sleep(20)
    figures = {
        "apply_seconds": round(statistics.median(ours), 3),
        "tuned_adm_seconds": round(statistics.median(theirs), 3),
        "numasteerd_kb": _resident_kb(guest.daemon.pid()),
        "tuned_kb": _resident_kb(int(unit_property("tuned", "MainPID"))),
    }
    guest.daemon.ctl("rollback")
    run("tuned-adm", "off")
    print(
        figures, f"apply {min(ours):.3f}-{max(ours):.3f}, TuneD {min(theirs):.3f}-{max(theirs):.3f}"
    )
    guest.record(**figures)
    expect(figures["apply_seconds"] < figures["tuned_adm_seconds"], "apply should be faster")
    share = figures["numasteerd_kb"] / figures["tuned_kb"]
    print(f"numasteerd takes {share:.2f} of TuneD's memory")
    expect(share <= 0.5, "half of TuneD's memory at most")
