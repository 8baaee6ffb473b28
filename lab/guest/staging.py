"""Staging incidents on a real server, and scoring `why`. It runs in the guest and outside it."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Names = dict[str, str | int]
# An incident ends after 5 s without a sign, and counts after 4 s with one.
PAUSE_SECONDS, HOLD_SECONDS = 7, 7
START_TOLERANCE = 3
CPUS = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Stage:
    """A server with pgbench's tables. Its clients run as `postgres`."""

    bin_dir: Path
    environment: dict[str, str]
    # For the clients' scripts.
    directory: Path
    # From the pid that the server gives a process.
    host_pid: Callable[[int], int] = int

    def client(self, name: str, program: str, *arguments: str) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [self.bin_dir / program, *arguments],
            user="postgres",
            cwd="/",
            env={**self.environment, "PGAPPNAME": name},
            stdout=subprocess.PIPE if name == "stage" else subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            text=True,
        )

    def sql(self, *statements: str) -> str:
        """Waits for a server that recovers."""
        for _ in range(200):
            psql = self.client("stage", "psql", "-XAtq", *(f"--command={it}" for it in statements))
            output = psql.communicate()[0]
            if psql.returncode == 0:
                return output.strip()
            if psql.returncode != 2:
                break
            time.sleep(0.3)
        raise RuntimeError(f"{statements} failed")

    def pid_of(self, name: str) -> int:
        query = f"SELECT min(pid) FROM pg_stat_activity WHERE application_name = '{name}'"
        while not (pid := self.sql(query)):
            time.sleep(0.1)
        return self.host_pid(int(pid))

    @contextmanager
    def _running(self, name: str, program: str, *arguments: str) -> Iterator[Names]:
        process = self.client(name, program, *arguments)
        try:
            yield {"application": name}
        finally:
            process.kill()
            process.wait()
            theirs = f"FROM pg_stat_activity WHERE application_name = '{name}'"
            self.sql(f"SELECT count(pg_terminate_backend(pid)) {theirs}")

    def session(self, name: str, *commands: str) -> AbstractContextManager[Names]:
        return self._running(name, "psql", "-X", *(f"--command={it}" for it in commands))

    def loop(
        self, name: str, script: str, clients: int, *options: str
    ) -> AbstractContextManager[Names]:
        """The script may be one of pgbench's own, such as `--select-only`."""
        if not script.startswith("--"):
            (self.directory / f"{name}.sql").write_text(script + "\n")
            script = f"--file={self.directory}/{name}.sql"
        common = ["--no-vacuum", "--time=86400", f"--client={clients}"]
        return self._running(name, "pgbench", script, *common, *options)


@dataclass(frozen=True)
class Case:
    cause: str
    # The trouble lasts for as long as the context, which gives the culprit and may add to it later.
    stage: Callable[[Stage], AbstractContextManager[Names]]
    # A second cause that must be told too.
    also: str | None = None

    @property
    def name(self) -> str:
        return self.stage.__name__.replace("_", "-")


@dataclass(frozen=True)
class Staged:
    name: str
    cause: str
    also: str | None
    culprit: Names
    at: float


def play(stage: Stage, cases: Sequence[Case], rate: int) -> list[Staged]:
    """Stages each case in turn, beside so many ordinary transactions a second."""
    staged = []
    for case in cases:
        # Transactions that fall behind are skipped, or catching up would be an incident too.
        load = [f"--rate={rate}", "--latency-limit=500", "--protocol=prepared"]
        with stage.loop("web", "--builtin=tpcb-like", 4, *load):
            time.sleep(PAUSE_SECONDS)
            with case.stage(stage) as culprit:
                staged.append(Staged(case.name, case.cause, case.also, culprit, time.time()))
                time.sleep(HOLD_SECONDS)
    return staged


def score(staged: Sequence[Staged], why: Callable[..., Any]) -> int:
    """Prints a line for each, and returns how many were right. `why` gives the command's JSON."""
    right = 0
    for case in staged:
        moment = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(case.at + START_TOLERANCE + 1))
        first = next(iter(why("--at", moment)["incidents"]), None)
        found, is_right = "nothing", False
        if first:
            causes = [first["cause"], *(it["cause"] for it in first["also"])]
            late = first["start"] - case.at
            found = f"{' + '.join(causes)}, {late:+.1f} s, {json.dumps(first['culprit'])}"
            is_right = (
                causes[0] == case.cause
                and case.also in [None, *causes]
                and case.culprit.items() <= first["culprit"].items()
                and abs(late) <= START_TOLERANCE
            )
        right += is_right
        print(f"{'right' if is_right else 'WRONG'}  {case.name:33}{found}", flush=True)
    return right


def write_evidence(path: Path, log: str, staged: Sequence[Staged]) -> None:
    """The cases, and each second that a daemon at the log level `trace` judged, for a replay."""
    seconds = [line[line.find("{") :] for line in log.splitlines() if '"late_commits"' in line]
    path.write_text("\n".join([json.dumps([vars(it) for it in staged]), *seconds]) + "\n")


@contextmanager
def programs(count: int, *command: str) -> Iterator[None]:
    """Each has a session of its own, as each backend has, so that the kernel weighs them alike."""
    started = [
        subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True)
        for _ in range(count)
    ]
    try:
        yield
    finally:
        for process in started:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
