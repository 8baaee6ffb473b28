"""What the group `harmless` shares: servers that numasteer did not start, on two CPUs a node."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from guest import kernel
from guest.check import eventually, expect_equal
from guest.machine import Guest
from guest.postgres import DEBIAN_UNIT
from guest.scenario import Body, scenario
from guest.shell import run
from scenarios.service_common import expect_says

ALL_CPUS = {0, 1, 2, 3}
# One pgbench thread could not keep both nodes' backends fed.
SATURATING = ["--jobs=2"]


def harmless(*, own_boot: bool = False) -> Callable[[Body], Body]:
    return scenario(cpus=4, groups=["harmless"], own_boot=own_boot)


def throughout(seconds: float, expectations: Callable[[], object]) -> None:
    """For what must not happen: the daemon is given this long to do it."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        expectations()
        time.sleep(2)


def wait_for_limitation(guest: Guest, words: str) -> None:
    def listed() -> None:
        expect_says(json.dumps(guest.daemon.status()["limitations"]), words)

    eventually(f"status to say {words!r}", listed)


def expect_family_on(
    postmaster: int, cpus: set[int], but: dict[int, set[int]] | None = None
) -> None:
    """The postmaster and its children. Those that end meanwhile are passed over."""
    children = map(int, run("pgrep", "--parent", postmaster).stdout.split())
    for pid in [postmaster, *children]:
        try:
            seen = kernel.allowed_cpus(pid)
        except (FileNotFoundError, ProcessLookupError):
            continue
        expect_equal(seen, (but or {}).get(pid, cpus), f"the CPUs of process {pid}")


def limit_unit(unit: str, *properties: str) -> None:
    run("systemctl", "set-property", "--runtime", unit, *properties)


@contextmanager
def limited_server(*properties: str) -> Iterator[None]:
    """Limits Debian's unit, whether or not it runs, and lifts any limit afterwards."""
    if properties:
        limit_unit(DEBIAN_UNIT, *properties)
    try:
        yield
    finally:
        run("systemctl", "stop", DEBIAN_UNIT)
        run("systemctl", "revert", DEBIAN_UNIT)
        run("systemctl", "daemon-reload")
