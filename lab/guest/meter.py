"""Opens and closes the windows of lab/meter/meter.c, and says what the addresses in them are."""

import base64
import ctypes
import mmap
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from enum import IntEnum

from guest.machine import Guest
from guest.postgres import Cluster
from guest.protocol import emit
from guest.segment import Segment
from guest.shell import run

BUFFERS = "buffers"
_PARTS = {"Buffer Blocks": BUFFERS, "Buffer Descriptors": "descriptors", "XLOG Ctl": "WAL"}


class _Order(IntEnum):
    WARM = 1
    OPEN = 2
    CLOSE = 3


@dataclass(frozen=True)
class Region:
    name: str
    start: int
    end: int


def server_regions(cluster: Cluster) -> list[Region]:
    """The parts of a server's segment. The first that holds an address names it."""
    segment = Segment.of(cluster.postmaster_pid())
    rows = cluster.sql("SELECT name, off, size FROM pg_shmem_allocations WHERE name IS NOT NULL")
    parts = [
        Region(_PARTS[name], segment.start + int(offset), segment.start + int(offset) + int(size))
        for name, offset, size in rows
        if name in _PARTS
    ]
    return [*parts, Region("other shared", segment.start, segment.end)]


def window(
    name: str,
    work_done: Callable[[], float],
    regions: Sequence[Region],
    *,
    warm_seconds: float,
    seconds: float,
) -> None:
    """Meters the running load. `work_done` is a running count, such as of transactions."""
    _send(_Order.WARM)
    time.sleep(warm_seconds)
    before, counted_from = work_done(), time.monotonic()
    _send(_Order.OPEN)
    opened = time.monotonic()
    time.sleep(seconds)
    lasted = time.monotonic() - opened
    _send(_Order.CLOSE)
    work = (work_done() - before) * lasted / (time.monotonic() - counted_from)
    emit("window", name=name, work=work, regions=[asdict(region) for region in regions])


def record_symbols(guest: Guest) -> None:
    functions = run("grep", "--invert-match", " __pfx_", "/proc/kallsyms").stdout
    guest.record(kallsyms=base64.b64encode(zlib.compress(functions.encode())).decode())


_used_pages: list[mmap.mmap] = []


def _send(order: _Order) -> None:
    """The meter acts when QEMU translates the no-op, so each order needs a page of its own."""
    page = mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    page.write(b"\x0f\x1f\x84\x00MET" + bytes([order]) + b"\xc3")
    _used_pages.append(page)
    ctypes.CFUNCTYPE(None)(ctypes.addressof(ctypes.c_char.from_buffer(page)))()
