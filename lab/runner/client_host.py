"""The other end of the guest's card: a process in a network namespace of its own.

It makes the tap device, hands its queues to the runner over its standard input, and runs pgbench
at the guest's request. It ends, and the namespace with it, when the runner closes that socket.
"""

import ctypes
import fcntl
import json
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from typing import IO

from guest.network import CLIENT_HOST, CONTROL_PORT, Card, address
from guest.protocol import Json
from runner.tools import find_tool

_DEVICE = "guest"
_LONGEST_LOAD_SECONDS = 1800
_TUNSETIFF, _TUNSETSTEERINGEBPF = 0x400454CA, 0x800454E0
_IFF_TAP, _IFF_MULTI_QUEUE, _IFF_NO_PI, _IFF_VNET_HDR = 0x2, 0x100, 0x1000, 0x4000
_SYS_BPF, _BPF_PROG_LOAD, _BPF_PROG_TYPE_SOCKET_FILTER = 321, 5, 1


def _instruction(
    opcode: int, to: int = 0, source: int = 0, offset: int = 0, value: int = 0
) -> bytes:
    return struct.pack("BBhi", opcode, source << 4 | to, offset, value)


# The tap takes a program's result, modulo its queues. With no program, it follows the sender.
_PROGRAMS = {
    # r0 = skb->hash
    Card.HASHES: _instruction(0x61, source=1, offset=68),
    # r6 = skb; r0 = the last byte of the IPv4 destination
    Card.BY_ADDRESS: _instruction(0xBF, to=6, source=1) + _instruction(0x30, value=33),
}
_RETURN = _instruction(0x95)


class _ClientHost:
    def __init__(self, queues: int) -> None:
        self.queues = [_open_queue() for _ in range(queues)]
        self._loads: list[tuple[subprocess.Popen[bytes], IO[bytes]]] = []
        commands = f"address add {CLIENT_HOST}/24 dev {_DEVICE}\nlink set {_DEVICE} up\n"
        subprocess.run([find_tool("ip"), "-batch", "-"], input=commands, text=True, check=True)

    def answer(self, request: Json) -> Json:
        match request:
            case {"request": "card", "kind": kind}:
                self._steer(Card(kind))
                return {}
            case {"request": "start", "arguments": arguments, "queue": queue}:
                return {"load": self._start(arguments, queue)}
            case {"request": "look", "load": load, "signal": number}:
                process, output = self._loads[load]
                if number:
                    process.send_signal(number)
                    process.wait(timeout=120)
                report = os.pread(output.fileno(), 2**16, 0).decode(errors="replace")
                return {"status": process.poll(), "report": report}
        raise ValueError("no such request")

    def end(self) -> None:
        for process, _ in self._loads:
            process.kill()
            process.wait()

    def _steer(self, card: Card) -> None:
        program = _load_program(_PROGRAMS[card] + _RETURN) if card in _PROGRAMS else -1
        fcntl.ioctl(self.queues[0], _TUNSETSTEERINGEBPF, struct.pack("i", program))

    def _start(self, arguments: list[str], queue: int) -> int:
        output = tempfile.TemporaryFile()  # noqa: SIM115  (read until this process ends)
        command = [find_tool("pgbench"), *arguments]
        command += [f"--host={address(queue)}", f"--time={_LONGEST_LOAD_SECONDS}"]
        process = subprocess.Popen(
            [find_tool("prlimit"), "--nofile=4096", *command],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env={"PATH": os.defpath, "PGSSLMODE": "disable", "PGGSSENCMODE": "disable"},
            user="nobody",
            cwd="/",
        )
        self._loads.append((process, output))
        return len(self._loads) - 1


def _open_queue() -> int:
    queue = os.open("/dev/net/tun", os.O_RDWR)
    flags = _IFF_TAP | _IFF_MULTI_QUEUE | _IFF_NO_PI | _IFF_VNET_HDR
    fcntl.ioctl(queue, _TUNSETIFF, struct.pack("16sH22x", _DEVICE.encode(), flags))
    return queue


def _load_program(code: bytes) -> int:
    text, licence = ctypes.create_string_buffer(code), ctypes.create_string_buffer(b"Apache-2.0")
    pointers = ctypes.addressof(text), ctypes.addressof(licence)
    attributes = struct.pack("IIQQ", _BPF_PROG_TYPE_SOCKET_FILTER, len(code) // 8, *pointers)
    libc = ctypes.CDLL(None, use_errno=True)
    program: int = libc.syscall(_SYS_BPF, _BPF_PROG_LOAD, attributes, len(attributes))
    if program < 0:
        raise OSError(ctypes.get_errno(), "the kernel refused the card's steering program")
    return program


def main() -> None:
    if [name for _, name in socket.if_nameindex() if name != "lo" and _is_up(name)]:
        sys.exit("lab: the clients' host runs only in a new network namespace")
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    runner, host = socket.socket(fileno=0), _ClientHost(int(sys.argv[1]))
    with socket.create_server((CLIENT_HOST, CONTROL_PORT)) as listener:
        socket.send_fds(runner, [b"."], host.queues)
        try:
            while runner not in select.select([runner, listener], [], [])[0]:
                _serve(listener.accept()[0], host)
        finally:
            host.end()


def _is_up(device: str) -> bool:
    """Tunnel modules put a device of their own, which is down, in every namespace."""
    listing = [find_tool("ip"), "link", "show", "dev", device, "up"]
    return bool(subprocess.run(listing, check=True, capture_output=True).stdout)


def _serve(connection: socket.socket, host: _ClientHost) -> None:
    with connection:
        connection.settimeout(60)
        try:
            reply = host.answer(json.loads(connection.makefile().readline()))
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            reply = {"error": str(error)}
        connection.sendall(json.dumps(reply).encode() + b"\n")


if __name__ == "__main__":
    main()
