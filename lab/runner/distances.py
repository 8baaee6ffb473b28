"""Makes this machine look, to this process and its children, as if packets had far to go.

The daemon looks at no socket on a machine with one cache, nor at a local client's.
"""

import ctypes
import os
import subprocess
from pathlib import Path

from runner.tools import find_tool

SERVER, CLIENTS = "192.0.2.1", "192.0.2.2"
_CLONE_NEWNS, _CLONE_NEWNET = 0x20000, 0x40000000


def pretend(directory: Path) -> None:
    """Enters private namespaces for good. The machine's own mounts and network are not changed."""
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNS | _CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), "new namespaces need root")
    _mount("--make-rprivate", "/")
    _give_each_cpu_a_cache(directory)
    _give_clients_another_address()
    _hash_packets_to_cpus(directory)


def _give_each_cpu_a_cache(directory: Path) -> None:
    for cpu in os.sched_getaffinity(0):
        caches = Path(f"/sys/devices/system/cpu/cpu{cpu}/cache").glob("index*")
        last = max(caches, key=lambda it: int((it / "level").read_text()))
        mask = directory / f"cache-of-{cpu}"
        mask.write_text(_mask({cpu}))
        _mount("--bind", mask, last / "shared_cpu_map")


def _give_clients_another_address() -> None:
    commands = [
        "link set lo up",
        *(f"address add {address}/32 dev lo" for address in (SERVER, CLIENTS)),
        f"route replace table local local {SERVER} dev lo src {CLIENTS}",
    ]
    batch = [find_tool("ip"), "-batch", "-"]
    subprocess.run(batch, input="\n".join(commands) + "\n", text=True, check=True)


def _hash_packets_to_cpus(directory: Path) -> None:
    """RPS does what a card's hash would. Only a new sysfs shows this namespace's devices."""
    sysfs = directory / "sysfs"
    sysfs.mkdir()
    _mount("--types", "sysfs", "sysfs", sysfs)
    try:
        (sysfs / "class/net/lo/queues/rx-0/rps_cpus").write_text(_mask(os.sched_getaffinity(0)))
    finally:
        subprocess.run([find_tool("umount"), sysfs], check=True)


def _mask(cpus: set[int]) -> str:
    bits = sum(1 << cpu for cpu in cpus)
    words = (bits >> shift & 0xFFFFFFFF for shift in range(max(cpus) // 32 * 32, -1, -32))
    return ",".join(f"{word:08x}" for word in words) + "\n"


def _mount(*arguments: str | Path) -> None:
    subprocess.run([find_tool("mount"), *arguments], check=True)
