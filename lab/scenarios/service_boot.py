"""The package's units at boot and at power-off."""

from pathlib import Path

from guest.check import expect, expect_equal, wait_until
from guest.daemon import POLICY_FILE, UNIT, launch_policy, write_policy
from guest.machine import Guest
from guest.postgres import DEBIAN_CONFIG_DIR, DEBIAN_DATA_DIR, DEBIAN_UNIT, SHOP, Cluster
from guest.scenario import scenario
from guest.segment import Segment
from guest.shell import run, unit_property
from scenarios.service_common import GROUPS, attach_policy, expect_says

_UNITS_DIR = Path("/etc/systemd/system")


def _started_cluster() -> Cluster:
    wait_until(
        "Debian's cluster",
        lambda: unit_property(DEBIAN_UNIT, "ActiveState") == "active",
        timeout=150,
    )
    return Cluster()


@scenario(groups=GROUPS, package=True, own_boot=True)
def boot_tunes_the_host_first(guest: Guest) -> None:
    """Huge pages exist before Debian's cluster starts, and a broken daemon does not block it."""
    for name in ("patroni.service", "patroni@main.service", "postgresql-17.service"):
        (_UNITS_DIR / name).write_text("[Service]\nExecStart=/bin/true\n")
        expect(UNIT in unit_property(name, "After").split(), f"{name} is not ordered after us")
    engine = {"data_dir": str(DEBIAN_DATA_DIR)}
    write_policy(attach_policy(host={"hugepages": "auto"}, engine=engine))
    (DEBIAN_CONFIG_DIR / "conf.d/huge.conf").write_text("huge_pages = on\n")
    (DEBIAN_CONFIG_DIR / "start.conf").write_text("auto\n")
    run("systemctl", "enable", UNIT, "postgresql.service")
    guest.reboot(then=after_a_tuned_boot)


def after_a_tuned_boot(guest: Guest) -> None:
    cluster = _started_cluster()
    expect(Segment.of(cluster.postmaster_pid()).huge, "the server is on small pages")
    ready = int(unit_property(UNIT, "ActiveEnterTimestampMonotonic"))
    began = int(unit_property(DEBIAN_UNIT, "InactiveExitTimestampMonotonic"))
    expect(0 < ready <= began, f"the daemon was ready at {ready}, and the server began at {began}")
    guest.daemon.wait_for_engine()

    (DEBIAN_CONFIG_DIR / "conf.d/huge.conf").unlink()
    POLICY_FILE.write_text("version: 1\nhots: {}\n")
    guest.reboot(then=after_a_boot_with_a_bad_policy)


def after_a_boot_with_a_bad_policy(guest: Guest) -> None:
    expect_equal(_started_cluster().sql("SELECT 1"), [["1"]], "a query")
    expect_equal(unit_property(UNIT, "ActiveState"), "failed", "the daemon")
    expect_says(guest.daemon.log(), "did you mean `host`")

    (_UNITS_DIR / f"{UNIT}.d").mkdir()
    never_ready = "[Service]\nExecStart=\nExecStart=/bin/sleep infinity\nTimeoutStartSec=5s\n"
    (_UNITS_DIR / f"{UNIT}.d/stuck.conf").write_text(never_ready)
    guest.reboot(then=after_a_boot_with_a_stuck_daemon)


def after_a_boot_with_a_stuck_daemon(guest: Guest) -> None:
    expect_equal(_started_cluster().sql("SELECT 1"), [["1"]], "a query")
    expect_says(guest.daemon.log(), "timed out")


@scenario(groups=GROUPS, package=True, own_boot=True)
def power_off_shuts_the_engine_down(guest: Guest) -> None:
    """A launched engine under load needs no recovery after a reboot, and comes back by itself."""
    run("systemctl", "enable", UNIT)
    cluster = guest.daemon.launch(launch_policy(huge_pages=True))
    # Crash recovery would empty an unlogged table.
    cluster.sql("CREATE UNLOGGED TABLE witness AS SELECT 'clean' AS shutdown")
    guest.load(cluster, SHOP, clients=2, write=True).wait_connected()
    guest.reboot(then=after_a_power_off)


def after_a_power_off(guest: Guest) -> None:
    cluster = guest.daemon.wait_for_engine()
    expect_equal(cluster.sql("TABLE witness"), [["clean"]], "the unlogged table")
    expect_equal(guest.daemon.status()["engine"]["restarts"], 0, "restarts")
