"""A server with little memory, loads that use it up, and what bystanders feel of them."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from guest.check import wait_until
from guest.libpq import Session, SqlError
from guest.postgres import BIN_DIR
from guest.shell import run

LIMIT_MB = 384
SLICE = "machine.slice"
_NAME = "runaway"
_IMAGE = "localhost/postgres"
_SOCKETS = Path("/run/sockets-of-runaway")
# What the server and the bystanders take of the limit before any load.
_AT_REST_MB = 50
_BYSTANDERS = 4

# The two loads below would take about 2 GB.
_ROW_BYTES = 8000
_PARALLEL_HASH = (
    "SELECT max(a.filler), max(length(b.pad)) FROM pgbench_accounts a LEFT JOIN"
    " (SELECT aid, concat(repeat('x', 6000), aid) AS pad FROM pgbench_accounts) b USING (aid)"
)
_FOR_PARALLEL_HASH = (
    "parallel_setup_cost=0",
    "parallel_tuple_cost=0",
    "enable_mergejoin=off",
    "enable_nestloop=off",
)


def sort_of(megabytes: int) -> str:
    rows = f"(SELECT generate_series(1, {(megabytes << 20) // _ROW_BYTES}) AS n) numbers"
    wide = f"SELECT n, repeat('x', {_ROW_BYTES}) || n AS pad FROM {rows} ORDER BY n DESC OFFSET 0"
    return f"SELECT count(pad) FROM ({wide}) sorted"


def hold(session: Session, first: int, megabytes: int) -> None:
    """Has a session keep memory for as long as it lives, in settings of its own."""
    setting = "set_config('held.k' || n, repeat(repeat('x', 1024), 1024), false)"
    last = first + megabytes - 1
    session.rows(f"SELECT count({setting}) FROM generate_series({first}, {last}) n")


class Place(Enum):
    HOST = "bare host"
    UNIT = "MemoryMax"
    PODMAN = "podman"


def connect(application: str, *settings: str) -> Session:
    # Otherwise libpq prints each session's warning of a crash.
    options = " ".join(f"-c {setting}" for setting in ("client_min_messages=error", *settings))
    names = {"user": "nobody", "dbname": "shop", "application_name": application}
    return Session("root", host=str(_SOCKETS), options=options, **names)


def _checkpointer() -> str:
    """Each start of the server's processes gives another."""
    with connect("probe") as session:
        columns = "SELECT pid || ' ' || backend_start FROM pg_stat_activity"
        return session.value(f"{columns} WHERE backend_type = 'checkpointer'")


@contextmanager
def server(place: Place, buffers: str = "64MB", prefix: Sequence[str] = ()) -> Iterator[None]:
    """Whatever ends it, it starts again. `prefix` is a command to start it under."""
    run("install", "-d", "-m", "777", _SOCKETS)
    settings = [f"--shared_buffers={buffers}", "--work_mem=4GB", "--fsync=off", "--jit=off"]
    settings += ["--listen_addresses=", "--autovacuum=off"]
    if place == Place.PODMAN:
        if _IMAGE not in run("podman", "images").stdout:
            run("podman", "import", "/srv/lab/postgres-image.tar", _IMAGE)
        options = ["--detach", f"--name={_NAME}", "--network=none", "--user=postgres"]
        options += [f"--memory={LIMIT_MB}m", "--shm-size=2g", "--restart=always"]
        options += ["--volume=/srv/lab/volume:/data", f"--volume={_SOCKETS}:/sockets"]
        options += ["--stop-signal=SIGINT", "--oom-score-adj=0"]
        run(
            "podman",
            "run",
            *options,
            _IMAGE,
            BIN_DIR / "postgres",
            "-D/data",
            "-k/sockets",
            *settings,
        )
        stop = ["podman", "rm", "--force", _NAME]
    else:
        # At its default size, /dev/shm would stop the parallel query by itself.
        run("mount", "-o", "remount,size=2g", "/dev/shm")
        properties = ["KillSignal=SIGINT", "KillMode=mixed", "OOMPolicy=continue", "Restart=always"]
        properties += [f"MemoryMax={LIMIT_MB}M"] if place == Place.UNIT else []
        unit = [f"--unit={_NAME}", f"--slice={SLICE}", "--uid=postgres", "--collect"]
        unit += [f"--property={one}" for one in properties]
        program = [str(BIN_DIR / "postgres"), "-D/srv/lab/alpha", f"-k{_SOCKETS}"]
        run("systemd-run", *unit, *prefix, *program, *settings)
        stop = ["systemctl", "stop", _NAME]
    # The kernel must not pick the scenario itself.
    own_score = Path("/proc/self/oom_score_adj")
    own_score.write_text("-1000")
    try:
        wait_until("the server", _checkpointer, interval=0.2)
        yield
    finally:
        own_score.write_text("0")
        run(*stop)
        run("mount", "-o", "remount,size=50%", "/dev/shm")


def unit_cgroup() -> Path:
    return Path(f"/sys/fs/cgroup/{SLICE}/{_NAME}.service")


def room_mb(place: Place) -> int:
    if place != Place.HOST:
        return LIMIT_MB - _AT_REST_MB
    lines = Path("/proc/meminfo").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("MemAvailable")) >> 10


