"""Throughput with the daemon and without it, for the benchmarks that run on this machine."""

import math
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from runner.scratch import Scratch, ending, wait_until

WINDOW_SECONDS = 1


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
def load_on(cpu: int, cluster: Scratch) -> Iterator[subprocess.Popen[str]]:
    """A client and its backend share one CPU, and keep it full. Left to the scheduler, their
    throughput varies with where they land by far more than is to be measured."""
    name = f"cpu{cpu}"
    load = ["--no-vacuum", "--select-only", "--protocol=prepared", f"application_name={name}"]
    reports = ["--time=86400", "--progress=1", "--progress-timestamp"]
    backend = (
        f"SELECT pid FROM pg_stat_activity WHERE application_name = '{name}' AND query ~ 'abalance'"
    )
    with ending(cluster.spawn("pgbench", *reports, *load)) as pgbench:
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
