"""The guest's part of the traffic benchmark: one way to run the server, under a series' rows."""

import mmap
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby
from pathlib import Path

from guest import kernel, meter, network
from guest.bare_server import set_kernel_balancing, start_bare_server
from guest.check import wait_until
from guest.load import scanning
from guest.machine import Guest
from guest.postgres import LAUNCH_DATA_DIR, SHOP, Cluster
from guest.protocol import Json
from guest.shell import run
from guest.standby import readers, standby_policy, wait_for_readers
from guest.traffic_rows import (
    BALANCING,
    INTERLEAVE,
    NUMASTEER,
    ROWS,
    SERIES,
    WITH_RFS,
    Row,
    Series,
)

LOCAL_CLIENTS_PER_NODE, REMOTE_CLIENTS_PER_NODE = 4, 8
BUFFERS_MB_PER_NODE = 64
# A window holds all that a resting daemon does every 10 s, and not a part by chance.
WARM_SECONDS, WINDOW_SECONDS = 1.5, 10
# A load has settled once less than this has moved in that time.
QUIET_MB, QUIET_SECONDS = 1, 4
# The least and the most time to settle, for a server's first window and for its later ones.
SETTLE_SECONDS = {
    INTERLEAVE: ((6, 6), (1, 1)),
    BALANCING: ((20, 36), (4, 8)),
}
# The daemon judges a change for 10 s, and watches for 15 s more before it rests.
STEADY_SECONDS, LONGEST_STEERING_SECONDS, AWAKE_SECONDS = 35, 240, 12
# By then a new backend has filled its caches.
READS_EACH, WRITES_EACH = 100, 25
# A fresh guest's first vacuum, and the image of each page's first change, would fall into some
# windows and not into others.
_SETTINGS = {"autovacuum": "off", "full_page_writes": "off"}
_FAULT_AROUND = Path("/sys/kernel/debug/fault_around_bytes")
# What `tune` suggests for clients on another host.
POLICY: Json = {
    "version": 1,
    "engine": {"mode": "attach"},
    "host": {"numa_balancing": "0"},
    "placement": {"strategy": "adaptive", "steer_packets": "on"},
}


def compete(guest: Guest) -> None:
    series, setup = SERIES[guest.notes["series"]], guest.notes["setup"]
    guest.record(release=os.uname().release)
    server = _start_server(series, setup)
    finished: list[str] = []
    # No daemon sees its card become another kind, so each kind gets a new one.
    for card, rows in groupby((ROWS[name] for name in guest.notes["rows"]), lambda it: it.card):
        if card:
            network.connect(card)
        for row in rows:
            has_standby = row.standby and setup == NUMASTEER
            servers = [server, _start_standby(guest)] if has_standby else [server]
            if setup == NUMASTEER and not guest.daemon.pid():
                guest.daemon.launch(guest.notes["policy"] or POLICY)
            if setup == NUMASTEER:
                # Among many busy backends, an emulated CPU would take seconds over each round.
                _set_daemons_nice(guest, -10)
            # New backends then map the buffers in a moment, and are like those that have lasted.
            _FAULT_AROUND.write_text(str(2 * 2**20))
            _start_loads(guest, series, row, server, has_standby)
            with _counting(servers, row) as (transactions, regions):
                _warm_up(guest, row, transactions)
                _FAULT_AROUND.write_text(str(64 * 2**10))
                for at, contender in enumerate(row.contenders(setup)):
                    if setup == NUMASTEER:
                        _await_daemon_at_rest(guest)
                    else:
                        if card:
                            _set_rfs(contender.endswith(WITH_RFS))
                        _settle(*SETTLE_SECONDS[setup][1 if finished or at else 0])
                    name = f"{row.name}/{contender}"
                    meter.window(
                        name,
                        transactions,
                        regions,
                        warm_seconds=WARM_SECONDS,
                        seconds=WINDOW_SECONDS,
                    )
            guest.finish_loads()
            finished.append(row.name)
            guest.record(finished=finished)
        if setup == NUMASTEER:
            print(guest.daemon.ctl("history").stdout)
            guest.daemon.stop()


def _set_daemons_nice(guest: Guest, nice: int) -> None:
    """Each session is a scheduling group, so the group's priority is the one that counts."""
    Path(f"/proc/{guest.daemon.pid()}/autogroup").write_text(str(nice))


