"""The prebuilt cluster started without numasteer: for peers and for the lab's own tests."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from guest import kernel, network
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
    data_dir: Path = LAUNCH_DATA_DIR,
    port: int = 5432,
) -> Cluster:
    """`prefix` is a command to start the server under, such as numactl."""
    if huge_pages:
        # The kernel spreads this pool evenly, as it does for an administrator.
        run("sysctl", f"vm.nr_hugepages={(shared_buffers_mb * 33 // 32 + _OVERHEAD_MB) // 2}")
    settings = {
        "shared_buffers": f"{shared_buffers_mb}MB",
        "huge_pages": "on" if huge_pages else "off",
        "max_connections": "250",
        "port": str(port),
        "hba_file": str(_trusting_tcp(data_dir)),
        "listen_addresses": "*",
        **(settings or {}),
    }
    options = shlex.join(f"--{name}={value}" for name, value in settings.items())
    start = [str(BIN_DIR / "pg_ctl"), "start", "--wait", f"--pgdata={data_dir}"]
    run(*prefix, *start, "--log=/tmp/postgres.log", f"--options={options}", user="postgres")
    return Cluster(port=port)


def _trusting_tcp(data_dir: Path) -> Path:
    """The prebuilt clusters ask TCP clients for an ident service, which the guest lacks."""
    rules = Path(f"/tmp/hba-of-{data_dir.name}.conf")
    trusted = "".join(f"host all all {it}/32 trust\n" for it in ("127.0.0.1", network.CLIENT_HOST))
    rules.write_text(trusted + (data_dir / "pg_hba.conf").read_text())
    return rules


def set_kernel_balancing(enabled: bool) -> None:
    kernel.BALANCING_FILE.write_text(str(int(enabled)))
