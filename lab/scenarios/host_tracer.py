"""Runs a program and kills it just before a chosen step, as a crash would.

A step is a system call that changes a kernel setting or the undo journal. A seccomp filter hands
those calls to ptrace, so the program is the shipped one, with no hook in it.
"""

import ctypes
import os
import signal
import struct
from collections.abc import Callable, Sequence
from pathlib import Path

from guest.check import Failure

# x86-64 numbers: calls that take a descriptor, and calls that take a path.
_ON_DESCRIPTOR = {1: "write", 74: "fsync"}
_ON_PATH = {82: "rename", 87: "unlink"}
_TRACEME, _CONT, _SETOPTIONS = 0, 7, 0x4200
# Follow forks, vforks and threads; stop at seccomp; die with the tracer.
_OPTIONS = 0x2 | 0x4 | 0x8 | 0x80 | 0x100000
_EVENT_SECCOMP = 7
_ALL_THREADS = 0x40000000
_PLACES = ("/proc/sys/", "/proc/irq/", "/sys/", "/var/lib/numasteer/journal")

_libc = ctypes.CDLL(None, use_errno=True)


def _ptrace(request: int, thread: int, data: int = 0) -> None:
    _libc.ptrace(request, thread, ctypes.c_void_p(0), ctypes.c_void_p(data))


def _trap_steps() -> None:
    load_number, jump_if_equal, give = 0x20, 0x15, 0x06
    allow, trace = 0x7FFF0000, 0x7FF00000
    calls = [*_ON_DESCRIPTOR, *_ON_PATH]
    program = [
        (load_number, 0, 0, 0),
        *((jump_if_equal, len(calls) - index, 0, call) for index, call in enumerate(calls)),
        (give, 0, 0, allow),
        (give, 0, 0, trace),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    set_seccomp, filter_mode = 22, 2
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    _libc.prctl(set_seccomp, ctypes.c_ulong(filter_mode), header)


def _step(thread: int) -> str | None:
    number, argument = Path(f"/proc/{thread}/syscall").read_text().split()[:2]
    if name := _ON_DESCRIPTOR.get(int(number)):
        path = str(Path(f"/proc/{thread}/fd/{int(argument, 16)}").readlink())
    else:
        name = _ON_PATH[int(number)]
        with Path(f"/proc/{thread}/mem").open("rb", buffering=0) as memory:
            memory.seek(int(argument, 16))
            path = memory.read(256).partition(b"\0")[0].decode()
    return f"{name} {path}" if path.startswith(_PLACES) or path == "/var/lib/numasteer" else None


def kill_before(command: Sequence[str], is_fatal: Callable[[list[str]], bool]) -> list[str]:
    """Gives the steps so far; `is_fatal` sees them too, and the last is the one not yet made."""
    child = os.fork()
    if child == 0:
        try:
            os.setsid()
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            _ptrace(_TRACEME, 0)
            _trap_steps()
            os.execvp(command[0], list(command))
        finally:
            os._exit(127)
    os.waitpid(child, 0)
    _ptrace(_SETOPTIONS, child, _OPTIONS)
    _ptrace(_CONT, child)
    steps: list[str] = []
    killed = False
    while True:
        thread, status = os.waitpid(-1, _ALL_THREADS)
        if not os.WIFSTOPPED(status):
            if thread != child:
                continue
            if killed:
                return steps
            raise Failure(f"{command[0]} ended by itself, after {steps}")
        if not killed and status >> 16 == _EVENT_SECCOMP and (step := _step(thread)):
            steps.append(step)
            if killed := is_fatal(steps):
                os.kill(child, signal.SIGKILL)
                continue
        stop = os.WSTOPSIG(status)
        _ptrace(_CONT, thread, 0 if stop in (signal.SIGTRAP, signal.SIGSTOP) else stop)
