"""The figures of the table, derived from the raw readings."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from benchmark.results import Run
from guest.contest import CONTENDERS, FINAL_SECONDS, WORKLOADS

SETTLED_BAND = 0.05
SMOOTHING_READINGS = 3


@dataclass(frozen=True)
class Panel:
    """One workload on one kernel: each contender's runs."""

    title: str
    runs: dict[str, list[Run]]


def panels(runs: Sequence[Run]) -> list[Panel]:
    found = []
    for kernel in sorted({run.kernel for run in runs}, reverse=True):
        for name, workload in WORKLOADS.items():
            cells = {
                contender: [run for run in runs if run.key[:3] == (kernel, name, contender)]
                for contender in CONTENDERS
            }
            if measured := {contender: cell for contender, cell in cells.items() if cell}:
                found.append(Panel(f"{workload.title}, Linux {kernel}", measured))
    return found


def final_remote(run: Run) -> float:
    readings = zip(run.seconds, run.remote, strict=True)
    return fmean(remote for at, remote in readings if at >= run.seconds[-1] - FINAL_SECONDS)


def seconds_to_settle(run: Run) -> float | None:
    """From when the smoothed share stays near its final value. None if only at the very end."""
    final, settled = final_remote(run), None
    for index in reversed(range(len(run.remote))):
        if abs(fmean(run.remote[index : index + SMOOTHING_READINGS]) - final) > SETTLED_BAND:
            # The last readings have too few after them to be smoothed, so they decide nothing.
            if index + SMOOTHING_READINGS <= len(run.remote):
                break
        else:
            settled = run.seconds[index]
    return settled if settled is not None and settled < run.seconds[-1] - FINAL_SECONDS else None
