"""`strategy: interleave` spreads the shared segment, and nothing else."""

from guest.check import eventually, expect, expect_equal
from guest.daemon import launch_policy
from guest.machine import Guest
from guest.oracle import Oracle
from guest.pages import heap_policies
from guest.postgres import BILLING, SHOP
from guest.scenario import scenario
from guest.scoring import expect_even


def _expect_interleaving(guest: Guest, huge_pages: bool) -> None:
    policy = launch_policy(huge_pages=huge_pages, placement={"strategy": "interleave"})
    cluster = guest.daemon.launch(policy)
    cluster.load_in_order([SHOP, BILLING])
    oracle = Oracle(cluster, [SHOP, BILLING])
    expect_equal(oracle.segment.huge, huge_pages, "huge pages")

    def spread_evenly() -> None:
        shares = oracle.segment.shares()
        expect_even(shares, 0.05, "the segment")
        # First touch could split the segment evenly by luck, with one tenant on each node.
        for tenant, pages in oracle.buffer_nodes().items():
            expect_even({node: pages[node] / pages.total() for node in shares}, 0.25, str(tenant))

    eventually("an even segment", spread_evenly, timeout=90)
    print(f"the segment by node: {oracle.segment.shares()}")

    with cluster.connect(SHOP.database) as session:
        expect(session.value("SELECT count(*) FROM pgbench_branches") != "0", "shop is empty")
        expect_equal(heap_policies(session.pid), {"default"}, "a backend's heap policy")


@scenario(groups=["ci"])
def interleave_small_pages(guest: Guest) -> None:
    """Each node holds the same share of the segment within 5%; heaps keep the default policy."""
    _expect_interleaving(guest, huge_pages=False)


@scenario(groups=["ci"])
def interleave_huge_pages(guest: Guest) -> None:
    """The same on huge pages, from a pool that `hugepages: auto` sized."""
    _expect_interleaving(guest, huge_pages=True)
