"""Writes the benchmark's page."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import median

from benchmark.results import Run
from guest import traffic
from guest.meter import BUFFERS
from guest.traffic_rows import INTERLEAVE, NUMASTEER, PEERS, ROWS, SETUPS, Row

_PAGE = Path(__file__).with_name("page.md")
_PARTS = (BUFFERS, "descriptors", "WAL", "other shared", "private", "kernel")
# Published latencies of a line, in seconds, and the CPU time that the estimate sets them against.
_WITHIN_SOCKET, _ACROSS_SOCKETS = 47e-9, 134e-9
_TRANSACTION_SECONDS = {False: 50e-6, True: 400e-6}


class _Results:
    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs

    def of(self, row: Row, contender: str) -> list[Run]:
        return [run for run in self._runs if (run.load, run.contender) == (row.name, contender)]

    def peers(self, row: Row) -> list[list[Run]]:
        names = (it for setup in SETUPS if setup != NUMASTEER for it in row.contenders(setup))
        return [self.of(row, name) for name in names]

    def ours_and_best(self, row: Row) -> tuple[float, float] | None:
        """The medians of numasteer and of the best peer that was measured."""
        ours, *theirs = (
            [run.crossing for run in runs] for runs in (self.of(row, NUMASTEER), *self.peers(row))
        )
        if not ours or not self.of(row, INTERLEAVE):
            return None
        return median(ours), min(map(median, filter(None, theirs)))


def write_report(runs: Sequence[Run], directory: Path) -> None:
    if not runs:
        return
    results = _Results(runs)
    outside = sorted((row for row in ROWS.values() if row.card), key=lambda row: not row.is_main)
    local = [row for row in ROWS.values() if not row.card]
    settling = (
        _row(setup, *(f"{low} s" if low == high else f"{low} to {high} s" for low, high in times))
        for setup, times in traffic.SETTLE_SECONDS.items()
    )
    page = _PAGE.read_text().format(
        outside="\n".join(_totals(results, outside, (*PEERS, NUMASTEER))),
        local="\n".join(_totals(results, local, SETUPS)),
        parts="\n".join(_parts(results, [*outside, *local])),
        symbols="\n".join(_symbols(results)),
        estimate="\n".join(_estimate(results)),
        settling="\n".join(settling),
        traffic=traffic,
        hosts="; ".join(sorted({run.host for run in runs})),
        releases=" and ".join(sorted({run.release for run in runs})),
    )
    (directory / "README.md").write_text(page)


def _totals(results: _Results, rows: Iterable[Row], contenders: Sequence[str]) -> Iterator[str]:
    for row in rows:
        verdict = "not measured"
        if pair := results.ours_and_best(row):
            ratio = pair[0] / pair[1]
            verdict = f"{ratio:.2f}" if ratio <= row.target else f"**{ratio:.2f}, missed**"
            if not all(peers := results.peers(row)):
                verdict += f" ({sum(map(bool, peers))} of {len(peers)} peers)"
        cells = (_cell(results.of(row, who)) for who in contenders)
        yield _row(row.title, *cells, verdict, f"{row.target:.2f}")


def _parts(results: _Results, rows: Iterable[Row]) -> Iterator[str]:
    for row in rows:
        if runs := results.of(row, NUMASTEER):
            parts = _middle(runs).parts
            cells = (_lines(parts[part].crossing if part in parts else 0) for part in _PARTS)
            remote = parts[BUFFERS].crossing / sum(parts[BUFFERS])
            yield _row(row.title, *cells, f"{remote:.1%}")


def _symbols(results: _Results) -> Iterator[str]:
    for row in ROWS.values():
        if row.is_main and (runs := results.of(row, NUMASTEER)):
            largest = Counter(_middle(runs).symbols).most_common(5)
            listed = ", ".join(f"`{symbol}` {_lines(lines)}" for symbol, lines in largest)
            yield _row(row.title, listed)


def _estimate(results: _Results) -> Iterator[str]:
    """With N sockets, (N - 1) / N of what is left to chance crosses, against a half with two."""
    for row in ROWS.values():
        if row.is_main and not row.name.startswith("four") and (pair := results.ours_and_best(row)):
            plain = median(run.crossing for run in results.of(row, INTERLEAVE))
            cells = []
            for saved in (plain - pair[0], pair[1] - pair[0]):
                share = saved * (_ACROSS_SOCKETS - _WITHIN_SOCKET) / _TRANSACTION_SECONDS[row.write]
                cells += [_lines(saved), f"{share:.0%}", f"{share * 7 / 4:.0%}"]
            yield _row(row.title, *cells)


def _middle(runs: Sequence[Run]) -> Run:
    """The run with the median total; of an even number, the higher."""
    return sorted(runs, key=lambda run: run.crossing)[len(runs) // 2]


def _cell(runs: Sequence[Run]) -> str:
    totals = sorted(run.crossing for run in runs)
    if len(totals) < 2:
        return f"{_lines(totals[0])}†" if totals else "not measured"
    spread = f"{_lines(totals[0])} to {_lines(totals[-1])}"
    return f"{_lines(median(totals))} ({spread}; {len(totals)} runs)"


def _lines(count: float) -> str:
    return f"{count:,.0f}" if count >= 100 else f"{count:.1f}"


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
