"""What moves besides a tenant's buffers, what does not, and in what order."""

import ctypes
import mmap
import os
import time
from collections import Counter
from pathlib import Path

from guest import kernel
from guest.bare_server import set_kernel_balancing, start_bare_server
from guest.check import eventually, expect, expect_equal, wait_until
from guest.load import Load
from guest.machine import Guest
from guest.meter import server_regions
from guest.oracle import Oracle
from guest.pages import nodes_of
from guest.postgres import BILLING, LAUNCH_DATA_DIR, SHOP, Cluster, Tenant
from guest.protocol import Json
from guest.scenario import scenario
from guest.scoring import reach_remote_share
from guest.segment import Segment
from guest.shell import run

_MB = 2**20
_TENANTS = [SHOP, BILLING]


def _attach(guest: Guest, **sections: Json) -> None:
    guest.daemon.launch({"version": 1, "engine": {"mode": "attach"}, **sections})


def _file_of(cluster: Cluster, tenant: Tenant, table: str) -> Path:
    (row,) = cluster.sql("SELECT pg_relation_filepath($1)", table, database=tenant.database)
    return LAUNCH_DATA_DIR / row[0]


def _cpus_of(load: Load) -> set[int]:
    """Waits until all of its backends are held on the same few CPUs."""

    def held() -> set[int]:
        masks = {frozenset(kernel.allowed_cpus(pid)) for pid in load.backends()}
        expect(len(masks) == 1 and masks != {frozenset(os.sched_getaffinity(0))}, f"on {masks}")
        return set(masks.pop())

    return wait_until(f"{load.tenant}'s backends to be pinned", held, timeout=90, interval=2)


def _node_of(load: Load) -> int:
    cpus = _cpus_of(load)
    return next(node for node, its in kernel.node_cpus().items() if cpus <= its)


@scenario(node_memory_mb=2048, own_boot=True)
def idle_data_stays(guest: Guest) -> None:
    """Of a 2.2 GB segment on huge pages, only two busy tenants move, and status counts it right."""
    set_kernel_balancing(False)
    cluster = start_bare_server(
        shared_buffers_mb=2150, huge_pages=True, prefix=("numactl", "--interleave=all")
    )
    # In a busy tenant's own database. Pages of zeros are valid, and quick to make.
    cluster.sql("CREATE SCHEMA old", database="shop")
    cluster.sql("CREATE TABLE old.archive () WITH (autovacuum_enabled = off)", database="shop")
    os.truncate(_file_of(cluster, SHOP, "old.archive"), 1024 * _MB)
    cluster.load_in_order([SHOP, Tenant("shop", "old"), BILLING])
    # A huge page moves only to where 2 MB are free in one piece.
    Path("/proc/sys/vm/drop_caches").write_text("1")
    oracle = Oracle(cluster, _TENANTS)
    guest.load_each(cluster, _TENANTS)
    before = kernel.vmstat()["pgmigrate_success"]
    _attach(guest)
    reach_remote_share(guest, oracle, 0.05)
    wait_until("the pages to settle", lambda: guest.daemon.status()["placement"]["settled"])
    claimed = guest.daemon.status()["moved_bytes"] / _MB
    moved = (kernel.vmstat()["pgmigrate_success"] - before) * mmap.PAGESIZE / _MB
    print(f"the kernel moved {moved:.0f} MB, and status says {claimed:.0f} MB")
    expect(moved <= 300, "idle data has moved")
    expect(abs(claimed - moved) <= 0.1 * moved, "status miscounts")
    guest.finish_loads()


@scenario(nodes=1, cpus=2, caches_per_node=2)
def tenants_take_a_cache_each(guest: Guest) -> None:
    """With one node and `pools.by: cache`, two tenants end on different caches within 90 s."""
    cluster = start_bare_server()
    cluster.load_together(_TENANTS)
    guest.load_each(cluster, _TENANTS)
    started = time.monotonic()
    _attach(guest, pools={"by": "cache"})

    def apart() -> None:
        expect_equal(sorted(map(sorted, map(_cpus_of, guest.loads))), [[0], [1]], "their CPUs")

    eventually("the tenants to part", apart, timeout=90)
    took = time.monotonic() - started
    print(f"apart after {took:.0f} s\n{guest.daemon.ctl('history').stdout}")
    expect(took <= 90, "that took too long")
    pools = guest.daemon.status()["pools"]
    expect_equal([(it["node"], len(it["pids"])) for it in pools], [(0, 4), (0, 4)], "the pools")
    guest.daemon.stop()
    for pid in (pid for load in guest.loads for pid in load.backends()):
        expect_equal(kernel.allowed_cpus(pid), {0, 1}, "a backend's CPUs after a stop")
    guest.finish_loads()


