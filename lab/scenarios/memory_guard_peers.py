"""The memory guard's loads with no guard, with earlyoom and with systemd-oomd. It only measures."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from guest import runaway
from guest.machine import Guest
from guest.runaway import LOADS, SLICE, Place, Trial
from guest.scenario import scenario
from guest.shell import run

small_guest = scenario(node_memory_mb=448, timeout=900)


def _measure(name: str, peer: AbstractContextManager[None]) -> None:
    with peer:
        for place in Place:
            with runaway.server(place):
                for load in LOADS:
                    outcome = Trial(runaway.room_mb(place)).run(load)
                    print(f"{name}, {place.value}, {load.__name__}: {outcome}", flush=True)
        with runaway.swap(192), runaway.server(Place.HOST):
            print(f"{name}, with swap, one_sort: {Trial(0).run(runaway.one_sort)}", flush=True)


@contextmanager
def _running(*units: str) -> Iterator[None]:
    run("systemctl", "start", *units)
    try:
        yield
        run("systemctl", "is-active", *units)
    finally:
        run("systemctl", "stop", *units)


@contextmanager
def _oomd() -> Iterator[None]:
    """By itself it watches nothing, so the server's slice asks for both of its kills."""
    properties = ("ManagedOOMMemoryPressure", "ManagedOOMSwap")
    run("systemctl", "set-property", "--runtime", SLICE, *(f"{it}=kill" for it in properties))
    try:
        with _running("systemd-oomd.service"):
            yield
    finally:
        run("systemctl", "set-property", "--runtime", SLICE, *(f"{it}=auto" for it in properties))


@small_guest
def peer_no_guard(guest: Guest) -> None:
    """Crash restarts and bystanders' failures with only the kernel's OOM killer."""
    _measure("no guard", nullcontext())


@small_guest
def peer_earlyoom(guest: Guest) -> None:
    """The same with earlyoom, as Debian sets it up."""
    _measure("earlyoom", _running("earlyoom.service"))


@small_guest
def peer_systemd_oomd(guest: Guest) -> None:
    """The same with systemd-oomd, at its default thresholds."""
    _measure("systemd-oomd", _oomd())
