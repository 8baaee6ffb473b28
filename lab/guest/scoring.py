"""Holding the daemon to the oracle's readings."""

import time
from collections.abc import Callable

from guest.check import Failure, expect
from guest.machine import Guest
from guest.oracle import Oracle, Reading
from guest.protocol import Json

DEADLINE_SECONDS = 180
STATUS_TOLERANCE = 0.10

Expectations = Callable[[Reading, Json], None]


def observe(guest: Guest, oracle: Oracle, seconds: float = 4) -> tuple[Reading, Json]:
    """A reading, and the daemon's status at its end."""
    for load in guest.loads:
        load.expect_running()
    reading, status = oracle.read(seconds), guest.daemon.status()
    claimed = "unavailable" if status["remote_share"] is None else f"{status['remote_share']:.2f}"
    placement = status["placement"]
    print(f"{reading} | status {claimed}, {placement['shape']}, sampling {placement['sampling']}")
    return reading, status


def reach(
    guest: Guest,
    oracle: Oracle,
    what: str,
    expectations: Expectations,
    *,
    within: float = DEADLINE_SECONDS,
    since: float | None = None,
) -> tuple[Reading, Json]:
    """Waits for two readings in a row that meet the expectations, the first of them in time.

    Time counts from `since` (a `time.monotonic()`), or else from now.
    """
    started = time.monotonic() if since is None else since
    first_met: float | None = None
    reason = "no reading was finished in time"
    while True:
        reading, status = observe(guest, oracle)
        elapsed = time.monotonic() - started
        try:
            expectations(reading, status)
        except Failure as unmet:
            first_met, reason = None, str(unmet)
        else:
            if first_met is not None:
                print(f"reached {what} after {first_met:.0f} s")
                return reading, status
            first_met = elapsed
        expect(elapsed <= within, f"did not reach {what} within {within:.0f} s: {reason}")


def reach_remote_share(
    guest: Guest, oracle: Oracle, limit: float, *, since: float | None = None
) -> Json:
    """Waits for a low remote share that status agrees with, and not by idling a node."""

    def local(reading: Reading, status: Json) -> None:
        expect(reading.remote <= limit, f"the remote share is {reading.remote:.2f}")
        expect_every_node_works(reading)
        expect_status_agrees(reading, status)

    return reach(guest, oracle, f"remote <= {limit:.2f}", local, since=since)[1]


def expect_status_agrees(reading: Reading, status: Json) -> None:
    claimed = status["remote_share"]
    expect(claimed is not None, f"status has no remote share: {status['remote_share_reason']}")
    expect(
        abs(claimed - reading.remote) <= STATUS_TOLERANCE,
        f"status says {claimed:.2f} remote, and the oracle {reading.remote:.2f}",
    )


def expect_every_node_works(reading: Reading) -> None:
    """pgbench alone can keep a node busy, so backends must run there too."""
    fair_share = 1 / len(reading.node_busy)
    for node, share in reading.work_shares.items():
        expect(share >= 0.4 * fair_share, f"node {node} runs {share:.0%} of the backends' time")
        expect(reading.node_busy[node] >= 0.5, f"node {node} is {reading.node_busy[node]:.0%} busy")


def expect_even(shares: dict[int, float], tolerance: float, what: str) -> None:
    """No node's share exceeds another's by more than the tolerance."""
    listed = "/".join(f"{share:.0%}" for share in shares.values())
    expect(max(shares.values()) - min(shares.values()) <= tolerance, f"{what} is spread {listed}")
