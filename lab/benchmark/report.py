"""Writes the benchmark's page."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmark.results import Run
from guest import traffic
from guest.meter import BUFFERS

_PAGE = Path(__file__).with_name("page.md")
_LOADS = {load.name: load for series in traffic.SERIES.values() for load in series.loads}
_PARTS = (BUFFERS, "descriptors", "WAL", "other shared", "private", "kernel")
_PEERS = ("interleave", "balancing")
# A row that a contender has no run of its own for has the same clients as this one.
_SAME_AS = {
    "two-writes-named": "two-writes",
    "one-reads": "two-reads",
    "standby-reads": "two-reads",
}


@dataclass(frozen=True)
class _Target:
    against: tuple[str, ...]
    ratio: float

    def __str__(self) -> str:
        return f"{self.ratio:.2f} of the {'best peer' if self.against == _PEERS else 'limit'}"


_TARGETS = {
    "two-reads": _Target(_PEERS, 1.0),
    "two-writes": _Target(_PEERS, 0.3),
    "one-reads": _Target(_PEERS, 1.0),
    "standby-reads": _Target(("limit",), 1.25),
}


class _Results:
    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs

    def of(self, load: str, contender: str) -> list[Run]:
        contenders = ("numasteer", "standby") if contender == "numasteer" else (contender,)
        own = [run for run in self._runs if run.load == load and run.contender in contenders]
        is_shared = contender == "limit" or (contender in _PEERS and _LOADS[load].names_clients)
        return own or (self.of(_SAME_AS[load], contender) if is_shared and load in _SAME_AS else [])

    def ratio(self, load: str, against: Iterable[str]) -> float | None:
        ours, *theirs = (self.of(load, contender) for contender in ("numasteer", *against))
        if not (ours and all(theirs)):
            return None
        return _middle(ours).crossing / min(_middle(runs).crossing for runs in theirs)


def write_report(runs: Sequence[Run], directory: Path) -> None:
    if not runs:
        return
    results = _Results(runs)
    settling = (
        _row(name, ", ".join(f"{who} {time} s" for who, time in it.settle_seconds.items()))
        for name, it in traffic.SERIES.items()
    )
    page = _PAGE.read_text().format(
        totals="\n".join(_totals(results)),
        targets="\n".join(_targets(results)),
        parts="\n".join(_parts(results)),
        symbols="\n".join(_symbols(results)),
        settling="\n".join(settling),
        traffic=traffic,
        hosts="; ".join(sorted({run.host for run in runs})),
        releases=" and ".join(sorted({run.release for run in runs})),
    )
    (directory / "README.md").write_text(page)


def _totals(results: _Results) -> Iterator[str]:
    for name, load in _LOADS.items():
        cells = (_cell(results.of(name, who)) for who in (*_PEERS, "numasteer", "limit"))
        yield _row(load.title, *cells, _ratio(results.ratio(name, _PEERS)))


def _targets(results: _Results) -> Iterator[str]:
    for name, target in _TARGETS.items():
        ratio = results.ratio(name, target.against)
        verdict = (
            "not measured" if ratio is None else "met" if ratio <= target.ratio else "**missed**"
        )
        yield _row(_LOADS[name].title, f"At most {target}", _ratio(ratio), verdict)


def _parts(results: _Results) -> Iterator[str]:
    for name, load in _LOADS.items():
        if runs := results.of(name, "numasteer"):
            parts = _middle(runs).parts
            cells = (_lines(parts[part].crossing if part in parts else 0) for part in _PARTS)
            remote = parts[BUFFERS].crossing / sum(parts[BUFFERS])
            yield _row(load.title, *cells, f"{remote:.1%}")


def _symbols(results: _Results) -> Iterator[str]:
    for name in _TARGETS:
        if runs := results.of(name, "numasteer"):
            largest = Counter(_middle(runs).symbols).most_common(6)
            listed = ", ".join(f"`{symbol}` {_lines(lines)}" for symbol, lines in largest)
            yield _row(_LOADS[name].title, listed)


def _middle(runs: Sequence[Run]) -> Run:
    """The run with the median total; of an even number, the higher."""
    return sorted(runs, key=lambda run: run.crossing)[len(runs) // 2]


def _cell(runs: Sequence[Run]) -> str:
    totals = sorted(run.crossing for run in runs)
    if len(totals) < 2:
        return f"{_lines(totals[0])}†" if totals else "not measured"
    return f"{_lines(median(totals))} ({_lines(totals[0])} to {_lines(totals[-1])})"


def _lines(count: float) -> str:
    return f"{count:,.0f}" if count >= 100 else f"{count:.1f}"


def _ratio(ratio: float | None) -> str:
    return "not measured" if ratio is None else f"{ratio:.2f}"


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
