"""Arm, an old kernel with cgroup v1, and the layout of PGDG's RPMs."""

import mmap
import os
import shutil
from pathlib import Path

from guest import kernel
from guest.check import eventually, expect, expect_equal, wait_until
from guest.daemon import UNIT, launch_policy
from guest.machine import Guest
from guest.oracle import Oracle
from guest.postgres import BILLING, BIN_DIR, LAUNCH_DATA_DIR, MAJOR, SHOP, Cluster
from guest.protocol import Json
from guest.scenario import scenario
from guest.scoring import reach_remote_share
from guest.segment import Segment
from guest.servers import wait_ready
from guest.shell import run, unit_property
from guest.system import ARM, DEBIAN_13, OLD_KERNEL
from scenarios.service_common import (
    RULES,
    attach,
    attach_policy,
    expect_free,
    expect_says,
    host_settings,
    load_lightly,
    unit_settings,
    wait_pinned,
)

_PGDG_UNIT = """[Unit]
After=syslog.target network-online.target

[Service]
Type=notify
User=postgres
Group=postgres
OOMScoreAdjust=-1000
ExecStart={bin_dir}/postgres -D {data_dir}
KillMode=mixed
KillSignal=SIGINT
"""


def _separate_two_databases(guest: Guest, cluster: Cluster) -> Json:
    """Returns the status that showed it."""
    cluster.load_together([SHOP, BILLING])
    oracle = Oracle(cluster, [SHOP, BILLING])
    guest.load_each(cluster, [SHOP, BILLING], clients=4)
    status = reach_remote_share(guest, oracle, 0.05)
    guest.finish_loads()
    return status


@scenario(system=ARM, groups=["dist", "arm"], package=True)
def arm_separates_and_rolls_back(guest: Guest) -> None:
    """The arm64 package, in its sandbox, separates two databases and restores the host exactly."""
    expect_equal(os.uname().machine, "aarch64", "the machine")
    print(f"pages of {mmap.PAGESIZE >> 10} kB", guest.daemon.ctl("topology").stdout, sep="\n")
    untouched = host_settings()
    cluster = guest.daemon.launch(launch_policy(placement={"strategy": "adaptive"}))
    expect(host_settings() != untouched, "the policy changed no setting")
    status = _separate_two_databases(guest, cluster)
    expect_equal(status["segment"]["page_size_bytes"], mmap.PAGESIZE, "the page size")
    expect_equal(status["limitations"], [], "limitations")
    guest.daemon.ctl("rollback")
    expect_equal(host_settings(), untouched, "the settings after a rollback")


@scenario(system=ARM, groups=["dist", "arm"], package=True)
def arm_has_its_own_huge_pages(guest: Guest) -> None:
    """The pool is sized in this kernel's huge pages, which are moved whole."""
    untouched = host_settings()
    policy = launch_policy(huge_pages=True, pools={"rules": [{"database": "shop", "node": 1}]})
    cluster = guest.daemon.launch(policy)
    cluster.load_in_order([SHOP])
    oracle = Oracle(cluster, [SHOP])
    guest.load(cluster, SHOP, clients=1, options=["--rate=100"]).wait_connected()
    size = guest.daemon.status()["segment"]["page_size_bytes"]
    expect_equal([size, oracle.segment.page_bytes], [kernel.HUGE_PAGE_BYTES] * 2, "the page size")

    def followed() -> None:
        share = oracle.read(1).page_share(SHOP, 1)
        expect(share >= 0.9, f"node 1 has {share:.0%} of its buffers")

    eventually(f"pages of {size >> 20} MB to follow the rule", followed, timeout=180)
    guest.finish_loads()
    guest.daemon.ctl("engine", "stop")
    guest.daemon.ctl("rollback")
    expect_equal(host_settings(), untouched, "the settings after a rollback")


