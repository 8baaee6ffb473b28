"""A standby beside Debian's own cluster, under systemd. daemon/tests has the other faults."""

from pathlib import Path

from guest import kernel
from guest.check import eventually, expect, expect_equal, wait_until
from guest.machine import Guest
from guest.postgres import DEBIAN_DATA_DIR, SHOP, Cluster, start_debian_cluster
from guest.scenario import scenario
from guest.segment import Segment
from guest.shell import run
from guest.standby import STANDBY, readers, standby_policy, standby_status, wait_for_readers
from scenarios.service_common import expect_says

_DISK = Path("/srv/lab/small-disk")


def _reaches_standby(cluster: Cluster) -> bool:
    return cluster.sql("SELECT pg_is_in_recovery()") == [["t"]]


@scenario(package=True, own_boot=True, timeout=900)
def a_standby_takes_the_other_node(guest: Guest) -> None:
    """Its first copy meets a full disk. It then serves its node, and ends with the daemon."""
    primary = start_debian_cluster({"shared_buffers": "64MB"})
    _DISK.mkdir()
    run("mount", "-t", "tmpfs", "-o", "size=240M,uid=postgres,mode=755", "disk", _DISK)
    copy, filler = _DISK / "copy", _DISK / "filler"
    writes = guest.load(primary, SHOP, clients=1, write=True, options=["--rate=5"])
    guest.daemon.start(standby_policy(DEBIAN_DATA_DIR, data_dir=str(copy)))
    wait_until("the copy to begin", (copy / "backup_label").exists, interval=0.05)
    run("dd", "if=/dev/zero", f"of={filler}", "bs=8M", check=False)

    def has_given_up() -> None:
        expect_says(standby_status(guest)["engine"]["detail"] or "", "space")
        expect_equal(list(copy.iterdir()), [], "what is left of the copy")

    eventually("the copy to be given up", has_given_up)
    expect_equal(primary.sql("SELECT slot_name FROM pg_replication_slots"), [], "the slots")
    filler.unlink()
    guest.daemon.ctl("engine", "start", "--cluster", "reads", check=False)
    wait_for_readers(guest)
    expect_equal([_reaches_standby(readers(node)) for node in (0, 1)], [False, True], "who answers")
    print(guest.daemon.ctl("status").stdout)

    for node in (0, 1):
        guest.load(readers(node), SHOP).wait_connected()

    def on_a_node_each() -> None:
        for node, server in enumerate((primary, STANDBY)):
            share = Segment.of(server.postmaster_pid()).shares()[node]
            expect(share >= 0.95, f"node {node} has {share:.0%} of its server's segment")
            for pid in guest.loads[1 + node].backends():
                expect_equal(kernel.allowed_cpus(pid), {node}, "a backend's CPUs")

    eventually("a node each", on_a_node_each, timeout=120, interval=3, in_a_row=1)
    standby = STANDBY.postmaster_pid()
    guest.daemon.kill()
    eventually(
        "readers to be turned away",
        lambda: expect(not _reaches_standby(readers(1)), "no"),
        in_a_row=1,
        interval=0.1,
    )
    wait_until("systemd to restart the daemon", guest.daemon.status)
    wait_for_readers(guest)
    expect_equal(STANDBY.postmaster_pid(), standby, "the standby's process")
    writes.expect_running()
    guest.finish_loads()

    history = "SELECT count(*), sum(delta) FROM pgbench_history"

    def has_every_commit() -> None:
        copied, original = (it.sql(history, database="shop") for it in (STANDBY, primary))
        expect_equal(copied, original, "the standby's history")

    eventually("every commit to arrive", has_every_commit)
    primary.program("pg_amcheck", "--install-missing", "--table=pgbench_*", "shop")
    eventually(
        "a clean check",
        lambda: STANDBY.program("pg_amcheck", "--table=pgbench_*", "shop"),
        in_a_row=1,
    )
    run("systemctl", "stop", "numasteer")
    wait_until("the standby to stop", lambda: not (copy / "postmaster.pid").exists(), timeout=60)
    run("systemctl", "start", "numasteer")
    wait_for_readers(guest)
    guest.daemon.reload(
        {"version": 1, "clusters": {"main": {"engine": {"data_dir": str(DEBIAN_DATA_DIR)}}}}
    )

    def is_gone() -> None:
        expect(not (copy / "postmaster.pid").exists(), "it runs")
        expect_equal(primary.sql("SELECT slot_name FROM pg_replication_slots"), [], "the slots")

    eventually("the standby to end", is_gone)
