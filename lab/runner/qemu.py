"""One running guest."""

import os
import select
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from guest.scenario import Shape
from runner import card, meter
from runner.image import Image
from runner.lock import exclusive
from runner.tools import find_tool

GUEST_LOCK = Path("/tmp/numasteer-lab.lock")
# Without cx16: QEMU 7.2 can garble the flags at the slab allocator's cmpxchg16b, and Linux panics.
_EMULATION = ["-M", "q35", "-accel", "tcg,thread=multi", "-cpu", "Nehalem,+pdpe1gb,-cx16"]
_KVM = ["-M", "q35", "-accel", "kvm", "-cpu", "host"]
_KVM_PROBE_SECONDS = 3
_PANIC_CHECK_SECONDS = 2
_BARE = ["-nodefaults", "-no-user-config", "-display", "none", "-nic", "none"]
# A server core that has pages of 4, 16 and 64 kB.
_ARM = ["-M", "virt,gic-version=3", "-accel", "tcg,thread=multi", "-cpu", "neoverse-n1"]
_VIRTIO_STDIO = ["-device", "virtio-serial-pci", "-chardev", "stdio,id=agent"]
_VIRTIO_STDIO += ["-device", "virtconsole,chardev=agent"]
_KERNEL_ARGUMENTS = (
    "quiet mitigations=off cryptomgr.notests"
    # A busy host stalls emulated CPUs, which the kernel would take for faulty clocks and lockups.
    " no_timer_check tsc=reliable nowatchdog rcupdate.rcu_cpu_stall_suppress=1"
    # With the kernel at one address, one list of its symbols serves the meter in every boot.
    " nokaslr"
)


class Serial:
    """The agent's output."""

    def __init__(self, descriptor: int, console: Path) -> None:
        self._descriptor, self._console = descriptor, console
        self._buffer = b""

    def read_line(self, deadline: float) -> str | None:
        """None when QEMU has ended, the kernel has panicked or the deadline has passed."""
        while b"\n" not in self._buffer:
            if time.monotonic() > deadline:
                return None
            if not select.select([self._descriptor], [], [], _PANIC_CHECK_SECONDS)[0]:
                if self._console.exists() and b"Kernel panic" in self._console.read_bytes():
                    return None
                continue
            chunk = os.read(self._descriptor, 65536)
            if not chunk:
                return None
            self._buffer += chunk
        line, _, self._buffer = self._buffer.partition(b"\n")
        return line.decode(errors="replace").rstrip("\r")


@contextmanager
def boot(
    image: Image, kernel: str, shape: Shape, payload: Path, console: Path, counts: Path
) -> Iterator[Serial]:
    """Runs a guest for the length of the block. Its disks are thrown away afterwards."""
    is_arm = image.system.is_arm
    port = "ttyAMA0" if is_arm else "ttyS0"
    command = [
        *_machine(image, shape),
        *_BARE,
        *(meter.qemu_options(shape, counts) if shape.metered else []),
        *_topology(shape),
        *("-kernel", str(image.kernel(kernel)), "-initrd", str(image.initramfs(kernel))),
        *("-append", f"console={port} {_KERNEL_ARGUMENTS} {image.system.kernel_arguments}"),
        *_drive(image.disk),
        *_drive(payload),
        *("-serial", f"file:{console}", *(_VIRTIO_STDIO if is_arm else ["-serial", "stdio"])),
    ]
    with exclusive(GUEST_LOCK, "another guest to finish"), ExitStack() as stack:
        queues = stack.enter_context(card.tap_queues(shape.cpus)) if shape.has_card else []
        command += card.qemu_options(queues) if queues else []
        # The parent-death signal keeps a killed runner from leaving a guest outside the lock.
        qemu = subprocess.Popen(
            [find_tool("setpriv"), "--pdeathsig", "KILL", *command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            pass_fds=queues,
        )
        with qemu:
            assert qemu.stdout is not None
            try:
                yield Serial(qemu.stdout.fileno(), console)
            finally:
                qemu.kill()


def _machine(image: Image, shape: Shape) -> list[str]:
    if image.system.is_arm:
        return [find_tool("qemu-system-aarch64"), *_ARM]
    uses_kvm = not shape.metered and kvm_works(image)
    return [find_tool("qemu-system-x86_64"), *(_KVM if uses_kvm else _EMULATION)]


def _topology(shape: Shape) -> list[str]:
    per_node = shape.cpus // shape.nodes
    options = ["-m", f"{shape.nodes * shape.node_memory_mb}M"]
    # Each socket has a last-level cache of its own.
    cores = shape.cpus // shape.caches
    options += ["-smp", f"{shape.cpus},sockets={shape.caches},cores={cores},threads=1"]
    for node in range(shape.nodes):
        cpus = f"{node * per_node}-{(node + 1) * per_node - 1}"
        options += ["-object", f"memory-backend-ram,id=ram{node},size={shape.node_memory_mb}M"]
        options += ["-numa", f"node,nodeid={node},cpus={cpus},memdev=ram{node}"]
    return options


def _drive(path: Path) -> list[str]:
    escaped = str(path).replace(",", ",,")
    return ["-drive", f"file={escaped},format=raw,if=virtio,snapshot=on"]


@cache
def kvm_works(image: Image) -> bool:
    """/dev/kvm may open and still run nothing, so see whether a kernel gets to its panic.

    The verdict is kept beside the image.
    """
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return False
    verdict = image.directory / "kvm"
    if not verdict.exists():
        command = [find_tool("qemu-system-x86_64"), *_BARE, *_KVM, "-no-reboot"]
        command += [
            "-m",
            "256M",
            "-kernel",
            str(image.kernel(image.system.kernels[0])),
            "-serial",
            "stdio",
        ]
        command += ["-append", "console=ttyS0 quiet panic=-1"]
        try:
            console = subprocess.run(
                command,
                check=False,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_KVM_PROBE_SECONDS,
            ).stdout
        except subprocess.TimeoutExpired:
            console = b""
        verdict.write_text("yes" if b"Unable to mount root" in console else "no")
    return verdict.read_text() == "yes"
