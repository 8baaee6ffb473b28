"""Builds the traffic meter, and turns its counts into lines by part and by kernel symbol."""

import bisect
import hashlib
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from guest.protocol import Json
from guest.scenario import Shape
from runner import LAB_DIR, LabError
from runner.tools import cache_dir, find_tool

KERNEL, PRIVATE = "kernel", "private"
_SOURCE = LAB_DIR / "meter/meter.c"
_QEMU_SERIES = "version 7.2."
_SYMBOLS_KEPT = 40


class Misses(NamedTuple):
    """Lines that a node's cache lacked, for each unit of work, by where they came from."""

    local: float
    remote: float
    transferred: float

    @property
    def crossing(self) -> float:
        return self.remote + self.transferred


@dataclass(frozen=True)
class Window:
    name: str
    work: float
    parts: dict[str, Misses]
    # The kernel's functions that pulled the most lines across, with those lines.
    symbols: dict[str, float]

    @property
    def crossing(self) -> float:
        return sum(misses.crossing for misses in self.parts.values())

    def __str__(self) -> str:
        lines = [f"{self.name}: {self.crossing:.1f} lines cross for each of {self.work:.0f}"]
        for part, misses in sorted(self.parts.items()):
            counts = (f"{kind} {count:8.1f}" for kind, count in misses._asdict().items())
            lines.append(f"  {part:13} {'  '.join(counts)}")
        largest = list(self.symbols.items())[:16]
        lines.append("  " + ", ".join(f"{name} {count:.1f}" for name, count in largest))
        return "\n".join(lines)


class Symbols:
    """The guest kernel's functions, from its /proc/kallsyms."""

    def __init__(self, kallsyms: str) -> None:
        rows = sorted((int(row[0], 16), row[2]) for row in map(str.split, kallsyms.splitlines()))
        self._starts, self._names = [row[0] for row in rows], [row[1] for row in rows]

    def at(self, address: int) -> str:
        return self._names[bisect.bisect_right(self._starts, address) - 1]


def qemu_options(shape: Shape, counts: Path) -> list[str]:
    arguments = {
        "file": _plugin(),
        "output": counts,
        "nodes": shape.nodes,
        "cpus_per_node": shape.cpus // shape.nodes,
        "node_mb": shape.node_memory_mb,
    }
    pairs = (f"{name}={str(value).replace(',', ',,')}" for name, value in arguments.items())
    return ["-plugin", ",".join(pairs)]


def read_window(event: Json, counts: Path, symbols: Symbols) -> Window:
    """Reads the window that the guest has just closed, and empties the file for the next."""
    if not counts.exists() or event["work"] <= 0:
        raise LabError(f"the window {event['name']!r} has no counts, or no work was done in it")
    rows = [[*map(int, line.split())] for line in counts.read_text().splitlines()[:-1]]
    counts.unlink()
    parts: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
    by_symbol: dict[str, float] = defaultdict(float)
    for place, *found in rows:
        misses = Misses(*(count / event["work"] for count in found))
        if place >> 63:
            part = KERNEL
            by_symbol[symbols.at(place)] += misses.crossing
        else:
            inside = (one for one in event["regions"] if one["start"] <= place < one["end"])
            part = next((one["name"] for one in inside), PRIVATE)
        parts[part] = [total + more for total, more in zip(parts[part], misses, strict=True)]
    largest = sorted(by_symbol.items(), key=lambda item: -item[1])[:_SYMBOLS_KEPT]
    return Window(
        event["name"],
        round(event["work"]),
        {part: Misses(*(round(total, 3) for total in totals)) for part, totals in parts.items()},
        {name: round(count, 2) for name, count in largest},
    )


def _plugin() -> Path:
    version = subprocess.run(
        [find_tool("qemu-system-x86_64"), "--version"], check=True, capture_output=True, text=True
    ).stdout.splitlines()[0]
    if _QEMU_SERIES not in version:
        raise LabError(f"the meter is written for Debian 12's QEMU 7.2, and this is {version}")
    plugin = cache_dir() / f"meter-{hashlib.sha256(_SOURCE.read_bytes()).hexdigest()[:12]}.so"
    if not plugin.exists():
        options = ["-O2", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
        subprocess.run([find_tool("gcc"), *options, "-o", plugin, _SOURCE], check=True)
    return plugin
