"""The memory guard, in the package's sandbox, against loads that would have the server killed."""

import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from guest import kernel, runaway
from guest.check import expect, expect_equal, wait_until
from guest.daemon import STATE_DIR, UNIT
from guest.machine import Guest
from guest.protocol import Json
from guest.runaway import LOADS, Place, Trial
from guest.scenario import scenario
from guest.shell import run, unit_property

small_guest = scenario(node_memory_mb=448)

_PACKAGED_UNIT = Path(__file__).parents[1] / "units" / UNIT
_MEGABYTE = 1 << 20
_SCOPES = {Place.HOST: "on the host", Place.UNIT: "runaway.service", Place.PODMAN: "libpod-"}
# It stops within the guard's reserve. Going on would have the guest thrash for minutes.
_TAKE_NEARLY_ALL = """
import time
held = []
while True:
    if int(open("/proc/meminfo").read().split("MemAvailable:")[1].split()[0]) > 55 << 10:
        held.append(b"x" * (1 << 20))
    time.sleep(0.005)
"""


def _status(guest: Guest) -> Json:
    status: Json = guest.daemon.status()["clusters"][0].get("memory_guard") or {}
    return status


@contextmanager
def _guarding(guest: Guest, scope: str, mode: str = "on") -> Iterator[None]:
    """`scope` is part of the name of where the least is left."""
    unit = Path("/run/systemd/system") / UNIT
    if unit_property(UNIT, "LoadState") != "loaded":
        shutil.copy(_PACKAGED_UNIT, unit)
        run("systemctl", "daemon-reload")
    try:
        guest.daemon.start({"version": 1, "extends": "observe-only", "memory": {"guard": mode}})
        wait_until(
            "the guard", lambda: scope in (_status(guest).get("room") or {}).get("scope", "")
        )
        daemon = guest.daemon.pid()
        yield
        expect_equal(guest.daemon.pid(), daemon, "the daemon's pid")
        limitations = guest.daemon.status()["limitations"]
        expect_equal([one for one in limitations if "memory guard" in one], [], "limitations")
    finally:
        guest.daemon.stop()
        if unit.exists():
            unit.unlink()
            run("systemctl", "daemon-reload")


