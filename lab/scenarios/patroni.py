"""Two members of a real Patroni cluster, on one guest with its etcd."""

import json
import time
from pathlib import Path
from urllib.request import Request, urlopen

from guest.check import Failure, expect, expect_equal, wait_until
from guest.machine import Guest
from guest.oracle import Oracle
from guest.postgres import BILLING, BIN_DIR, LAUNCH_DATA_DIR, SHOP, Cluster
from guest.protocol import Json
from guest.scenario import scenario
from guest.scoring import reach_remote_share
from guest.shell import run
from guest.system import DEBIAN_13
from scenarios.service_common import attach_policy

# The daemon is attached to the second, which starts as the replica.
_FIRST, _OURS = 1, 2
_HOME = Path("/srv/lab/patroni")
_PATIENCE = 240


def _cluster(member: int) -> Cluster:
    return Cluster(port=5440 + member)


def _start(member: int) -> None:
    address, api = f"127.0.0.1:{_cluster(member).port}", f"127.0.0.1:{8000 + member}"
    config = {
        "scope": "lab",
        "name": f"m{member}",
        "restapi": {"listen": api, "connect_address": api},
        "etcd3": {"host": "127.0.0.1:2379"},
        "bootstrap": {"dcs": {"ttl": 90, "loop_wait": 3, "retry_timeout": 30}},
        "watchdog": {"mode": "off"},
        "postgresql": {
            "listen": address,
            "connect_address": address,
            "data_dir": str(_HOME / f"m{member}"),
            "bin_dir": str(BIN_DIR),
            "pgpass": str(_HOME / f"pgpass{member}"),
            "authentication": {it: {"username": "postgres"} for it in ("superuser", "replication")},
            "parameters": {"unix_socket_directories": "/run/postgresql", "fsync": "off"},
            "basebackup": ["no-sync", "no-manifest", {"checkpoint": "fast"}],
            "pg_hba": [
                "local all all peer",
                "host all postgres 127.0.0.1/32 trust",
                "host replication postgres 127.0.0.1/32 trust",
            ],
        },
    }
    file = _HOME / f"m{member}.yml"
    file.write_text(json.dumps(config))
    run("systemd-run", f"--unit=member{member}", "--uid=postgres", "patroni", file)


def _ask(member: int, path: str, order: Json | None = None) -> str:
    body = None if order is None else json.dumps(order).encode()
    try:
        with urlopen(Request(f"http://127.0.0.1:{8000 + member}/{path}", body), timeout=120) as it:
            return str(it.read().decode())
    except OSError as error:
        raise Failure(f"m{member} on {path}: {error}") from error


def _wait_for_role(member: int, role: str) -> None:
    def has_it() -> bool:
        members = json.loads(_ask(member, "cluster"))["members"]
        states = {it["name"]: (it["role"], it["state"]) for it in members}
        wanted = (role, "running" if role == "leader" else "streaming")
        expect_equal(states.get(f"m{member}"), wanted, "its state")
        return bool(_ask(member, role))

    wait_until(f"m{member} to be the {role}", has_it, timeout=_PATIENCE, interval=1)


def _switch(old: int, new: int) -> None:
    _ask(old, "switchover", {"leader": f"m{old}", "candidate": f"m{new}"})
    _wait_for_role(new, "leader")


def _wait_followed(guest: Guest, old: int = 0) -> int:
    """Returns the postmaster, once it is a new one and the daemon has its segment."""

    def followed() -> int:
        status, pid = guest.daemon.status(), _cluster(_OURS).postmaster_pid()
        expect(pid != old, "it is the old server")
        engine = status["engine"]
        expect_equal((engine["state"], engine["pid"]), ("running", pid), "the engine")
        return pid if status["segment"] else 0

    return wait_until("the daemon to follow", followed, timeout=_PATIENCE, interval=1)


def _restart_seconds() -> float:
    started = time.monotonic()
    _ask(_OURS, "restart", {})
    return time.monotonic() - started


@scenario(system=DEBIAN_13, package=True, own_boot=True, timeout=900, node_memory_mb=1536)
def patroni_is_followed(guest: Guest) -> None:
    """After a switchover under load the new primary is placed; a restart and a reinit follow."""
    run("install", "-d", "-o", "postgres", _HOME)
    LAUNCH_DATA_DIR.rename(_HOME / f"m{_FIRST}")
    run("systemctl", "start", "etcd")
    engine = {"data_dir": str(_HOME / f"m{_OURS}")}
    guest.daemon.start(attach_policy(engine=engine, placement={"strategy": "adaptive"}))
    _start(_FIRST)
    _wait_for_role(_FIRST, "leader")
    for database in ("crm", "wiki", "regions"):
        _cluster(_FIRST).sql(f"DROP DATABASE {database}")
    _start(_OURS)
    _wait_for_role(_OURS, "replica")
    postmaster = _wait_followed(guest)

    for tenant in (SHOP, BILLING):
        guest.load(_cluster(_FIRST), tenant, clients=2, write=True, options=["--rate=10"])
        guest.loads[-1].wait_connected()
    began = time.monotonic()
    _switch(_FIRST, _OURS)
    print(f"the switchover took {time.monotonic() - began:.0f} s")
    # The old primary has dropped its clients, who come back to the new one.
    while guest.loads:
        guest.loads.pop().kill()
    primary = _cluster(_OURS)
    primary.load_together([SHOP, BILLING])
    oracle = Oracle(primary, [SHOP, BILLING])
    guest.load_each(primary, [SHOP, BILLING], clients=4)
    reach_remote_share(guest, oracle, 0.10, since=began)
    guest.finish_loads()

    # A frozen daemon can let go of nothing, so whatever waited for it would wait now.
    run("systemctl", "kill", "--signal=STOP", "--kill-whom=main", "numasteer")
    frozen = _restart_seconds()
    run("systemctl", "kill", "--signal=CONT", "--kill-whom=main", "numasteer", check=False)
    postmaster = _wait_followed(guest, postmaster)
    daemon, steered = guest.daemon.pid(), _restart_seconds()
    postmaster = _wait_followed(guest, postmaster)

    _wait_for_role(_FIRST, "replica")
    _switch(_OURS, _FIRST)
    _wait_for_role(_OURS, "replica")
    postmaster = _wait_followed(guest, postmaster)
    marker = _HOME / f"m{_OURS}/from-before"
    marker.touch()
    _ask(_OURS, "reinitialize", {"force": True})
    wait_until("the data to be removed", lambda: not marker.exists())
    _wait_followed(guest, postmaster)
    expect_equal(guest.daemon.pid(), daemon, "the daemon")
    _wait_for_role(_OURS, "replica")
    guest.daemon.stop()
    print(
        f"a restart took {steered:.1f} s with the daemon, {frozen:.1f} s with it frozen,"
        f" and {_restart_seconds():.1f} s without it"
    )
