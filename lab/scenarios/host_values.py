"""What the host scenarios compare: the kernel's settings, read without numasteer's help."""

import os
import struct
from pathlib import Path

from guest import kernel
from guest.check import expect

_PATTERNS = (
    "proc/sys/vm/*",
    "proc/sys/net/core/*",
    "proc/sys/net/ipv4/tcp_?mem",
    "proc/sys/kernel/sched_*",
    "proc/sys/kernel/numa_*",
    "proc/sys/kernel/shm*",
    "proc/irq/*/smp_affinity_list",
    "sys/kernel/debug/sched/*_ns",
    "sys/kernel/mm/transparent_hugepage/*",
    "sys/kernel/mm/transparent_hugepage/khugepaged/*_millisecs",
    "sys/block/*/queue/read_ahead_kb",
    "sys/block/*/queue/scheduler",
    "sys/devices/system/cpu/smt/control",
    "sys/devices/system/cpu/cpu*/power/pm_qos_resume_latency_us",
    "sys/devices/system/cpu/cpufreq/policy*/scaling_governor",
    "sys/devices/system/node/node*/hugepages/*/nr_hugepages",
)

Values = dict[str, str]


def values() -> Values:
    """Every setting that can be both read and written, by path."""
    files = (file for pattern in _PATTERNS for file in Path("/").glob(pattern))
    return {
        str(file): kernel.read_setting(file)
        for file in files
        if file.is_file() and file.stat().st_mode & 0o600 == 0o600
    }


def differences(one: Values, other: Values) -> dict[str, tuple[str, str | None]]:
    return {
        path: (value, other.get(path)) for path, value in one.items() if other.get(path) != value
    }


def expect_values(wanted: Values, when: str) -> None:
    differing = differences(wanted, values())
    expect(not differing, f"{when}, these differ (wanted, found): {differing}")


def host_wide_latency() -> int:
    """The C-state limit that some process holds, in microseconds."""
    device = os.open("/dev/cpu_dma_latency", os.O_RDONLY)
    try:
        return int(struct.unpack("i", os.read(device, 4))[0])
    finally:
        os.close(device)


def pool() -> list[int]:
    """Each node's 2 MB pages, with those that leave the pool once they are free."""
    return [int(kernel.huge_page_file(node).read_text()) for node in kernel.node_cpus()]
