"""Returns the guest to how it booted, so that the next scenario can share the boot."""

import shutil
from pathlib import Path

from guest import daemon, kernel, postgres
from guest.check import wait_until
from guest.shell import run

_UNITS = (
    "numasteer-keeper*.service",
    daemon.ENGINE_UNIT,
    postgres.DEBIAN_UNIT,
    "tuned.service",
    "numad.service",
    "pgbouncer.service",
)
_SETTINGS = (
    "/proc/sys/kernel/numa_balancing",
    "/proc/sys/kernel/sched_autogroup_enabled",
    "/proc/sys/vm/zone_reclaim_mode",
    "/proc/sys/vm/swappiness",
    "/sys/kernel/mm/transparent_hugepage/enabled",
    "/sys/kernel/mm/transparent_hugepage/shmem_enabled",
)
_CONFIGURATION = (Path("/etc/numasteer"), Path("/etc/postgresql"))
_SAVED_DIR = Path("/var/lib/lab/configuration")


def _saved(directory: Path) -> Path:
    return _SAVED_DIR / directory.name


class BootState:
    def __init__(self) -> None:
        paths = [
            *Path("/sys/devices/system/cpu").glob("cpu[0-9]*/online"),
            *map(Path, _SETTINGS),
            *map(kernel.huge_page_file, kernel.node_cpus()),
        ]
        self._settings = {path: kernel.read_setting(path) for path in paths}
        _SAVED_DIR.mkdir(parents=True, exist_ok=True)
        run("cp", "-a", *filter(Path.exists, _CONFIGURATION), _SAVED_DIR)

    def restore(self) -> None:
        # The daemon goes first, or it would restart its engine.
        run("systemctl", "stop", daemon.UNIT, check=False)
        run("systemctl", "stop", *_UNITS, check=False)
        run("pkill", "-INT", "--uid", "postgres", check=False)
        wait_until(
            "PostgreSQL's processes to end",
            lambda: run("pgrep", "--uid", "postgres", check=False).returncode == 1,
        )
        if daemon.STATE_DIR.exists():
            run("numasteerctl", "rollback")
            shutil.rmtree(daemon.STATE_DIR)
        for path, value in self._settings.items():
            if kernel.read_setting(path) != value:
                path.write_text(value)
        for directory in _CONFIGURATION:
            shutil.rmtree(directory, ignore_errors=True)
            if _saved(directory).exists():
                run("cp", "-a", _saved(directory), directory)
        run("systemctl", "reset-failed")
        run("journalctl", "--quiet", "--rotate", "--vacuum-time=1us")
