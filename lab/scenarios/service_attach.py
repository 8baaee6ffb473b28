"""Attaching to Debian's own cluster, which stays its manager's."""

import json
import os
import signal
import time
from pathlib import Path

from guest.check import eventually, expect, expect_equal, wait_until
from guest.daemon import UNIT, launch_policy
from guest.machine import Guest
from guest.oracle import Oracle
from guest.postgres import (
    BILLING,
    DEBIAN_CONFIG_DIR,
    DEBIAN_DATA_DIR,
    DEBIAN_UNIT,
    MAJOR,
    SHOP,
    start_debian_cluster,
)
from guest.scenario import scenario
from guest.scoring import reach_remote_share
from guest.shell import run, unit_property
from scenarios.service_common import (
    GROUPS,
    INTERLEAVE,
    RULES,
    attach,
    attach_policy,
    checkpointer,
    crash_a_backend,
    expect_says,
    load_lightly,
    unit_settings,
    wait_interleaved,
    wait_pinned,
)


@scenario(groups=GROUPS)
def attach_separates_two_tenants(guest: Guest) -> None:
    """Debian's busy cluster reaches remote <= 0.10, with no restart and inside its own unit."""
    cluster = start_debian_cluster()
    cluster.load_together([SHOP, BILLING])
    oracle = Oracle(cluster, [SHOP, BILLING])
    guest.load_each(cluster, [SHOP, BILLING], clients=4)
    before = checkpointer(cluster)
    guest.daemon.launch(attach_policy())
    reach_remote_share(guest, oracle, 0.10)

    expect_equal(checkpointer(cluster), before, "the checkpointer")
    for pid in [cluster.postmaster_pid(), *guest.loads[0].backends(), *guest.loads[1].backends()]:
        cgroup = Path(f"/proc/{pid}/cgroup").read_text().strip()
        expect(cgroup.endswith(DEBIAN_UNIT), f"process {pid} is in {cgroup}")
    status, history = (guest.daemon.ctl(command).stdout for command in ("status", "history"))
    print(status, history, sep="\n")
    expect_says(status, "shop/public.pgbench_accounts")
    expect_says(history, "because")
    guest.finish_loads()


@scenario(groups=GROUPS)
def attach_follows_its_manager(guest: Guest) -> None:
    """A restart and a backend's crash each make a new segment, and a stopped cluster stays down."""
    cluster = attach(guest, placement=INTERLEAVE, pools=RULES)
    wait_interleaved(cluster)
    run("pg_ctlcluster", MAJOR, "main", "restart")
    wait_interleaved(cluster)
    expect_equal(guest.daemon.status()["engine"]["pid"], cluster.postmaster_pid(), "the engine")
    crash_a_backend(cluster)
    wait_interleaved(cluster)
    load_lightly(guest, cluster)
    wait_pinned(guest)
    guest.finish_loads()

    expect_equal(guest.daemon.ctl("engine", "stop", check=False).returncode, 1, "`engine stop`")
    run("pg_ctlcluster", MAJOR, "main", "stop")
    eventually(
        "the cluster to stay stopped",
        lambda: expect_equal(guest.daemon.status()["engine"]["state"], "stopped", "the engine"),
        in_a_row=8,
    )
    expect_equal(unit_property(DEBIAN_UNIT, "ActiveState"), "inactive", "Debian's unit")


def _relation_names(guest: Guest) -> list[str]:
    return [relation["name"] for relation in guest.daemon.status()["relations"]]


def _allow_first(line: str) -> None:
    rules = DEBIAN_CONFIG_DIR / "pg_hba.conf"
    rules.write_text(f"{line}\n{rules.read_text()}")


@scenario(groups=GROUPS)
def attach_needs_no_superuser(guest: Guest) -> None:
    """A role with only pg_read_all_stats is enough for rules and for relations' names."""
    _allow_first("local all watcher peer map=numasteer")
    (DEBIAN_CONFIG_DIR / "pg_ident.conf").write_text("numasteer postgres watcher\n")
    cluster = start_debian_cluster({"log_connections": "on"})
    cluster.sql("CREATE ROLE watcher LOGIN IN ROLE pg_read_all_stats")
    load_lightly(guest, cluster)
    log = Path(f"/var/log/postgresql/postgresql-{MAJOR}-main.log")
    earlier = len(log.read_text())
    guest.daemon.launch(attach_policy(engine={"sql_user": "watcher"}, pools=RULES))
    wait_pinned(guest)
    guest.load(cluster, SHOP, clients=1)
    wait_until("names", lambda: "public.pgbench_accounts" in _relation_names(guest), timeout=120)
    lines = log.read_text()[earlier:].splitlines()
    ours = [line for line in lines if "application_name=numasteer" in line]
    expect(ours and all("user=watcher" in line for line in ours), f"the daemon's logins: {ours}")
    guest.finish_loads()
    guest.daemon.stop()
    cluster.sql("DROP ROLE watcher")


