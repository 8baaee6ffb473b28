"""The operator wins: limits that someone else set bound what the daemon does, and outlast it."""

import os
import signal
import subprocess
from pathlib import Path

from guest import kernel
from guest.bare_server import start_bare_server
from guest.check import eventually, expect, expect_equal, wait_until
from guest.daemon import ENGINE_UNIT, UNIT, launch_policy, write_policy
from guest.machine import Guest
from guest.oracle import Oracle
from guest.postgres import (
    BILLING,
    BIN_DIR,
    DEBIAN_UNIT,
    LAUNCH_DATA_DIR,
    SHOP,
    Cluster,
)
from guest.segment import Segment
from guest.shell import as_user, run
from scenarios.harmless_common import (
    ALL_CPUS,
    expect_family_on,
    harmless,
    limit_unit,
    limited_server,
    throughout,
    wait_for_limitation,
)
from scenarios.service_common import (
    INTERLEAVE,
    RULES,
    attach,
    attach_policy,
    expect_free,
    load_lightly,
    segment_policy,
    wait_interleaved,
    wait_pinned,
)


def _expect_segment_stays_on(guest: Guest, cluster: Cluster, node: int) -> None:
    """Under each strategy in turn, `interleave` too."""
    segment = Segment.of(cluster.postmaster_pid())
    for strategy in ("adaptive", "interleave"):
        guest.daemon.ctl("set", "placement.strategy", strategy)
        throughout(20, lambda: expect(segment.shares()[node] >= 0.99, "pages have left the node"))


@harmless()
def server_bound_by_numactl_stays_local(guest: Guest) -> None:
    """Under `numactl --cpunodebind=0`, its pages and its processes stay on node 0."""
    cluster = start_bare_server(prefix=["numactl", "--cpunodebind=0"])
    cluster.load_together([SHOP, BILLING])
    guest.load_each(cluster, [SHOP, BILLING], clients=2)
    guest.daemon.launch(attach_policy())
    wait_for_limitation(guest, "limits the server to CPUs 0-1")
    _expect_segment_stays_on(guest, cluster, 0)
    expect(Oracle(cluster, [SHOP, BILLING]).read().remote <= 0.01, "accesses are remote")
    guest.daemon.stop()
    expect_family_on(cluster.postmaster_pid(), {0, 1})
    guest.finish_loads()


@harmless()
def only_the_daemons_own_work_keeps_to_one_node(guest: Guest) -> None:
    """The server that it launches, and a memory guard that may act, have every CPU."""
    cluster = guest.daemon.launch(launch_policy(memory={"guard": "on"}))

    def masks(name: str) -> list[set[int]]:
        threads = Path(f"/proc/{guest.daemon.pid()}/task").iterdir()
        named = [it for it in threads if (it / "comm").read_text().strip() == name]
        return sorted((kernel.allowed_cpus(int(it.name)) for it in named), key=len)

    def are_as_documented() -> None:
        for name in ("placement", "watch", "activity", "history", "packets"):
            expect_equal(masks(name), [{0, 1}], f"the CPUs of the thread {name}")
        expect_equal(masks("memory_guard"), [{0, 1}, ALL_CPUS], "the guard's threads' CPUs")
        expect_equal(kernel.allowed_cpus(cluster.postmaster_pid()), ALL_CPUS, "the server's CPUs")

    eventually("the threads to have their CPUs", are_as_documented)


@harmless()
def huge_pages_go_to_a_bound_servers_node(guest: Guest) -> None:
    """`hugepages: auto` for a server under `numactl --cpunodebind=1` leaves node 0 without any."""
    start_bare_server(prefix=["numactl", "--cpunodebind=1"], settings={"huge_pages": "try"})
    guest.daemon.launch(attach_policy(host={"hugepages": "auto"}))

    def pool_of(node: int) -> int:
        return int(kernel.huge_page_file(node).read_text())

    wait_until("the pool", lambda: pool_of(1) > 0)
    expect_equal(pool_of(0), 0, "huge pages on node 0")


@harmless()
def bind_policy_is_kept_to(guest: Guest) -> None:
    """Under `numactl --membind=1`, the segment stays on node 1 and keeps that policy."""
    cluster = start_bare_server(prefix=["numactl", "--membind=1"])
    cluster.load_together([SHOP, BILLING])
    guest.load_each(cluster, [SHOP, BILLING], clients=2)
    guest.daemon.launch(attach_policy())
    wait_for_limitation(guest, "the memory of nodes 1")
    _expect_segment_stays_on(guest, cluster, 1)
    expect_equal(segment_policy(cluster.postmaster_pid()), "bind:1", "the segment's policy")
    guest.finish_loads()


@harmless()
def units_limits_are_kept_to(guest: Guest) -> None:
    """`AllowedCPUs` and `AllowedMemoryNodes` bound pools and pages, and can be lifted later."""
    with limited_server("AllowedCPUs=1-3", "AllowedMemoryNodes=1"):
        cluster = attach(guest, pools=RULES)
        cluster.load_together([SHOP, BILLING])
        load_lightly(guest, cluster)
        eventually("pools inside the limit", lambda: _expect_backends_on(guest, {1}, {2, 3}))
        _expect_segment_stays_on(guest, cluster, 1)
        guest.daemon.stop()
        expect_family_on(cluster.postmaster_pid(), {1, 2, 3})
        limit_unit(DEBIAN_UNIT, "AllowedCPUs=0-3")
        expect_family_on(cluster.postmaster_pid(), ALL_CPUS)
        guest.finish_loads()


