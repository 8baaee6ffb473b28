"""The guest's part of the traffic benchmark: one contender under a series of loads."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from guest import kernel, meter
from guest.bare_server import set_kernel_balancing, start_bare_server
from guest.load import scanning
from guest.machine import Guest
from guest.postgres import BILLING, CRM, LAUNCH_DATA_DIR, SHOP, WIKI, Cluster, Tenant
from guest.protocol import Json
from guest.shell import run
from guest.standby import readers, standby_policy, wait_for_readers

CLIENTS_PER_NODE = 4
BUFFERS_MB_PER_NODE = 64
WARM_SECONDS, WINDOW_SECONDS = 3, 8
# Before a series' later loads, which find the pages placed.
LATER_SETTLE_SECONDS = 20
# For contenders that move nothing: a new server's WAL writer is busy at first.
STILL_SETTLE_SECONDS = (8, 2)
# A fresh guest's first vacuum would fall into some windows and not into others.
_SETTINGS = {"autovacuum": "off"}
_PLAIN: Json = {"version": 1, "engine": {"mode": "attach"}}


@dataclass(frozen=True)
class Load:
    name: str
    title: str
    programs: int = 2
    write: bool = False
    scan: bool = False
    tcp: bool = False
    # The policy also names pgbench in `pools.clients`.
    names_clients: bool = False
    # A row with no target is measured in the first round only.
    once: bool = False


@dataclass(frozen=True)
class Arrangement:
    servers: Sequence[Cluster]
    # Where each pgbench connects, in rotation.
    targets: Sequence[tuple[Cluster, Tenant]]


Start = Callable[[Guest, "Series"], Arrangement]


@dataclass(frozen=True)
class Series:
    nodes: int
    tenants: tuple[Tenant, ...]
    loads: tuple[Load, ...]
    # Its contenders, each with how long the first load runs before its window.
    settle_seconds: dict[str, int]


def _one_server(series: Series, prefix: Sequence[str] = ()) -> Arrangement:
    buffers = BUFFERS_MB_PER_NODE * series.nodes
    server = start_bare_server(shared_buffers_mb=buffers, prefix=prefix, settings=_SETTINGS)
    server.load_together(series.tenants)
    return Arrangement([server], [(server, tenant) for tenant in series.tenants])


def _interleaved(_: Guest, series: Series) -> Arrangement:
    set_kernel_balancing(False)
    return _one_server(series, ("numactl", "--interleave=all"))


def _untouched(_: Guest, series: Series) -> Arrangement:
    set_kernel_balancing(True)
    return _one_server(series)


def _steered(guest: Guest, series: Series) -> Arrangement:
    arrangement = _untouched(guest, series)
    guest.daemon.launch(_PLAIN)
    return arrangement


def _with_standby(guest: Guest, series: Series) -> Arrangement:
    (primary,) = _untouched(guest, series).servers
    guest.daemon.start({**standby_policy(LAUNCH_DATA_DIR), "pools": {"clients": ["pgbench"]}})
    standby = wait_for_readers(guest)
    standby.load_by_reading(SHOP)
    return Arrangement([primary, standby], [(readers(node), SHOP) for node in kernel.node_cpus()])


def _cluster_on_each_node(_: Guest, __: Series) -> Arrangement:
    set_kernel_balancing(False)
    servers = []
    for node, name in zip(kernel.node_cpus(), ("alpha", "beta", "gamma", "data"), strict=False):
        server = start_bare_server(
            shared_buffers_mb=BUFFERS_MB_PER_NODE,
            prefix=("numactl", f"--cpunodebind={node}", f"--membind={node}"),
            settings=_SETTINGS,
            data_dir=Path("/srv/lab") / name,
            port=5441 + node,
        )
        server.load_in_order([SHOP])
        servers.append(server)
    return Arrangement(servers, [(server, SHOP) for server in servers])


CONTENDERS: dict[str, Start] = {
    "interleave": _interleaved,
    "balancing": _untouched,
    "numasteer": _steered,
    "standby": _with_standby,
    "limit": _cluster_on_each_node,
}
_STILL = dict.fromkeys(("interleave", "limit"), STILL_SETTLE_SECONDS[0])
_TWO_PROGRAMS = Load("standby-reads", "One database, reads, a standby on the other node")
SERIES = {
    "two": Series(
        2,
        (SHOP, BILLING),
        (
            Load("two-reads", "Two databases, reads"),
            Load("two-tcp", "Two databases, reads over TCP", tcp=True, once=True),
            Load("two-scans", "Two databases, scans", scan=True, once=True),
            Load("two-writes", "Two databases, writes", write=True),
            Load(
                "two-writes-named",
                "Two databases, writes, `pools.clients: [pgbench]`",
                write=True,
                names_clients=True,
                once=True,
            ),
        ),
        {"balancing": 90, "numasteer": 72, **_STILL},
    ),
    "one": Series(
        2,
        (SHOP,),
        (Load("one-reads", "One database, reads", programs=1), _TWO_PROGRAMS),
        {"balancing": 35, "numasteer": 35, "interleave": _STILL["interleave"]},
    ),
    "standby": Series(2, (SHOP,), (_TWO_PROGRAMS,), {"standby": 45}),
    "four": Series(
        4,
        (SHOP, BILLING, CRM, WIKI),
        (Load("four-reads", "Four databases on 4 nodes, reads", programs=4, once=True),),
        {"balancing": 70, "numasteer": 70, **_STILL},
    ),
}


def loads_of(series: Series, contender: str, number: int) -> list[Load]:
    """Those that a contender meets in this round."""

    def is_met(load: Load) -> bool:
        if load is _TWO_PROGRAMS and contender != "standby":
            # Its target is set by the limit, so the peers are only there to be seen.
            return contender != "numasteer" and number == 1
        return (number == 1 or not load.once) and (
            contender == "numasteer" or not load.names_clients
        )

    return [load for load in series.loads if is_met(load)]


def compete(guest: Guest) -> None:
    series, contender = SERIES[guest.notes["series"]], guest.notes["contender"]
    # An earlier run's file pages would favour its nodes.
    run("sync")
    Path("/proc/sys/vm/drop_caches").write_text("1")
    arrangement = CONTENDERS[contender](guest, series)
    later = STILL_SETTLE_SECONDS[1] if contender in _STILL else LATER_SETTLE_SECONDS
    for at, load in enumerate(loads_of(series, contender, guest.notes["number"])):
        if load.names_clients:
            guest.daemon.reload({**_PLAIN, "pools": {"clients": ["pgbench"]}})
        clients = CLIENTS_PER_NODE * series.nodes // load.programs
        options = [*(scanning() if load.scan else []), *(["--host=127.0.0.1"] if load.tcp else [])]
        for program in range(load.programs):
            server, tenant = arrangement.targets[program % len(arrangement.targets)]
            guest.load(server, tenant, clients=clients, write=load.write, options=options)
        settle_seconds = later if at else series.settle_seconds[contender]
        measure(load.name, arrangement.servers, settle_seconds, 2 if load.scan else 1)
        guest.finish_loads()
    guest.record(release=os.uname().release)


def measure(
    name: str, servers: Sequence[Cluster], settle_seconds: float, commits_each: int = 1
) -> None:
    """One window on the running load. Nothing of the lab's runs while it settles."""
    regions = [region for server in servers for region in meter.server_regions(server)]
    with ExitStack() as stack:
        sessions = [stack.enter_context(server.connect()) for server in servers]

        def transactions() -> float:
            total = "SELECT sum(pg_stat_get_db_xact_commit(oid)) FROM pg_database"
            return sum(int(session.value(total)) for session in sessions) / commits_each

        transactions()
        time.sleep(settle_seconds)
        meter.window(name, transactions, regions, warm_seconds=WARM_SECONDS, seconds=WINDOW_SECONDS)
