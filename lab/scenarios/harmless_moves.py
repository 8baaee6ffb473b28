"""Nothing moves, and nothing is pinned or interrupted, without an expected gain."""

import os
import subprocess
from pathlib import Path

from guest import kernel
from guest.bare_server import set_kernel_balancing, start_bare_server
from guest.check import eventually, expect, expect_equal, wait_until
from guest.machine import Guest
from guest.oracle import Oracle
from guest.postgres import BILLING, BIN_DIR, SHOP, Cluster, start_debian_cluster
from guest.scenario import scenario
from guest.scoring import expect_even, reach_remote_share
from guest.segment import Segment
from guest.shell import as_user, run
from scenarios.harmless_common import (
    ALL_CPUS,
    SATURATING,
    expect_family_on,
    harmless,
    throughout,
    wait_for_limitation,
)
from scenarios.service_common import INTERLEAVE, RULES, attach, attach_policy

_MEGABYTE = 1 << 20
_SHMEM_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")


def _migrated_bytes() -> int:
    """By the kernel's count, whoever asked."""
    return kernel.vmstat()["pgmigrate_success"] * os.sysconf("SC_PAGE_SIZE")


def _spread_by_first_touch(cluster: Cluster) -> None:
    """Each node reads in its turns of every table, as backends all over the machine would."""
    with cluster.connect(SHOP.database) as session:
        session.rows(
            "CREATE FUNCTION pg_temp.prewarm(regclass, text, text, int8, int8) RETURNS int8"
            " AS '$libdir/pg_prewarm', 'pg_prewarm' LANGUAGE c"
        )
        for table in ("pgbench_accounts_pkey", "pgbench_accounts"):
            blocks = int(session.value(f"SELECT pg_relation_size('{table}') / 8192"))
            for turn, first in enumerate(range(0, blocks, 300)):
                os.sched_setaffinity(session.pid, kernel.node_cpus()[turn % 2])
                load = "SELECT pg_temp.prewarm($1, 'buffer', 'main', $2, $3)"
                session.rows(load, table, first, min(first + 300, blocks) - 1)


@harmless()
def spread_database_is_not_touched(guest: Guest) -> None:
    """One saturated database that is spread already: at most 1 MB moves in 90 s, none is pinned."""
    set_kernel_balancing(False)
    cluster = start_bare_server()
    _spread_by_first_touch(cluster)
    guest.load(cluster, SHOP, clients=12, options=SATURATING).wait_connected()
    postmaster, before = cluster.postmaster_pid(), _migrated_bytes()
    guest.daemon.launch(attach_policy())
    throughout(90, lambda: expect_family_on(postmaster, ALL_CPUS))
    status, moved = guest.daemon.status(), _migrated_bytes() - before
    print(f"{moved} bytes moved; {status['placement']['reason']}")
    expect(status["remote_share"] is not None, "the daemon measured nothing")
    expect(max(moved, status["moved_bytes"]) <= _MEGABYTE, f"{moved} bytes moved")
    guest.finish_loads()


@harmless()
def restart_keeps_a_good_partition(guest: Guest) -> None:
    """A new daemon finds the tenants where the last one left them: under 1% of the pages move."""
    cluster = start_debian_cluster()
    cluster.load_together([SHOP, BILLING])
    oracle = Oracle(cluster, [SHOP, BILLING])
    guest.load_each(cluster, [SHOP, BILLING], clients=6)
    guest.daemon.launch(attach_policy())
    reach_remote_share(guest, oracle, 0.05)
    wait_until("rest", lambda: guest.daemon.status()["placement"]["settled"], in_a_row=10)

    guest.daemon.stop()
    before = oracle.segment.resident_page_nodes()
    guest.daemon.launch()
    changed: set[int] = set()

    def count_moves() -> None:
        now = oracle.segment.resident_page_nodes()
        changed.update(page for page, node in now.items() if before.get(page, node) != node)

    throughout(60, count_moves)
    reach_remote_share(guest, oracle, 0.05)
    count_moves()
    share = len(changed) * oracle.segment.page_bytes / oracle.segment.size
    print(f"{share:.2%} of the segment moved; {guest.daemon.status()['moved_bytes']} bytes in all")
    expect(share < 0.01, "the new daemon moved pages that were in place")
    guest.finish_loads()


