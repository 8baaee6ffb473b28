"""lab/bench's command line."""

import argparse
import os
import re
from pathlib import Path

from benchmark import results
from benchmark.report import write_report
from guest.scenario import Shape
from guest.system import DEBIAN_12
from guest.traffic import CONTENDERS, SERIES, compete, loads_of
from runner import CHECKOUT
from runner.cli import DEFAULT_BIN_DIR
from runner.image import ensure_image
from runner.payload import Payload
from runner.session import Outcome, Step, run_steps

_STEP_SECONDS = 900


def main() -> int:
    options = _parser().parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    path = options.output / "results.json"
    runs = results.load(path)
    steps = (
        {}
        if options.report
        else _steps(options, set() if options.fresh else {it.key for it in runs})
    )

    def keep(outcome: Outcome) -> None:
        notes = steps[outcome.name].notes
        for window in outcome.windows if outcome.passed else ():
            run = results.Run(
                window.name,
                notes["contender"],
                notes["number"],
                window.work,
                window.parts,
                window.symbols,
                outcome.records["release"],
                _describe_host(),
            )
            runs[:] = [*(earlier for earlier in runs if earlier.key != run.key), run]
        results.save(path, runs)

    outcomes = []
    for nodes in sorted({SERIES[step.notes["series"]].nodes for step in steps.values()}):
        batch = [step for step in steps.values() if SERIES[step.notes["series"]].nodes == nodes]
        shape, payload = Shape(nodes, nodes, metered=True), Payload(options.bin_dir)
        outcomes += run_steps(ensure_image(), DEBIAN_12.kernels[0], shape, payload, batch, keep)
    write_report(runs, options.output)
    failures = sum(not outcome.passed for outcome in outcomes)
    print(f"{len(outcomes) - failures} measured, {failures} failed; see {options.output}/README.md")
    return 1 if failures else 0


def _steps(options: argparse.Namespace, done: set[tuple[str, str, int]]) -> dict[str, Step]:
    """Round by round, so that drift on the host falls on every contender alike."""
    steps = {}
    for number in range(1, options.runs + 1):
        for series in options.series or SERIES:
            for contender in SERIES[series].settle_seconds:
                keys = {
                    (it.name, contender, number)
                    for it in loads_of(SERIES[series], contender, number)
                }
                if contender in (options.contender or CONTENDERS) and not keys <= done:
                    name = f"{series}/{contender}/{number}"
                    notes = {"series": series, "contender": contender, "number": number}
                    steps[name] = Step(
                        name, compete.__module__, compete.__name__, _STEP_SECONDS, notes
                    )
    return steps


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lab/bench",
        description="Measures the runs that the results lack, and writes the tables.",
    )
    add = parser.add_argument
    add("--contender", action="append", choices=CONTENDERS, help="only this one; may be repeated")
    add("--series", action="append", choices=SERIES, help="only this one; may be repeated")
    add("--runs", type=int, default=3, help="runs for each row (default: %(default)s)")
    add("--fresh", action="store_true", help="measure the selected rows again")
    add("--report", action="store_true", help="measure nothing; only write the tables")
    add("--bin-dir", type=Path, default=DEFAULT_BIN_DIR, metavar="DIR", help="the binaries")
    add("--output", type=Path, default=CHECKOUT / "docs/benchmarks", metavar="DIR")
    return parser


def _describe_host() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{os.cpu_count()} CPUs ({model[1] if model else 'unknown'})"
