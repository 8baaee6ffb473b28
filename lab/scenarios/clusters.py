"""Several clusters on one host, containers among them, scored by the oracle."""

import os
import signal
import time
from collections import Counter
from collections.abc import Mapping
from statistics import fmean

from guest import cpu, kernel
from guest.check import eventually, expect, expect_equal, wait_until
from guest.daemon import STATE_DIR
from guest.load import Load
from guest.machine import Guest
from guest.oracle import Oracle, Reading
from guest.postgres import MAJOR, SHOP, Cluster, start_debian_cluster
from guest.protocol import Json
from guest.recording import recorded
from guest.scenario import scenario
from guest.scoring import DEADLINE_SECONDS, STATUS_TOLERANCE
from guest.segment import Segment
from guest.servers import PORTS, container, start_unit, wait_ready
from guest.shell import run
from scenarios.harmless_common import expect_family_on
from scenarios.service_common import expect_says

_DEBIAN = f"postgresql@{MAJOR}-main"
_FOLLOWED_SECONDS = 30


def _all_clusters(**sections: Json) -> Json:
    return {"version": 1, "extends": "postgres-oltp", "clusters": "all", **sections}


def _by_name(guest: Guest) -> dict[str, Json]:
    return {cluster["name"]: cluster for cluster in guest.daemon.status()["clusters"]}


def _wait_for_states(guest: Guest, states: Mapping[str, str]) -> None:
    def seen() -> None:
        found = {name: one["engine"]["state"] for name, one in _by_name(guest).items()}
        expect_equal(found, states, "the clusters")

    eventually("the clusters to be followed", seen, timeout=_FOLLOWED_SECONDS)


def _wait_pinned(load: Load, node: int) -> None:
    def pinned() -> bool:
        cpus = [kernel.allowed_cpus(pid) for pid in load.backends()]
        return cpus == [kernel.node_cpus()[node]] * load.clients

    wait_until(f"backends on node {node}", pinned, timeout=_FOLLOWED_SECONDS)


def _load(guest: Guest, clusters: Mapping[str, Cluster], clients: int = 4) -> dict[str, Oracle]:
    oracles = {name: Oracle(cluster, [SHOP]) for name, cluster in clusters.items()}
    for cluster in clusters.values():
        cluster.load_in_order([SHOP])
    for load in [guest.load(cluster, SHOP, clients=clients) for cluster in clusters.values()]:
        load.wait_connected()
    return oracles


def _read(oracles: Mapping[str, Oracle], seconds: float = 4) -> dict[str, Reading]:
    """All over the same seconds."""
    backends = {name: oracle.backends()[SHOP] for name, oracle in oracles.items()}
    use = cpu.watch([pid for pids in backends.values() for pid in pids], seconds)
    readings = {}
    for name, oracle in oracles.items():
        ticks: Counter[int] = sum((use.ticks[pid] for pid in backends[name]), Counter())
        expect(ticks, f"{name}'s backends used no CPU")
        readings[name] = Reading(oracle.buffer_nodes(), {SHOP: ticks}, use.node_busy, use.waiting)
        print(f"{name}: {readings[name]}")
    return readings


def _reach_own_nodes(guest: Guest, oracles: Mapping[str, Oracle], since: float) -> None:
    """Each is local, on a node that no other has, and status agrees."""

    def apart() -> None:
        readings, status = _read(oracles), _by_name(guest)
        for name, reading in readings.items():
            claimed = status[name]["remote_share"]
            expect(reading.remote <= 0.05, f"{name} is {reading.remote:.2f} remote")
            expect(claimed is not None, f"{name}: {status[name]['remote_share_reason']}")
            expect(abs(claimed - reading.remote) <= STATUS_TOLERANCE, f"{name} claims {claimed}")
        nodes = [reading.ticks[SHOP].most_common(1)[0][0] for reading in readings.values()]
        expect_equal(len(set(nodes)), len(oracles), "the nodes in use")

    eventually("a node for each", apart, timeout=since + DEADLINE_SECONDS - time.monotonic())
    print(f"reached remote <= 0.05 in {time.monotonic() - since:.0f} s")
    print(guest.daemon.ctl("status").stdout)


def _expect_known_by_names(guest: Guest, name: str) -> None:
    """That takes SQL access as the container's user, and its pids."""
    status = _by_name(guest)[name]
    expect_equal([tenant["name"] for tenant in status["tenants"]], ["shop"], "its tenants")
    hottest = [relation["name"] for relation in status["relations"]]
    expect("public.pgbench_accounts" in hottest, f"its relations are {hottest}")
    expect_equal(status["limitations"], [], "its limitations")