@scenario(system=OLD_KERNEL, package=True)
def an_old_kernel_does_what_it_can(guest: Guest) -> None:
    """On Linux 5.10 and cgroup v1, without pidfd_getfd, pages move and what is lost is named."""
    expect(Path("/sys/fs/cgroup/cpuset").is_dir(), "this is not cgroup v1")
    run("systemd-run", "--unit=backup", "sleep", "1h")
    policy = launch_policy(placement={"strategy": "adaptive"}, pools={"clients": ["pgbench"]})
    policy["neighbours"] = [{"unit": "backup", "weight": 10, "nodes": 0}]
    untouched, lacking = host_settings(), "SystemCallFilter=~pidfd_getfd:ENOSYS"
    with unit_settings(lacking):
        status = _separate_two_databases(guest, guest.daemon.launch(policy))
    expect_says(str(status["limitations"]), "pidfd_getfd")
    (neighbour,) = status["neighbours"]
    expect_equal(neighbour["weight"], 10, "the neighbour's weight")
    expect_says(neighbour["reason"], "CPUs; that takes cgroup v2")
    review = run("systemd-run", "--pipe", "-p", lacking, "numasteerctl", "doctor").stdout
    for words in ("no cgroup v2", "no pidfd_getfd"):
        expect_says(" ".join(review.split()), words)
    guest.daemon.ctl("rollback")
    expect_equal(host_settings(), untouched, "the settings after a rollback")


@scenario(system=DEBIAN_13, package=True, own_boot=True)
def pgdg_layout_is_found(guest: Guest) -> None:
    """Programs in /usr/pgsql-NN and postgresql-NN.service: sized at rest, attached and launched."""
    bin_dir, data_dir = Path(f"/usr/pgsql-{MAJOR}/bin"), Path(f"/var/lib/pgsql/{MAJOR}/data")
    bin_dir.mkdir(parents=True)
    for program in ("postgres", "initdb", "pg_ctl", "pg_controldata"):
        shutil.move(BIN_DIR / program, bin_dir)
    bin_dir.with_name("lib").symlink_to(BIN_DIR.with_name("lib"))
    data_dir.parent.mkdir(parents=True)
    LAUNCH_DATA_DIR.rename(data_dir)
    unit = f"postgresql-{MAJOR}.service"
    text = _PGDG_UNIT.format(bin_dir=bin_dir, data_dir=data_dir)
    Path(f"/usr/lib/systemd/system/{unit}").write_text(text)
    run("systemctl", "daemon-reload")
    expect_says(unit_property(unit, "After"), UNIT)

    engine = {"data_dir": str(data_dir)}
    guest.daemon.start(attach_policy(engine=engine, host={"hugepages": "auto"}, pools=RULES))
    run("systemctl", "start", unit)
    cluster = wait_ready(Cluster())
    expect(Segment.of(cluster.postmaster_pid()).huge, "the pool was too small for the server")
    guest.daemon.wait_for_engine()
    load_lightly(guest, cluster)
    wait_pinned(guest)
    guest.finish_loads()

    run("systemctl", "stop", unit)
    guest.daemon.reload(launch_policy(huge_pages=True, engine=engine))
    wait_until("the launch", lambda: guest.daemon.status()["engine"]["mode"] == "launch")
    postmaster = guest.daemon.wait_for_engine().postmaster_pid()
    expect_equal(Path(f"/proc/{postmaster}/exe").resolve(), bin_dir / "postgres", "its program")


@scenario()
def numad_is_named_as_a_rival(guest: Guest) -> None:
    """While numad runs beside a daemon that steers, status and doctor give the remedy."""
    load_lightly(guest, attach(guest, pools=RULES))
    run("systemctl", "start", "numad")

    def warned() -> bool:
        return "disable --now numad" in str(guest.daemon.status()["limitations"])

    wait_until("the warning", warned)
    expect_says(guest.daemon.ctl("doctor").stdout, "numad runs")
    run("systemctl", "stop", "numad")
    wait_until("the warning to go", lambda: not warned())
    guest.daemon.stop()
    expect_free(guest)
    guest.finish_loads()
