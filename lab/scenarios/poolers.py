"""Per-node poolers under systemd, in front of Debian's cluster with its stock pg_hba.conf."""

import os
import shutil
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

from guest import kernel
from guest.check import eventually, expect, expect_equal, wait_until
from guest.daemon import write_policy
from guest.libpq import Session, SqlError
from guest.machine import Guest
from guest.postgres import (
    BIN_DIR,
    DEBIAN_CONFIG_DIR,
    DEBIAN_DATA_DIR,
    Cluster,
    start_debian_cluster,
)
from guest.protocol import Json
from guest.scenario import scenario
from guest.shell import run

_PORTS = {0: 6432, 1: 6433}
_POLICY: Json = {
    "version": 1,
    "engine": {"mode": "attach", "data_dir": str(DEBIAN_DATA_DIR)},
    "pools": {"pooler": {"port": _PORTS[0]}},
}


def _login(cluster: Cluster, node: int, password: str = "right") -> Session:
    return cluster.connect(
        "shop", host="127.0.0.1", port=str(_PORTS[node]), user="app", password=password
    )


def _wait_for_poolers(guest: Guest) -> dict[int, int]:
    """Returns each node's pooler, once the kernel holds it on that node."""

    def pinned() -> dict[int, int]:
        poolers = guest.daemon.status()["poolers"]
        expect_equal({pooler["node"]: pooler["port"] for pooler in poolers}, _PORTS, "ports")
        for pooler in poolers:
            expect(pooler["pid"] and Path(f"/proc/{pooler['pid']}").exists(), str(pooler))
            cpus = kernel.node_cpus()[pooler["node"]]
            expect_equal(kernel.allowed_cpus(pooler["pid"]), cpus, "the pooler's CPUs")
        return {pooler["node"]: pooler["pid"] for pooler in poolers}

    return wait_until("the poolers to run on their nodes", pinned, interval=1)


def _expect_backends_beside_their_poolers(
    guest: Guest, sessions: list[tuple[int, Session]]
) -> None:
    def held() -> None:
        for node, session in sessions:
            backend = int(session.value("SELECT pg_backend_pid()"))
            expect_equal(kernel.allowed_cpus(backend), kernel.node_cpus()[node], "a backend's CPUs")
        tenants = guest.daemon.status()["tenants"]
        best = {tenant["nodes"][0]: tenant["best_port"] for tenant in tenants if tenant["nodes"]}
        expect_equal(best, _PORTS, "best ports")

    eventually("pooled backends to sit on their poolers' nodes", held, interval=1)


def _expect_wrong_password_refused(cluster: Cluster, node: int) -> None:
    refusal = ""
    try:
        _login(cluster, node, password="wrong").close()
    except SqlError as error:
        refusal = str(error)
    expect("authentication failed" in refusal, f"a wrong password gave {refusal!r}")


def _expect_cancel_arrives(guest: Guest, cluster: Cluster, node: int) -> None:
    target = f"host=127.0.0.1 port={_PORTS[node]} dbname=shop user=app password=right"
    command = [str(BIN_DIR / "psql"), "-Xc", "SELECT pg_sleep(90)", target]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as psql:
        sleepers = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
        [[backend]] = wait_until("the query to run", lambda: cluster.sql(sleepers))
        cpus = kernel.node_cpus()[node]
        wait_until("its backend to be pinned", lambda: kernel.allowed_cpus(int(backend)) == cpus)
        waits = guest.daemon.json("waits", "--duration", "1")["waits"]
        [sleeping] = [wait for wait in waits if "Timeout:PgSleep" in wait["events"]]
        expect_equal(len(sleeping["sessions_by_node"]), 1, "nodes that `waits` saw the query on")
        psql.send_signal(signal.SIGINT)
        complaint = psql.communicate()[1]
    expect("due to user request" in complaint, f"psql said {complaint!r}")


@scenario(groups=["ci"])
def poolers_serve_their_nodes(guest: Guest) -> None:
    """Poolers and their backends sit on one node, check passwords, cancel, and outlast trouble."""
    cluster = start_debian_cluster()
    cluster.sql("DROP ROLE IF EXISTS app")
    cluster.sql("CREATE ROLE app LOGIN PASSWORD 'right'")
    guest.daemon.launch(_POLICY)
    poolers = _wait_for_poolers(guest)

    with ExitStack() as stack:
        # An open transaction keeps its backend, so each session shows another one.
        sessions = [(node, stack.enter_context(_login(cluster, node))) for node in [*_PORTS] * 2]
        for _, session in sessions:
            session.rows("BEGIN")
        _expect_backends_beside_their_poolers(guest, sessions)
        for node in _PORTS:
            _expect_wrong_password_refused(cluster, node)
            _expect_cancel_arrives(guest, cluster, node)

        guest.daemon.stop()
        everywhere = kernel.allowed_cpus(cluster.postmaster_pid())
        expect_equal(kernel.allowed_cpus(poolers[0]), everywhere, "CPUs with no daemon")
        guest.daemon.launch()
        expect_equal(_wait_for_poolers(guest), poolers, "poolers after a restart of the daemon")
        _expect_backends_beside_their_poolers(guest, sessions)

    os.kill(poolers[1], signal.SIGKILL)
    wait_until("a restart", lambda: guest.daemon.status()["poolers"][1]["restarts"] == 1)
    expect_equal(_wait_for_poolers(guest)[0], poolers[0], "the other node's pooler")
    with _login(cluster, 1) as session:
        expect_equal(session.value("SELECT current_user"), "app", "the role")

    last = _wait_for_poolers(guest).values()
    guest.daemon.reload({**_POLICY, "pools": {}})
    wait_until("the poolers to end", lambda: not any(Path(f"/proc/{p}").exists() for p in last))