@harmless()
def parallel_query_is_not_held_back(guest: Guest) -> None:
    """The workers of a pinned leader, too many for its pool, have every CPU all along."""
    cluster = attach(guest, pools=RULES)
    settings = "-c max_parallel_workers_per_gather=3 -c min_parallel_table_scan_size=0"
    scan = "SELECT count(*) FROM pgbench_accounts WHERE md5(repeat(filler, 20000 + abalance)) = ''"
    psql = [str(BIN_DIR / "psql"), "-X", "-c", "SELECT pg_sleep(8)", "-c", scan, SHOP.database]
    client = subprocess.Popen(
        as_user(cluster.user, psql),
        env={**os.environ, "PGOPTIONS": settings},
        stdout=subprocess.DEVNULL,
        cwd="/",
    )

    def workers() -> list[int]:
        return [int(pid) for pid in run("pgrep", "-f", "parallel worker").stdout.split()]

    def all_free() -> None:
        seen = [kernel.allowed_cpus(pid) for pid in workers()]
        expect_equal(seen, [ALL_CPUS] * 3, "the workers' CPUs")

    def leader_pinned() -> bool:
        pids = run("pgrep", "-f", f"^postgres: .* {SHOP.database} ").stdout.split()
        return any(kernel.allowed_cpus(int(pid)) == {0, 1} for pid in pids)

    wait_until("the leader's pin", leader_pinned)
    wait_until("the workers", lambda: len(workers()) == 3, interval=0.1)
    throughout(15, all_free)
    client.kill()
    client.wait()


@harmless(own_boot=True)
def transparent_huge_pages_move_whole(guest: Guest) -> None:
    """Shared memory on transparent huge pages is spread in 2 MB pages, counted so, and rests."""
    _SHMEM_HUGE_PAGES.write_text("always")
    set_kernel_balancing(False)
    cluster = start_bare_server()
    cluster.load_together([SHOP, BILLING])
    segment = Segment.of(cluster.postmaster_pid())
    guest.daemon.launch(attach_policy(placement={**INTERLEAVE, "nodes": "0"}))
    wait_until("the segment on node 0", lambda: segment.shares()[0] == 1, timeout=120)
    wait_until("status to catch up", lambda: guest.daemon.status()["placement"]["settled"])
    before, claimed_before = _migrated_bytes(), guest.daemon.status()["moved_bytes"]
    guest.daemon.ctl("set", "placement.nodes", "all")

    def spread() -> None:
        expect_even(segment.shares(), 0.15, "the segment")
        expect(guest.daemon.status()["placement"]["settled"], "it has not settled")

    eventually("an even segment", spread, timeout=120)
    status, moved = guest.daemon.status(), _migrated_bytes() - before
    claimed = status["moved_bytes"] - claimed_before
    print(f"the kernel moved {moved} bytes, and status says {claimed}")
    expect_equal(status["segment"]["page_size_bytes"], 2 * _MEGABYTE, "the page size")
    expect(abs(claimed - moved) <= 0.1 * moved, "status counts other bytes than the kernel")
    expect(moved <= 0.6 * segment.size, "pages went to and fro")


@scenario(cpus=4, node_memory_mb=6144, groups=["harmless"], own_boot=True)
def gigabyte_page_with_none_spare_is_explained(guest: Guest) -> None:
    """A 1 GB page cannot move to a node without a spare one: status says so, until there is."""

    def reserve(node: int) -> None:
        pool = kernel.NODES_DIR / f"node{node}/hugepages/hugepages-1048576kB/nr_hugepages"
        pool.write_text("1")
        expect_equal(pool.read_text().strip(), "1", f"node {node}'s pool")

    reserve(0)
    start_bare_server(settings={"huge_pages": "on", "huge_page_size": "1GB"})
    guest.daemon.launch(attach_policy(placement={**INTERLEAVE, "nodes": "1"}))
    wait_for_limitation(guest, "1 GB cannot move to node 1, which has no spare huge page")
    expect_equal(guest.daemon.status()["moved_bytes"], 0, "moved bytes")
    reserve(1)
    wait_until("the move", lambda: guest.daemon.status()["moved_bytes"] == 1 << 30, timeout=180)


def _sampled_cpus(guest: Guest) -> int:
    """The daemon has one perf event for each."""
    descriptors = Path(f"/proc/{guest.daemon.pid()}/fd").iterdir()
    return sum("perf_event" in str(path.resolve()) for path in descriptors)


@harmless()
def only_a_working_server_is_sampled(guest: Guest) -> None:
    """An idle server on a busy host is not sampled, nor are CPUs that a busy one may not use."""
    cluster = start_bare_server(prefix=["taskset", "--cpu-list", "0-2"])
    guest.daemon.launch(attach_policy(placement={"strategy": "off"}))

    def expect_pace(*paces: str) -> None:
        pace = guest.daemon.status()["placement"]["sampling"]
        expect(pace in paces, f"sampling is {pace}")

    with subprocess.Popen(["taskset", "--cpu-list", "3", "sha1sum", "/dev/zero"]) as neighbour:
        try:
            eventually("no sampling", lambda: expect_pace("off"))
            throughout(35, lambda: expect_pace("off"))
        finally:
            neighbour.kill()
    guest.load(cluster, SHOP, clients=2).wait_connected()
    eventually("sampling", lambda: expect_pace("full", "resting"))
    expect_equal(_sampled_cpus(guest), 3, "CPUs that are sampled")

    def measured() -> None:
        status = guest.daemon.status()
        expect_equal(sum(len(pool["pids"]) for pool in status["pools"]), 2, "backends")
        expect(status["remote_share_floor"] is not None, status["remote_share_floor_reason"])

    eventually("the same measurements as when steering", measured)
    guest.finish_loads()
