"""Expectations, and waiting for conditions."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Failure(AssertionError):
    """A scenario's expectation did not hold."""


def expect(condition: object, message: str) -> None:
    if not condition:
        raise Failure(message)


def expect_equal(actual: object, wanted: object, what: str) -> None:
    expect(actual == wanted, f"{what}: got {actual!r}, wanted {wanted!r}")


def wait_until(
    what: str,
    probe: Callable[[], T | None],
    *,
    timeout: float = 60,
    interval: float = 0.5,
    in_a_row: int = 1,
) -> T:
    """Returns the probe's value once it has been truthy `in_a_row` times running.

    A probe may raise Failure to say "not yet, because": the last reason explains a timeout.
    """
    deadline = time.monotonic() + timeout
    streak, reason = 0, ""
    while True:
        try:
            value = probe()
        except Failure as not_yet:
            value, reason = None, f": {not_yet}"
        streak = streak + 1 if value else 0
        if value and streak >= in_a_row:
            return value
        # A streak that began in time may finish.
        if not value and time.monotonic() >= deadline:
            raise Failure(f"waited {timeout:.0f} s for {what}{reason}")
        time.sleep(interval)


def eventually(
    what: str,
    expectations: Callable[[], object],
    *,
    timeout: float = 60,
    interval: float = 0.5,
    in_a_row: int = 2,
) -> None:
    """Waits until a function of `expect` calls passes `in_a_row` times running."""

    def passes() -> bool:
        expectations()
        return True

    wait_until(what, passes, timeout=timeout, interval=interval, in_a_row=in_a_row)