@dataclass
class Outcome:
    has_restarted: bool = False
    done: int = 0
    # The bystanders' errors. A connection that is refused is a failed transaction too.
    failures: list[str] = field(default_factory=list)
    # The errors of those who caused it.
    errors: list[str] = field(default_factory=list)
    has_hung: bool = False
    seconds: float = 0

    def __str__(self) -> str:
        text = f"{int(self.has_restarted)} crash restarts, {len(self.failures)} of the bystanders'"
        text += f" {self.done + len(self.failures)} transactions failed, {self.seconds:.0f} s"
        return text + (", and the load had to be stopped" if self.has_hung else "")


class Trial:
    """One load beside the bystanders."""

    def __init__(self, room_mb: int) -> None:
        self.room_mb, self.outcome = room_mb, Outcome()
        self._sessions: list[Session] = []
        self._threads: list[threading.Thread] = []
        self._is_over = threading.Event()

    def session(self, application: str, *settings: str) -> Session:
        self._sessions.append(connect(application, *settings))
        return self._sessions[-1]

    def start(
        self, work: Callable[..., object], *arguments: object, is_innocent: bool = False
    ) -> None:
        def noting_errors() -> None:
            try:
                work(*arguments)
            except SqlError as error:
                (self.outcome.failures if is_innocent else self.outcome.errors).append(str(error))

        self._threads.append(threading.Thread(target=noting_errors))
        self._threads[-1].start()

    def _stand_by(self, account: int, session: Session | None) -> None:
        while not self._is_over.wait(0.1):
            try:
                session = session or connect("bystander")
                session.rows("UPDATE pgbench_accounts SET abalance = 1 WHERE aid = $1", account)
                self.outcome.done += 1
            except SqlError as error:
                self.outcome.failures.append(str(error))
                if session:
                    session.close()
                session = None
        if session:
            session.close()

    def _end_load(self) -> None:
        with connect("probe") as session:
            ours = "application_name NOT IN ('', 'bystander', 'probe')"
            session.rows(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {ours}")

    def run(self, load: Callable[["Trial"], None], patience: float = 25) -> Outcome:
        """After `patience` seconds the load is stopped: a host can thrash for minutes."""
        started, before = time.monotonic(), _checkpointer()
        bystanders = [
            threading.Thread(target=self._stand_by, args=(account + 1, connect("bystander")))
            for account in range(_BYSTANDERS)
        ]
        for thread in bystanders:
            thread.start()
        try:
            load(self)
            deadline = time.monotonic() + patience
            for thread in self._threads:
                thread.join(max(0, deadline - time.monotonic()))
            self.outcome.has_hung = any(thread.is_alive() for thread in self._threads)
            if self.outcome.has_hung:
                with suppress(SqlError):
                    self._end_load()
            for thread in self._threads:
                thread.join()
            # The postmaster may not have seen a kill yet, so a bystander has to get on first.
            done = self.outcome.done + 2 * _BYSTANDERS
            wait_until("the bystanders to go on", lambda: self.outcome.done > done, interval=0.1)
            self.outcome.has_restarted = wait_until("the server", _checkpointer) != before
        finally:
            self._is_over.set()
            for thread in bystanders:
                thread.join()
        for session in self._sessions:
            session.close()
        self.outcome.seconds = time.monotonic() - started
        return self.outcome


def one_sort(trial: Trial) -> None:
    trial.start(trial.session("hog").rows, sort_of(2000))


def twenty_sorts(trial: Trial) -> None:
    for session in [trial.session("hog") for _ in range(20)]:
        trial.start(session.rows, sort_of(2000))


def parallel_hash(trial: Trial) -> None:
    trial.start(trial.session("hog", *_FOR_PARALLEL_HASH).rows, _PARALLEL_HASH)


def idle_session(trial: Trial) -> None:
    """A sort that would fit by itself comes after an idle session has taken the room."""
    hold(trial.session("hog"), 0, trial.room_mb * 70 // 100)
    trial.start(trial.session("sort").rows, sort_of(trial.room_mb * 55 // 100), is_innocent=True)


def slow_growth(trial: Trial) -> None:
    """Twelve sessions each keep 1 MB more in turn, until they have asked for 1.5 times the room."""
    sessions = [trial.session("hog") for _ in range(12)]

    def grow() -> None:
        for step in range(trial.room_mb * 3 // 2):
            if not sessions:
                return
            session = sessions.pop(0)
            try:
                hold(session, step, 1)
            except SqlError as error:
                trial.outcome.errors.append(str(error))
                if "canceling statement" not in str(error):
                    continue
            sessions.append(session)

    trial.start(grow)


LOADS = (one_sort, twenty_sorts, parallel_hash, idle_session, slow_growth)


@contextmanager
def swap(megabytes: int) -> Iterator[None]:
    file = Path("/var/swap")
    with open(file, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as opened:
        os.posix_fallocate(opened.fileno(), 0, megabytes << 20)
    run("mkswap", file)
    run("swapon", file)
    try:
        yield
    finally:
        run("swapoff", file)
        file.unlink()
