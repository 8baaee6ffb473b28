"""A network card for the guest, with a queue for each CPU. It leads only to client_host.py."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from runner import LAB_DIR, LabError
from runner.tools import find_tool


@contextmanager
def tap_queues(count: int) -> Iterator[list[int]]:
    """The descriptors of a tap device's queues, in a namespace that lasts as long as the block."""
    find_tool("pgbench")
    as_root = [] if os.geteuid() == 0 else [find_tool("sudo")]
    program = [sys.executable, "-B", "-m", "runner.client_host", str(count)]
    ours, theirs = socket.socketpair()
    with theirs:
        host = subprocess.Popen(
            [*as_root, find_tool("unshare"), "--net", *program], stdin=theirs.fileno(), cwd=LAB_DIR
        )
    with host, ours:
        queues = socket.recv_fds(ours, 1, count)[1]
        if len(queues) != count:
            raise LabError("the guest's network needs root, /dev/net/tun and network namespaces")
        try:
            yield queues
        finally:
            for queue in queues:
                os.close(queue)


def qemu_options(queues: Sequence[int]) -> list[str]:
    descriptors = ":".join(map(str, queues))
    device = f"virtio-net-pci,netdev=card,mq=on,vectors={2 * len(queues) + 2},romfile="
    return ["-netdev", f"tap,id=card,fds={descriptors}", "-device", device]
