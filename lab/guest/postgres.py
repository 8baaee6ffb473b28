"""The guest's PostgreSQL clusters and their prebuilt tenants."""

import random
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from guest.libpq import Session
from guest.shell import run

# A guest has one version. The host imports this too, and may have none.
MAJOR = next((it.name for it in Path("/usr/lib/postgresql").glob("*")), "")
BIN_DIR = Path(f"/usr/lib/postgresql/{MAJOR}/bin")
LAUNCH_DATA_DIR = Path("/srv/lab/data")
DEBIAN_DATA_DIR = Path(f"/var/lib/postgresql/{MAJOR}/main")
DEBIAN_CONFIG_DIR = Path(f"/etc/postgresql/{MAJOR}/main")
DEBIAN_UNIT = f"postgresql@{MAJOR}-main.service"


@dataclass(frozen=True)
class Tenant:
    """One set of pgbench tables."""

    database: str
    schema: str = "public"

    def __str__(self) -> str:
        return self.database if self.schema == "public" else self.schema


SHOP, BILLING, CRM, WIKI = map(Tenant, ("shop", "billing", "crm", "wiki"))
NORTH, SOUTH = Tenant("regions", "north"), Tenant("regions", "south")


@dataclass(frozen=True)
class Cluster:
    """Where a server listens, and the system user who owns it."""

    socket_dir: str = "/run/postgresql"
    port: int = 5432
    user: str = "postgres"

    @property
    def environment(self) -> dict[str, str]:
        return {"PGHOST": self.socket_dir, "PGPORT": str(self.port), "PGUSER": self.user}

    def connect(self, database: str = "postgres", **keywords: str) -> Session:
        """Keywords are libpq's, and override the defaults."""
        defaults = {"host": self.socket_dir, "port": str(self.port), "user": self.user}
        return Session(self.user, **{**defaults, "dbname": database, **keywords})

    def sql(
        self, statement: str, *parameters: str | int, database: str = "postgres"
    ) -> list[list[str]]:
        with self.connect(database) as session:
            return session.rows(statement, *parameters)

    def program(self, name: str, *arguments: str | int | Path) -> str:
        """Runs one of PostgreSQL's client programs against this cluster."""
        return run(BIN_DIR / name, *arguments, user=self.user, env=self.environment).stdout

    def postmaster_pid(self) -> int:
        data_dir = Path(self.sql("SHOW data_directory")[0][0])
        return int((data_dir / "postmaster.pid").read_text().partition("\n")[0])

    def pids_here(self, its_pids: Sequence[int]) -> list[int]:
        """The pids by which the guest knows the processes that the server calls these."""
        return list(its_pids)

    def load_in_order(self, tenants: Sequence[Tenant]) -> None:
        """Reads each tenant into shared buffers, one after another."""
        for tenant in tenants:
            with self.connect(tenant.database) as session:
                for relation, blocks in _prepare_loading(session, tenant):
                    session.rows(_LOAD_BLOCKS, relation, 0, blocks - 1)

    def load_by_reading(self, tenant: Tenant) -> None:
        """For a standby, where no function can be defined. An index scan keeps what it reads."""
        with self.connect(tenant.database, options="-c enable_seqscan=off") as session:
            session.rows(
                f"SELECT sum(abalance) FROM {tenant.schema}.pgbench_accounts WHERE aid > 0"
            )

    def load_together(self, tenants: Sequence[Tenant]) -> None:
        """Reads the tenants in by turns of uneven length, as simultaneous clients would.

        The turns are seeded, so that every run mixes the buffers in the same way.
        """
        lengths = random.Random(0)
        with ExitStack() as sessions:
            turns: list[tuple[float, Session, str, int, int]] = []
            for tenant in tenants:
                session = sessions.enter_context(self.connect(tenant.database))
                clock = 0.0
                for relation, blocks in _prepare_loading(session, tenant):
                    first = 0
                    while first < blocks:
                        end = min(blocks, first + lengths.randint(1, 128))
                        clock += lengths.expovariate(1)
                        turns.append((clock, session, relation, first, end - 1))
                        first = end
            for _, session, relation, first, last in sorted(turns, key=lambda turn: turn[0]):
                session.rows(_LOAD_BLOCKS, relation, first, last)

    def load_alternately(self, tenants: Sequence[Tenant]) -> None:
        """A block of each in turn, which is the worst that prewarming them at once can do."""
        with ExitStack() as stack:
            sessions = [stack.enter_context(self.connect(it.database)) for it in tenants]
            blocks = (
                [(oid, at) for oid, count in _prepare_loading(*pair) for at in range(count)]
                for pair in zip(sessions, tenants, strict=True)
            )
            for turn in zip(*blocks, strict=False):
                for session, (relation, block) in zip(sessions, turn, strict=True):
                    session.rows(_LOAD_BLOCKS, relation, block, block)


_LOAD_BLOCKS = "SELECT pg_temp.prewarm($1, 'buffer', 'main', $2, $3)"


def _prepare_loading(session: Session, tenant: Tenant) -> list[tuple[str, int]]:
    """Defines the loading function, and returns the tenant's relations with their block counts."""
    session.rows(
        "CREATE FUNCTION pg_temp.prewarm(regclass, text, text, int8, int8) RETURNS int8"
        " AS '$libdir/pg_prewarm', 'pg_prewarm' LANGUAGE c"
    )
    relations = session.rows(
        "SELECT oid, pg_relation_size(oid) / 8192 FROM pg_class"
        " WHERE relnamespace = $1::regnamespace AND pg_relation_size(oid) > 0 ORDER BY oid",
        tenant.schema,
    )
    return [(relation, int(blocks)) for relation, blocks in relations]


def start_debian_cluster(settings: Mapping[str, str] | None = None) -> Cluster:
    """Starts Debian's cluster under its own unit. It holds the tenants SHOP and BILLING."""
    lines = (f"{name} = {_quoted(value)}\n" for name, value in (settings or {}).items())
    (DEBIAN_CONFIG_DIR / "conf.d/lab.conf").write_text("".join(lines))
    run("systemctl", "start", DEBIAN_UNIT)
    return Cluster()


def _quoted(value: str) -> str:
    return "'" + value.replace("\\", "\\\\").replace("'", "''") + "'"
