"""The huge page pool on a real kernel."""

import ctypes
import fcntl
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from guest.check import eventually, expect, expect_equal
from guest.daemon import launch_policy, write_policy
from guest.machine import Guest
from guest.postgres import DEBIAN_UNIT, start_debian_cluster
from guest.scenario import scenario
from guest.shell import run
from scenarios.host_values import pool


def _whole_pool(name: str) -> int:
    return int(Path(f"/sys/kernel/mm/hugepages/hugepages-2048kB/{name}_hugepages").read_text())


@scenario(groups=["ci"])
def auto_sizes_the_pool_beside_a_running_server(guest: Guest) -> None:
    """`auto` asks the server, says that it must restart, and is undone under it without harm."""
    cluster = start_debian_cluster()
    with cluster.connect() as session:
        needed = int(session.value("SHOW shared_memory_size_in_huge_pages"))
    policy = write_policy({"engine": {"mode": "attach"}, "host": {"hugepages": "auto"}})
    plan = guest.daemon.json("plan", policy)
    expect_equal({row["effect"] for row in plan["changes"]}, {"needs_restart"}, "the effects")
    expect("lies unused" in plan["hugepages"]["restart"], str(plan["hugepages"]))
    guest.daemon.ctl("apply", policy)
    applied = pool()
    expect_equal(applied, [(needed + 1) // 2] * 2, "the pool")

    run("systemctl", "restart", DEBIAN_UNIT)
    expect(_whole_pool("free") < sum(applied), "the server should be on huge pages")
    plan = guest.daemon.json("plan", policy)
    expect_equal((plan["changes"], plan["hugepages"]["restart"]), ([], None), "the plan")

    # Pages in use cannot be taken: they become surplus, and a second apply adopts them.
    for _ in range(2):
        print(guest.daemon.ctl("rollback").stdout)
        expect_equal(_whole_pool("nr") - _whole_pool("surplus"), 0, "the pool after a rollback")
        cluster.program("pgbench", "-n", "-S", "-t", 20, "shop")
        guest.daemon.ctl("apply", policy)
        expect_equal((sum(pool()), _whole_pool("surplus")), (sum(applied), 0), "pages and surplus")
        guest.daemon.ctl("verify", policy)
    guest.daemon.ctl("rollback")
    run("systemctl", "stop", DEBIAN_UNIT)
    expect_equal(pool(), [0, 0], "the pool once the server has stopped")


@scenario()
def rollback_keeps_a_pool_that_a_server_insists_on(guest: Guest) -> None:
    """With huge_pages = on the server can still restart. With `try` the pool goes."""
    cluster = start_debian_cluster()
    policy = write_policy({"engine": {"mode": "attach"}, "host": {"hugepages": "auto"}})
    guest.daemon.ctl("apply", policy)
    applied = pool()
    cluster.sql("ALTER SYSTEM SET huge_pages = on")
    try:
        run("systemctl", "restart", DEBIAN_UNIT)
        said = guest.daemon.ctl("rollback").stdout
        print(said)
        expect_equal(_whole_pool("nr") - _whole_pool("surplus"), sum(applied), "the pool")
        expect("the pool stays" in said, "see above")
        run("systemctl", "restart", DEBIAN_UNIT)
    finally:
        cluster.sql("ALTER SYSTEM RESET huge_pages")
    guest.daemon.ctl("rollback")
    run("systemctl", "stop", DEBIAN_UNIT)
    expect_equal(pool(), [0, 0], "the pool once the server can do without")


@scenario()
def pages_that_moved_are_no_drift(guest: Guest) -> None:
    """Confining the segment takes the pool to one node; verify and rollback allow for it."""
    guest.daemon.launch(launch_policy(huge_pages=True, placement={"strategy": "interleave"}))
    policy = launch_policy(huge_pages=True, placement={"strategy": "confine", "nodes": "1"})
    policy["host"]["hugepages"] = {"size": "auto", "nodes": "0-1"}
    guest.daemon.reload(policy)
    eventually(
        "pages to move", lambda: expect(pool()[1] > pool()[0] + 20, f"{pool()}"), timeout=120
    )
    guest.daemon.ctl("verify")
    expect_equal(guest.daemon.status()["host"]["drift"], [], "drift")
    guest.daemon.ctl("engine", "stop")
    guest.daemon.ctl("verify")
    guest.daemon.ctl("rollback")
    expect_equal(pool(), [0, 0], "the pool after the rollback")


@contextmanager
def fragmented_memory(megabytes: int) -> Iterator[None]:
    """Leaves memory free but in pieces: a pipe holds one page in 64, which then cannot move."""
    size, stride = megabytes << 20, 64 * mmap.PAGESIZE
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    populate_write = 23
    memory.madvise(populate_write)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, size // stride * mmap.PAGESIZE)
    libc = ctypes.CDLL(None)
    for offset in range(0, size, stride):
        libc.vmsplice(writer, (ctypes.c_size_t * 2)(start + offset, 1), ctypes.c_size_t(1), 0)
    memory.close()
    try:
        yield
    finally:
        os.close(reader)
        os.close(writer)


@scenario()
def a_short_pool_is_reported_by_node(guest: Guest) -> None:
    """Too much is refused with figures; too few granted is a failure that names each node."""
    starving = guest.daemon.ctl("apply", write_policy({"host": {"hugepages": "94%"}}), check=False)
    print(starving.stderr)
    expect(starving.returncode == 1 and "would starve" in starving.stderr, "see above")

    policy = write_policy({"host": {"swappiness": 3, "hugepages": "1GB"}})
    with fragmented_memory(1400):
        short = guest.daemon.ctl("apply", policy, check=False)
    print(short.stderr)
    expect(short.returncode == 1 and "node 0 has" in short.stderr, "see above")
    expect_equal(pool(), [0, 0], "the pool")
    expect_equal(Path("/proc/sys/vm/swappiness").read_text().strip(), "60", "swappiness")


@scenario()
def a_hugetlb_limit_stops_the_launch(guest: Guest) -> None:
    """With huge_pages=try and a cgroup limit below the segment, the server is not started."""
    Path("/proc/sys/vm/nr_hugepages").write_text("128")
    Path("/sys/fs/cgroup/cgroup.subtree_control").write_text("+hugetlb")
    limit = Path("/sys/fs/cgroup/system.slice/hugetlb.2MB.max")
    limit.write_text(str(32 << 20))
    policy = launch_policy()
    del policy["host"]["hugepages"]
    policy["engine"]["settings"]["huge_pages"] = "try"
    guest.daemon.start(policy)

    def is_refused() -> None:
        engine = guest.daemon.status()["engine"]
        expect(engine["pid"] is None and "SIGBUS" in str(engine["detail"]), str(engine))

    eventually("the launch to be refused", is_refused)
    guest.daemon.stop()
    limit.write_text("max")
