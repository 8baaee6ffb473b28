"""Further servers on the guest, each with the tenant SHOP: in units of their own, and in podman."""

import pwd
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from guest import kernel
from guest.check import wait_until
from guest.postgres import BIN_DIR, Cluster
from guest.shell import run

PORTS = {"alpha": 5441, "beta": 5442, "gamma": 5443}
_SHARED_BUFFERS = "--shared_buffers=64MB"
_IMAGE = "localhost/postgres"
_ROOTLESS_USER = "tenant"


def start_unit(name: str) -> Cluster:
    """Starts /srv/lab/NAME as NAME.service."""
    server = [str(BIN_DIR / "postgres"), "-D", f"/srv/lab/{name}", "-p", str(PORTS[name])]
    unit = [f"--unit={name}", "--uid=postgres", "--collect", "--property=KillSignal=SIGINT"]
    run("systemd-run", *unit, "--property=KillMode=mixed", *server, _SHARED_BUFFERS)
    return wait_ready(Cluster(port=PORTS[name]))


def wait_ready(cluster: Cluster) -> Cluster:
    wait_until("the server", lambda: cluster.program("pg_isready", "--dbname=postgres"))
    return cluster


@dataclass(frozen=True)
class Container(Cluster):
    """It has no network, its own port 5432 and its own user. Clients use a second socket."""

    name: str = ""
    rootless: bool = False

    def podman(self, *arguments: str | Path) -> str:
        if not self.rootless:
            return run("podman", *arguments).stdout
        account = pwd.getpwnam(_ROOTLESS_USER)
        runtime_dir = Path(f"/run/user/{account.pw_uid}")
        run("install", "-d", "-o", _ROOTLESS_USER, runtime_dir)
        env = {"HOME": account.pw_dir, "XDG_RUNTIME_DIR": str(runtime_dir)}
        # The guest has no login sessions, and so no user's systemd to delegate a cgroup.
        options = ["--cgroup-manager=cgroupfs", "--events-backend=file"]
        return run("podman", *options, *arguments, user=_ROOTLESS_USER, env=env).stdout

    def postmaster_pid(self) -> int:
        return int(self.podman("inspect", "--format={{.State.Pid}}", self.name))

    def pids_here(self, its_pids: Sequence[int]) -> list[int]:
        """Every backend's title has the cluster's name."""
        ours = run("pgrep", "-f", f"^postgres: {self.name}: .* shop ").stdout.split()
        inner = {int(kernel.process_status(int(pid))["NSpid"].split()[-1]): pid for pid in ours}
        return [int(inner[pid]) for pid in its_pids]


@contextmanager
def container(name: str, rootless: bool = False) -> Iterator[Container]:
    sockets = Path(f"/run/sockets-of-{name}")
    sockets.mkdir(exist_ok=True)
    sockets.chmod(0o777)
    server = Container(str(sockets), 5432, "nobody", name, rootless)
    if _IMAGE not in server.podman("images"):
        server.podman("import", "/srv/lab/postgres-image.tar", _IMAGE)
    volume = "/srv/lab/rootless-volume" if rootless else "/srv/lab/volume"
    mounts = [f"--volume={volume}:/data", f"--volume={sockets}:/sockets"]
    mounts += ["--mount=type=tmpfs,destination=/run/postgresql,tmpfs-mode=1777"]
    options = ["--detach", f"--name={name}", "--network=none", "--user=postgres"]
    options += ["--stop-signal=SIGINT", *(["--cgroups=disabled"] if rootless else [])]
    settings = ["-k", "/var/run/postgresql,/sockets", _SHARED_BUFFERS, f"--cluster_name={name}"]
    settings += ["--listen_addresses=", "--jit=off"]
    try:
        server.podman("run", *options, *mounts, _IMAGE, BIN_DIR / "postgres", "-D/data", *settings)
        wait_ready(server)
        yield server
    finally:
        if name in server.podman("ps", "--all"):
            print(server.podman("logs", "--tail=3", name), end="")
            server.podman("rm", "--force", name)
