"""The guest kernel's view of its nodes, settings and processes."""

import os
from pathlib import Path

# The default size: what one page of 8-byte entries maps.
HUGE_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE") ** 2 // 8
NODES_DIR = Path("/sys/devices/system/node")
BALANCING_FILE = Path("/proc/sys/kernel/numa_balancing")


def parse_list(text: str) -> set[int]:
    """Parses the kernel's "0-2,5" notation."""
    members: set[int] = set()
    for part in filter(None, text.strip().split(",")):
        first, _, last = part.partition("-")
        members.update(range(int(first), int(last or first) + 1))
    return members


def node_cpus() -> dict[int, set[int]]:
    nodes = sorted(parse_list((NODES_DIR / "online").read_text()))
    return {node: parse_list((NODES_DIR / f"node{node}/cpulist").read_text()) for node in nodes}


def huge_page_file(node: int, name: str = "nr_hugepages") -> Path:
    return NODES_DIR / f"node{node}/hugepages/hugepages-{HUGE_PAGE_BYTES >> 10}kB/{name}"


def read_setting(path: str | Path) -> str:
    """A /proc or /sys value; from a list of choices, the one in brackets."""
    text = Path(path).read_text().strip()
    return text.partition("[")[2].partition("]")[0] if "[" in text else text


def launched_pinning() -> str:
    """Before Linux 6.2 a launched server gets no cpusets, since those would reset others' masks."""
    major, minor = map(int, os.uname().release.split(".")[:2])
    return "cpuset" if (major, minor) >= (6, 2) else "affinity"


def vmstat() -> dict[str, int]:
    lines = Path("/proc/vmstat").read_text().splitlines()
    return {name: int(value) for name, value in map(str.split, lines)}


def process_status(pid: int) -> dict[str, str]:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def allowed_cpus(pid: int) -> set[int]:
    return parse_list(process_status(pid)["Cpus_allowed_list"])
