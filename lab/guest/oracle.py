"""The remote share, measured without the daemon and by other means than it uses.

A tenant's backends are taken to use all of its buffers evenly. The remote share is then the
chance that a random moment of backend CPU time and a random byte of the same tenant's buffers are
on different nodes.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from guest import cpu
from guest.check import expect
from guest.load import SCANNED_TABLE, client_backends
from guest.postgres import MAJOR, Cluster, Tenant
from guest.segment import Segment

_BUFFER_BYTES, _DIRECT_IO_ALIGNMENT = 8192, 4096
# A look at every small page keeps the oracle runnable for seconds, which can make the scheduler
# move backends. So each look takes every fourth stripe, in rotation. A stripe is what one page
# fault maps.
_STRIPE_PAGES, _STRIPE_ROTATION = 16, 4

Backends = dict[Tenant, list[int]]
# For each tenant, how many bytes of its buffers each page of the segment holds.
BufferPages = dict[Tenant, Counter[int]]


@dataclass(frozen=True)
class Reading:
    # For each tenant, by node: its buffers' bytes, and its backends' clock ticks.
    pages: dict[Tenant, Counter[int]]
    ticks: dict[Tenant, Counter[int]]
    node_busy: dict[int, float]
    waiting: float

    @property
    def remote(self) -> float:
        remote_ticks = sum(
            ticks * (1 - self.page_share(tenant, node))
            for tenant, by_node in self.ticks.items()
            for node, ticks in by_node.items()
        )
        return remote_ticks / self._all_ticks.total()

    @property
    def work_shares(self) -> dict[int, float]:
        """Each node's share of the backends' CPU time."""
        ticks = self._all_ticks
        return {node: ticks[node] / ticks.total() for node in self.node_busy}

    def page_share(self, tenant: Tenant, node: int) -> float:
        return self.pages[tenant][node] / self.pages[tenant].total()

    def tenant_load(self, tenant: Tenant) -> float:
        """The tenant's share of the backends' CPU time."""
        return self.ticks[tenant].total() / self._all_ticks.total()

    @property
    def _all_ticks(self) -> Counter[int]:
        return sum(self.ticks.values(), Counter())

    def __str__(self) -> str:
        def percents(counts: Mapping[int, float]) -> str:
            total = sum(counts.values()) or 1
            return "/".join(f"{100 * counts[node] / total:.0f}" for node in sorted(self.node_busy))

        tenants = (
            f"{tenant} cpu {percents(self.ticks[tenant])} pages {percents(self.pages[tenant])}"
            for tenant in self.pages
        )
        busy = "/".join(f"{100 * share:.0f}" for _, share in sorted(self.node_busy.items()))
        return " | ".join([f"remote {self.remote:.2f}", f"busy {busy}", *tenants])


class Oracle:
    """Scores tenants under `Guest.load`. Make a new one after PostgreSQL restarts.

    Set `evicting` when buffers change hands; otherwise pg_buffercache, which is the costly part
    of a reading, is asked only until every tenant is fully loaded. Set `scanning` under the load
    of that name, which reads one table and no index.
    """

    def __init__(
        self,
        cluster: Cluster,
        tenants: Sequence[Tenant],
        evicting: bool = False,
        scanning: bool = False,
    ) -> None:
        self.segment = Segment.of(cluster.postmaster_pid())
        self._cluster, self._tenants, self._evicting = cluster, tenants, evicting
        self._relations = {
            it: self._find_relations(it, SCANNED_TABLE if scanning else "%") for it in tenants
        }
        self._settled_samples: list[BufferPages] | None = None
        self._looks = 0
        allocation = "SELECT off FROM pg_shmem_allocations WHERE name = 'Buffer Blocks'"
        self._blocks_offset = int(cluster.sql(allocation)[0][0])
        if int(MAJOR) >= 16:
            self._blocks_offset += -self._blocks_offset % _DIRECT_IO_ALIGNMENT

    def backends(self) -> Backends:
        with self._cluster.connect() as session:
            found = {tenant: client_backends(session, tenant) for tenant in self._tenants}
        return {tenant: self._cluster.pids_here(pids) for tenant, pids in found.items()}

    def read(self, seconds: float = 4, backends: Backends | None = None) -> Reading:
        """Watches the backends for `seconds`, then looks where the buffers are."""
        ticks, use = self.watch_backends(seconds, backends)
        return Reading(self.buffer_nodes(), ticks, use.node_busy, use.waiting)

    def watch_backends(
        self, seconds: float, backends: Backends | None = None
    ) -> tuple[dict[Tenant, Counter[int]], cpu.CpuUse]:
        """Half of a reading: each tenant's clock ticks by node, and the CPUs' use."""
        backends = backends or self.backends()
        use = cpu.watch([pid for pids in backends.values() for pid in pids], seconds)
        ticks: dict[Tenant, Counter[int]] = {
            tenant: sum((use.ticks[pid] for pid in pids), Counter())
            for tenant, pids in backends.items()
        }
        expect(any(ticks.values()), "no tenant's backends used any CPU")
        return ticks, use

    def buffer_nodes(self) -> dict[Tenant, Counter[int]]:
        """For each tenant, how many bytes of its sampled buffers each node holds."""
        samples = self._settled_samples or self._find_samples()
        pages = samples[self._looks % len(samples)]
        self._looks += 1
        nodes = self.segment.page_nodes(set[int]().union(*pages.values()))
        found: dict[Tenant, Counter[int]] = {tenant: Counter() for tenant in pages}
        for tenant, bytes_by_page in pages.items():
            for page in bytes_by_page.keys() & nodes.keys():
                found[tenant][nodes[page]] += bytes_by_page[page]
            expect(found[tenant], f"{tenant} has no buffers")
        return found

    def _find_relations(self, tenant: Tenant, like: str) -> tuple[set[tuple[str, str]], int]:
        """The tenant's (database, file) pairs, and how many blocks they hold."""
        rows = self._cluster.sql(
            "SELECT (SELECT oid FROM pg_database WHERE datname = current_database()),"
            " relfilenode, pg_relation_size(oid) / 8192"
            " FROM pg_class WHERE relnamespace = $1::regnamespace AND relname LIKE $2",
            tenant.schema,
            like,
            database=tenant.database,
        )
        return {(database, file) for database, file, _ in rows}, sum(int(row[2]) for row in rows)

    def _find_samples(self) -> list[BufferPages]:
        """The tenants' pages, dealt into the samples that successive looks take."""
        rows = self._cluster.sql(
            "SELECT reldatabase, relfilenode, json_agg(bufferid - 1) FROM pg_buffercache"
            " WHERE relforknumber = 0 GROUP BY 1, 2",
            database="oracle",
        )
        rotation = 1 if self.segment.huge else _STRIPE_ROTATION
        samples: list[BufferPages] = [{} for _ in range(rotation)]
        fully_loaded = True
        for tenant, (files, blocks) in self._relations.items():
            buffers = [
                buffer
                for database, file, encoded in rows
                if (database, file) in files
                for buffer in json.loads(encoded)
            ]
            fully_loaded &= len(buffers) >= blocks
            for sample in samples:
                sample[tenant] = Counter()
            size = self.segment.page_bytes
            for start in (self._blocks_offset + buffer * _BUFFER_BYTES for buffer in buffers):
                # On PostgreSQL 15 a buffer lies in up to three pages.
                end = start + _BUFFER_BYTES
                for page in range(start // size, (end - 1) // size + 1):
                    inside = min(end, (page + 1) * size) - max(start, page * size)
                    samples[page // _STRIPE_PAGES % rotation][tenant][page] += inside
        if fully_loaded and not self._evicting:
            self._settled_samples = samples
        return samples
