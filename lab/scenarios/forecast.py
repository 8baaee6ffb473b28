"""`numasteerctl forecast`, held to what steering then does."""

import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from guest import kernel
from guest.check import eventually, expect, expect_equal
from guest.daemon import STATE_DIR, launch_policy
from guest.load import scanning
from guest.machine import Guest
from guest.oracle import Oracle
from guest.postgres import BILLING, SHOP, Cluster, Tenant, start_debian_cluster
from guest.protocol import Json
from guest.scenario import scenario
from guest.scoring import DEADLINE_SECONDS
from guest.servers import start_unit
from scenarios.harmless_common import SATURATING, expect_family_on

# Half the default, which makes it harder.
_DURATION = "--duration=30s"
_SHARE_TOLERANCE = 0.10
_BYTES_FACTOR = 2
_MB = 1 << 20
# The forecast looks at one run of pages in each 1.1 MB of these segments, and may be two runs off.
_FEW_BYTES = 5 * _MB // 2


def _forecast(guest: Guest, keep_as: str | None = None) -> dict[str, Json]:
    """By cluster. With `keep_as` the host gets a recording of the same seconds."""
    if keep_as is None:
        answer = guest.daemon.json("forecast", _DURATION)
    else:
        file = Path(f"/tmp/{keep_as}.rec")
        with subprocess.Popen(["numasteerctl", "record", _DURATION, f"--output={file}"]):
            answer = guest.daemon.json("forecast", _DURATION)
        print(guest.daemon.ctl("forecast", "--recording", file).stdout)
        guest.keep(file)
    for forecast in answer["clusters"]:
        print(forecast)
    return {forecast["name"]: forecast for forecast in answer["clusters"]}


def _expect_verdicts(forecasts: Mapping[str, Json], verdict: str) -> None:
    for name, forecast in forecasts.items():
        expect_equal(forecast["verdict"], verdict, f"the verdict on {name} ({forecast['reason']})")


def _small_pages(oracle: Oracle) -> dict[int, int]:
    return {} if oracle.segment.huge else oracle.segment.resident_page_nodes()


def _expect_steering_agrees(
    guest: Guest, forecasts: Sequence[Json], oracles: Sequence[Oracle], steer: Callable[[], object]
) -> None:
    """Waits for the daemon to come to rest, and only then looks at what was forecast."""
    before = [_small_pages(oracle) for oracle in oracles]
    steer()
    moved: list[list[int]] = []

    def at_rest() -> None:
        clusters = guest.daemon.status()["clusters"]
        moved.append([cluster["moved_bytes"] for cluster in clusters])
        expect_equal(len(clusters), len(forecasts), "the clusters")
        for placement in (cluster["placement"] for cluster in clusters):
            expect(placement["shape"] in ("partitioned", "confined"), placement["reason"])
            expect(placement["settled"], "pages still move")
        expect(len(moved) > 1 and sum(moved[-1]) - sum(moved[-2]) < _MB, "pages still move")

    def shares_agree() -> None:
        eventually("rest", at_rest, timeout=DEADLINE_SECONDS, interval=3, in_a_row=3)
        for forecast, oracle in zip(forecasts, oracles, strict=True):
            expected, reached = forecast["expected_remote_share"], oracle.read().remote
            print(
                f"{forecast['name']}: from {forecast['remote_share']:.2f}, forecast {expected:.2f};"
                f" steering gave {reached:.2f}"
            )
            expect(abs(expected - reached) <= _SHARE_TOLERANCE, "the remote share was not foreseen")

    # A first plan from lopsided loads rests for half a minute before the daemon evens it out.
    eventually("the forecast share", shares_agree, timeout=DEADLINE_SECONDS, in_a_row=1)
    # Of two clusters on one node, either may be the one that leaves it, so their bytes are added.
    foreseen, bytes_moved = sum(it["move_bytes"] for it in forecasts), 0
    for oracle, pages, in_all in zip(oracles, before, moved[-1], strict=True):
        # The forecast is of the segment, and the daemon's count has heaps and cached files too.
        changed = len(pages.items() - _small_pages(oracle).items()) * oracle.segment.page_bytes
        bytes_moved += changed if pages else in_all
    print(f"{foreseen / _MB:.0f} MB were forecast to move, and {bytes_moved / _MB:.0f} MB did")
    within = bytes_moved / _BYTES_FACTOR <= foreseen <= bytes_moved * _BYTES_FACTOR
    expect(within or abs(foreseen - bytes_moved) <= _FEW_BYTES, "the bytes were not foreseen")


def _load_interleaved(
    guest: Guest, tenants: Sequence[Tenant], *, huge_pages: bool = False
) -> Cluster:
    """Leaves a daemon that only observes."""
    policy = launch_policy(huge_pages=huge_pages, placement={"strategy": "interleave"})
    cluster = guest.daemon.launch(policy)
    cluster.load_together(tenants)
    guest.daemon.ctl("set", "placement.strategy", "off")
    return cluster


