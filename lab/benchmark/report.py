"""Writes the benchmark's page and chart."""

import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import median

from benchmark import chart
from benchmark.results import Run
from benchmark.summary import (
    SETTLED_BAND,
    SMOOTHING_READINGS,
    Panel,
    final_remote,
    panels,
    seconds_to_settle,
)
from guest import contest

_CHART_FILE = "remote-share.svg"

_PAGE = """\
# Placement beside its peers

<!-- Written by lab/bench from results.json; edit lab/benchmark/report.py instead. -->

How much of PostgreSQL's buffer access is remote under numasteer, and under what an administrator
could use instead. These figures come from [the lab](../lab.md), where remote memory is no slower
than local. They show placement, and say nothing about throughput.

![Remote share over time, one line a run]({chart_file})

Each cell is the median of the runs, with their range.

{tables}

## Reading the tables

- A peer can beat numasteer on bytes moved or on time to settle by leaving the remote share high.
  Read those two columns beside the first.
- The kernel's balancing does not move huge pages of the pool, so there it moves only other memory.
  On small pages its result differs widely between runs and between hosts.
- numad passes over processes that use little CPU and memory, and the lab's backends are small. It
  may do more on a real server.

## Method

Every run boots a new guest with one CPU and one database for each node, and puts {clients}
read-only pgbench clients on each database. A run with a failed transaction is not recorded.

- All contenders start from the same full buffers. On small pages the databases are read in
  together, by turns. On huge pages they are read in one after another, which for numasteer is
  `engine.prewarm`.
- numasteer runs `postgres-oltp` with no rules. numad runs as Debian's unit starts it. The kernel's
  balancing is off in every row but its own. Debian's kernels turn it on by default, so
  `numa_balancing=1` is what an untouched Debian host does; first touch is the kernel with it off.
- Contenders that can move things run for {run_seconds} s. First touch and `numactl` move nothing,
  so they stop once the mean of {flat_readings} readings is within {flat_tolerance} of the
  {flat_readings} before.
- The oracle watches for {watch} s in every {period}. Its own CPU use can make the scheduler move
  backends, which would handicap the kernel's balancing. So on small pages that also runs
  "unwatched", with no reading before the last {final_seconds} s.
- **Remote share** is the mean of the oracle's readings over a run's last {final_seconds} s.
- **Time to settle** runs from the start of the load until the mean of {smoothing} successive
  readings stays within {band} of that final share, however high it is.
  "never" means that it did not settle before the last {final_seconds} s.
- **Moved** is `pgmigrate_success` in /proc/vmstat, from before the server starts. It counts every
  page that the guest's kernel migrated, private ones included.

Measured on {hosts}, with guest kernel {releases}. The host's load average, which
includes the guest, was {loads}. On a busier host every contender gets less done in the same time.

## Running it

```sh
make bench                                        # measure the runs that results.json lacks
make bench BENCH=--fresh                          # measure everything again (over an hour)
make bench BENCH='--fresh --contender numasteer'  # measure one contender again
lab/bench --report                                # write this page and the chart again
```

[results.json](results.json) holds every reading.
"""


def write_report(runs: Sequence[Run], directory: Path) -> None:
    if not runs:
        return
    measured = panels(runs)
    loads = [run.host_load for run in runs]
    page = _PAGE.format(
        chart_file=_CHART_FILE,
        tables="\n\n".join(map(_table, measured)),
        clients=contest.CLIENTS_PER_TENANT,
        run_seconds=contest.RUN_SECONDS,
        watch=contest.WATCH_SECONDS,
        period=contest.READING_PERIOD_SECONDS,
        flat_readings=contest.FLAT_READINGS,
        flat_tolerance=contest.FLAT_TOLERANCE,
        final_seconds=contest.FINAL_SECONDS,
        smoothing=SMOOTHING_READINGS,
        band=SETTLED_BAND,
        hosts="; ".join(sorted({run.host for run in runs})),
        releases=" and ".join(sorted({run.release for run in runs})),
        loads=f"{min(loads)} to {max(loads)}",
    )
    (directory / "README.md").write_text(page)
    (directory / _CHART_FILE).write_text(chart.render(measured))


def _table(panel: Panel) -> str:
    lines = [
        f"## {panel.title}",
        "",
        "| Contender | Runs | Remote share | Time to settle, s | Moved, MB |",
        "|---|---|---|---|---|",
    ]
    for name, runs in panel.runs.items():
        contender = contest.CONTENDERS[name]
        cells = [
            contender.title,
            str(len(runs)),
            _median_and_range(map(final_remote, runs), "{:.2f}".format),
            _settling(contender, runs),
            _median_and_range((run.moved_bytes / 2**20 for run in runs), "{:.0f}".format),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _settling(contender: contest.Contender, runs: Sequence[Run]) -> str:
    if not contender.moves_things:
        return "moves nothing"
    if not contender.watched:
        return "not measured"
    times = (math.inf if (at := seconds_to_settle(run)) is None else at for run in runs)
    return _median_and_range(times, _seconds)


def _seconds(value: float) -> str:
    return "never" if math.isinf(value) else f"{value:.0f}"


def _median_and_range(values: Iterable[float], show: Callable[[float], str]) -> str:
    ordered = sorted(values)
    low, middle, high = show(ordered[0]), show(median(ordered)), show(ordered[-1])
    return middle if low == high else f"{middle} ({low} to {high})"