def _set_rfs(enabled: bool) -> None:
    """The kernel patches its receiving code for this, which an emulated CPU must not be running."""
    run("pkill", "-STOP", "--uid", "postgres")
    network.set_rfs(enabled)
    run("pkill", "-CONT", "--uid", "postgres")


def _start_server(series: Series, setup: str) -> Cluster:
    # An earlier run's file pages would favour its nodes.
    run("sync")
    Path("/proc/sys/vm/drop_caches").write_text("1")
    set_kernel_balancing(setup != INTERLEAVE)
    server = start_bare_server(
        shared_buffers_mb=BUFFERS_MB_PER_NODE * series.nodes,
        prefix=("numactl", "--interleave=all") if setup == INTERLEAVE else (),
        settings=_SETTINGS,
    )
    server.load_together(series.tenants)
    return server


def _start_standby(guest: Guest) -> Cluster:
    guest.daemon.start({**standby_policy(LAUNCH_DATA_DIR), "pools": {"clients": ["pgbench"]}})
    standby = wait_for_readers(guest)
    standby.load_by_reading(SHOP)
    return standby


def _start_loads(
    guest: Guest, series: Series, row: Row, server: Cluster, has_standby: bool
) -> None:
    tenants = series.tenants * row.programs
    options = [*(scanning() if row.scan else []), *(["--host=127.0.0.1"] if row.tcp else [])]
    for at, tenant in enumerate(tenants):
        if row.card:
            clients = REMOTE_CLIENTS_PER_NODE * series.nodes // len(tenants)
            guest.load_from_outside(server, tenant, clients=clients, write=row.write)
        else:
            clients = LOCAL_CLIENTS_PER_NODE * series.nodes // len(tenants)
            target = readers(at) if has_standby else server
            guest.load(target, tenant, clients=clients, write=row.write, options=options)


@contextmanager
def _counting(
    servers: Sequence[Cluster], row: Row
) -> Iterator[tuple[Callable[[], float], list[meter.Region]]]:
    """A running count of transactions, and the parts of the servers' memory."""
    regions = [region for server in servers for region in meter.server_regions(server)]
    with ExitStack() as stack:
        sessions = [stack.enter_context(server.connect()) for server in servers]

        def transactions() -> float:
            total = "SELECT sum(pg_stat_get_db_xact_commit(oid)) FROM pg_database"
            # A scan's script has two statements.
            return sum(int(session.value(total)) for session in sessions) / (2 if row.scan else 1)

        yield transactions, regions


def _warm_up(guest: Guest, row: Row, transactions: Callable[[], float]) -> None:
    each = 1 if row.scan else WRITES_EACH if row.write else READS_EACH
    enough = transactions() + each * sum(load.clients for load in guest.loads)
    wait_until("new backends to warm up", lambda: transactions() >= enough, timeout=180)


def _await_daemon_at_rest(guest: Guest) -> None:
    """Until its sampling rests. Under a load that gives few samples it never does."""
    started = changed = time.monotonic()
    earlier = None
    while time.monotonic() - started < LONGEST_STEERING_SECONDS:
        time.sleep(3)
        placement = guest.daemon.status_by_socket()["placement"]
        if not placement["settled"] or placement["shape"] != earlier:
            changed, earlier = time.monotonic(), placement["shape"]
        steady = time.monotonic() - changed
        if steady > STEADY_SECONDS or (placement["sampling"] == "resting" and steady > 5):
            break
    print(f"after {time.monotonic() - started:.0f} s: {placement}")
    # As it is shipped. Weighing nine backends, it would push some to another CPU at each wake-up.
    _set_daemons_nice(guest, 0)
    # Our requests for the status make it look closely, and count transactions, for a while.
    time.sleep(AWAKE_SECONDS - WARM_SECONDS)


def _settle(least: int, most: int) -> None:
    """Waits until pages have stopped moving, by the kernel's count."""
    started = time.monotonic()
    time.sleep(least if least == most else least - QUIET_SECONDS)
    while time.monotonic() - started < most:
        before = kernel.vmstat()["pgmigrate_success"]
        time.sleep(QUIET_SECONDS)
        if (kernel.vmstat()["pgmigrate_success"] - before) * mmap.PAGESIZE < QUIET_MB * 2**20:
            break
    print(f"settled for {time.monotonic() - started:.0f} s")
