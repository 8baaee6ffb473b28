"""Finds the programs that the lab runs on the host."""

import os
import shutil

from runner import LabError


def find_tool(name: str) -> str:
    # An ordinary user's PATH lacks sbin, where mke2fs is.
    path = shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"]))
    if path is None:
        raise LabError(f"{name} is not installed; `scripts/install-packages lab` installs it")
    return path
