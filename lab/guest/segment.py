"""Asks the kernel which nodes hold the pages of PostgreSQL's shared memory segment."""

import ctypes
import mmap
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from guest import kernel
from guest.pages import check_call, libc, nodes_of

_MADV_POPULATE_READ = 22
_MAP_NORESERVE = 0x4000
_MAP_FAILED = ctypes.c_void_p(-1).value

libc.mmap.restype = ctypes.c_void_p


@dataclass(frozen=True)
class Segment:
    postmaster: int
    start: int
    end: int
    page_bytes: int

    @classmethod
    def of(cls, postmaster: int) -> Self:
        """The postmaster's largest shared mapping."""
        shared = []
        for line in Path(f"/proc/{postmaster}/maps").read_text().splitlines():
            addresses, permissions = line.split()[:2]
            if permissions.endswith("s"):
                start, end = (int(address, 16) for address in addresses.split("-"))
                page_bytes = kernel.HUGE_PAGE_BYTES if "anon_hugepage" in line else mmap.PAGESIZE
                shared.append(cls(postmaster, start, end, page_bytes))
        return max(shared, key=lambda segment: segment.size)

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def huge(self) -> bool:
        return self.page_bytes == kernel.HUGE_PAGE_BYTES

    def page_nodes(self, pages: Iterable[int]) -> dict[int, int]:
        """Each page's node, by page number; a page in mid-move is left out.

        The pages must be in use already: looking at an untouched one would allocate it.
        """
        wanted = sorted(set(pages))
        with self._mapped() as base:
            for first, length in _runs(wanted):
                address, size = self._span(base, first, length)
                if libc.madvise(address, size, _MADV_POPULATE_READ) != 0:
                    # Linux before 5.14.
                    ctypes.string_at(address, size.value)
            nodes = nodes_of(os.getpid(), [base + page * self.page_bytes for page in wanted])
        return {page: node for page, node in zip(wanted, nodes, strict=True) if node >= 0}

    def resident_page_nodes(self) -> dict[int, int]:
        """Every small page that has been touched. mincore cannot tell that of huge pages."""
        assert not self.huge
        residency = ctypes.create_string_buffer(self.size // self.page_bytes)
        with self._mapped() as base:
            check_call(libc.mincore(*self._span(base, 0, len(residency)), residency))
        return self.page_nodes(match.start() for match in re.finditer(b"\x01", residency.raw))

    def shares(self) -> dict[int, float]:
        """Each node's share of the pages that have been touched."""
        nodes = kernel.node_cpus()
        if self.huge:
            # Nothing else in the guest uses huge pages.
            counts = Counter({node: _huge_pages_in_use(node) for node in nodes})
        else:
            counts = Counter(self.resident_page_nodes().values())
        return {node: counts[node] / counts.total() for node in nodes}

    def _span(self, base: int, first: int, pages: int) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
        address = base + first * self.page_bytes
        return ctypes.c_void_p(address), ctypes.c_size_t(pages * self.page_bytes)

    @contextmanager
    def _mapped(self) -> Iterator[int]:
        """Maps the segment for one look, because a held mapping would outlive the server.

        The kernel's balancer skips read-only file mappings, so this one attracts no pages.
        """
        path = f"/proc/{self.postmaster}/map_files/{self.start:x}-{self.end:x}"
        size, flags = ctypes.c_size_t(self.size), mmap.MAP_SHARED | _MAP_NORESERVE
        descriptor = os.open(path, os.O_RDONLY)
        try:
            base = libc.mmap(None, size, mmap.PROT_READ, flags, descriptor, ctypes.c_long(0))
            check_call(-1 if base == _MAP_FAILED else 0)
        finally:
            os.close(descriptor)
        try:
            yield base
        finally:
            libc.munmap(ctypes.c_void_p(base), size)


def _huge_pages_in_use(node: int) -> int:
    total, free = (kernel.huge_page_file(node, name) for name in ("nr_hugepages", "free_hugepages"))
    return int(total.read_text()) - int(free.read_text())


def _runs(pages: list[int]) -> Iterator[tuple[int, int]]:
    """Sorted page numbers as (first, length) runs."""
    begin = 0
    for index in range(1, len(pages) + 1):
        if index == len(pages) or pages[index] != pages[index - 1] + 1:
            yield pages[begin], index - begin
            begin = index
