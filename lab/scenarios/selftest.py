"""The lab's tests of itself: the oracle against placements made by hand, resets and reboots."""

import os
from collections.abc import Mapping
from pathlib import Path

from guest import kernel
from guest.bare_server import set_kernel_balancing, start_bare_server
from guest.check import expect, expect_equal
from guest.machine import Guest
from guest.oracle import Oracle
from guest.postgres import BILLING, NORTH, SHOP, SOUTH, Tenant, start_debian_cluster
from guest.scenario import scenario


def _expect_remote(guest: Guest, oracle: Oracle, nodes: Mapping[Tenant, int], share: float) -> None:
    for load in guest.loads:
        for pid in load.backends():
            os.sched_setaffinity(pid, kernel.node_cpus()[nodes[load.tenant]])
    reading = oracle.read(seconds=2)
    print(reading)
    expect(abs(reading.remote - share) <= 0.03, f"the oracle should read {share}")


def _score_first_touch(guest: Guest, tenants: list[Tenant], huge_pages: bool) -> None:
    """Loads each tenant from a node of its own, then runs it there, and on the other node."""
    set_kernel_balancing(False)
    cluster = start_bare_server(huge_pages=huge_pages)
    if huge_pages:
        for node in kernel.node_cpus():
            kernel.huge_page_file(node).write_text("80")
    postmaster = cluster.postmaster_pid()
    all_cpus = os.sched_getaffinity(postmaster)
    for node, tenant in enumerate(tenants):
        os.sched_setaffinity(postmaster, kernel.node_cpus()[node])
        cluster.load_in_order([tenant])
    os.sched_setaffinity(postmaster, all_cpus)
    guest.load_each(cluster, tenants)

    oracle = Oracle(cluster, tenants)
    expect_equal(oracle.segment.huge, huge_pages, "huge pages")
    _expect_remote(guest, oracle, dict(zip(tenants, (0, 1), strict=True)), 0.0)
    _expect_remote(guest, oracle, dict(zip(tenants, (1, 0), strict=True)), 1.0)
    expect("/dev/zero" not in Path("/proc/self/maps").read_text(), "the segment is still mapped")
    guest.finish_loads()


@scenario()
def oracle_scores_small_pages(guest: Guest) -> None:
    """Two schemas placed by hand read 0 remote, and 1 with their backends swapped."""
    _score_first_touch(guest, [NORTH, SOUTH], huge_pages=False)


@scenario()
def oracle_scores_huge_pages(guest: Guest) -> None:
    """Two databases placed by hand on huge pages read 0 remote, and 1 when swapped."""
    _score_first_touch(guest, [SHOP, BILLING], huge_pages=True)


@scenario()
def oracle_scores_interleaving(guest: Guest) -> None:
    """Under numactl's interleaving the oracle reads 0.50, and looking allocates nothing."""
    expect_equal(kernel.read_setting("/proc/sys/vm/nr_hugepages"), "0", "the pool after a reset")
    cluster = start_bare_server(prefix=["numactl", "--interleave=all"])
    cluster.load_together([SHOP, BILLING])
    guest.load_each(cluster, [SHOP, BILLING])
    oracle = Oracle(cluster, [SHOP, BILLING])
    touched_before = len(oracle.segment.resident_page_nodes())
    _expect_remote(guest, oracle, {SHOP: 0, BILLING: 1}, 0.5)
    expect(abs(oracle.segment.shares()[0] - 0.5) <= 0.02, "the segment should be spread evenly")
    # The oracle's own sessions read a few catalogs in.
    growth = len(oracle.segment.resident_page_nodes()) / touched_before
    expect(growth < 1.03, f"the touched part of the segment grew {growth:.2f} times")
    guest.finish_loads()


def _boot_id() -> str:
    return kernel.read_setting("/proc/sys/kernel/random/boot_id")


@scenario()
def reboot_keeps_the_disk(guest: Guest) -> None:
    """A scenario goes on after a reboot and after a crash, with its notes and its disk."""
    start_debian_cluster().sql("CREATE TABLE kept AS SELECT 42", database=SHOP.database)
    guest.notes["boots"] = [_boot_id()]
    guest.reboot(then=_crash)


def _crash(guest: Guest) -> None:
    guest.notes["boots"].append(_boot_id())
    guest.reboot(then=_expect_table_kept, crash=True)


def _expect_table_kept(guest: Guest) -> None:
    expect_equal(len({*guest.notes["boots"], _boot_id()}), 3, "boots")
    rows = start_debian_cluster().sql("TABLE kept", database=SHOP.database)
    expect_equal(rows, [["42"]], "the table")
