"""Runs steps in as few guests as they allow, streaming their output."""

import json
import re
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from guest.protocol import EVENT_PREFIX, Json
from guest.scenario import Shape
from runner import qemu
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


def run_steps(
    image: Image, kernel: str, shape: Shape, payload: Payload, steps: Sequence[Step]
) -> list[Outcome]:
    """A guest ends after a failure or a reboot; the remaining steps get a new one."""
    outcomes: list[Outcome] = []
    spare_boots = _BOOTS_FOR_EMULATOR_FAULTS
    while remaining := steps[len(outcomes) :]:
        with tempfile.TemporaryDirectory(prefix="numasteer-lab-") as work_dir:
            job = {"steps": [asdict(step) for step in remaining]}
            disk = payload.write_disk(job, Path(work_dir))
            console = Path(work_dir) / "console"
            with qemu.boot(image, kernel, shape, disk, console) as serial:
                print(f"lab: booting Linux {kernel} with {shape}", flush=True)
                outcomes += _follow(serial, remaining, console)
            if spare_boots and not outcomes[-1].passed and _hit_stale_breakpoint(console):
                spare_boots -= 1
                print(f"lab: the emulator crashed the guest; {outcomes.pop().name} runs again")
    return outcomes


def _hit_stale_breakpoint(console: Path) -> bool:
    """The kernel patches its own code, through a breakpoint, when a setting such as
    numa_balancing changes. An emulated CPU can go on running that breakpoint after it is gone."""
    # The oops names the trap, and stops one byte into the jump or no-op that replaced it.
    oops = rb"int3: 0000 \[#1\]|Code: .* (e9 <|eb <|0f <1f>|66 <90>)"
    return console.exists() and re.search(oops, console.read_bytes()) is not None


def _follow(serial: qemu.Serial, steps: Sequence[Step], console: Path) -> list[Outcome]:
    """Reads one guest's output to its end. Returns at least one outcome."""
    outcomes: list[Outcome] = []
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
            deadline = started + steps[len(outcomes)].timeout + _OVERHEAD_SECONDS
            print(f"RUN  {current.name}", flush=True)
        elif event["event"] == "record" and current:
            current.records.update(event["values"])
        elif event["event"] == "result" and current:
            current.passed = event["passed"]
            verdict = "PASS" if current.passed else "FAIL"
            print(f"{verdict} {current.name} ({time.monotonic() - started:.0f} s)", flush=True)
            outcomes.append(current)
            current, deadline = None, time.monotonic() + _OVERHEAD_SECONDS
        elif event["event"] == "exit":
            break

    if current or not outcomes:
        lost = Outcome(steps[len(outcomes)].name)
        if console.exists():
            print("--- the guest's console", console.read_text(errors="replace")[-4000:], sep="\n")
        print(f"FAIL {lost.name} (the guest gave no result)", flush=True)
        outcomes.append(lost)
    return outcomes
