"""Runs steps in as few guests as they allow, streaming their output."""

import base64
import json
import re
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

from guest.protocol import EVENT_PREFIX, Json
from guest.scenario import Shape
from runner import LabError, meter, qemu
from runner.image import Image
from runner.payload import Payload

# Covers a boot, a reset or a failure's diagnostics on a busy host.
_OVERHEAD_SECONDS = 300
_BOOTS_FOR_EMULATOR_FAULTS = 3


@dataclass(frozen=True)
class Step:
    """A function for the guest's agent to call."""

    name: str
    module: str
    function: str
    timeout: int
    notes: Json = field(default_factory=dict)


@dataclass
class Outcome:
    name: str
    passed: bool = False
    records: Json = field(default_factory=dict)
    windows: list[meter.Window] = field(default_factory=list)


def run_steps(
    image: Image,
    kernel: str,
    shape: Shape,
    payload: Payload,
    steps: Sequence[Step],
    on_outcome: Callable[[Outcome], None] = lambda _: None,
) -> list[Outcome]:
    """A guest ends after a failure or a reboot; the remaining steps get a new one."""
    outcomes: list[Outcome] = []
    spare_boots = _BOOTS_FOR_EMULATOR_FAULTS
    symbols = _kernel_symbols(image, kernel, payload) if shape.metered else meter.Symbols("")
    while remaining := steps[len(outcomes) :]:
        with tempfile.TemporaryDirectory(prefix="numasteer-lab-") as work_dir:
            job = {"steps": [asdict(step) for step in remaining]}
            disk = payload.write_disk(job, Path(work_dir))
            console, counts = Path(work_dir) / "console", Path(work_dir) / "counts"
            read_window = partial(meter.read_window, counts=counts, symbols=symbols)
            with qemu.boot(image, kernel, shape, disk, console, counts) as serial:
                print(f"lab: booting {image.system.name}, Linux {kernel}, {shape}", flush=True)
                for outcome in _follow(serial, remaining, console, read_window):
                    outcomes.append(outcome)
                    on_outcome(outcome)
            if spare_boots and not outcomes[-1].passed and _hit_stale_breakpoint(console):
                spare_boots -= 1
                print(f"lab: the emulator crashed the guest; {outcomes.pop().name} runs again")
    return outcomes


def _kernel_symbols(image: Image, kernel: str, payload: Payload) -> meter.Symbols:
    """Debian's kernel packages hold no symbols, so a guest is asked once."""
    kept = image.directory / f"kallsyms-{kernel}"
    if not kept.exists():
        step = Step("kernel-symbols", "guest.meter", "record_symbols", _OVERHEAD_SECONDS)
        (outcome,) = run_steps(image, kernel, Shape(1, 1), payload, [step])
        if not outcome.passed:
            raise LabError("the guest did not give its kernel's symbols")
        kept.write_bytes(zlib.decompress(base64.b64decode(outcome.records["kallsyms"])))
    return meter.Symbols(kept.read_text())


def _hit_stale_breakpoint(console: Path) -> bool:
    """The kernel patches its own code, through a breakpoint, when a setting such as
    numa_balancing changes. An emulated CPU can go on running that breakpoint after it is gone."""
    # The oops names the trap, and stops one byte into the jump or no-op that replaced it.
    oops = rb"int3: 0000 \[#1\]|Code: .* (e9 <|eb <|0f <1f>|66 <90>)"
    return console.exists() and re.search(oops, console.read_bytes()) is not None


def _follow(
    serial: qemu.Serial,
    steps: Sequence[Step],
    console: Path,
    read_window: Callable[[Json], meter.Window],
) -> Iterator[Outcome]:
    """Reads one guest's output to its end. Yields at least one outcome."""
    finished = 0
    current: Outcome | None = None
    started = time.monotonic()
    deadline = started + _OVERHEAD_SECONDS
    while (line := serial.read_line(deadline)) is not None:
        text, marker, encoded = line.partition(EVENT_PREFIX)
        if text:
            print(f"  {time.monotonic() - started:4.0f}s  {text}", flush=True)
        event: Json = json.loads(encoded) if marker else {"event": None}
        if event["event"] == "start" and current:
            break  # The guest was reset unasked, and the job has begun again.
        if event["event"] == "start":
            current, started = Outcome(event["name"]), time.monotonic()
            deadline = started + steps[finished].timeout + _OVERHEAD_SECONDS
            print(f"RUN  {current.name}", flush=True)
        elif event["event"] == "record" and current:
            current.records.update(event["values"])
        elif event["event"] == "window" and current:
            current.windows.append(read_window(event))
            print(current.windows[-1], flush=True)
        elif event["event"] == "result" and current:
            current.passed = event["passed"]
            verdict = "PASS" if current.passed else "FAIL"
            print(f"{verdict} {current.name} ({time.monotonic() - started:.0f} s)", flush=True)
            finished += 1
            yield current
            current, deadline = None, time.monotonic() + _OVERHEAD_SECONDS
        elif event["event"] == "exit":
            break

    if current or not finished:
        lost = current or Outcome(steps[finished].name)
        if console.exists():
            print("--- the guest's console", console.read_text(errors="replace")[-4000:], sep="\n")
        print(f"FAIL {lost.name} (the guest gave no result)", flush=True)
        yield lost
