"""numasteerd under systemd, and numasteerctl."""

import json
import socket
import subprocess
from pathlib import Path
from typing import Any

from guest.check import expect, wait_until
from guest.postgres import LAUNCH_DATA_DIR, Cluster
from guest.protocol import Json
from guest.shell import run, unit_property

UNIT = "numasteer.service"
ENGINE_UNIT = "numasteer-engine.service"
POLICY_FILE = Path("/etc/numasteer/policy.yaml")
SOCKET = "/run/numasteer/control.sock"
STATE_DIR = Path("/var/lib/numasteer")


def launch_policy(
    *, shared_buffers: str = "128MB", huge_pages: bool = False, **sections: Json
) -> Json:
    """`postgres-oltp`, launching the prebuilt cluster. Keys in `sections` replace its own."""
    policy: Json = {
        "version": 1,
        "extends": "postgres-oltp",
        "host": {"hugepages": "auto" if huge_pages else "off"},
        "engine": {
            "mode": "launch",
            "data_dir": str(LAUNCH_DATA_DIR),
            "user": "postgres",
            "port": 5432,
            "socket_dir": "/run/postgresql",
            "settings": {"shared_buffers": shared_buffers, "max_connections": "250"},
        },
    }
    for name, keys in sections.items():
        policy[name] = {**policy.get(name, {}), **keys}
    return policy


def write_policy(policy: Json | str, path: Path = POLICY_FILE) -> Path:
    """Writes YAML text, or a dictionary as JSON, which is YAML too."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Renamed into place, so that a watching daemon never reads half a policy.
    draft = path.with_name(f".{path.name}.new")
    draft.write_text(policy if isinstance(policy, str) else json.dumps(policy, indent=2))
    return draft.replace(path)


class Daemon:
    def start(self, policy: Json | str | None = None) -> None:
        """Starts the daemon and waits until it answers. Without a policy, the last one holds."""
        if policy is not None:
            write_policy(policy)
        run("systemctl", "reset-failed", UNIT, check=False)
        if unit_property(UNIT, "LoadState") == "loaded":
            run("systemctl", "start", UNIT)
        else:
            run("systemd-run", "--unit", UNIT, "--collect", "numasteerd", "--policy", POLICY_FILE)
        wait_until("the daemon to answer", self.status)

    def launch(self, policy: Json | str | None = None) -> Cluster:
        """Starts the daemon and waits for its engine."""
        self.start(policy)
        return self.wait_for_engine()

    def wait_for_engine(self, timeout: float = 120) -> Cluster:
        def running_engine() -> Json:
            engine: Json = self.status()["engine"]
            expect(engine["state"] == "running", f"it is {engine['state']}")
            return engine

        engine = wait_until("the engine to run", running_engine, timeout=timeout, interval=1)
        return Cluster(engine["socket_dir"], engine["port"], engine["user"])

    def stop(self) -> None:
        run("systemctl", "stop", UNIT)

    def kill(self) -> None:
        run("systemctl", "kill", "--kill-whom=main", "--signal=KILL", UNIT)

    def pid(self) -> int:
        """0 when it does not run."""
        return int(unit_property(UNIT, "MainPID"))

    def reload(self, policy: Json | str) -> None:
        write_policy(policy)
        self.ctl("reload")

    def ctl(
        self, *arguments: str | int | Path, check: bool = True, user: str | None = None
    ) -> subprocess.CompletedProcess[str]:
        return run("numasteerctl", *arguments, check=check, user=user)

    def json(self, *arguments: str | int | Path) -> Any:
        return json.loads(self.ctl("--json", *arguments).stdout)

    def status(self) -> Json:
        status: Json = self.json("status")
        return status

    def status_by_socket(self) -> Json:
        """Starts no program, which takes a busy emulated guest seconds."""
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(SOCKET)
            connection.sendall(b'{"version":1,"command":"status"}\n')
            reply: Json = json.loads(connection.makefile().readline())
        status: Json = reply["ok"]
        return status

    def log(self, lines: int = 1000) -> str:
        """This scenario's journal of the daemon and of the engine that it launched."""
        units = ("--unit", UNIT, "--unit", ENGINE_UNIT)
        return run("journalctl", "-q", "-o", "short-monotonic", "-n", lines, *units).stdout
