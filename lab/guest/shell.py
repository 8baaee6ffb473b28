"""Running programs in the guest."""

import shlex
import subprocess
from collections.abc import Mapping
from os import environ
from pathlib import Path

from guest.check import Failure


def run(
    *command: str | int | Path,
    check: bool = True,
    user: str | None = None,
    stdin: str = "",
    env: Mapping[str, str] | None = None,
    timeout: float = 180,
) -> subprocess.CompletedProcess[str]:
    """Runs a program without a shell and captures its output."""
    words = [str(word) for word in command]
    if user is not None:
        words = as_user(user, words)
    done = subprocess.run(
        words,
        check=False,
        input=stdin,
        capture_output=True,
        text=True,
        errors="replace",
        env={**environ, **(env or {})},
        cwd="/",
        timeout=timeout,
    )
    if check and done.returncode != 0:
        raise Failure(
            f"`{shlex.join(words)}` exited with {done.returncode}\n{done.stdout}{done.stderr}"
        )
    return done


def as_user(user: str, command: list[str]) -> list[str]:
    group = "nogroup" if user == "nobody" else user
    return ["setpriv", "--reuid", user, "--regid", group, "--init-groups", *command]


def unit_property(unit: str, name: str) -> str:
    return run("systemctl", "show", "--value", "--property", name, unit).stdout.strip()
