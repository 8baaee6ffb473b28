"""Where processes spend their CPU time, and how busy each node is."""

import os
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from guest import kernel

_POLL_SECONDS = 0.2
# Positions in /proc/PID/stat, counted from the field after the command name.
_USER_TICKS, _SYSTEM_TICKS, _LAST_CPU = 11, 12, 36


@dataclass(frozen=True)
class CpuUse:
    # For each process, its clock ticks by node.
    ticks: dict[int, Counter[int]]
    # For each node, the share of its CPUs' time that was not idle.
    node_busy: dict[int, float]
    # The mean number of the processes that were runnable but had no CPU.
    waiting: float


def watch(pids: Iterable[int], seconds: float) -> CpuUse:
    """Polls each process, and credits the time that it used to the node where it last ran."""
    node_of = {cpu: node for node, cpus in kernel.node_cpus().items() for cpu in cpus}
    ticks: dict[int, Counter[int]] = {pid: Counter() for pid in pids}
    started = time.monotonic()
    idle_before, waited_before = _idle_ticks(), {pid: _waited_seconds(pid) for pid in ticks}
    previous = {pid: _ticks_and_cpu(pid) for pid in ticks}
    while time.monotonic() - started < seconds:
        time.sleep(_POLL_SECONDS)
        for pid, before in previous.items():
            now = previous[pid] = _ticks_and_cpu(pid)
            if before and now and now[1] in node_of:
                ticks[pid][node_of[now[1]]] += now[0] - before[0]

    elapsed = time.monotonic() - started
    idle: Counter[int] = Counter()
    for cpu, idle_now in _idle_ticks().items():
        idle[node_of[cpu]] += idle_now - idle_before[cpu]
    capacity = elapsed * os.sysconf("SC_CLK_TCK")
    cpu_counts = Counter(node_of.values())
    busy = {node: max(0.0, 1 - idle[node] / (capacity * n)) for node, n in cpu_counts.items()}
    waited = sum(max(0.0, _waited_seconds(pid) - waited_before[pid]) for pid in ticks)
    return CpuUse(ticks, busy, waited / elapsed)


def _read(pid: int, name: str) -> bytes:
    """Empty when the process has gone."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read(1024)
    except (FileNotFoundError, ProcessLookupError):
        return b""


def _ticks_and_cpu(pid: int) -> tuple[int, int] | None:
    fields = _read(pid, "stat").rpartition(b")")[2].split()
    if not fields:
        return None
    return int(fields[_USER_TICKS]) + int(fields[_SYSTEM_TICKS]), int(fields[_LAST_CPU])


def _waited_seconds(pid: int) -> float:
    fields = _read(pid, "schedstat").split()
    return int(fields[1]) / 1e9 if fields else 0.0


def _idle_ticks() -> dict[int, int]:
    """For each CPU, idle time and time waiting for disk."""
    rows = map(str.split, Path("/proc/stat").read_text().splitlines()[1:])
    return {int(row[0][3:]): int(row[4]) + int(row[5]) for row in rows if row[0].startswith("cpu")}
