"""The prebuilt cluster started without numasteer: for peers and for the lab's own tests."""

import shlex
from collections.abc import Mapping, Sequence

from guest import kernel
from guest.postgres import BIN_DIR, LAUNCH_DATA_DIR, Cluster
from guest.shell import run

# What PostgreSQL needs beside shared_buffers, with room to spare.
_OVERHEAD_MB = 32


def start_bare_server(
    *,
    shared_buffers_mb: int = 128,
    huge_pages: bool = False,
    prefix: Sequence[str] = (),
    settings: Mapping[str, str] | None = None,
) -> Cluster:
    """`prefix` is a command to start the server under, such as numactl."""
    if huge_pages:
        # The kernel spreads this pool evenly, as it does for an administrator.
        run("sysctl", f"vm.nr_hugepages={(shared_buffers_mb + _OVERHEAD_MB) // 2}")
    settings = {
        "shared_buffers": f"{shared_buffers_mb}MB",
        "huge_pages": "on" if huge_pages else "off",
        "max_connections": "250",
        **(settings or {}),
    }
    options = shlex.join(f"--{name}={value}" for name, value in settings.items())
    start = [str(BIN_DIR / "pg_ctl"), "start", "--wait", f"--pgdata={LAUNCH_DATA_DIR}"]
    run(*prefix, *start, "--log=/tmp/postgres.log", f"--options={options}", user="postgres")
    return Cluster()


def set_kernel_balancing(enabled: bool) -> None:
    kernel.BALANCING_FILE.write_text(str(int(enabled)))
