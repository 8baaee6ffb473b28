"""Incidents that need a limit, a slow disk or a container. lab/incidents stages the others."""

import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from guest import staging
from guest.check import expect, wait_until
from guest.machine import Guest
from guest.postgres import BIN_DIR, Cluster
from guest.scenario import scenario
from guest.servers import container, wait_ready
from guest.shell import run
from guest.staged_cases import idle_transaction
from guest.staging import Case, Names, Stage

_DATA = Path("/srv/lab/alpha")
_UNIT, _SLICE = "alpha.service", "shared.slice"
_ROOT_DISK, _PAYLOAD_DISK = "/dev/vda", "/dev/vdb"
_WAL_DISK = "slow-wal"
_RATE = 15


@contextmanager
def _limited(unit: str, name: str, value: str) -> Iterator[Names]:
    run("systemctl", "set-property", "--runtime", unit, f"{name}={value}")
    try:
        yield {"unit": unit}
    finally:
        # systemd leaves an I/O limit in force when it is only dropped.
        none = f"{_ROOT_DISK} infinity" if name.startswith("IO") else ""
        run("systemctl", "set-property", "--runtime", unit, f"{name}={none}")


@contextmanager
def _in_unit(name: str, *command: str) -> Iterator[Names]:
    run("systemd-run", f"--unit={name}", f"--slice={_SLICE}", "--collect", *command)
    try:
        yield {"unit": f"{name}.service"}
    finally:
        run("systemctl", "kill", "--signal=KILL", name, check=False)


@contextmanager
def quota_of_the_unit(_: Stage) -> Iterator[Names]:
    with _limited(_UNIT, "CPUQuota", "4%") as culprit:
        yield culprit


@contextmanager
def quota_of_its_slice(stage: Stage) -> Iterator[Names]:
    with _limited(_SLICE, "CPUQuota", "40%") as culprit, stage.loop("busy", "--select-only", 2):
        yield culprit


@contextmanager
def query_over_the_memory_limit(stage: Stage) -> Iterator[Names]:
    hog = stage.session(
        "hog", "SELECT length(repeat(repeat('x', 1000000), 400 + 0 * pg_backend_pid()))"
    )
    with hog as culprit, _limited(_UNIT, "MemoryHigh", "120M"):
        yield culprit


@contextmanager
def neighbour_over_the_memory_limit(_: Stage) -> Iterator[Names]:
    hog = _in_unit("cache", "dd", "if=/dev/zero", "of=/dev/null", "bs=400M")
    with hog as culprit, _limited(_SLICE, "MemoryHigh", "140M"):
        yield {**culprit, "command": "dd"}


@contextmanager
def query_killed_for_memory(stage: Stage) -> Iterator[Names]:
    grow = "DO $$DECLARE a text[]; BEGIN LOOP a := a || repeat('x', 4000000);"
    grow += " PERFORM pg_sleep(0.1); END LOOP; END$$"
    with _limited(_UNIT, "MemoryMax", "250M"), stage.session("greedy", grow) as culprit:
        backend = Path(f"/proc/{stage.pid_of('greedy')}")
        wait_until("the kernel to kill it", lambda: not backend.exists(), interval=0.2)
        yield culprit


@contextmanager
def limit_on_writes(_: Stage) -> Iterator[Names]:
    with _limited(_UNIT, "IOWriteIOPSMax", f"{_ROOT_DISK} 5") as culprit:
        yield culprit


@contextmanager
def neighbour_fills_the_disks_queue(_: Stage) -> Iterator[Names]:
    write = ["dd", "if=/dev/zero", "of=/srv/lab/dump", "bs=2M", "count=60", "oflag=direct"]
    with _limited(_SLICE, "IOWriteBandwidthMax", f"{_ROOT_DISK} 6M"), _in_unit("dump", *write):
        yield {"command": "dd", "unit": "dump.service"}


@contextmanager
def requested_checkpoint(stage: Stage) -> Iterator[Names]:
    stage.sql("UPDATE pgbench_accounts SET abalance = 1 WHERE aid % 100 = 0")
    limit = _limited(_UNIT, "IOWriteBandwidthMax", f"{_ROOT_DISK} 2M")
    with stage.session("backup", "SELECT pg_sleep(0.5)", "CHECKPOINT") as culprit, limit:
        yield culprit


@contextmanager
def checkpoint_for_wal(stage: Stage) -> Iterator[Names]:
    stage.sql("UPDATE pgbench_accounts SET abalance = 2 WHERE aid % 100 = 0")
    settings = ["max_wal_size = '32MB'", "checkpoint_completion_target = 0"]
    stage.sql(*(f"ALTER SYSTEM SET {it}" for it in settings), "SELECT pg_reload_conf()")
    # It would do most of its writing before the limit holds.
    run("pkill", "-STOP", "--full", "postgres: checkpointer")
    stage.sql("SELECT txid_current()", "SELECT pg_switch_wal()", "SELECT txid_current()")
    with _limited(_UNIT, "IOWriteBandwidthMax", f"{_ROOT_DISK} 2M"):
        run("pkill", "-CONT", "--full", "postgres: checkpointer")
        yield {"command": "checkpointer"}
    stage.sql("ALTER SYSTEM RESET ALL", "SELECT pg_reload_conf()")


