"""One run of the peer benchmark: one contender on one workload."""

import mmap
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from guest import kernel
from guest.bare_server import set_kernel_balancing, start_bare_server
from guest.check import expect_equal
from guest.daemon import launch_policy
from guest.machine import Guest
from guest.oracle import Oracle
from guest.postgres import BILLING, CRM, SHOP, WIKI, Cluster, Tenant
from guest.shell import run

RUN_SECONDS = 180
FINAL_SECONDS = 30
CLIENTS_PER_TENANT = 4
# The guest is left alone between readings, since watching can disturb the kernel's balancing.
READING_PERIOD_SECONDS = 10
WATCH_SECONDS = 3
FLAT_READINGS = 3
FLAT_TOLERANCE = 0.05


@dataclass(frozen=True)
class Workload:
    """One tenant a node. On huge pages they are loaded in order, and otherwise together."""

    title: str
    tenants: tuple[Tenant, ...]
    huge_pages: bool

    @property
    def shared_buffers_mb(self) -> int:
        return 64 * len(self.tenants)

    def preload(self, cluster: Cluster) -> None:
        load = cluster.load_in_order if self.huge_pages else cluster.load_together
        load(self.tenants)


@dataclass(frozen=True)
class Contender:
    title: str
    # Returns a running, preloaded server.
    start: Callable[[Guest, Workload], Cluster]
    moves_things: bool
    # An unwatched run is read only at its end, as a check on the oracle's own effect.
    watched: bool = True

    def enters(self, workload: Workload) -> bool:
        return self.watched or not workload.huge_pages


def _peer(
    *, balancing: bool = False, prefix: tuple[str, ...] = (), service: str | None = None
) -> Callable[[Guest, Workload], Cluster]:
    def start(_: Guest, workload: Workload) -> Cluster:
        set_kernel_balancing(balancing)
        cluster = start_bare_server(
            shared_buffers_mb=workload.shared_buffers_mb,
            huge_pages=workload.huge_pages,
            prefix=prefix,
        )
        if service:
            run("systemctl", "start", service)
        workload.preload(cluster)
        if service:
            run("systemctl", "is-active", service)
        return cluster

    return start


def _start_numasteer(guest: Guest, workload: Workload) -> Cluster:
    prewarm = [tenant.database for tenant in workload.tenants] if workload.huge_pages else []
    cluster = guest.daemon.launch(
        launch_policy(
            shared_buffers=f"{workload.shared_buffers_mb}MB",
            huge_pages=workload.huge_pages,
            engine={"prewarm": prewarm},
        )
    )
    if not prewarm:
        workload.preload(cluster)
    return cluster


WORKLOADS = {
    "small-pages": Workload("2 nodes, 2 databases, small pages", (SHOP, BILLING), False),
    "huge-pages": Workload("4 nodes, 4 databases, huge pages", (SHOP, BILLING, CRM, WIKI), True),
}
CONTENDERS = {
    "first-touch": Contender("first touch (numa_balancing=0)", _peer(), False),
    "balancing": Contender("numa_balancing=1", _peer(balancing=True), True),
    "balancing-unwatched": Contender(
        "numa_balancing=1, unwatched", _peer(balancing=True), True, watched=False
    ),
    "interleave": Contender(
        "numactl --interleave=all", _peer(prefix=("numactl", "--interleave=all")), False
    ),
    "numad": Contender("numad", _peer(service="numad.service"), True),
    "numasteer": Contender("numasteer", _start_numasteer, True),
}


def compete(guest: Guest) -> None:
    workload, contender = WORKLOADS[guest.notes["workload"]], CONTENDERS[guest.notes["contender"]]
    moved_before = _moved_bytes()
    cluster = contender.start(guest, workload)
    oracle = Oracle(cluster, workload.tenants)
    expect_equal(oracle.segment.huge, workload.huge_pages, "huge pages")
    oracle.buffer_nodes()  # The first look is the costly one; keep it out of the race.

    started = time.monotonic()
    guest.load_each(cluster, workload.tenants, clients=CLIENTS_PER_TENANT)
    seconds: list[float] = []
    remote: list[float] = []
    backends = oracle.backends()
    first_due = READING_PERIOD_SECONDS if contender.watched else RUN_SECONDS - FINAL_SECONDS
    for due in range(first_due, RUN_SECONDS + 1, READING_PERIOD_SECONDS):
        time.sleep(max(0, started + due - WATCH_SECONDS - time.monotonic()))
        reading = oracle.read(WATCH_SECONDS, backends)
        print(reading)
        seconds.append(round(time.monotonic() - started, 1))
        remote.append(round(reading.remote, 4))
        if not contender.moves_things and _is_flat(remote):
            break
    moved = _moved_bytes() - moved_before
    guest.finish_loads()
    guest.record(release=os.uname().release, seconds=seconds, remote=remote, moved_bytes=moved)


def _is_flat(remote: list[float]) -> bool:
    if len(remote) < 2 * FLAT_READINGS:
        return False
    earlier, later = remote[-2 * FLAT_READINGS : -FLAT_READINGS], remote[-FLAT_READINGS:]
    return abs(fmean(earlier) - fmean(later)) <= FLAT_TOLERANCE


def _moved_bytes() -> int:
    # The kernel counts a huge page as the small pages that it spans.
    return kernel.vmstat()["pgmigrate_success"] * mmap.PAGESIZE
