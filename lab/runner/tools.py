"""Finds the programs that the lab runs on the host."""

import os
import shutil
from pathlib import Path

from runner import LabError


def cache_dir() -> Path:
    directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "numasteer-lab"
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def find_tool(name: str) -> str:
    # An ordinary user's PATH lacks sbin, where mke2fs is.
    directories = [*os.get_exec_path(), "/usr/sbin", "/sbin"]
    # scripts/install-packages unpacks QEMU here if installing it would remove another package.
    directories.append(str(cache_dir() / "qemu/usr/bin"))
    path = shutil.which(name, path=os.pathsep.join(directories))
    if path is None:
        raise LabError(
            f"{name} is not installed; `scripts/install-packages lab arm-lab` installs it"
        )
    return path