@contextmanager
def gzips_in_a_unit(_: Stage) -> Iterator[Names]:
    gzips = "for n in 1 2 3 4; do gzip </dev/urandom >/dev/null & done; wait"
    with _in_unit("backup", "--property=CPUWeight=1000", "sh", "-c", gzips) as culprit:
        yield {**culprit, "command": "gzip"}


def _delay_wal(loop: str, milliseconds: int, verb: str = "reload") -> None:
    sectors = run("blockdev", "--getsz", loop).stdout.strip()
    table = f"--table=0 {sectors} delay {loop} 0 {milliseconds}"
    run("dmsetup", "--noudevsync", verb, _WAL_DISK, table)
    run("dmsetup", "--noudevsync", "resume", _WAL_DISK)


def _move_wal_to_a_disk_of_its_own() -> str:
    """Returns its loop device. The guest cannot make a file system, so it copies one."""
    image, mount = Path("/dev/shm/wal.img"), Path("/srv/lab/wal")
    shutil.copyfile(_PAYLOAD_DISK, image)
    loop = run("losetup", "--find", "--show", image).stdout.strip()
    _delay_wal(loop, 0, "create")
    run("dmsetup", "mknodes")
    run("mount", "--mkdir", f"/dev/mapper/{_WAL_DISK}", mount)
    shutil.rmtree(mount / "bin")
    run(BIN_DIR / "pg_resetwal", "--wal-segsize=1", _DATA, user="postgres")
    run("mv", _DATA / "pg_wal", mount)
    (_DATA / "pg_wal").symlink_to(mount / "pg_wal")
    return loop


def _start_server() -> Cluster:
    unit = [f"--unit={_UNIT}", f"--slice={_SLICE}", "--uid=postgres", "--collect"]
    unit += ["--property=OOMPolicy=continue", "--property=IOAccounting=yes"]
    settings = ["--shared_buffers=96MB", "--fsync=on", "--synchronous_commit=on"]
    settings += ["--autovacuum=off", "--checkpoint_flush_after=0", "--min_wal_size=32MB"]
    run("systemd-run", *unit, BIN_DIR / "postgres", "-D", _DATA, *settings)
    return wait_ready(Cluster())


def _suite(guest: Guest, name: str, cluster: Cluster, cases: Sequence[Case]) -> None:
    run("systemctl", "set-environment", "NUMASTEER_LOG=trace")
    guest.daemon.start({"version": 1, "extends": "observe-only", "clusters": "all"})
    run("systemctl", "unset-environment", "NUMASTEER_LOG")
    wait_until("the daemon to watch", lambda: "\nClients " in guest.daemon.ctl("status").stdout)
    environment = {**cluster.environment, "PGDATABASE": "shop"}
    stage = Stage(BIN_DIR, environment, Path("/tmp"), lambda pid: cluster.pids_here([pid])[0])
    staged = staging.play(stage, cases, _RATE)
    time.sleep(1)
    guest.daemon.kill()
    evidence = Path(f"/tmp/{name}.jsonl")
    staging.write_evidence(evidence, guest.daemon.log(10_000), staged)
    guest.keep(evidence)
    print(guest.daemon.ctl("why").stdout)
    right = staging.score(staged, lambda *at: guest.daemon.json("why", *at))
    guest.record(right=right, staged=len(staged))
    expect(right >= 0.9 * len(staged), f"only {right} of {len(staged)} were right")


@scenario(nodes=1, cpus=2, node_memory_mb=2048, own_boot=True)
def incidents_under_limits(guest: Guest) -> None:
    """`why` names quotas, memory limits, a busy disk, checkpoints and a neighbouring unit."""
    cases = [
        Case("throttled", quota_of_the_unit),
        Case("disk", limit_on_writes),
        Case("checkpoint", requested_checkpoint),
        Case("memory", query_over_the_memory_limit),
        Case("other_process", gzips_in_a_unit),
        Case("throttled", quota_of_its_slice),
        Case("disk", neighbour_fills_the_disks_queue),
        Case("checkpoint", checkpoint_for_wal),
        Case("memory", neighbour_over_the_memory_limit),
    ]
    _suite(guest, "limits", _start_server(), cases)


@scenario(nodes=1, cpus=2, node_memory_mb=2048)
def incidents_in_a_container(guest: Guest) -> None:
    """`why` names a lock's holder by the host's pid, and the container's quota."""
    with container("box") as server:
        scope = f"libpod-{server.podman('inspect', '--format={{.Id}}', 'box').strip()}.scope"

        @contextmanager
        def quota_of_the_container(_: Stage) -> Iterator[Names]:
            with _limited(scope, "CPUQuota", "4%") as culprit:
                yield culprit

        cases = [Case("lock", idle_transaction), Case("throttled", quota_of_the_container)]
        _suite(guest, "container", server, cases)


@scenario(nodes=1, cpus=2, node_memory_mb=2048, own_boot=True)
def incidents_of_a_slow_disk_and_a_kill(guest: Guest) -> None:
    """`why` names a device that takes 100 ms a write, and the query that the kernel kills."""
    loop = _move_wal_to_a_disk_of_its_own()

    @contextmanager
    def slow_device(_: Stage) -> Iterator[Names]:
        _delay_wal(loop, 100)
        yield {}
        _delay_wal(loop, 0)

    cases = [Case("disk", slow_device), Case("crash", query_killed_for_memory)]
    _suite(guest, "slow-disk", _start_server(), cases)