@scenario()
def two_clusters_take_a_node_each(guest: Guest) -> None:
    """Debian's cluster and one in podman, found by `clusters: all`: remote <= 0.05 for both."""
    debian = start_debian_cluster({"shared_buffers": "64MB"})
    with container("shop-db") as contained:
        clusters = {_DEBIAN: debian, "shop-db": contained}
        oracles = _load(guest, clusters)
        with recorded(guest, "two-clusters"):
            started = time.monotonic()
            guest.daemon.reload(_all_clusters())
            _wait_for_states(guest, dict.fromkeys(clusters, "running"))
            _reach_own_nodes(guest, oracles, started)
        _expect_known_by_names(guest, "shop-db")
        guest.daemon.stop()
        for cluster in clusters.values():
            expect_family_on(cluster.postmaster_pid(), {0, 1})
        guest.finish_loads()


@scenario(nodes=4, timeout=900)
def four_clusters_on_huge_pages(guest: Guest) -> None:
    """The pool is sized for all four, one in podman; restarted onto it, each is local."""
    with container("shop-db") as contained:
        clusters = {**{name: start_unit(name) for name in PORTS}, "shop-db": contained}
        guest.daemon.start(_all_clusters(host={"hugepages": "auto"}))
        _wait_for_states(guest, dict.fromkeys(clusters, "running"))
        run("systemctl", "restart", *PORTS)
        contained.podman("restart", contained.name)
        needed = 0
        for name, cluster in clusters.items():
            expect(Segment.of(wait_ready(cluster).postmaster_pid()).huge, f"{name} has small pages")
            needed += int(cluster.sql("SHOW shared_memory_size_in_huge_pages")[0][0])

        def pool_fits() -> None:
            pool = sum(int(kernel.huge_page_file(node).read_text()) for node in range(4))
            expect(needed <= pool <= needed * 1.1, f"{pool} huge pages, where {needed} are needed")

        eventually("the pool to fit", pool_fits, timeout=_FOLLOWED_SECONDS)

        started = time.monotonic()
        _reach_own_nodes(guest, _load(guest, clusters), started)
        guest.finish_loads()


@scenario()
def rootless_container_is_steered(guest: Guest) -> None:
    """Under a user namespace it is found, named, asked in SQL and given a node."""
    with container("shop_rootless", rootless=True) as contained:
        clusters = {"alpha": start_unit("alpha"), contained.name: contained}
        oracles, started = _load(guest, clusters), time.monotonic()
        guest.daemon.start(_all_clusters())
        _wait_for_states(guest, dict.fromkeys(clusters, "running"))
        # The other cluster gives up a node only to a server that root has vouched for.
        volume = _by_name(guest)[contained.name]["engine"]["data_dir"]
        guest.daemon.ctl("set", "--cluster", contained.name, "engine.data_dir", volume)
        _reach_own_nodes(guest, oracles, started)
        _expect_known_by_names(guest, contained.name)
        guest.finish_loads()


@scenario()
def dominant_cluster_gets_the_cpus(guest: Guest) -> None:
    """3 clusters on 2 nodes, one with 70% of the load: no node idles while workers wait."""
    clusters = {name: start_unit(name) for name in PORTS}
    oracles = {name: Oracle(cluster, [SHOP]) for name, cluster in clusters.items()}
    for cluster in clusters.values():
        cluster.load_in_order([SHOP])
    started = time.monotonic()
    trial = guest.load(clusters["alpha"], SHOP, clients=8, options=["--jobs=2"])
    trial.wait_connected()
    _read({"alpha": oracles["alpha"]}, seconds=10)
    minor_rate = 0.11 * guest.loads.pop().finish() / (time.monotonic() - started)

    for cluster in clusters.values():
        guest.load(cluster, SHOP, clients=2, options=[f"--rate={minor_rate:.1f}"])
    guest.daemon.start(_all_clusters())

    def all_confined() -> None:
        shapes = [one["placement"]["shape"] for one in _by_name(guest).values()]
        expect_equal(shapes, ["confined"] * 3, "the shapes")

    eventually("each to have one node", all_confined, timeout=DEADLINE_SECONDS)
    # Enough to want over 70% even if the others fall behind their rate, and so want a CPU a client.
    guest.load(clusters["alpha"], SHOP, clients=12, options=["--jobs=2"]).wait_connected()

    shares, wasteful = [], []
    last_sound = started = time.monotonic()
    while time.monotonic() - started < 90:
        readings = _read(oracles, seconds=3)
        ticks = {name: reading.ticks[SHOP].total() for name, reading in readings.items()}
        shares.append(ticks["alpha"] / sum(ticks.values()))
        host = readings["alpha"]
        wasteful.append(host.waiting > 0.5 and min(host.node_busy.values()) < 0.92)
        last_sound = last_sound if wasteful[-1] else time.monotonic()
        expect(time.monotonic() - last_sound <= 15, "a node idles while workers wait")
    print(f"alpha had {fmean(shares):.0%} of the load\n{guest.daemon.ctl('history').stdout}")
    expect(abs(fmean(shares) - 0.7) <= 0.1, "the scenario gave alpha another share of the load")
    expect(fmean(wasteful) <= 0.2, f"a node idled in {sum(wasteful)} of {len(wasteful)} readings")
    guest.finish_loads()