@scenario()
def indexes_move_before_their_tables(guest: Guest) -> None:
    """Under a small budget, the indexes are home long before the tables."""
    set_kernel_balancing(False)
    cluster = start_bare_server(prefix=("numactl", "--interleave=all"))
    cluster.load_together(_TENANTS)
    guest.load_each(cluster, _TENANTS)
    _attach(guest, placement={"move_budget": "1MB/s"})

    def indexes_are_home() -> Json:
        status = guest.daemon.status()
        shares = [it["remote_share"] for it in status["relations"] if "accounts_pkey" in it["name"]]
        expect(len(shares) == 2 and max(shares) <= 0.1, f"their remote shares are {shares}")
        return status

    status = wait_until("the indexes to arrive", indexes_are_home, timeout=120, interval=2)
    moved = status["moved_bytes"] / _MB
    print(f"remote share {status['remote_share']:.2f} after {moved:.0f} MB")
    # Half of two tenants of 45 MB is to move, beside the backends' own memory.
    expect(moved <= 35, "the tables have moved with them")
    guest.finish_loads()


@scenario()
def cached_files_follow_their_tenant(guest: Guest) -> None:
    """Where the buffers hold only part of the data, its pages in the page cache move too."""
    set_kernel_balancing(False)
    Path("/proc/sys/vm/drop_caches").write_text("1")
    cluster = start_bare_server(shared_buffers_mb=32, settings={"autovacuum": "off"})
    for tenant in _TENANTS:
        run("numactl", "--interleave=all", "cksum", _file_of(cluster, tenant, "pgbench_accounts"))
    guest.load_each(cluster, _TENANTS)
    _attach(guest)

    def beside_their_backends() -> None:
        for load in guest.loads:
            nodes = _file_nodes(_file_of(cluster, load.tenant, "pgbench_accounts"))
            expect(nodes[_node_of(load)] >= 0.95 * nodes.total(), f"{load.tenant} has {nodes}")

    eventually("the files to follow", beside_their_backends, timeout=150, interval=5, in_a_row=1)
    guest.finish_loads()


def _file_nodes(path: Path) -> Counter[int]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapped:
        offsets = range(0, len(mapped), 31 * mmap.PAGESIZE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(mapped))
        for offset in offsets:
            mapped[offset]
        return Counter(nodes_of(os.getpid(), [start + offset for offset in offsets]))


@scenario()
def the_wal_and_named_clients_join_their_backends(guest: Guest) -> None:
    """The WAL goes to the one tenant that writes. Only a client that the policy names is pinned."""
    set_kernel_balancing(False)
    cluster = start_bare_server()
    cluster.load_together(_TENANTS)
    writer, reader = guest.load(cluster, SHOP, write=True), guest.load(cluster, BILLING)
    _attach(guest)
    postmaster = cluster.postmaster_pid()
    helpers = run("pgrep", "--parent", postmaster, "-f", "walwriter|checkpointer").stdout.split()
    segment = Segment.of(postmaster)
    wal = next(region for region in server_regions(cluster) if region.name == "WAL")
    pages = range(*((at - segment.start) // mmap.PAGESIZE for at in (wal.start, wal.end)))

    def with_the_writer() -> None:
        for pid in helpers:
            expect_equal(kernel.allowed_cpus(int(pid)), _cpus_of(writer), "a helper's CPUs")
        nodes = Counter(segment.page_nodes(pages[1:]).values())
        expect(nodes[_node_of(writer)] >= 0.95 * nodes.total(), f"the WAL is on {nodes}")

    eventually("the WAL to follow", with_the_writer, timeout=150, interval=4, in_a_row=1)

    def clients_are_on(*wanted: set[int]) -> None:
        seen = tuple(kernel.allowed_cpus(load.pid) for load in (writer, reader))
        expect_equal(seen, wanted, "the clients' CPUs")

    anywhere = {0, 1}
    clients_are_on(anywhere, anywhere)
    elsewhere = anywhere - _cpus_of(reader)
    os.sched_setaffinity(reader.pid, elsewhere)
    guest.daemon.ctl("set", "pools.clients", "[pgbench]")
    eventually("the client to follow", lambda: clients_are_on(_cpus_of(writer), elsewhere))
    expect_equal(
        [it["pid"] for it in guest.daemon.status()["clusters"][0]["clients"]],
        [writer.pid],
        "status",
    )
    guest.daemon.stop()
    clients_are_on(anywhere, elsewhere)
    for pid in helpers:
        expect_equal(kernel.allowed_cpus(int(pid)), anywhere, "a helper's CPUs after a stop")
    guest.finish_loads()


@scenario(cpus=4)
def a_named_client_gets_an_offline_cpu_back(guest: Guest) -> None:
    """It was freed while the CPU was away, and before Linux 6.2 the kernel leaves it at that."""
    cluster = start_bare_server()
    cluster.load_together([SHOP])
    load = guest.load(cluster, SHOP, clients=2, options=["--rate=100"])
    rule = {"database": SHOP.database, "node": 0}
    _attach(guest, pools={"rules": [rule], "clients": ["pgbench"]})

    def runs_on(cpus: set[int]) -> None:
        expect_equal(os.sched_getaffinity(load.pid), cpus, "the client's online CPUs")

    eventually("the client to follow", lambda: runs_on({0, 1}))
    online = Path("/sys/devices/system/cpu/cpu3/online")
    online.write_text("0")
    guest.daemon.ctl("set", "pools.clients", "[]")
    eventually("the client to be freed", lambda: runs_on({0, 1, 2}))
    online.write_text("1")
    eventually("the client to have every CPU", lambda: runs_on({0, 1, 2, 3}))
    guest.finish_loads()