@scenario()
def separable_tenants_are_forecast(guest: Guest) -> None:
    """Two databases and no daemon: the forecast changes nothing, and its policy gets there."""
    kernel.BALANCING_FILE.write_text("0")
    cluster = start_debian_cluster()
    cluster.load_together([SHOP, BILLING])
    oracle = Oracle(cluster, [SHOP, BILLING])
    guest.load_each(cluster, [SHOP, BILLING], clients=4)

    def policies() -> set[str]:
        mappings = Path(f"/proc/{oracle.segment.postmaster}/numa_maps").read_text().splitlines()
        return {mapping.split()[1] for mapping in mappings}

    pages, before = oracle.segment.resident_page_nodes(), kernel.vmstat()
    (forecast,) = _forecast(guest).values()
    counted = {name: count - before[name] for name, count in kernel.vmstat().items()}
    # The kernel compacts, and a page that it marked before its balancing ended may still move.
    migrated = counted["pgmigrate_success"]
    by_the_kernel = counted["compact_isolated"] + counted["numa_pages_migrated"]
    expect(migrated <= by_the_kernel, f"{migrated} pages moved, {by_the_kernel} by the kernel")
    expect(pages.items() <= oracle.segment.resident_page_nodes().items(), "a page has moved")
    expect_family_on(oracle.segment.postmaster, {0, 1})
    expect_equal(policies(), {"default"}, "the server's memory policies")
    expect(not STATE_DIR.exists(), "the forecast left a state directory")

    _expect_verdicts({"main": forecast}, "would_help")
    policy = "version: 1\nextends: observe-only\n" + forecast["policy"]
    _expect_steering_agrees(guest, [forecast], [oracle], partial(guest.daemon.start, policy))
    guest.finish_loads()


@scenario()
def mixed_huge_pages_are_forecast(guest: Guest) -> None:
    """Tenants share huge pages: the forecast knows how much of that stays remote."""
    cluster = _load_interleaved(guest, [SHOP, BILLING], huge_pages=True)
    oracle = Oracle(cluster, [SHOP, BILLING], scanning=True)
    expect(oracle.segment.huge, "the segment is not on huge pages")
    for load in [guest.load(cluster, one, options=scanning()) for one in (SHOP, BILLING)]:
        load.wait_connected()
    forecasts = _forecast(guest, keep_as="mixed-huge-pages")
    _expect_verdicts(forecasts, "would_help")
    # A new daemon counts its moves from zero.
    guest.daemon.stop()
    guest.daemon.launch()
    steer = partial(guest.daemon.ctl, "set", "placement.strategy", "adaptive")
    _expect_steering_agrees(guest, list(forecasts.values()), [oracle], steer)
    guest.finish_loads()


@scenario()
def several_clusters_are_forecast(guest: Guest) -> None:
    """Two clusters and no daemon: each is forecast a node of its own."""
    kernel.BALANCING_FILE.write_text("0")
    clusters = [start_unit(name) for name in ("alpha", "beta")]
    for cluster in clusters:
        cluster.load_in_order([SHOP])
    oracles = [Oracle(cluster, [SHOP]) for cluster in clusters]
    for load in [guest.load(cluster, SHOP) for cluster in clusters]:
        load.wait_connected()
    forecasts = _forecast(guest)
    _expect_verdicts(forecasts, "would_help")
    steer = partial(
        guest.daemon.start, "version: 1\nclusters: all\n" + forecasts["alpha"]["policy"]
    )
    _expect_steering_agrees(guest, list(forecasts.values()), oracles, steer)
    guest.finish_loads()


@scenario()
def saturated_database_has_nothing_to_gain(guest: Guest) -> None:
    """One database that fills every node: nothing to gain, and steering then moves nothing."""
    cluster = _load_interleaved(guest, [SHOP])
    oracle = Oracle(cluster, [SHOP])
    guest.load(cluster, SHOP, clients=8, options=SATURATING).wait_connected()
    forecasts = _forecast(guest, keep_as="saturated-database")
    _expect_verdicts(forecasts, "nothing_to_gain")
    (forecast,) = forecasts.values()
    expect_equal(forecast["move_bytes"], 0, "the bytes to move")

    before = guest.daemon.status()["moved_bytes"]
    guest.daemon.ctl("set", "placement.strategy", "adaptive")
    # Twice as long as the daemon takes to decide on any move.
    end, reached = time.monotonic() + 20, oracle.read().remote
    while time.monotonic() < end:
        reached = oracle.read().remote
    moved, expected = (
        guest.daemon.status()["moved_bytes"] - before,
        forecast["expected_remote_share"],
    )
    print(f"forecast {expected:.2f} and 0 MB; steering gave {reached:.2f} and {moved} bytes")
    expect(abs(expected - reached) <= _SHARE_TOLERANCE, "the remote share was not foreseen")
    expect_equal(moved, 0, "the bytes that steering moved")
    guest.finish_loads()
