"""lab/bench's command line."""

import argparse
import json
import os
import re
from collections import defaultdict
from pathlib import Path

from benchmark import results
from benchmark.report import write_report
from guest.scenario import Shape
from guest.system import DEBIAN_12
from guest.traffic import compete
from guest.traffic_rows import ROWS, SERIES, SETUPS, Row
from runner import CHECKOUT
from runner.cli import DEFAULT_BIN_DIR
from runner.image import ensure_image
from runner.payload import Payload
from runner.session import Outcome, Step, run_steps

_STEP_SECONDS = 1200


def main() -> int:
    options = _parser().parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    path = options.output / "results.json"
    done = set() if options.fresh else {it.key for it in results.load(path)}
    batches = {} if options.report else _batches(options, done)
    numbers = {step.name: step.notes["number"] for steps in batches.values() for step in steps}

    def keep(outcome: Outcome) -> None:
        """A row counts once its clients have ended with no failure, whatever happened later."""
        runs = {it.key: it for it in results.load(path)}
        for window in outcome.windows:
            row, contender = window.name.split("/")
            if row in outcome.records.get("finished", ()):
                run = results.Run(
                    row,
                    contender,
                    numbers[outcome.name],
                    window.work,
                    window.parts,
                    window.symbols,
                    outcome.records["release"],
                    _describe_host(),
                )
                runs[run.key] = run
        results.save(path, list(runs.values()))

    outcomes = []
    for shape, steps in batches.items():
        payload = Payload(options.bin_dir)
        outcomes += run_steps(ensure_image(), DEBIAN_12.kernels[0], shape, payload, steps, keep)
    write_report(results.load(path), options.output)
    failures = sum(not outcome.passed for outcome in outcomes)
    print(f"{len(outcomes) - failures} measured, {failures} failed; see {options.output}/README.md")
    return 1 if failures else 0


def _batches(
    options: argparse.Namespace, done: set[tuple[str, str, int]]
) -> dict[Shape, list[Step]]:
    """Round by round, so that drift on the host falls on every contender alike."""

    def is_wanted(row: Row, setup: str, number: int) -> bool:
        is_selected = row.name in options.row if options.row else row.is_main or not options.main
        return is_selected and any(
            (row.name, it, number) not in done for it in row.contenders(setup)
        )

    batches: dict[Shape, list[Step]] = defaultdict(list)
    for number in range(1, options.runs + 1):
        for name in options.series or SERIES:
            series = SERIES[name]
            cpus = series.nodes * series.cpus_per_node
            shape = Shape(series.nodes, cpus, metered=True, has_card=True)
            for setup in options.contender or SETUPS:
                if rows := [row.name for row in series.rows if is_wanted(row, setup, number)]:
                    notes = {"series": name, "setup": setup, "rows": rows, "number": number}
                    notes["policy"] = options.policy
                    title = f"{name}/{setup}/{number}"
                    step = Step(title, compete.__module__, compete.__name__, _STEP_SECONDS, notes)
                    batches[shape].append(step)
    return batches


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lab/bench",
        description="Measures the runs that the results lack, and writes the tables.",
    )
    add = parser.add_argument
    add("--contender", action="append", choices=SETUPS, help="only this one; may be repeated")
    add("--series", action="append", choices=SERIES, help="only this one; may be repeated")
    add("--row", action="append", choices=ROWS, help="only this one; may be repeated")
    add("--main", action="store_true", help="only the main rows")
    add("--runs", type=int, default=3, help="of each row (default: %(default)s)")
    add("--fresh", action="store_true", help="measure the selected rows again")
    add("--report", action="store_true", help="measure nothing; only write the tables")
    add("--policy", type=json.loads, metavar="JSON", help="try this one, with another --output")
    add("--bin-dir", type=Path, default=DEFAULT_BIN_DIR, metavar="DIR", help="the binaries")
    add("--output", type=Path, default=CHECKOUT / "docs/benchmarks", metavar="DIR")
    return parser


def _describe_host() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{os.cpu_count()} CPUs ({model[1] if model else 'unknown'})"
