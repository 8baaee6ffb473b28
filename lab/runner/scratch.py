"""For benchmarks on this machine: a scratch cluster, and a daemon attached to it."""

import json
import os
import pwd
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.lock import exclusive
from runner.qemu import GUEST_LOCK


@dataclass(frozen=True)
class Reading:
    at: float
    cpu_seconds: float
    resident_mb: float
    descriptors: int

    @classmethod
    def of(cls, pid: int) -> "Reading":
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        own_and_childrens_ticks, resident_pages = sum(map(int, fields[11:15])), int(fields[21])
        return cls(
            time.monotonic(),
            own_and_childrens_ticks / os.sysconf("SC_CLK_TCK"),
            resident_pages * resource.getpagesize() / 2**20,
            len(os.listdir(f"/proc/{pid}/fd")),
        )

    def percent_since(self, earlier: "Reading") -> float:
        """Of one core."""
        return 100 * (self.cpu_seconds - earlier.cpu_seconds) / (self.at - earlier.at)


class Scratch:
    """A cluster in a temporary directory, with pgbench's tables."""

    def __init__(self, directory: Path, name: str = "server") -> None:
        self.home, self.data_dir = directory / name, directory / name / "data"
        self._owner = pwd.getpwnam("postgres") if os.geteuid() == 0 else pwd.getpwuid(os.geteuid())
        servers = Path("/usr/lib/postgresql").glob("*/bin/postgres")
        self._bin_dir = max(servers, key=lambda path: float(path.parts[-3])).parent
        self.home.mkdir()
        os.chown(self.home, self._owner.pw_uid, self._owner.pw_gid)

    def spawn(self, program: str, *arguments: str | Path) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [self._bin_dir / program, *arguments],
            user=self._owner.pw_uid,
            cwd=self.home,
            env={"PGHOST": str(self.home), "PGDATABASE": "postgres", "PGDATA": str(self.data_dir)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, program: str, *arguments: str | Path) -> str:
        process = self.spawn(program, *arguments)
        output = process.communicate()[0]
        if process.returncode != 0:
            sys.exit(f"{program} failed:\n{output}")
        return output

    def clients(self) -> int:
        query = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'"
        return int(self.run("psql", "-XAtc", query))

    @contextmanager
    def running(
        self, connections: int, scale: int = 5, buffers: str = "128MB", trusted: str | None = None
    ) -> Iterator[None]:
        """It takes TCP only from a `trusted` address, which is for a private network namespace."""
        self.run("initdb", "--no-sync", "--auth=peer")
        if trusted:
            with (self.data_dir / "pg_hba.conf").open("a") as rules:
                rules.write(f"host all all {trusted}/32 trust\n")
        options = f"-k {self.home} -c listen_addresses={'0.0.0.0' if trusted else ''}"
        options += f" -c max_connections={connections + 20} -c shared_buffers={buffers}"
        self.run("pg_ctl", "start", "--log=log", f"--options={options}")
        try:
            self.run("pgbench", "--initialize", f"--scale={scale}")
            yield
        finally:
            self.run("pg_ctl", "stop", "--mode=immediate")


@contextmanager
def ending(process: subprocess.Popen[str]) -> Iterator[subprocess.Popen[str]]:
    try:
        yield process
        if process.poll() is not None:
            sys.exit(f"{process.args!r} ended early")
    finally:
        process.send_signal(signal.SIGTERM)
        process.communicate()


def wait_until(what: str, holds: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 120
    while not holds():
        if time.monotonic() > deadline:
            sys.exit(f"waited in vain for {what}")
        time.sleep(0.5)


@contextmanager
def machine_to_ourselves() -> Iterator[Path]:
    """Keeps guests and other benchmarks away, and gives a directory that the cluster can reach."""
    with (
        exclusive(GUEST_LOCK, "a guest or another benchmark to finish"),
        tempfile.TemporaryDirectory() as directory,
    ):
        os.chmod(directory, 0o755)
        yield Path(directory)


class Attached:
    """A daemon for the cluster, or without one for all. It changes no kernel setting."""

    def __init__(
        self, bin_dir: Path, directory: Path, cluster: Scratch | None, **sections: object
    ) -> None:
        self._bin_dir, self._policy = bin_dir, directory / "policy.yaml"
        self._places = [f"--state-dir={directory}/state", f"--socket={directory}/socket"]
        policy: dict[str, Any] = {"clusters": "all"}
        if cluster:
            policy = {"engine": {"mode": "attach", "data_dir": str(cluster.data_dir)}}
        self._policy.write_text(json.dumps({"version": 1, **policy, **sections}))

    def spawn(self) -> subprocess.Popen[str]:
        options = ["--no-host", "--log-level=warn", f"--policy={self._policy}", *self._places]
        return subprocess.Popen([f"{self._bin_dir}/numasteerd", *options], text=True)

    def ctl(self, *arguments: str) -> None:
        command = [f"{self._bin_dir}/numasteerctl", *self._places, *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    def status(self) -> dict[str, Any]:
        """Empty until the daemon answers."""
        ask = [f"{self._bin_dir}/numasteerctl", *self._places, "status", "--json"]
        answer = subprocess.run(ask, check=False, capture_output=True)
        return json.loads(answer.stdout) if answer.returncode == 0 else {}