@scenario()
def clusters_come_and_go(guest: Guest) -> None:
    """A start, a stop, a restart and a freeze are each followed in 30 s, and harm no other."""
    clusters = {name: start_unit(name) for name in ("alpha", "beta")}
    guest.load(clusters["alpha"], SHOP, clients=2, options=["--rate=40"]).wait_connected()
    guest.daemon.start(_all_clusters())
    states = dict.fromkeys(clusters, "running")
    _wait_for_states(guest, states)

    start_unit("gamma")
    _wait_for_states(guest, states | {"gamma": "running"})
    run("systemctl", "stop", "gamma")
    _wait_for_states(guest, states | {"gamma": "stopped"})

    run("systemctl", "restart", "beta")
    postmaster = wait_ready(clusters["beta"]).postmaster_pid()

    def has_new_segment() -> bool:
        beta = _by_name(guest)["beta"]
        return bool(beta["engine"]["pid"] == postmaster and beta["segment"])

    wait_until("the restart to be followed", has_new_segment, timeout=_FOLLOWED_SECONDS)

    run("systemctl", "freeze", "beta")
    try:
        for node in (0, 1):
            guest.daemon.ctl("pin", "--cluster=alpha", "--database=shop", "--node", node)
            _wait_pinned(guest.loads[0], node)
    finally:
        run("systemctl", "thaw", "beta")
    os.kill(postmaster, signal.SIGKILL)
    wait_until("the crash", lambda: _by_name(guest)["beta"]["engine"]["state"] == "stopped")
    guest.finish_loads()


@scenario()
def two_launched_clusters_have_their_own_pools(guest: Guest) -> None:
    """Each has its unit, its cpusets and its poolers, and a new daemon adopts them all."""

    def section(name: str, node: int) -> Json:
        engine = {"data_dir": f"/srv/lab/{name}", "port": PORTS[name]}
        rules = [{"database": "shop", "node": node}]
        return {"engine": engine, "pools": {"rules": rules, "pooler": {"port": 6432 + 10 * node}}}

    sections = {"first one": section("alpha", 1), "../second": section("beta", 0)}
    guest.daemon.start({"version": 1, "engine": {"mode": "launch"}, "clusters": sections})
    _wait_for_states(guest, dict.fromkeys(sections, "running"))
    for name, node in (("alpha", 1), ("beta", 0)):
        load = guest.load(Cluster(port=PORTS[name]), SHOP, clients=1, options=["--rate=5"])
        _wait_pinned(load, node)

    def processes() -> list[int]:
        clusters = _by_name(guest).values()
        pinnings = [one["placement"]["pinning"] for one in clusters]
        expect_equal(pinnings, [kernel.launched_pinning()] * 2, "pinning")
        parts = [part for one in clusters for part in [one["engine"], *one["poolers"]]]
        pids = [part["pid"] for part in parts]
        expect(len(pids) == 6 and all(pids), f"the engines and poolers are {pids}")
        return pids

    before = wait_until("the poolers", processes)
    guest.daemon.stop()
    guest.daemon.start()
    expect_equal(wait_until("the adoption", processes), before, "the processes")
    expect_says(guest.daemon.ctl("engine", "stop", check=False).stderr, "first one, ../second")
    kept = sorted(path.name for path in (STATE_DIR / "clusters").iterdir())
    expect_equal(kept, ["+2e+2e+2fsecond", "first+20one"], "the state directories")
    guest.finish_loads()
