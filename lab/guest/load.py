"""pgbench clients running in the background."""

import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from guest import network
from guest.check import expect, wait_until
from guest.libpq import Session
from guest.postgres import BIN_DIR, Cluster, Tenant
from guest.shell import as_user

_UNTIL_STOPPED_SECONDS = 86400


def client_backends(session: Session, tenant: Tenant) -> list[int]:
    """The backends that serve a tenant's pgbench.

    Schema tenants are told apart by their query's text, which the daemon does not read: their
    database, role and application name are the same.
    """
    rows = session.rows(
        "SELECT pid FROM pg_stat_activity WHERE application_name = 'pgbench' AND datname = $1"
        " AND ($2 = 'public' OR strpos(query, $2 || '.pgbench_accounts') > 0)",
        tenant.database,
        tenant.schema,
    )
    return [int(pid) for (pid,) in rows]


SCANNED_TABLE = "pgbench_accounts"


def scanning() -> list[str]:
    """pgbench's options for a load of scans, in which every buffer of one table is used alike."""
    script = Path("/tmp/scan.sql")
    script.write_text(
        "SET max_parallel_workers_per_gather = 0;\n"
        f"SELECT count(*) FROM {SCANNED_TABLE} WHERE abalance = -1;\n"
    )
    return [f"--file={script}@1000"]


class _LocalProgram:
    def __init__(self, cluster: Cluster, arguments: Sequence[str]) -> None:
        descriptor, log_path = tempfile.mkstemp(prefix="pgbench-")
        self._log = Path(log_path)
        command = [str(BIN_DIR / "pgbench"), f"--time={_UNTIL_STOPPED_SECONDS}", *arguments]
        self.process = subprocess.Popen(
            as_user(cluster.user, command),
            stdin=subprocess.DEVNULL,
            stdout=descriptor,
            stderr=subprocess.STDOUT,
            env={**os.environ, **cluster.environment},
            cwd="/",
        )
        os.close(descriptor)

    def look(self, end_with: int = 0) -> tuple[int | None, str]:
        """The exit status, if it has ended, and the output. A signal is sent and waited out."""
        if end_with:
            self.process.send_signal(end_with)
            self.process.wait(timeout=120)
        return self.process.poll(), self._log.read_text()


class _RemoteProgram:
    def __init__(self, cluster: Cluster, arguments: Sequence[str], queue: int) -> None:
        arguments = [f"--port={cluster.port}", f"--username={cluster.user}", *arguments]
        self._load = network.ask("start", arguments=arguments, queue=queue)["load"]

    def look(self, end_with: int = 0) -> tuple[int | None, str]:
        reply = network.ask("look", load=self._load, signal=end_with)
        return reply["status"], reply["report"]


class Load:
    """One pgbench on one tenant, from now until `finish`.

    With a `queue` it runs on the other host, and connects to `network.address(queue)`.
    """

    def __init__(
        self,
        cluster: Cluster,
        tenant: Tenant,
        *,
        clients: int,
        write: bool,
        options: Sequence[str],
        queue: int | None = None,
    ) -> None:
        self.cluster, self.tenant, self.clients = cluster, tenant, clients
        arguments = [
            "--no-vacuum",
            "--protocol=prepared",
            f"--client={clients}",
            *_script_options(cluster, tenant, write),
            *options,
            tenant.database,
        ]
        self._program = (
            _LocalProgram(cluster, arguments)
            if queue is None
            else _RemoteProgram(cluster, arguments, queue)
        )

    @property
    def pid(self) -> int:
        assert isinstance(self._program, _LocalProgram), "it runs on the other host"
        return self._program.process.pid

    def backends(self) -> list[int]:
        with self.cluster.connect() as session:
            return self.cluster.pids_here(client_backends(session, self.tenant))

    def wait_connected(self) -> None:
        """Waits for one backend a client, so it does not suit `--connect` or a pooler."""
        with self.cluster.connect() as session:

            def connected() -> bool:
                self.expect_running()
                return len(client_backends(session, self.tenant)) >= self.clients

            wait_until(f"{self.tenant}'s clients to connect", connected, interval=0.2)

    def expect_running(self) -> None:
        status, report = self._program.look()
        expect(status is None, f"pgbench ended early:\n{report}")

    def finish(self) -> int:
        """Ends the run, expects that no transaction failed, and returns how many were done."""
        self.expect_running()
        # pgbench takes SIGALRM for the end of --time, and prints its summary.
        status, report = self._program.look(end_with=signal.SIGALRM)
        done = re.search(r"transactions actually processed: (\d+)", report)
        count = int(done[1]) if done else 0
        clean = status == 0 and "number of failed transactions: 0 " in report
        expect(clean and count > 0, f"pgbench on {self.tenant} did not run cleanly:\n{report}")
        return count

    def kill(self) -> None:
        self._program.look(end_with=signal.SIGKILL)


def _script_options(cluster: Cluster, tenant: Tenant, write: bool) -> list[str]:
    if tenant.schema == "public":
        return ["--builtin=tpcb-like" if write else "--builtin=select-only"]
    if write:
        raise ValueError("schema tenants take read-only load only")
    branches = f"SELECT count(*) FROM {tenant.schema}.pgbench_branches"
    scale = cluster.sql(branches, database=tenant.database)[0][0]
    script = Path(f"/tmp/select-{tenant.schema}.sql")
    script.write_text(
        "\\set aid random(1, 100000 * :scale)\n"
        f"SELECT abalance FROM {tenant.schema}.pgbench_accounts WHERE aid = :aid;\n"
    )
    return [f"--file={script}", f"--scale={scale}"]
