"""Pools and the launched engine, checked against the CPUs that the kernel allows each process."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

from guest import kernel
from guest.check import eventually, expect, expect_equal, wait_until
from guest.daemon import ENGINE_UNIT, launch_policy
from guest.machine import Guest
from guest.postgres import BILLING, BIN_DIR, SHOP, Cluster
from guest.protocol import Json
from guest.scenario import scenario
from guest.shell import as_user

_HOME_NODES = {SHOP: 0, BILLING: 1}
# Far from filling a pool, which would be a reason to widen it.
_LIGHT = ["--rate=10"]


def _launch_with_rules(guest: Guest, **pools: object) -> Cluster:
    rules = [{"database": tenant.database, "node": node} for tenant, node in _HOME_NODES.items()]
    cluster = guest.daemon.launch(launch_policy(pools={"rules": rules, **pools}))
    for tenant in _HOME_NODES:
        guest.load(cluster, tenant, clients=2, options=_LIGHT).wait_connected()
    return cluster


def _pools(guest: Guest) -> dict[int, Json]:
    return {pool["node"]: pool for pool in guest.daemon.status()["pools"]}


def _wait_for_pools(guest: Guest, pool_cpus: Mapping[int, set[int]]) -> None:
    def held() -> None:
        pools = _pools(guest)
        expect_equal({node: set(pool["cpus"]) for node, pool in pools.items()}, pool_cpus, "pools")
        for load in guest.loads:
            load.expect_running()
            node = _HOME_NODES[load.tenant]
            for pid in load.backends():
                expect_equal(kernel.allowed_cpus(pid), pool_cpus[node], f"{load.tenant}'s CPUs")
                expect(pid in pools[node]["pids"], f"status omits {pid} from node {node}'s pool")

    eventually("backends to be held in their pools", held)


def _expect_helpers_on(cluster: Cluster, cpus: set[int]) -> None:
    helpers = cluster.sql(
        "SELECT backend_type, pid FROM pg_stat_activity"
        " WHERE backend_type IN ('walwriter', 'checkpointer')"
    )
    expect_equal(len(helpers), 2, "helper processes")
    for name, pid in [*helpers, ["postmaster", str(cluster.postmaster_pid())]]:
        expect_equal(kernel.allowed_cpus(int(pid)), cpus, f"the {name}'s CPUs")


@scenario(cpus=4)
def pools_follow_cpu_list(guest: Guest) -> None:
    """Each pool is a cpuset of its node's share of `pools.cpus`; helpers keep all of the list."""
    cluster = _launch_with_rules(guest, cpus="1-3")
    _wait_for_pools(guest, {0: {1}, 1: {2, 3}})
    _expect_helpers_on(cluster, {1, 2, 3})

    pinning = kernel.launched_pinning()
    expect_equal(guest.daemon.status()["placement"]["pinning"], pinning, "pinning")
    cgroups = {Path(f"/proc/{load.backends()[0]}/cgroup").read_text() for load in guest.loads}
    expect_equal(len(cgroups), 2 if pinning == "cpuset" else 1, "cgroups of the two tenants")
    expect(all(f"/{ENGINE_UNIT}" in path for path in cgroups), f"outside the unit: {cgroups}")
    guest.finish_loads()


@scenario(cpus=4)
def pools_leave_reserved_cores(guest: Guest) -> None:
    """`pools.reserve: 1` keeps the whole engine off one core of each node."""
    cluster = _launch_with_rules(guest, reserve=1)
    pools = wait_until("pools", lambda: _pools(guest))
    pool_cpus = {node: set(pool["cpus"]) for node, pool in pools.items()}
    for node, cpus in kernel.node_cpus().items():
        expect(len(pool_cpus[node]) == 1 and pool_cpus[node] < cpus, f"pools are {pool_cpus}")
    _wait_for_pools(guest, pool_cpus)
    _expect_helpers_on(cluster, pool_cpus[0] | pool_cpus[1])
    guest.finish_loads()


def _start_slow_parallel_scan(cluster: Cluster) -> subprocess.Popen[bytes]:
    settings = "-c max_parallel_workers_per_gather=1 -c min_parallel_table_scan_size=0"
    scan = "SELECT count(*) FROM pgbench_accounts WHERE pg_sleep(0.05 + abalance * 0)::text = ''"
    return subprocess.Popen(
        as_user(cluster.user, [str(BIN_DIR / "psql"), "-X", "-c", scan, SHOP.database]),
        env={**os.environ, **cluster.environment, "PGOPTIONS": settings},
        cwd="/",
    )


def _parallel_teams(cluster: Cluster) -> dict[int, list[int]]:
    """Each leader's workers."""
    teams: dict[int, list[int]] = {}
    workers = "SELECT leader_pid, pid FROM pg_stat_activity WHERE leader_pid IS NOT NULL"
    for leader, worker in cluster.sql(workers):
        teams.setdefault(int(leader), []).append(int(worker))
    return teams


@scenario(cpus=4)
def parallel_workers_join_their_leader(guest: Guest) -> None:
    """`assign: spread` deals two leaders to two nodes, and a worker that fits goes with each."""
    policy = launch_policy(pools={"assign": "spread"}, placement={"strategy": "interleave"})
    cluster = guest.daemon.launch(policy)
    scans = [_start_slow_parallel_scan(cluster) for _ in range(2)]

    def teams_together() -> None:
        teams = _parallel_teams(cluster)
        expect_equal([len(workers) for workers in teams.values()], [1, 1], "workers of each scan")
        leader_cpus = sorted((kernel.allowed_cpus(leader) for leader in teams), key=min)
        expect_equal(leader_cpus, list(kernel.node_cpus().values()), "the leaders' CPUs")
        for leader, workers in teams.items():
            for pid in workers:
                expect_equal(
                    kernel.allowed_cpus(pid), kernel.allowed_cpus(leader), "a worker's CPUs"
                )

    eventually("workers to join their leaders", teams_together)
    for scan in scans:
        scan.kill()
        scan.wait()


@scenario(groups=["ci"])
def engine_outlives_the_daemon(guest: Guest) -> None:
    """Stopping the daemon frees the backends' CPUs, and the next daemon adopts the engine."""
    cluster = _launch_with_rules(guest)
    node_cpus = kernel.node_cpus()
    _wait_for_pools(guest, node_cpus)
    postmaster = cluster.postmaster_pid()

    guest.daemon.stop()
    expect_equal(cluster.postmaster_pid(), postmaster, "the postmaster with no daemon")
    for load in guest.loads:
        for pid in load.backends():
            expect_equal(kernel.allowed_cpus(pid), node_cpus[0] | node_cpus[1], "a backend's CPUs")

    guest.daemon.launch()
    expect_equal(guest.daemon.status()["engine"]["pid"], postmaster, "the adopted postmaster")
    _wait_for_pools(guest, node_cpus)
    guest.finish_loads()

    guest.daemon.ctl("engine", "stop")
    wait_until("the adopted engine to stop", lambda: not Path(f"/proc/{postmaster}").exists())
    guest.daemon.ctl("engine", "start")
    expect(guest.daemon.wait_for_engine().postmaster_pid() != postmaster, "no new postmaster")