def _keepers() -> list[int]:
    return [int(pid) for pid in run("pgrep", "-x", "numasteer-keep", check=False).stdout.split()]


def _expect_rules_followed(cluster: Cluster, password: str) -> None:
    cluster.sql(f"ALTER ROLE app PASSWORD '{password}'")

    def logs_in() -> bool:
        for node in _PORTS:
            with _login(cluster, node, password) as session:
                expect_equal(session.value("SELECT current_user"), "app", "the role")
        return True

    wait_until(f"the password {password!r} to work", logs_in, interval=1)


@scenario()
def keeper_needs_no_daemon(guest: Guest) -> None:
    """The poolers' keeper outlasts the daemon and an upgrade, and its death is theirs."""
    cluster = start_debian_cluster()
    cluster.sql("DROP ROLE IF EXISTS app")
    cluster.sql("CREATE ROLE app LOGIN PASSWORD 'right'")
    guest.daemon.launch(_POLICY)
    poolers = _wait_for_poolers(guest)
    [first] = _keepers()

    with _login(cluster, 0) as session:
        program = Path(f"/proc/{first}/exe").resolve()
        guest.daemon.stop()
        Path(shutil.copy(program, program.with_suffix(".new"))).replace(program)
        _expect_rules_followed(cluster, "second")
        guest.daemon.launch()
        wait_until("another keeper", lambda: len(_keepers()) == 1 and _keepers() != [first])
        _expect_rules_followed(cluster, "third")
        expect_equal(_wait_for_poolers(guest), poolers, "the poolers after an upgrade")
        expect_equal(session.value("SELECT 1"), "1", "a client's answer after an upgrade")

    guest.daemon.stop()
    os.kill(_keepers()[0], signal.SIGKILL)
    wait_until(
        "the poolers to die", lambda: not any(Path(f"/proc/{p}").exists() for p in poolers.values())
    )
    # systemd starts another keeper, and that the poolers.
    _expect_rules_followed(cluster, "right")

    rules = DEBIAN_CONFIG_DIR / "pg_hba.conf"
    rules.write_text("host all app all reject\n" + rules.read_text())
    cluster.sql("SELECT pg_reload_conf()")

    def is_rejected() -> bool:
        try:
            _login(cluster, 1).close()
        except SqlError as error:
            return any(it in str(error) for it in ("login rejected", "no authentication method"))
        return False

    wait_until("the role to be rejected", is_rejected, interval=1)

    run("numasteerd", "--release", "--reset-segment")
    expect_equal(run("pgrep", "pgbouncer|numasteer", check=False).stdout, "", "processes left")


@scenario()
def compare_undoes_its_policies(guest: Guest) -> None:
    """With no daemon, `bench compare` runs one through both nodes' poolers and leaves no trace."""
    cluster = start_debian_cluster()
    swappiness = kernel.read_setting("/proc/sys/vm/swappiness")
    plain = {"version": 1, "engine": _POLICY["engine"]}
    tuned = {**_POLICY, "host": {"sysctl": {"vm.swappiness": 7}}}
    policies = [
        write_policy(policy, Path(f"/etc/numasteer/{name}.yaml"))
        for name, policy in [("plain", plain), ("tuned", tuned)]
    ]
    load = ["--workload=read-only", "--scale=1", "--clients=4", "--runs=2"]
    timing = ["--duration=2", "--warm-up=1", "--threshold=99"]
    found = guest.daemon.json("bench", "compare", *policies, *load, *timing)

    expect_equal(found["rows"][0]["after_route"], "pooled", "the route of the tuned policy")
    difference = {"key": "host.swappiness", "before": swappiness, "after": "7"}
    expect(difference in found["differences"], f"differences: {found['differences']}")
    expect_equal(kernel.read_setting("/proc/sys/vm/swappiness"), swappiness, "swappiness")
    expect_equal(run("pgrep", "pgbouncer|numasteer", check=False).stdout, "", "processes left")
    expect_equal(cluster.sql("SELECT 1 FROM pg_database WHERE datname ~ 'numasteer'"), [], "left")
