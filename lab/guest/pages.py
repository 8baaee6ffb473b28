"""Asks the kernel which node holds a process's pages."""

import ctypes
import mmap
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

_SYS_MOVE_PAGES = 239 if os.uname().machine == "aarch64" else 279
_PAGEMAP_ENTRY_BYTES = 8
_PRESENT_AND_EXCLUSIVE = 1 << 63 | 1 << 56

libc = ctypes.CDLL(None, use_errno=True)


def check_call(result: int) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def nodes_of(pid: int, addresses: Sequence[int]) -> list[int]:
    """The node behind each address; negative where the process has no page mapped."""
    pointers = (ctypes.c_void_p * len(addresses))(*addresses)
    nodes = (ctypes.c_int * len(addresses))()
    call, process, count, flags = map(ctypes.c_long, (_SYS_MOVE_PAGES, pid, len(addresses), 0))
    # With no target nodes, move_pages only reports.
    check_call(libc.syscall(call, process, count, pointers, None, nodes, flags))
    return nodes[:]


def heap_nodes(pid: int) -> Counter[int]:
    """Heap pages by node, without those that a backend still shares with the postmaster."""
    addresses: list[int] = []
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            if line.endswith("[heap]"):
                first, end = (
                    int(bound, 16) // mmap.PAGESIZE for bound in line.split()[0].split("-")
                )
                pagemap.seek(first * _PAGEMAP_ENTRY_BYTES)
                entries = memoryview(pagemap.read((end - first) * _PAGEMAP_ENTRY_BYTES)).cast("Q")
                addresses += [
                    page * mmap.PAGESIZE
                    for page, entry in enumerate(entries, first)
                    if entry & _PRESENT_AND_EXCLUSIVE == _PRESENT_AND_EXCLUSIVE
                ]
    return Counter(node for node in nodes_of(pid, addresses) if node >= 0)


def heap_policies(pid: int) -> set[str]:
    rows = map(str.split, Path(f"/proc/{pid}/numa_maps").read_text().splitlines())
    return {row[1] for row in rows if "heap" in row}