def _faults(guest: Guest, room_mb: int, load: Callable[[Trial], None], ends: bool) -> list[str]:
    """Runs a load, and prints what came of it. `ends` is whether the guard has to end something."""
    earlier = sum(count["count"] for count in _status(guest)["counts"])
    outcome = Trial(room_mb).run(load, patience=120)
    actions = [one for one in _status(guest)["actions"] if one["number"] > earlier]
    steps = [action["step"] for action in actions]
    least = min((action["room"]["left_bytes"] // _MEGABYTE for action in actions), default=None)
    print(
        f"{load.__name__}: {outcome}; {steps.count('cancel')} cancelled,"
        f" {steps.count('terminate')} ended" + (f", with {least} MB left" if actions else "")
    )
    wrong = {
        "the server restarted": outcome.has_restarted,
        f"bystanders failed: {outcome.failures[:1]}": bool(outcome.failures),
        "the load hung": outcome.has_hung,
        f"the guard's actions were {actions}; errors: {outcome.errors[:1]}": bool(actions) != ends,
        f"it failed: {outcome.errors[:1]}": bool(outcome.errors) and not ends,
        "no worker was counted": load is runaway.parallel_hash
        and not any(action["backend"]["workers"] for action in actions),
        f"a session was ended for a query: {actions}": "terminate" in steps
        and load in (runaway.one_sort, runaway.parallel_hash),
    }
    return [f"{load.__name__}: {fault}" for fault, holds in wrong.items() if holds]


def _survives_every_load(guest: Guest, place: Place) -> None:
    with runaway.server(place), _guarding(guest, _SCOPES[place]):
        faults = [it for load in LOADS for it in _faults(guest, runaway.room_mb(place), load, True)]
        expect_equal(faults, [], "faults")


@small_guest
def guard_on_the_bare_host(guest: Guest) -> None:
    """No restart and no bystander's failure under five loads that use up the host's memory."""
    _survives_every_load(guest, Place.HOST)


@small_guest
def guard_under_memory_max(guest: Guest) -> None:
    """The same under a unit's limit."""
    _survives_every_load(guest, Place.UNIT)


@small_guest
def guard_in_podman(guest: Guest) -> None:
    """The same in a container."""
    _survives_every_load(guest, Place.PODMAN)


@small_guest
def guard_with_swap_and_a_full_disk(guest: Guest) -> None:
    """A sort is cancelled on a host that swaps hard, while the state disk has no room."""
    run("mount", "--mkdir", "-t", "tmpfs", "-o", "size=1m", "state", STATE_DIR)
    try:
        with runaway.swap(192), runaway.server(Place.HOST), _guarding(guest, "on the host"):
            with suppress(OSError):
                (STATE_DIR / "filler").write_bytes(bytes(_MEGABYTE))
            expect_equal(shutil.disk_usage(STATE_DIR).free, 0, "room on the state disk")
            before = kernel.vmstat()["pswpout"]
            expect_equal(_faults(guest, 0, runaway.one_sort, True), [], "faults")
            swapped = (kernel.vmstat()["pswpout"] - before) * os.sysconf("SC_PAGE_SIZE")
            expect(swapped > 32 * _MEGABYTE, f"only {swapped} bytes were swapped out")
            expect("cancelled a query" in guest.daemon.log(), "it is not in the log")
    finally:
        run("umount", STATE_DIR)


def _cgroup_figure(file: str, name: str) -> int:
    lines = (runaway.unit_cgroup() / file).read_text().splitlines()
    return int(dict(line.split() for line in lines)[name])


@small_guest
def guard_leaves_a_healthy_server_alone(guest: Guest) -> None:
    """Nothing is ended for cache up to the limit, a sort that fits, or touching the segment."""
    file = Path("/srv/lab/sparse")

    def page_cache(trial: Trial) -> None:
        read = f"length(pg_read_binary_file('{file}', n::int8 << 20, 1 << 20))"
        session = trial.session("reader")
        # Large enough to be chosen, if cache were taken for a shortage.
        runaway.hold(session, 0, 40)
        trial.start(session.rows, f"SELECT sum({read}) FROM generate_series(0, 499) n")

    def sort_that_fits(trial: Trial) -> None:
        trial.start(trial.session("sort").rows, runaway.sort_of(trial.room_mb * 3 // 4))

    def first_touch(trial: Trial) -> None:
        session = trial.session("writer")
        runaway.hold(session, 0, 40)
        session.rows("CREATE UNLOGGED TABLE touched (pad text) WITH (fillfactor = 10)")
        rows = "SELECT repeat('x', 900) FROM generate_series(1, 29000)"
        trial.start(session.rows, f"INSERT INTO touched {rows}")

    with file.open("wb") as opened:
        opened.truncate(500 * _MEGABYTE)
    with runaway.server(Place.UNIT, "224MB"), _guarding(guest, _SCOPES[Place.UNIT]):
        room_mb = runaway.room_mb(Place.UNIT)
        faults = _faults(guest, room_mb, page_cache, False)
        expect(_cgroup_figure("memory.events", "max") > 0, "the cache did not reach the limit")
        faults += _faults(guest, room_mb, sort_that_fits, False)
        faults += _faults(guest, room_mb, first_touch, False)
        expect(_cgroup_figure("memory.stat", "shmem") >= 224 * _MEGABYTE, "buffers are untouched")
        with runaway.connect("writer") as session:
            session.rows("DROP TABLE touched")
        expect_equal(faults, [], "faults")
    file.unlink()


@small_guest
def guard_on_a_bound_node(guest: Guest) -> None:
    """A server under `numactl --membind` is guarded on that node, while the other has room."""
    binding = ["numactl", "--membind=1"]
    with runaway.server(Place.HOST, prefix=binding), _guarding(guest, "on node 1"):
        expect_equal(_faults(guest, 0, runaway.one_sort, True), [], "faults")


@small_guest
def guard_names_another_process(guest: Guest) -> None:
    """A process that takes the host's memory is named, and a large session is not ended for it."""
    with runaway.server(Place.HOST), _guarding(guest, "on the host"):
        with runaway.connect("large") as session:
            runaway.hold(session, 0, 80)
            # The guard's last reading of the backends may be older than this session.
            wait_until("the session to be seen", lambda: _status(guest)["largest"])
            other = subprocess.Popen(["python3", "-c", _TAKE_NEARLY_ALL])
            try:
                shortage = wait_until(
                    "the shortage", lambda: _status(guest)["shortage"], timeout=120
                )
            finally:
                other.kill()
                other.wait()
            expect_equal(session.value("SELECT 1"), "1", "the session's answer")
        print(shortage)
        expect_equal((shortage["process"] or {}).get("pid"), other.pid, "the process named")
        expect_equal(_status(guest)["actions"], [], "actions")
