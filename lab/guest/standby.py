"""A standby `reads` of the cluster `main`, and its readers."""

from pathlib import Path

from guest.check import expect, wait_until
from guest.daemon import STATE_DIR
from guest.machine import Guest
from guest.postgres import Cluster
from guest.protocol import Json

STANDBY = Cluster(port=5433)
COPY_DIR = STATE_DIR / "clusters/reads/cluster"


def standby_policy(primary: Path, **engine: str) -> Json:
    clusters = {
        "main": {"engine": {"mode": "attach", "data_dir": str(primary)}},
        "reads": {"engine": {"mode": "launch", "standby_of": "main", "port": 5433, **engine}},
    }
    return {"version": 1, "clusters": clusters}


def readers(node: int) -> Cluster:
    """As docs/standby.md has them connect."""
    return Cluster(f"{STATE_DIR}/clusters/main/reads/node{node},/run/postgresql")


def standby_status(guest: Guest) -> Json:
    status: Json = guest.daemon.json("status", "--cluster", "reads")["clusters"][0]
    return status


def wait_for_readers(guest: Guest) -> Cluster:
    def takes_readers() -> bool:
        standby = standby_status(guest)["standby"] or {"reason": "it has not been looked at"}
        expect(standby["reason"] is None, standby["reason"])
        return True

    wait_until("the standby to take readers", takes_readers, timeout=180, interval=2)
    return STANDBY
