"""Throughput with the daemon and without it, for the benchmarks that run on this machine."""

import ctypes
import fcntl
import math
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import time
from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from runner.scratch import Scratch, ending, wait_until

WINDOW_SECONDS = 1
REPORTS = ("--progress=1", "--progress-timestamp")
# Far shorter than a virtual machine's changes of speed, and than the daemon's shortest timer.
TURN_SECONDS = (0.025, 0.075)
# So many frozen turns, with those between them, give one ratio.
TURNS_A_PAIR = 100
SYS_PIDFD_GETFD = 438
PERF_EVENT_IOC_ENABLE, PERF_EVENT_IOC_DISABLE = 0x2400, 0x2401


@dataclass(frozen=True)
class Ratio:
    """The geometric mean of some pairs' ratios, and its 95% interval."""

    mean: float
    low: float
    high: float
    pairs: int

    @classmethod
    def of(cls, ratios: Sequence[float]) -> "Ratio":
        logs, pairs = [math.log(ratio) for ratio in ratios], len(ratios)
        mean, error = statistics.fmean(logs), statistics.stdev(logs) / math.sqrt(pairs)
        # Student's t at 95%, to within 1% from 10 pairs up.
        margin = (1.96 + 2.6 / (pairs - 1)) * error
        return cls(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin), pairs)

    def __str__(self) -> str:
        return f"{self.mean:.3f} (95%: {self.low:.3f} to {self.high:.3f}; {self.pairs} pairs)"


def whole_seconds_of_tps(loads: Sequence[subprocess.Popen[str]]) -> float:
    """From each pgbench's next reports that began after now."""
    since = time.time()

    def tps(pgbench: subprocess.Popen[str]) -> float:
        rates = []
        for line in pgbench.stdout or ():
            report = re.match(r"progress: ([\d.]+) s, ([\d.]+) tps", line)
            if report and float(report[1]) - 1 >= since:
                rates.append(float(report[2]))
            if len(rates) == WINDOW_SECONDS:
                return statistics.fmean(rates)
        sys.exit("pgbench ended early")

    return sum(map(tps, loads))


@contextmanager
def load_on(
    cpu: int, cluster: Scratch, output: Sequence[str] = REPORTS
) -> Iterator[subprocess.Popen[str]]:
    """A client and its backend share one CPU, and keep it full. Left to the scheduler, their
    throughput varies with where they land by far more than is to be measured."""
    name = f"cpu{cpu}-{time.monotonic_ns()}"
    load = ["--no-vacuum", "--select-only", "--protocol=prepared", f"application_name={name}"]
    backend = (
        f"SELECT pid FROM pg_stat_activity WHERE application_name = '{name}' AND query ~ 'abalance'"
    )
    with ending(cluster.spawn("pgbench", "--time=86400", *output, *load)) as pgbench:
        wait_until("the client to connect", lambda: bool(cluster.run("psql", "-XAtc", backend)))
        for pid in (pgbench.pid, int(cluster.run("psql", "-XAtc", backend))):
            os.sched_setaffinity(pid, {cpu})
        yield pgbench


def compare(
    loads: Sequence[subprocess.Popen[str]],
    daemon: Callable[[], AbstractContextManager[object]],
    pairs: int,
) -> Ratio:
    """Prints tps while `daemon` runs over tps while it does not."""
    ratios = []
    # Without, with, with, without: so drift favours neither side.
    for _ in range(pairs // 2):
        before = whole_seconds_of_tps(loads)
        with daemon():
            first, second = whole_seconds_of_tps(loads), whole_seconds_of_tps(loads)
        ratios += [first / before, second / whole_seconds_of_tps(loads)]
    ratio = Ratio.of(ratios)
    print(f"tps with it over tps without: {ratio}", flush=True)
    return ratio


@contextmanager
def sampler_of(daemon: int) -> Iterator[list[int]]:
    """Copies of the daemon's perf events, which go on interrupting the CPUs while it is frozen."""
    libc = ctypes.CDLL(None, use_errno=True)
    with ExitStack() as stack:
        process, events = os.pidfd_open(daemon), []
        stack.callback(os.close, process)
        for link in Path(f"/proc/{daemon}/fd").iterdir():
            if link.resolve().name == "anon_inode:[perf_event]":
                events.append(libc.syscall(SYS_PIDFD_GETFD, process, int(link.name), 0))
                if events[-1] < 0:
                    sys.exit(f"cannot reach the sampler: {os.strerror(ctypes.get_errno())}")
                stack.callback(os.close, events[-1])
        if not events:
            sys.exit("the daemon is not sampling, so its whole cost cannot be measured")
        yield events


def frozen_turns(daemon: int, sampler: Sequence[int], count: int) -> Iterator[tuple[float, float]]:
    """Stops the daemon for half of the time, at random so that no timer keeps step with it."""
    for _ in range(count):
        time.sleep(random.uniform(*TURN_SECONDS))
        os.kill(daemon, signal.SIGSTOP)
        try:
            for event in sampler:
                fcntl.ioctl(event, PERF_EVENT_IOC_DISABLE)
            since = time.time()
            time.sleep(random.uniform(*TURN_SECONDS))
            until = time.time()
        finally:
            for event in sampler:
                fcntl.ioctl(event, PERF_EVENT_IOC_ENABLE)
            os.kill(daemon, signal.SIGCONT)
        yield since, until


def compare_with_frozen(cluster: Scratch, daemon: int, pairs: int) -> Ratio:
    """Prints tps over the whole time, in which `daemon` does all its work, over tps in the moments
    for which it and its sampler are frozen. So the host's changes of speed cancel out."""
    log = ["--log", "--log-prefix=ended", "--sampling-rate=0.1"]
    with ExitStack() as loads, sampler_of(daemon) as sampler:
        for cpu in os.sched_getaffinity(0):
            loads.enter_context(load_on(cpu, cluster, log))
        blocks = [
            (time.time(), list(frozen_turns(daemon, sampler, TURNS_A_PAIR))) for _ in range(pairs)
        ]
        # What pgbench has yet to write out is lost, and its last line may be cut.
        time.sleep(1)
    logs = (file.read_text().splitlines()[:-1] for file in cluster.home.glob("ended.*"))
    times = (line.split()[4:6] for lines in logs for line in lines)
    ends = sorted(int(seconds) + int(microseconds) / 1e6 for seconds, microseconds in times)

    def rate(spans: Sequence[tuple[float, float]]) -> float:
        count = sum(bisect(ends, until) - bisect(ends, since) for since, until in spans)
        return count / sum(until - since for since, until in spans)

    ratio = Ratio.of([rate([(start, turns[-1][1])]) / rate(turns) for start, turns in blocks])
    print(f"tps with it over tps while it is frozen: {ratio}", flush=True)
    return ratio
