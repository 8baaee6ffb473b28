"""The guest's network card, and requests to the host at its other end (runner/client_host.py)."""

import json
import os
import socket
from enum import StrEnum
from pathlib import Path

from guest.check import expect
from guest.protocol import Json
from guest.shell import run

DEVICE = "eth0"
QUEUES_DIR = Path("/sys/class/net") / DEVICE / "queues"
FLOW_TABLE_FILE = Path("/proc/sys/net/core/rps_sock_flow_entries")
# A range that is reserved for examples, inside a network namespace of the lab's own.
CLIENT_HOST, CONTROL_PORT = "192.0.2.1", 7000
_FLOWS = 32768


class Card(StrEnum):
    """How the card picks the queue for a packet."""

    HASHES = "hashes"
    # The queue on which the guest last sent for that connection.
    FOLLOWS = "follows"
    # `address(queue)` leads to that queue, for a scenario that needs an exact split.
    BY_ADDRESS = "by-address"


def address(queue: int = 0) -> str:
    """One of the guest's addresses. 48 divides by every number of queues that the lab has."""
    return f"192.0.2.{48 + queue}"


def ask(request: str, **fields: object) -> Json:
    with socket.create_connection((CLIENT_HOST, CONTROL_PORT), timeout=150) as connection:
        connection.sendall(json.dumps({"request": request, **fields}).encode() + b"\n")
        reply: Json = json.loads(connection.makefile().readline())
    expect("error" not in reply, f"the clients' host refused {request}: {reply.get('error')}")
    return reply


def connect(card: Card) -> None:
    """Brings the card up, as one of that kind."""
    commands = [f"address replace {address(it)}/24 dev {DEVICE}" for it in range(queues())]
    run("ip", "-batch", "-", stdin="\n".join([*commands, f"link set {DEVICE} up", ""]))
    ask("card", kind=card)


def queues() -> int:
    return os.cpu_count() or 1


def set_rfs(enabled: bool) -> None:
    """Receive flow steering, as the kernel's documentation suggests it."""
    FLOW_TABLE_FILE.write_text(str(_FLOWS if enabled else 0))
    for queue in QUEUES_DIR.glob("rx-*"):
        (queue / "rps_flow_cnt").write_text(str(_FLOWS // queues() if enabled else 0))


def interrupt_of(queue: int) -> Path:
    """The directory in /proc/irq of a receive queue."""
    return next(Path("/proc/irq").glob(f"*/virtio*-input.{queue}")).parent
