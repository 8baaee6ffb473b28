"""The incidents that any machine can stage: they need no limit and no slow disk."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from guest.staging import CPUS, Case, Names, Stage, programs

_ALL_BRANCHES = "UPDATE pgbench_branches SET bbalance = bbalance"
_SORT = "SELECT count(*) FROM (SELECT FROM generate_series(1, 900000) n ORDER BY md5(n::text)) s;"
_SPIN = "DO 'BEGIN LOOP END LOOP; END'"


@contextmanager
def idle_transaction(stage: Stage) -> Iterator[Names]:
    with stage.loop("forgetful", f"BEGIN;\n{_ALL_BRANCHES};\n\\sleep 600 s\nEND;", 1) as culprit:
        yield culprit
        culprit["pid"] = stage.pid_of("forgetful")


@contextmanager
def schema_change_behind_a_reader(stage: Stage) -> Iterator[Names]:
    read = "SELECT pg_sleep(600) FROM pgbench_tellers LIMIT 1"
    with stage.session("reader", read) as culprit:
        pid = stage.pid_of("reader")
        with stage.session("migration", "ALTER TABLE pgbench_tellers ADD note text"):
            yield {**culprit, "pid": pid}


@contextmanager
def hot_row(stage: Stage) -> Iterator[Names]:
    stage.sql("CREATE TABLE IF NOT EXISTS counter AS SELECT 0 AS n")
    script = "BEGIN;\nUPDATE counter SET n = n + 1;\n\\sleep 50 ms\nEND;"
    with stage.loop("counting", script, 12) as culprit:
        yield culprit


@contextmanager
def one_index_page(stage: Stage) -> Iterator[Names]:
    stage.sql(
        "CREATE UNLOGGED TABLE IF NOT EXISTS tags (tags int[])",
        "CREATE INDEX ON tags USING gin (tags) WITH (gin_pending_list_limit = 4000000)",
    )
    script = "INSERT INTO tags SELECT array_fill(n, '{1}') FROM generate_series(1, 2000) n;"
    with stage.loop("tagging", script, 8 * CPUS) as culprit:
        yield culprit
    stage.sql("DROP TABLE tags")


@contextmanager
def one_settings_file(stage: Stage) -> Iterator[Names]:
    with stage.loop("setting", "ALTER SYSTEM SET work_mem = '4MB';", 4 * CPUS) as culprit:
        yield culprit


@contextmanager
def big_sorts(stage: Stage) -> Iterator[Names]:
    with stage.loop("reports", "SET work_mem = '200MB';\n" + _SORT, 2 * CPUS) as culprit:
        yield culprit


@contextmanager
def surge_of_clients(stage: Stage) -> Iterator[Names]:
    script = "SELECT sum(abalance) FROM pgbench_accounts WHERE aid < 1000;"
    with stage.loop("sale", script, 24 * CPUS) as culprit:
        yield culprit


@contextmanager
def gzips(_: Stage) -> Iterator[Names]:
    with programs(2 * CPUS, "sh", "-c", "exec gzip </dev/urandom"):
        yield {"command": "gzip"}


@contextmanager
def loops_of_short_programs(_: Stage) -> Iterator[Names]:
    loop = "while :; do head -c 3M /dev/zero | sha256sum; done"
    with programs(3 * CPUS, "bash", "-c", loop):
        yield {"command": "bash"}


@contextmanager
def leaked_connections(stage: Stage) -> Iterator[Names]:
    settings = "current_setting('max_connections')::int"
    settings += " - current_setting('superuser_reserved_connections')::int"
    clients = "FROM pg_stat_activity WHERE backend_type = 'client backend'"
    free = int(stage.sql(f"SELECT {settings} - count(*) + 2 {clients}"))
    with stage.loop("leaky", "SELECT 1;\n\\sleep 600 s", free) as culprit:
        yield culprit


@contextmanager
def connection_storm(stage: Stage) -> Iterator[Names]:
    options = ["--connect", f"--jobs={4 * CPUS}"]
    with stage.loop("unpooled", "--select-only", 4 * CPUS, *options) as culprit:
        yield culprit


def _if_the_kernel_tells(culprit: Names) -> Names:
    version = tuple(int(part) for part in os.uname().release.split(".")[:2])
    return culprit if version >= (6, 15) else {}


@contextmanager
def killed_backend(stage: Stage) -> Iterator[Names]:
    pid = stage.pid_of("web")
    os.kill(pid, signal.SIGKILL)
    yield _if_the_kernel_tells({"pid": pid, "application": "web"})


@contextmanager
def aborted_checkpointer(stage: Stage) -> Iterator[Names]:
    pid = int(stage.sql("SELECT pid FROM pg_stat_activity WHERE backend_type = 'checkpointer'"))
    os.kill(pid, signal.SIGABRT)
    yield _if_the_kernel_tells({"pid": pid, "command": "checkpointer"})


@contextmanager
def absent_standby(stage: Stage) -> Iterator[Names]:
    setting = "synchronous_standby_names"
    stage.sql(f"ALTER SYSTEM SET {setting} = 'nobody'", "SELECT pg_reload_conf()")
    try:
        yield {}
    finally:
        stage.sql(f"ALTER SYSTEM RESET {setting}", "SELECT pg_reload_conf()")


@contextmanager
def stopped_backend(stage: Stage) -> Iterator[Names]:
    with stage.session("stopped", _SPIN):
        pid = stage.pid_of("stopped")
        time.sleep(0.3)
        os.kill(pid, signal.SIGSTOP)
        try:
            yield {}
        finally:
            os.kill(pid, signal.SIGCONT)


@contextmanager
def lock_and_gzips(stage: Stage) -> Iterator[Names]:
    readers = stage.loop("readers", "--select-only", 2, f"--rate={300 * CPUS}")
    with readers, gzips(stage), idle_transaction(stage) as culprit:
        yield culprit


@contextmanager
def lock_with_no_slot_free(stage: Stage) -> Iterator[Names]:
    clients = int(stage.sql("SHOW max_connections")) - 8
    with idle_transaction(stage) as culprit, stage.loop("retries", f"{_ALL_BRANCHES};", clients):
        yield culprit


CASES = [
    Case("lock", idle_transaction),
    Case("lwlock", one_index_page),
    Case("own_load", big_sorts),
    Case("other_process", gzips),
    Case("connections", leaked_connections),
    Case("crash", killed_backend),
    Case("unknown", absent_standby),
    Case("lock", lock_and_gzips, also="other_process"),
    Case("lock", schema_change_behind_a_reader),
    Case("lwlock", one_settings_file),
    Case("own_load", surge_of_clients),
    Case("other_process", loops_of_short_programs),
    Case("connections", connection_storm),
    Case("crash", aborted_checkpointer),
    Case("unknown", stopped_backend),
    Case("lock", hot_row),
    Case("lock", lock_with_no_slot_free, also="connections"),
]