def _expect_backends_on(guest: Guest, *cpus: set[int]) -> None:
    for load, wanted in zip(guest.loads, cpus, strict=True):
        seen = [kernel.allowed_cpus(pid) for pid in load.backends()]
        expect_equal(seen, [wanted] * load.clients, f"the CPUs of {load.tenant}'s backends")


def _follows_new_limits(guest: Guest, cluster: Cluster, unit: str) -> None:
    load_lightly(guest, cluster)
    wait_pinned(guest)
    limit_unit(unit, "AllowedCPUs=1-2")
    eventually("pools inside the limit", lambda: _expect_backends_on(guest, {1}, {2}))
    wait_for_limitation(guest, "limits the server to CPUs 1-2")
    limit_unit(unit, "AllowedCPUs=2-3")
    eventually("one pool", lambda: _expect_backends_on(guest, {2, 3}, {2, 3}))
    limit_unit(unit, "AllowedCPUs=0-2")
    eventually("pools again", lambda: _expect_backends_on(guest, {0, 1}, {2}))
    guest.daemon.stop()
    expect_family_on(cluster.postmaster_pid(), {0, 1, 2})
    limit_unit(unit, "AllowedCPUs=0-3")
    expect_family_on(cluster.postmaster_pid(), ALL_CPUS)
    guest.finish_loads()


@harmless()
def new_unit_limit_wins(guest: Guest) -> None:
    """`AllowedCPUs` that change under a running daemon are followed, shown, and left at a stop."""
    with limited_server():
        _follows_new_limits(guest, attach(guest, pools=RULES), DEBIAN_UNIT)


@harmless()
def new_limit_on_a_launched_engine_wins(guest: Guest) -> None:
    """The same where the pools are cpusets."""
    _follows_new_limits(guest, guest.daemon.launch(launch_policy(pools=RULES)), ENGINE_UNIT)


@harmless()
def daemons_own_limits_are_not_the_servers(guest: Guest) -> None:
    """With `AllowedCPUs=0,2` on the daemon, pools are whole; with one node's memory, none moves."""
    cluster = attach(guest)
    limit_unit(UNIT, "AllowedCPUs=0,2")
    try:
        run("systemctl", "restart", UNIT)
        guest.daemon.wait_for_engine()
        guest.daemon.reload(attach_policy(pools={**RULES, "cpus": "0-3"}, placement=INTERLEAVE))
        load_lightly(guest, cluster)
        wait_pinned(guest)
        wait_interleaved(cluster)
        limit_unit(UNIT, "AllowedMemoryNodes=0")
        wait_for_limitation(guest, "the daemon's own cpuset")
        throughout(10, lambda: expect(_share_on(cluster, 1) >= 0.45, "pages follow our limit"))
    finally:
        limit_unit(UNIT, "AllowedCPUs=", "AllowedMemoryNodes=")
    guest.finish_loads()


def _share_on(cluster: Cluster, node: int) -> float:
    return Segment.of(cluster.postmaster_pid()).shares()[node]


def _keeps_pins_by_hand(guest: Guest, cluster: Cluster) -> None:
    load_lightly(guest, cluster)
    wait_pinned(guest)
    postmaster, (pinned, other) = cluster.postmaster_pid(), guest.loads[0].backends()
    ((writer,),) = cluster.sql("SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'")
    by_hand = {pinned: {1}, int(writer): {2, 3}}
    for pid, cpus in by_hand.items():
        os.sched_setaffinity(pid, cpus)
    wait_for_limitation(guest, f"{pinned} on CPUs 1")

    guest.daemon.ctl("pin", "--database", SHOP.database, "--node", 1)
    wait_until("the other backend to move", lambda: kernel.allowed_cpus(other) == {2, 3})
    expect_equal(kernel.allowed_cpus(pinned), {1}, "the CPUs of the backend pinned by hand")
    guest.daemon.ctl("pause")
    expect_family_on(postmaster, ALL_CPUS, but=by_hand)
    guest.daemon.ctl("resume")
    wait_until("the other backend to be pinned", lambda: kernel.allowed_cpus(other) == {2, 3})
    guest.daemon.stop()
    expect_family_on(postmaster, ALL_CPUS, but=by_hand)
    guest.finish_loads()


@harmless()
def pin_by_hand_wins(guest: Guest) -> None:
    """`taskset` on a backend is shown, and outlasts a new rule, a pause and a stop."""
    _keeps_pins_by_hand(guest, attach(guest, pools=RULES))


@harmless()
def pin_by_hand_wins_in_a_launched_engine(guest: Guest) -> None:
    """The same where the pools are cpusets."""
    _keeps_pins_by_hand(guest, guest.daemon.launch(launch_policy(pools=RULES)))


