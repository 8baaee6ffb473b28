"""lab/run's command line."""

import argparse
import base64
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from guest.scenario import Scenario, Shape, discover
from runner import CHECKOUT, LabError
from runner.image import KERNELS, ensure_image
from runner.payload import BINARIES, Payload
from runner.session import Step, run_steps

DEFAULT_BIN_DIR = CHECKOUT / "target/release"
KEPT_DIR = CHECKOUT / "target/lab"
_SCRIPT_TIMEOUT = 3600

Batch = tuple[Shape, list[Step]]


def run_program(main: Callable[[], int]) -> NoReturn:
    """Turns a lab error or a signal into a message and an exit status, after cleaning up."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except LabError as error:
        print(f"lab: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("lab: interrupted", file=sys.stderr)
        sys.exit(130)


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    if options.list:
        _print_list(list(discover().values()))
        return 0
    if bool(options.script) == bool(options.names):
        parser.error("name scenarios or groups (see --list), or give a --script")

    bin_dir = None if options.deb else options.bin_dir or DEFAULT_BIN_DIR
    if options.script:
        batches = [_script_batch(options.nodes, options.cpus)]
        if not options.bin_dir and not (DEFAULT_BIN_DIR / BINARIES[0]).exists():
            bin_dir = None
    else:
        batches = _batches(_select(options.names, have_package=bool(options.deb)))
    payload = Payload(bin_dir, options.deb, options.script, options.released_deb)

    image = ensure_image()
    outcomes = [
        (kernel, outcome)
        for kernel in (KERNELS if options.kernel == "both" else [options.kernel])
        for shape, steps in batches
        for outcome in run_steps(image, kernel, shape, payload, steps)
    ]
    for _, outcome in outcomes:
        for name, content in outcome.records.get("files", {}).items():
            KEPT_DIR.mkdir(parents=True, exist_ok=True)
            (KEPT_DIR / Path(name).name).write_bytes(base64.b64decode(content))
    failed = [f"{one.name} on {kernel}" for kernel, one in outcomes if not one.passed]
    for name in failed:
        print(f"failed: {name}")
    print(f"{len(outcomes) - len(failed)} passed, {len(failed)} failed")
    return 1 if failed else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lab/run", description="Runs scenarios against numasteer in a multi-node QEMU guest."
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="SCENARIO|GROUP", help="what to run; `all` is everything")
    add("--list", action="store_true", help="list the scenarios and their groups")
    add("--kernel", choices=[*KERNELS, "both"], default=KERNELS[0], help="default: %(default)s")
    add("--bin-dir", type=Path, metavar="DIR", help="the binaries (default: target/release)")
    add("--deb", type=Path, metavar="FILE", help="install this package instead of the binaries")
    add("--released-deb", type=Path, metavar="FILE", help="the package to upgrade from")
    add("--script", type=Path, metavar="FILE", help="run this shell script in the guest, as root")
    add("--nodes", type=int, default=2, help="nodes for --script (default: %(default)s)")
    add("--cpus", type=int, help="CPUs in all for --script (default: one a node)")
    return parser


def _print_list(scenarios: Sequence[Scenario]) -> None:
    for scenario in scenarios:
        print(f"{scenario.name}  [{', '.join(scenario.groups)}]  {scenario.shape}")
        print(f"    {scenario.summary}")


def _select(names: Sequence[str], have_package: bool) -> list[Scenario]:
    scenarios = discover().values()
    selected: dict[str, Scenario] = {}
    for name in names:
        wanted = name.replace("_", "-")
        matches = {s.name: s for s in scenarios if wanted in (s.name, "all", *s.groups)}
        if not matches:
            raise LabError(f"no scenario or group is named {name!r}; see `lab/run --list`")
        selected |= matches
    packaged = [scenario.name for scenario in selected.values() if scenario.package]
    if packaged and not have_package:
        raise LabError(f"--deb FILE is needed for {', '.join(packaged)}; `make deb` builds it")
    return list(selected.values())


def _batches(scenarios: Sequence[Scenario]) -> list[Batch]:
    """Scenarios of one shape share a boot, unless they ask for their own."""
    batches: dict[Shape | str, Batch] = {}
    for scenario in scenarios:
        key = scenario.name if scenario.own_boot else scenario.shape
        step = Step(
            scenario.name, scenario.body.__module__, scenario.body.__name__, scenario.timeout
        )
        batches.setdefault(key, (scenario.shape, []))[1].append(step)
    return list(batches.values())


def _script_batch(nodes: int, cpus: int | None) -> Batch:
    try:
        shape = Shape(nodes, cpus or nodes)
    except ValueError as error:
        raise LabError(str(error)) from error
    return shape, [Step("script", "guest.agent", "run_script", _SCRIPT_TIMEOUT)]
