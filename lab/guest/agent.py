"""Runs the host's job inside the guest, and picks it up again after a reboot."""

import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path
from typing import NoReturn

from guest.check import Failure
from guest.machine import Guest, Reboot
from guest.protocol import JOB_FILE, PACKAGE_FILE, PAYLOAD_DIR, SCRIPT_FILE, Json, emit
from guest.reset import BootState
from guest.scenario import Body
from guest.shell import run

CONTINUATION_FILE = Path("/var/lib/lab/continuation.json")


class Overtime(BaseException):
    """Not an Exception, so that no scenario swallows it."""


def main() -> None:
    job = json.loads((PAYLOAD_DIR / JOB_FILE).read_text())
    signal.signal(signal.SIGALRM, _raise_overtime)
    if CONTINUATION_FILE.exists():
        # What a reboot left behind is unknown, so later steps get a new guest.
        step = json.loads(CONTINUATION_FILE.read_text())
        CONTINUATION_FILE.unlink()
        _run_step(step)
        return

    _install_product()
    boot_state = BootState() if len(job["steps"]) > 1 else None
    for index, step in enumerate(job["steps"]):
        if boot_state and index:
            boot_state.restore()
        emit("start", name=step["name"])
        if not _run_step(step):
            return


def run_script(_: Guest) -> None:
    status = subprocess.run(["bash", PAYLOAD_DIR / SCRIPT_FILE], check=False, cwd="/").returncode
    if status != 0:
        raise Failure(f"the script exited with {status}")


def _install_product() -> None:
    if (PAYLOAD_DIR / PACKAGE_FILE).exists():
        run("dpkg", "--install", PAYLOAD_DIR / PACKAGE_FILE)
    else:
        for binary in (PAYLOAD_DIR / "bin").iterdir():
            shutil.copy(binary, "/usr/bin")


def _run_step(step: Json) -> bool:
    guest = Guest(notes=step["notes"])
    started = time.monotonic()
    signal.alarm(step["timeout"])
    try:
        body: Body = getattr(importlib.import_module(step["module"]), step["function"])
        body(guest)
        passed = True
    except Reboot as request:
        _reboot(request, {**step, "notes": guest.notes})
    except (Exception, Overtime):
        signal.alarm(0)
        traceback.print_exc()
        _print_diagnostics(guest)
        passed = False
    signal.alarm(0)
    for load in guest.loads:
        load.kill()
    emit("result", name=step["name"], passed=passed, seconds=time.monotonic() - started)
    return passed


def _raise_overtime(*_: object) -> NoReturn:
    raise Overtime("the scenario ran past its timeout")


def _reboot(request: Reboot, step: Json) -> NoReturn:
    signal.alarm(0)
    step = {**step, "module": request.then.__module__, "function": request.then.__name__}
    CONTINUATION_FILE.parent.mkdir(parents=True, exist_ok=True)
    CONTINUATION_FILE.write_text(json.dumps(step))
    # A crash should lose what the product did not make durable, so only the lab's files are synced.
    for path in (CONTINUATION_FILE, CONTINUATION_FILE.parent, *Path("/usr/bin").glob("numasteer*")):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
    print("crashing the guest" if request.crash else "rebooting the guest")
    if request.crash:
        Path("/proc/sysrq-trigger").write_text("b")
    else:
        run("systemctl", "reboot", "--no-block")
    signal.pause()
    sys.exit(1)


def _print_diagnostics(guest: Guest) -> None:
    print(f"--- the daemon's log\n{guest.daemon.log(lines=150)}")
    if shutil.which("numasteerctl"):
        try:
            status = run("numasteerctl", "status", check=False, timeout=20)
            print(f"--- status\n{status.stdout}{status.stderr}")
        except subprocess.TimeoutExpired:
            print("--- status did not answer")


if __name__ == "__main__":
    main()
