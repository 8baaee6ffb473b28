"""What the traffic benchmark measures: its rows, and who competes in each."""

from dataclasses import dataclass

from guest.network import Card
from guest.postgres import BILLING, CRM, SHOP, WIKI, Tenant

# A contender is a way to run the server, and for a peer with clients outside, also that with RFS.
INTERLEAVE, BALANCING, NUMASTEER = "interleave", "balancing", "numasteer"
SETUPS = (INTERLEAVE, BALANCING, NUMASTEER)
WITH_RFS = "+rfs"
PEERS = (INTERLEAVE, INTERLEAVE + WITH_RFS, BALANCING, BALANCING + WITH_RFS)


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    # The kind of card that the clients are behind. With none, they run in the guest.
    card: Card | None = None
    # The most that numasteer may have of the best peer's lines.
    target: float = 1.05
    write: bool = False
    scan: bool = False
    tcp: bool = False
    # Programs for each database.
    programs: int = 1
    # numasteer keeps a standby for the readers of the other node.
    standby: bool = False

    @property
    def is_main(self) -> bool:
        return self.target < 1

    def contenders(self, setup: str) -> list[str]:
        """RFS goes first: it is the stronger peer, and the first has the longest to settle."""
        return [setup + WITH_RFS, setup] if self.card and setup != NUMASTEER else [setup]


@dataclass(frozen=True)
class Series:
    """Rows that share a server. Writes come last, since later reads would clean up after them."""

    nodes: int
    tenants: tuple[Tenant, ...]
    rows: tuple[Row, ...]
    cpus_per_node: int = 1


_HASH, _FOLLOW = "a card that hashes", "a card that follows"
SERIES = {
    "one": Series(
        2,
        (SHOP,),
        (
            Row("one-reads-hash", f"One database, reads, {_HASH}", Card.HASHES, 0.70),
            Row("one-reads-follow", f"One database, reads, {_FOLLOW}", Card.FOLLOWS),
            Row("one-reads", "One database, reads"),
        ),
    ),
    "two": Series(
        2,
        (SHOP, BILLING),
        (
            Row("two-reads-hash", f"Two databases, reads, {_HASH}", Card.HASHES, 0.70),
            Row("two-reads-follow", f"Two databases, reads, {_FOLLOW}", Card.FOLLOWS, 0.60),
            Row("two-reads", "Two databases, reads"),
            Row("two-tcp", "Two databases, reads over TCP", tcp=True),
            Row("two-scans", "Two databases, scans", scan=True),
            Row("two-writes-follow", f"Two databases, writes, {_FOLLOW}", Card.FOLLOWS, 0.60, True),
            Row("two-writes-hash", f"Two databases, writes, {_HASH}", Card.HASHES, 0.60, True),
            Row("two-writes", "Two databases, writes", write=True),
        ),
    ),
    "four": Series(
        4,
        (SHOP, BILLING, CRM, WIKI),
        (
            Row("four-reads-hash", f"Four databases on 4 nodes, reads, {_HASH}", Card.HASHES, 0.70),
            Row("four-reads", "Four databases on 4 nodes, reads"),
        ),
    ),
    "wide": Series(
        2,
        (SHOP,),
        (Row("wide-reads-hash", f"One database, reads, two CPUs a node, {_HASH}", Card.HASHES),),
        cpus_per_node=2,
    ),
    "standby": Series(
        2,
        (SHOP,),
        (
            Row(
                "standby-reads",
                "One database, reads, a standby on the other node",
                programs=2,
                standby=True,
            ),
        ),
    ),
}
ROWS = {row.name: row for series in SERIES.values() for row in series.rows}
