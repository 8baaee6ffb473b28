"""Adaptive placement, scored by the oracle."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from statistics import fmean

from guest.bare_server import start_bare_server
from guest.check import eventually, expect, expect_equal
from guest.daemon import launch_policy
from guest.load import Load, scanning
from guest.machine import Guest
from guest.oracle import Oracle, Reading
from guest.pages import heap_nodes
from guest.postgres import BILLING, CRM, MAJOR, NORTH, SHOP, SOUTH, WIKI, Cluster, Tenant
from guest.protocol import Json
from guest.recording import recorded
from guest.scenario import scenario
from guest.scoring import (
    expect_even,
    expect_every_node_works,
    expect_status_agrees,
    observe,
    reach,
    reach_remote_share,
)

_INTERLEAVED_REMOTE = 0.5
# "Below interleave" has to be further below than the oracle's noise.
_NOISE = 0.03
_WIDENING_SECONDS = 15
# A small part of one emulated CPU, which on a fast host still gives enough samples for a share.
_LIGHT = ["--rate=120"]
# One pgbench thread could not keep both nodes' backends fed.
_SATURATING = ["--jobs=2"]


def _start_clients(
    guest: Guest, cluster: Cluster, tenants: Sequence[Tenant]
) -> tuple[Oracle, float]:
    """Four clients a tenant. Returns their oracle, and when they started."""
    oracle = Oracle(cluster, tenants)
    started = time.monotonic()
    guest.load_each(cluster, tenants, clients=4)
    return oracle, started


def _adapt_from_interleaving(
    guest: Guest,
    *,
    shared_buffers: str = "128MB",
    huge_pages: bool = False,
    write: bool = False,
    scan: bool = False,
) -> tuple[Cluster, Oracle, float]:
    """Loads two databases together and interleaved, then turns `adaptive` on.

    Also returns the remote share under interleaving.
    """
    policy = launch_policy(
        shared_buffers=shared_buffers, huge_pages=huge_pages, placement={"strategy": "interleave"}
    )
    cluster = guest.daemon.launch(policy)
    cluster.load_together([SHOP, BILLING])
    oracle = Oracle(cluster, [SHOP, BILLING], evicting=write, scanning=scan)
    options = scanning() if scan else []
    for load in [guest.load(cluster, one, write=write, options=options) for one in (SHOP, BILLING)]:
        load.wait_connected()
    expect_equal(oracle.segment.huge, huge_pages, "huge pages")

    def about_half(reading: Reading, status: Json) -> None:
        expect(abs(reading.remote - _INTERLEAVED_REMOTE) <= 0.1, f"it is {reading.remote:.2f}")
        expect_status_agrees(reading, status)

    reading, _ = reach(guest, oracle, "a remote share of about 0.50", about_half, within=90)
    guest.daemon.ctl("set", "placement.strategy", "adaptive")
    return cluster, oracle, reading.remote


def _expect_below_interleave(reading: Reading, interleaved: float) -> None:
    limit = min(interleaved, _INTERLEAVED_REMOTE) - _NOISE
    expect(reading.remote < limit, f"remote is {reading.remote:.2f}; interleaved {interleaved:.2f}")


@scenario(groups=["ci"])
def remote_share_falls(guest: Guest) -> None:
    """Two busy databases and no rules: from 0.50 remote to 0.10, and status tells the story."""
    _, oracle, _ = _adapt_from_interleaving(guest)
    status = reach_remote_share(guest, oracle, 0.10)
    expect(status["moved_bytes"] > 0, "status counts no moved bytes")
    hottest = {(relation["database"], relation["name"]) for relation in status["relations"]}
    for tenant in (SHOP, BILLING):
        expect((tenant.database, "public.pgbench_accounts") in hottest, f"hottest: {hottest}")
    guest.finish_loads()


@scenario(groups=["placement"])
def two_databases(guest: Guest) -> None:
    """2 nodes, 2 databases, small pages: remote <= 0.05."""
    with recorded(guest, "two-databases"):
        cluster = guest.daemon.launch(launch_policy())
        cluster.load_together([SHOP, BILLING])
        oracle, started = _start_clients(guest, cluster, [SHOP, BILLING])
        reach_remote_share(guest, oracle, 0.05, since=started)
    guest.finish_loads()


@scenario(groups=["placement"])
def alternating_buffers(guest: Guest) -> None:
    """Tenants loaded at once share small pages: the least is remote, and status is at its floor."""
    cluster = start_bare_server(settings={"autovacuum": "off"})
    cluster.load_alternately([SHOP, BILLING])
    guest.daemon.launch({"version": 1, "engine": {"mode": "attach"}})
    oracle, started = _start_clients(guest, cluster, [SHOP, BILLING])
    offset = cluster.sql("SELECT off % 4096 FROM pg_shmem_allocations WHERE name = 'Buffer Blocks'")
    # Each buffer loses the smaller of its two ends. From PostgreSQL 16 on it has none.
    least = min(int(offset[0][0]), 4096 - int(offset[0][0])) / 8192 if int(MAJOR) < 16 else 0

    def at_the_floor(reading: Reading, status: Json) -> None:
        floor = status["remote_share_floor"]
        print(f"the floor is {floor}, and on paper {least:.2f}")
        expect(reading.remote <= least + 0.03, f"the remote share is {reading.remote:.2f}")
        # Lookups favour an index's tuples over the start of a block, so status may read lower.
        expect(floor is not None and floor <= reading.remote + 0.05, f"the floor is {floor}")
        expect(status["remote_share"] <= floor + 0.05, "status stays above its floor")

    reach(guest, oracle, "the floor", at_the_floor, since=started)
    guest.finish_loads()


@scenario(nodes=4, groups=["placement"])
def four_databases_prewarmed(guest: Guest) -> None:
    """4 nodes, 4 databases, huge pages, `prewarm`: remote <= 0.05."""
    with recorded(guest, "four-databases"):
        tenants = [SHOP, BILLING, CRM, WIKI]
        engine = {"prewarm": [tenant.database for tenant in tenants]}
        policy = launch_policy(shared_buffers="256MB", huge_pages=True, engine=engine)
        oracle, started = _start_clients(guest, guest.daemon.launch(policy), tenants)
        expect(oracle.segment.huge, "the segment is not on huge pages")
        reach_remote_share(guest, oracle, 0.05, since=started)
    guest.finish_loads()


@scenario(groups=["placement"])
def mixed_huge_pages(guest: Guest) -> None:
    """Tenants share huge pages: below interleave, and within 0.05 of the reported floor."""
    _, oracle, interleaved = _adapt_from_interleaving(guest, huge_pages=True, scan=True)

    def at_the_floor(reading: Reading, status: Json) -> None:
        _expect_below_interleave(reading, interleaved)
        floor, reason = status["remote_share_floor"], status["remote_share_floor_reason"]
        expect(floor is not None and reason, f"the floor is {floor}, because: {reason}")
        expect(abs(floor - reading.remote) <= 0.05, f"floor {floor:.2f}, at {reading.remote:.2f}")
        expect_every_node_works(reading)
        expect_status_agrees(reading, status)

    reach(guest, oracle, "the floor", at_the_floor)
    guest.finish_loads()


@scenario(groups=["placement"])
def two_schemas(guest: Guest) -> None:
    """2 schemas in one database, with one role and one application name: remote <= 0.10."""
    with recorded(guest, "two-schemas"):
        cluster = guest.daemon.launch(launch_policy())
        cluster.load_together([NORTH, SOUTH])
        oracle, started = _start_clients(guest, cluster, [NORTH, SOUTH])
        reach_remote_share(guest, oracle, 0.10, since=started)
    guest.finish_loads()


@scenario(groups=["placement"])
def light_load_is_confined(guest: Guest) -> None:
    """One lightly loaded database is confined; once saturated, every node works within 15 s."""
    cluster = guest.daemon.launch(launch_policy())
    cluster.load_in_order([SHOP])
    oracle, started = Oracle(cluster, [SHOP]), time.monotonic()
    guest.load(cluster, SHOP, clients=2, options=_LIGHT).wait_connected()

    def confined(reading: Reading, status: Json) -> None:
        expect_equal(status["placement"]["shape"], "confined", "the shape")
        expect(reading.remote <= 0.05, f"the remote share is {reading.remote:.2f}")
        expect_status_agrees(reading, status)

    before, _ = reach(guest, oracle, "confinement", confined, since=started)

    def every_node_works() -> None:
        # New backends run anywhere for their first second, which is not yet widening.
        expect(guest.daemon.status()["placement"]["shape"] != "confined", "it is still confined")
        # Looking at the pages again would use up much of the deadline.
        ticks, use = oracle.watch_backends(seconds=1.5)
        expect_every_node_works(replace(before, ticks=ticks, node_busy=use.node_busy))

    saturated = time.monotonic()
    guest.load(cluster, SHOP, clients=8, options=_SATURATING).wait_connected()
    eventually("work on every node", every_node_works, interval=0.5, in_a_row=1)
    took = time.monotonic() - saturated
    print(f"every node works after {took:.0f} s")
    expect(took <= _WIDENING_SECONDS, f"widening took {took:.1f} s")
    every_node_works()
    guest.finish_loads()


@scenario(groups=["placement"])
def saturated_database_is_left_alone(guest: Guest) -> None:
    """One saturated database: memory even within 10%, then under 1% moves in 2 minutes."""
    cluster = guest.daemon.launch(launch_policy(shared_buffers="64MB"))
    cluster.load_in_order([SHOP])
    oracle, started = Oracle(cluster, [SHOP]), time.monotonic()
    guest.load(cluster, SHOP, clients=8, options=_SATURATING).wait_connected()

    def spread(reading: Reading, status: Json) -> None:
        expect_even(oracle.segment.shares(), 0.10, "the segment")
        expect(status["placement"]["settled"], "the daemon has not settled")
        expect_every_node_works(reading)
        expect_status_agrees(reading, status)

    reach(guest, oracle, "even memory", spread, since=started)

    # Summed over many looks, so that a page which leaves and comes back counts too.
    moves, before = 0, oracle.segment.resident_page_nodes()
    end = time.monotonic() + 120
    while time.monotonic() < end:
        observe(guest, oracle, seconds=8)
        now = oracle.segment.resident_page_nodes()
        moves += sum(before.get(page, node) != node for page, node in now.items())
        before |= now
    moved_share = moves * oracle.segment.page_bytes / oracle.segment.size
    print(f"{moved_share:.2%} of the segment moved")
    expect(moved_share < 0.01, "the daemon keeps moving pages")
    expect_even(oracle.segment.shares(), 0.10, "the segment")
    guest.finish_loads()


def _saturated_rate(guest: Guest, cluster: Cluster, oracle: Oracle) -> float:
    """Transactions a second that this guest manages, which varies with the host."""
    load = guest.load(cluster, SHOP, clients=8, options=_SATURATING)
    load.wait_connected()
    started = time.monotonic()
    reach(guest, oracle, "saturation", lambda reading, _: expect_every_node_works(reading))
    guest.loads.remove(load)
    return load.finish() / (time.monotonic() - started)


@scenario(groups=["placement"])
def dominant_tenant_gets_the_cpus(guest: Guest) -> None:
    """One tenant has 85% of the load: no node idles while workers wait."""
    cluster = guest.daemon.launch(launch_policy())
    cluster.load_together([SHOP, BILLING])
    oracle = Oracle(cluster, [SHOP, BILLING])
    minor_rate = 0.15 * _saturated_rate(guest, cluster, oracle)
    guest.load(cluster, SHOP, clients=8, options=_SATURATING).wait_connected()
    guest.load(cluster, BILLING, clients=2, options=[f"--rate={minor_rate:.1f}"]).wait_connected()

    def wastes_cpu(reading: Reading) -> bool:
        # With shop held on one node, pgbench keeps the other 80 to 90% busy.
        return reading.waiting > 0.5 and min(reading.node_busy.values()) < 0.92

    # Doing nothing passes at first, so watch for long enough that the daemon acts on two tenants.
    readings: list[Reading] = []
    last_sound = started = time.monotonic()
    while time.monotonic() - started < 90:
        readings.append(observe(guest, oracle, seconds=3)[0])
        if not wastes_cpu(readings[-1]):
            last_sound = time.monotonic()
        expect(
            time.monotonic() - last_sound <= _WIDENING_SECONDS, "a node idles while workers wait"
        )
    wasteful = sum(map(wastes_cpu, readings))
    expect(wasteful <= len(readings) / 5, f"a node idled in {wasteful} of {len(readings)} readings")
    dominance = fmean(reading.tenant_load(SHOP) for reading in readings)
    expect(abs(dominance - 0.85) <= 0.1, f"the scenario gave shop {dominance:.0%} of the load")

    def sound(reading: Reading, status: Json) -> None:
        expect(not wastes_cpu(reading), "a node idles while workers wait")
        expect_status_agrees(reading, status)

    reach(guest, oracle, "full use of the CPUs", sound, since=started)
    guest.finish_loads()


def _reach_node(guest: Guest, oracle: Oracle, load: Load, node: int) -> Json:
    tenant = load.tenant

    def at_home(reading: Reading, status: Json) -> None:
        expect_equal(set(+reading.ticks[tenant]), {node}, "the nodes that its backends run on")
        buffers = reading.page_share(tenant, node)
        expect(buffers >= 0.95, f"{buffers:.0%} of its buffers are there")
        heaps: Counter[int] = sum(map(heap_nodes, load.backends()), Counter())
        expect(heaps[node] >= 0.9 * heaps.total() > 0, f"its heap pages by node: {dict(heaps)}")
        expect_status_agrees(reading, status)

    return reach(guest, oracle, f"{tenant} on node {node}", at_home)[1]


@scenario(groups=["placement"], timeout=900)
def rule_moves_a_tenant(guest: Guest) -> None:
    """With 200 idle connections open, buffers and heaps follow a rule, in capped batches."""

    def shop_on(node: int) -> Json:
        return launch_policy(pools={"rules": [{"database": SHOP.database, "node": node}]})

    cluster = guest.daemon.launch(shop_on(0))
    cluster.load_in_order([SHOP])
    oracle = Oracle(cluster, [SHOP])
    load = guest.load(cluster, SHOP, clients=4, options=_LIGHT)
    load.wait_connected()
    batches_before = _reach_node(guest, oracle, load, 0)["placement"]["batches"]["count"]

    with ExitStack() as connections:
        idle = [connections.enter_context(cluster.connect(BILLING.database)) for _ in range(200)]
        guest.daemon.reload(shop_on(1))
        batches = _reach_node(guest, oracle, load, 1)["placement"]["batches"]
        expect(all(session.value("SELECT 1") == "1" for session in idle), "a connection was lost")
    print(f"batches: {batches}")
    expect(batches["count"] > batches_before, "status counts no batch for the move")
    expect(batches["most_pages_past_cap"] <= 1, "a batch ran more than one page past its cap")
    guest.finish_loads()


def _expect_books_balance(cluster: Cluster, tenant: Tenant, transactions: int) -> None:
    ((history_rows, *sums),) = cluster.sql(
        "SELECT count(*), sum(delta), (SELECT sum(abalance) FROM pgbench_accounts),"
        " (SELECT sum(tbalance) FROM pgbench_tellers), (SELECT sum(bbalance) FROM pgbench_branches)"
        " FROM pgbench_history",
        database=tenant.database,
    )
    expect_equal(int(history_rows), transactions, f"{tenant}'s history rows")
    expect(len(set(sums)) == 1, f"{tenant}'s history, accounts, tellers and branches sum to {sums}")
    cluster.program("pg_amcheck", "--install-missing", "--heapallindexed", tenant.database)


@scenario(groups=["placement"], own_boot=True, timeout=900)
def writes_with_eviction(guest: Guest) -> None:
    """Read-write load on twice the buffers' size: below interleave, and the data is intact."""
    cluster, oracle, interleaved = _adapt_from_interleaving(
        guest, shared_buffers="45MB", write=True
    )

    def below_interleave(reading: Reading, status: Json) -> None:
        _expect_below_interleave(reading, interleaved)
        expect(status["moved_bytes"] > 0, "nothing has been moved under the writes")
        expect_status_agrees(reading, status)

    reach(guest, oracle, "less than interleaving's remote share", below_interleave)
    for tenant, transactions in [(load.tenant, load.finish()) for load in guest.loads]:
        _expect_books_balance(cluster, tenant, transactions)
