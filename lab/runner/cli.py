"""lab/run's command line."""

import argparse
import base64
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from guest.scenario import Scenario, Shape, discover
from guest.system import DEBIAN_12, SYSTEMS, System
from runner import CHECKOUT, LabError
from runner.image import ensure_image
from runner.payload import BINARIES, Payload
from runner.session import Step, run_steps

DEFAULT_BIN_DIR = CHECKOUT / "target/release"
KEPT_DIR = CHECKOUT / "target/lab"
_SCRIPT_TIMEOUT = 3600

Batch = tuple[System, Shape, list[Step]]


def run_program(main: Callable[[], int]) -> NoReturn:
    """Turns a lab error or a signal into a message and an exit status, after cleaning up."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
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

    default = SYSTEMS[options.system]
    if options.script:
        batches = [_script_batch(default, options.nodes, options.cpus)]
    else:
        batches = _batches(_select(options.names, options), default)
    # Whatever is missing is said before the first guest boots.
    runs = [
        (system, kernel, shape, _payload(system, options), steps)
        for system, shape, steps in batches
        for kernel in _kernels(system, options.kernel, is_default=system == default)
    ]
    outcomes = [
        (f"{system.name}, Linux {kernel}", outcome)
        for system, kernel, shape, payload, steps in runs
        for outcome in run_steps(ensure_image(system), kernel, shape, payload, steps)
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


def _kernels(system: System, asked: str | None, is_default: bool) -> Sequence[str]:
    if asked == "both":
        return system.kernels
    if asked in system.kernels:
        return [asked]
    if asked and is_default:
        raise LabError(f"{system.name} has only Linux {' and '.join(system.kernels)}")
    return system.kernels[:1]


def _payload(system: System, options: argparse.Namespace) -> Payload:
    payload = Payload(None, options.deb, options.script, options.released_deb)
    if options.dist:
        machine = "aarch64" if system.is_arm else "x86_64"
        patterns = (f"*_{system.architecture}.deb", f"*.{machine}.rpm")
        deb, rpm = (next(options.dist.glob(it), options.dist / it) for it in patterns)
        return replace(payload, package=deb, rpm=rpm)
    bin_dir = options.bin_dir or DEFAULT_BIN_DIR
    is_bare = options.script and not options.bin_dir and not (bin_dir / BINARIES[0]).exists()
    return payload if options.deb or is_bare else replace(payload, bin_dir=bin_dir)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lab/run", description="Runs scenarios against numasteer in a multi-node QEMU guest."
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="SCENARIO|GROUP", help="what to run; `all` is everything")
    add("--list", action="store_true", help="list the scenarios and their groups")
    add("--system", choices=SYSTEMS, default=DEBIAN_12.name, help="unless a scenario names one")
    add("--kernel", help="one of the system's, or `both` (default: its first)")
    add("--bin-dir", type=Path, metavar="DIR", help="the binaries (default: target/release)")
    add("--deb", type=Path, metavar="FILE", help="install this package instead of the binaries")
    add("--dist", type=Path, metavar="DIR", help="the same with the packages of `make dist`")
    add("--released-deb", type=Path, metavar="FILE", help="the package to upgrade from")
    add("--script", type=Path, metavar="FILE", help="run this shell script in the guest, as root")
    add("--nodes", type=int, default=2, help="nodes for --script (default: %(default)s)")
    add("--cpus", type=int, help="CPUs in all for --script (default: one a node)")
    return parser


def _print_list(scenarios: Sequence[Scenario]) -> None:
    for scenario in scenarios:
        print(f"{scenario.name}  [{', '.join(scenario.groups)}]  {scenario.shape}")
        print(f"    {scenario.summary}")


def _select(names: Sequence[str], options: argparse.Namespace) -> list[Scenario]:
    scenarios = discover().values()
    selected: dict[str, Scenario] = {}
    for name in names:
        wanted = name.replace("_", "-")
        matches = {s.name: s for s in scenarios if wanted in (s.name, "all", *s.groups)}
        if not matches:
            raise LabError(f"no scenario or group is named {name!r}; see `lab/run --list`")
        selected |= matches
    packaged = [scenario.name for scenario in selected.values() if scenario.package]
    if packaged and not (options.deb or options.dist):
        raise LabError(f"--deb FILE is needed for {', '.join(packaged)}; `make deb` builds it")
    released = [it.name for it in selected.values() if "dist" in it.groups]
    if released and not options.dist:
        raise LabError(f"--dist DIR is needed for {', '.join(released)}; `make dist` builds it")
    return list(selected.values())


def _batches(scenarios: Sequence[Scenario], default: System) -> list[Batch]:
    """Scenarios of one shape share a boot, unless they ask for their own."""
    batches: dict[object, Batch] = {}
    for scenario in scenarios:
        system = scenario.system or default
        key = scenario.name if scenario.own_boot else (system, scenario.shape)
        step = Step(
            scenario.name, scenario.body.__module__, scenario.body.__name__, scenario.timeout
        )
        batches.setdefault(key, (system, scenario.shape, []))[2].append(step)
    return list(batches.values())


def _script_batch(system: System, nodes: int, cpus: int | None) -> Batch:
    try:
        shape = Shape(nodes, cpus or nodes)
    except ValueError as error:
        raise LabError(str(error)) from error
    return system, shape, [Step("script", "guest.agent", "run_script", _SCRIPT_TIMEOUT)]
