"""lab/bench's command line."""

import argparse
import os
import re
from itertools import product
from pathlib import Path

from benchmark import results
from benchmark.report import write_report
from guest.contest import CONTENDERS, RUN_SECONDS, WORKLOADS, compete
from guest.scenario import Shape
from runner import CHECKOUT, qemu
from runner.cli import DEFAULT_BIN_DIR
from runner.image import KERNELS, Image, ensure_image
from runner.payload import Payload
from runner.session import Step, run_steps

_SETUP_SECONDS = 400


def main() -> int:
    options = _parser().parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    path = options.output / "results.json"
    kernels = KERNELS if options.kernel == "both" else [options.kernel]
    chosen = product(kernels, options.workload or WORKLOADS, options.contender or CONTENDERS)
    cells = [cell for cell in chosen if CONTENDERS[cell[2]].enters(WORKLOADS[cell[1]])]

    runs = results.load(path)
    if options.fresh and not options.report:
        runs = [run for run in runs if run.key[:3] not in cells]
    done = {run.key for run in runs}
    # Round by round, so that drift on the host falls on every contender alike.
    wanted = [(*cell, number) for number in range(1, options.runs + 1) for cell in cells]
    missing = [] if options.report else [key for key in wanted if key not in done]
    needs_binaries = any(contender == "numasteer" for _, _, contender, _ in missing)
    payload = Payload(options.bin_dir if needs_binaries else None)

    failures = 0
    for index, key in enumerate(missing, 1):
        print(f"bench: run {index} of {len(missing)}", flush=True)
        if run := _measure(ensure_image(), payload, *key):
            runs.append(run)
            results.save(path, runs)
        else:
            failures += 1
    write_report(runs, options.output)
    print(f"{len(missing) - failures} measured, {failures} failed; see {options.output}/README.md")
    return 1 if failures else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lab/bench",
        description="Measures the runs that the results lack, and writes the table and chart.",
    )
    add = parser.add_argument
    add("--contender", action="append", choices=CONTENDERS, help="only this one; may be repeated")
    add("--workload", action="append", choices=WORKLOADS, help="only this one; may be repeated")
    add("--kernel", choices=[*KERNELS, "both"], default=KERNELS[0], help="default: %(default)s")
    add("--runs", type=int, default=3, help="runs for each row (default: %(default)s)")
    add("--fresh", action="store_true", help="measure the selected rows again")
    add("--report", action="store_true", help="measure nothing; only write the table and chart")
    add("--bin-dir", type=Path, default=DEFAULT_BIN_DIR, metavar="DIR", help="the binaries")
    add("--output", type=Path, default=CHECKOUT / "docs/benchmarks", metavar="DIR")
    return parser


def _measure(
    image: Image, payload: Payload, kernel: str, workload: str, contender: str, number: int
) -> results.Run | None:
    nodes = len(WORKLOADS[workload].tenants)
    step = Step(
        f"{workload}/{contender}/{number}",
        compete.__module__,
        compete.__name__,
        timeout=RUN_SECONDS + _SETUP_SECONDS,
        notes={"workload": workload, "contender": contender},
    )
    (outcome,) = run_steps(image, kernel, Shape(nodes, nodes), payload, [step])
    if not outcome.passed:
        return None
    host, host_load = _describe_host(image), round(os.getloadavg()[0], 1)
    return results.Run(
        kernel, workload, contender, number, host=host, host_load=host_load, **outcome.records
    )


def _describe_host(image: Image) -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    accelerator = "KVM" if qemu.kvm_works(image) else "emulation"
    return f"QEMU with {accelerator} on {os.cpu_count()} CPUs ({model[1] if model else 'unknown'})"
