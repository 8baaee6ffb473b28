"""What the service's scenarios share. With `--deb` they all run under the package's unit."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from guest import kernel
from guest.check import eventually, expect, expect_equal, wait_until
from guest.machine import Guest
from guest.postgres import BILLING, SHOP, Cluster, start_debian_cluster
from guest.protocol import Json
from guest.scoring import expect_even
from guest.segment import Segment
from guest.shell import run

GROUPS = ["service"]
HOME_NODES = {SHOP: 0, BILLING: 1}
RULES = {"rules": [{"database": one.database, "node": node} for one, node in HOME_NODES.items()]}
INTERLEAVE = {"strategy": "interleave"}


def host_settings() -> dict[str, str]:
    paths = [
        kernel.BALANCING_FILE,
        Path("/proc/sys/kernel/sched_autogroup_enabled"),
        Path("/sys/kernel/mm/transparent_hugepage/enabled"),
        Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled"),
        Path("/proc/sys/vm/nr_hugepages"),
        Path("/proc/sys/vm/swappiness"),
        *Path("/proc/sys/vm").glob("dirty_*"),
        *map(kernel.huge_page_file, kernel.node_cpus()),
    ]
    return {str(path): kernel.read_setting(path) for path in paths}


def attach_policy(**sections: Json) -> Json:
    engine = {"mode": "attach", **sections.pop("engine", {})}
    return {"version": 1, "extends": "postgres-oltp", "engine": engine, **sections}


def attach(guest: Guest, **sections: Json) -> Cluster:
    """Starts Debian's cluster, and then the daemon."""
    start_debian_cluster()
    return guest.daemon.launch(attach_policy(**sections))


def load_lightly(guest: Guest, cluster: Cluster) -> None:
    """Far from filling a pool, which would be a reason to widen it."""
    for tenant in HOME_NODES:
        guest.load(cluster, tenant, clients=2, options=["--rate=10"]).wait_connected()


def expect_pinned(guest: Guest) -> None:
    """As RULES say."""
    for load in guest.loads:
        wanted = kernel.node_cpus()[HOME_NODES[load.tenant]]
        cpus = [kernel.allowed_cpus(pid) for pid in load.backends()]
        expect_equal(cpus, [wanted] * load.clients, f"the CPUs of {load.tenant}'s backends")


def wait_pinned(guest: Guest) -> None:
    eventually("backends to be held in their pools", lambda: expect_pinned(guest))


def expect_free(guest: Guest) -> None:
    everything = set().union(*kernel.node_cpus().values())
    for load in guest.loads:
        cpus = [kernel.allowed_cpus(pid) for pid in load.backends()]
        expect_equal(cpus, [everything] * load.clients, f"the CPUs of {load.tenant}'s backends")


def segment_policy(postmaster: int) -> str:
    start = f"{Segment.of(postmaster).start:x} "
    lines = Path(f"/proc/{postmaster}/numa_maps").read_text().splitlines()
    return next(line.split()[1] for line in lines if line.startswith(start))


def wait_interleaved(cluster: Cluster) -> None:
    def interleaved() -> None:
        postmaster = cluster.postmaster_pid()
        segment = Segment.of(postmaster)
        odd_page = 0.0
        if not segment.huge:
            expect_equal(segment_policy(postmaster), "interleave:0-1", "the segment's policy")
            # A new segment is a few transparent huge pages, of which one node may have one more.
            odd_page = 512 / len(segment.resident_page_nodes())
        expect_even(segment.shares(), 0.05 + odd_page, "the segment")

    eventually("the segment to be interleaved", interleaved, timeout=120, interval=2)


def checkpointer(cluster: Cluster) -> int:
    """It is replaced by a restart, and by the recovery from a backend's crash."""
    rows = cluster.sql("SELECT pid FROM pg_stat_activity WHERE backend_type = 'checkpointer'")
    return int(rows[0][0])


def crash_a_backend(cluster: Cluster) -> None:
    """Returns once the same postmaster has made a new segment and recovered."""
    postmaster, before = cluster.postmaster_pid(), checkpointer(cluster)
    with cluster.connect() as session:
        os.kill(int(session.value("SELECT pg_backend_pid()")), signal.SIGKILL)
    wait_until("the server to recover", lambda: checkpointer(cluster) != before, timeout=120)
    expect_equal(cluster.postmaster_pid(), postmaster, "the postmaster after a backend's crash")


def wait_for_new_daemon(guest: Guest, old: int, timeout: float = 60) -> None:
    def replaced() -> bool:
        return bool(guest.daemon.status()["daemon_pid"] != old)

    wait_until("systemd to restart the daemon", replaced, timeout=timeout)


def expect_says(text: str, words: str) -> None:
    expect(words in text, f"no {words!r} in: {text}")


@contextmanager
def unit_settings(lines: str) -> Iterator[None]:
    """Adds to the daemon's unit, from its next start on."""
    path = Path("/run/systemd/system/numasteer.service.d/lab.conf")
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"[Service]\n{lines}\n")
    run("systemctl", "daemon-reload")
    try:
        yield
    finally:
        path.unlink()
        run("systemctl", "daemon-reload")