@scenario(groups=GROUPS)
def attach_without_sql_uses_address_ranges(guest: Guest) -> None:
    """Refused by the server, the daemon says so, and still interleaves and measures."""
    cluster = attach(guest, engine={"sql_user": "stranger"}, placement=INTERLEAVE)
    wait_interleaved(cluster)
    guest.load_each(cluster, [SHOP, BILLING], clients=2)

    def measured() -> None:
        status = guest.daemon.status()
        expect_says(json.dumps(status["limitations"]), "address ranges")
        expect(status["remote_share_all"] is not None, "the segment's remote share is unavailable")
        expect(abs(status["remote_share_all"] - 0.5) < 0.3, f"{status['remote_share_all']} remote")

    eventually("a remote share", measured, timeout=120)
    print(guest.daemon.ctl("status").stdout)
    expect("pgbench" not in str(_relation_names(guest)), "a relation is named without SQL")
    guest.finish_loads()


@scenario(groups=GROUPS)
def attach_lists_several_clusters(guest: Guest) -> None:
    """With two clusters and none named it touches neither, until one is."""
    cluster = start_debian_cluster()
    run("pg_createcluster", "--start", "--port=5433", MAJOR, "second", "--", "--no-sync")
    guest.daemon.start(attach_policy())

    def lists_both() -> None:
        engine = guest.daemon.status()["engine"]
        expect_equal(engine["pid"], None, "the engine")
        for name in ("main", "second"):
            expect_says(engine["detail"] or "", f"/var/lib/postgresql/{MAJOR}/{name}")

    eventually("both clusters to be listed", lists_both)
    guest.daemon.ctl("set", "engine.data_dir", DEBIAN_DATA_DIR)
    guest.daemon.wait_for_engine()
    expect_equal(guest.daemon.status()["engine"]["pid"], cluster.postmaster_pid(), "the engine")
    run("pg_dropcluster", "--stop", MAJOR, "second")


@scenario(groups=GROUPS)
def database_commands_are_never_blocked(guest: Guest) -> None:
    """A template copy, DROP DATABASE and a smart shutdown succeed beside the daemon's sessions."""
    cluster = attach(guest)
    cluster.sql("CREATE DATABASE copy0")
    for number in range(5):
        old, new = f"copy{number}", f"copy{number + 1}"
        # A hot relation with a new name makes the daemon connect to the database to look it up.
        with cluster.connect(old) as session:
            session.rows(f"CREATE TABLE hot{number} AS SELECT generate_series(1, 20000) AS n")
            deadline = time.monotonic() + 90
            while f"public.hot{number}" not in _relation_names(guest):
                expect(time.monotonic() < deadline, f"status never named hot{number}")
                for _ in range(20):
                    session.rows(f"SELECT sum(n) FROM hot{number}")
        cluster.sql(f"CREATE DATABASE {new} TEMPLATE {old}")
        cluster.sql(f"DROP DATABASE {old}")
    cluster.sql("DROP DATABASE copy5")
    run("pg_ctlcluster", "--mode=smart", MAJOR, "main", "stop", timeout=30)
    expect(not (DEBIAN_DATA_DIR / "postmaster.pid").exists(), "the server still runs")


@scenario(groups=GROUPS)
def launch_finds_debians_configuration(guest: Guest) -> None:
    """A cluster whose configuration is in /etc/postgresql launches, on huge pages too."""
    policy = launch_policy(huge_pages=True, engine={"data_dir": str(DEBIAN_DATA_DIR)})
    cluster = guest.daemon.launch(policy)
    expect_equal(
        cluster.sql("SHOW config_file"), [[f"{DEBIAN_CONFIG_DIR}/postgresql.conf"]], "its file"
    )
    expect(guest.daemon.status()["segment"]["huge_pages"], "it is on small pages")


@scenario(groups=GROUPS, package=True)
def placement_goes_on_without_sampling(guest: Guest) -> None:
    """With perf events forbidden the share is "unavailable" with a reason, and pools still hold."""
    with unit_settings("SystemCallFilter=~perf_event_open"):
        cluster = attach(guest, placement=INTERLEAVE, pools=RULES)
        load_lightly(guest, cluster)
        wait_pinned(guest)
        wait_interleaved(cluster)
        status = guest.daemon.status()
        expect_equal(status["remote_share"], None, "the remote share")
        expect_says(status["remote_share_reason"], "perf")
        expect_says(guest.daemon.ctl("status").stdout, "Remote     unavailable: ")
        guest.finish_loads()


@scenario(groups=GROUPS, package=True)
def a_hung_server_stalls_nothing(guest: Guest) -> None:
    """While the postmaster is frozen, changes take effect and the watchdog is fed."""
    with unit_settings("WatchdogSec=10s"):
        cluster = attach(guest, pools=RULES)
        load_lightly(guest, cluster)
        wait_pinned(guest)
        postmaster, daemon = cluster.postmaster_pid(), guest.daemon.pid()
        os.kill(postmaster, signal.SIGSTOP)
        try:
            for strategy in ("interleave", "off", "adaptive"):
                time.sleep(8)
                guest.daemon.ctl("set", "placement.strategy", strategy)
                expect_equal(guest.daemon.status()["placement"]["strategy"], strategy, "strategy")
            expect_equal(guest.daemon.pid(), daemon, "the daemon")
            guest.daemon.stop()
            expect_equal(unit_property(UNIT, "Result"), "success", "the stop")
        finally:
            os.kill(postmaster, signal.SIGCONT)
        guest.finish_loads()