@harmless()
def copy_program_is_freed_with_the_rest(guest: Guest) -> None:
    """Programs that a pinned backend started are freed at a stop, those in the background too."""
    cluster = attach(guest, pools=RULES)
    # With no pin left at all, the first program would be freed as soon as its backend ends.
    load_lightly(guest, cluster)
    with cluster.connect(SHOP.database) as session:
        wait_until("the backend's pin", lambda: kernel.allowed_cpus(session.pid) == {0, 1})
        session.rows("COPY (SELECT 1) TO PROGRAM 'cat >/dev/null; sleep 601 >/dev/null 2>&1 &'")
    copy = ["-c", "SELECT pg_sleep(8)", "-c", "COPY (SELECT 1) TO PROGRAM 'sleep 602; true'"]
    psql = as_user(cluster.user, [str(BIN_DIR / "psql"), "-Xq", *copy, SHOP.database])
    with subprocess.Popen(psql, cwd="/", stdout=subprocess.DEVNULL) as client:

        def programs() -> list[int]:
            return [int(pid) for pid in run("pgrep", "-x", "sleep").stdout.split()]

        try:
            wait_until("both programs", lambda: len(programs()) == 2)
            expect_equal([kernel.allowed_cpus(pid) for pid in programs()], [{0, 1}] * 2, "pins")
            guest.daemon.stop()
            expect_equal([kernel.allowed_cpus(pid) for pid in programs()], [ALL_CPUS] * 2, "CPUs")
        finally:
            run("pkill", "-x", "sleep", check=False)
            client.kill()


@harmless()
def segment_gets_its_policy_back(guest: Guest) -> None:
    """After a stop, a pause, and a kill followed by a start with `strategy: off`."""
    cluster = attach(guest, placement=INTERLEAVE)
    postmaster = cluster.postmaster_pid()
    wait_interleaved(cluster)
    guest.daemon.ctl("pause")
    expect_equal(segment_policy(postmaster), "default", "the policy during a pause")
    guest.daemon.ctl("resume")
    wait_interleaved(cluster)
    guest.daemon.stop()
    expect_equal(segment_policy(postmaster), "default", "the policy after a stop")

    guest.daemon.launch()
    wait_interleaved(cluster)
    run("systemctl", "kill", "--signal=KILL", UNIT)
    run("systemctl", "stop", UNIT, check=False)
    guest.daemon.launch(attach_policy(placement={"strategy": "off"}))
    wait_until("the original policy", lambda: segment_policy(postmaster) == "default")


@harmless()
def frozen_daemon_holds_no_backend(guest: Guest) -> None:
    """SIGSTOP frees the backends within 15 s; once it turns again, they are pinned again."""
    load_lightly(guest, attach(guest, pools=RULES))
    wait_pinned(guest)
    frozen = guest.daemon.pid()
    os.kill(frozen, signal.SIGSTOP)
    try:
        eventually("free backends", lambda: expect_free(guest), timeout=15, in_a_row=1)
    finally:
        os.kill(frozen, signal.SIGCONT)
    wait_pinned(guest)
    guest.finish_loads()


@harmless()
def server_in_a_pid_namespace_is_unharmed(guest: Guest) -> None:
    """Looking, launching over it and steering leave it running; its backends get their names."""
    server = as_user("postgres", [str(BIN_DIR / "postgres"), "-D", str(LAUNCH_DATA_DIR)])
    # The shell is process 1, so that the lock file names a pid which means something else here.
    inside = ["unshare", "-pfmi", "--mount-proc", "sh", "-c", '"$@"; true', "sh", *server]
    subprocess.Popen(inside, cwd="/", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    cluster = Cluster()
    wait_until("the server", lambda: cluster.program("pg_isready"))
    lock_file = LAUNCH_DATA_DIR / "postmaster.pid"
    lock = lock_file.read_text()
    load_lightly(guest, cluster)

    guest.daemon.start(launch_policy())
    wait_until("a refusal", lambda: guest.daemon.status()["engine"]["state"] == "failed")
    engine = {"data_dir": str(LAUNCH_DATA_DIR)}
    guest.daemon.reload(attach_policy(engine=engine, pools=RULES))
    sized = Path("/etc/numasteer/sized.yaml")
    write_policy(attach_policy(engine=engine, host={"hugepages": "auto"}), sized)
    for command in ("check", "plan", "verify"):
        guest.daemon.ctl(command, sized, check=False)

    def pinned_by_name() -> None:
        for tenant, cpus in ((SHOP, {0, 1}), (BILLING, {2, 3})):
            pids = run("pgrep", "-f", f"^postgres: postgres {tenant.database} ").stdout.split()
            expect_equal([kernel.allowed_cpus(int(pid)) for pid in pids], [cpus] * 2, str(tenant))

    eventually("backends to be held in their pools", pinned_by_name)
    postmaster = guest.daemon.status()["engine"]["pid"]
    guest.daemon.stop()
    expect_family_on(postmaster, ALL_CPUS)
    expect_equal(lock_file.read_text(), lock, "the lock file")
    guest.finish_loads()
