"""Sizing and launching from the package's unit, whose file system is read-only."""

import shutil
from pathlib import Path

from guest.check import expect, expect_equal, wait_until
from guest.daemon import ENGINE_UNIT, STATE_DIR, launch_policy
from guest.machine import Guest
from guest.postgres import DEBIAN_DATA_DIR, DEBIAN_UNIT, LAUNCH_DATA_DIR, Cluster
from guest.scenario import scenario
from guest.segment import Segment
from guest.shell import run, unit_property
from scenarios.host_values import pool
from scenarios.service_common import GROUPS, attach, expect_says


def _expect_a_fitting_pool(cluster: Cluster) -> None:
    expect(Segment.of(cluster.postmaster_pid()).huge, "the server is on small pages")
    needed = int(cluster.sql("SHOW shared_memory_size_in_huge_pages")[0][0])
    expect(needed <= sum(pool()) <= needed + 2, f"{pool()} pages for a segment of {needed}")


@scenario(groups=GROUPS, package=True)
def sandbox_sizes_an_attached_server(guest: Guest) -> None:
    """The daemon cannot write a data directory, and provides for what ALTER SYSTEM left pending."""
    cluster = attach(guest, host={"hugepages": "auto"})
    for path in (DEBIAN_DATA_DIR, "/home", "/root", "/run", "/srv", "/tmp", "/var/lib"):
        enter = ("nsenter", "--mount", "--target", guest.daemon.pid())
        refusal = run(*enter, "touch", f"{path}/probe", check=False).stderr
        expect_says(refusal, "Read-only file system")

    cluster.sql("ALTER SYSTEM SET shared_buffers = '300MB'")
    guest.daemon.ctl("reload")
    run("systemctl", "restart", DEBIAN_UNIT)
    _expect_a_fitting_pool(cluster)
    cluster.sql("ALTER SYSTEM RESET shared_buffers")
    expect_equal(list(Path("/run/numasteer").glob("numasteer.*")), [], "scratch directories left")


@scenario(groups=GROUPS, package=True)
def sandbox_launches_anywhere(guest: Guest) -> None:
    """A cluster under /home gets huge pages, poolers, its limits, and new socket directories."""
    home = Path("/home/dba")
    run("install", "-d", "-o", "postgres", home)
    data_dir = LAUNCH_DATA_DIR.rename(home / "data")
    sockets = [Path("/srv/pg $sockets"), home / "sockets"]
    try:
        engine = {"data_dir": str(data_dir), "socket_dir": str(sockets[0])}
        pools = {"pooler": {"port": 6432}}
        cluster = guest.daemon.launch(launch_policy(huge_pages=True, engine=engine, pools=pools))
        _expect_a_fitting_pool(cluster)
        limits = [unit_property(ENGINE_UNIT, name) for name in ("LimitNOFILESoft", "LimitMEMLOCK")]
        expect_equal(limits, ["65536", str(1 << 30)], "descriptors and locked memory")
        wait_until(
            "both poolers to run",
            lambda: sum(bool(one["pid"]) for one in guest.daemon.status()["poolers"]) == 2,
        )

        guest.daemon.ctl("set", "engine.socket_dir", sockets[1])
        guest.daemon.ctl("set", "engine.settings.shared_buffers", "200MB")
        guest.daemon.ctl("engine", "restart")
        _expect_a_fitting_pool(guest.daemon.wait_for_engine())
        expect_equal([path.owner() for path in sockets], ["postgres"] * 2, "the sockets' owners")
        guest.daemon.ctl("engine", "stop")
    finally:
        data_dir.rename(LAUNCH_DATA_DIR)
    for path in (home, sockets[0]):
        shutil.rmtree(path)


@scenario(groups=GROUPS, package=True)
def sandbox_sizes_a_cluster_before_it_exists(guest: Guest) -> None:
    """A private cluster's pool is there for its first start."""
    policy = {"version": 1, "engine": {"mode": "launch"}, "host": {"hugepages": "auto"}}
    _expect_a_fitting_pool(guest.daemon.launch(policy))
    expect((STATE_DIR / "cluster/PG_VERSION").exists(), "the cluster is elsewhere")
