"""From the last release's package to this one, under load."""

from pathlib import Path

from guest import kernel
from guest.check import expect, expect_equal, wait_until
from guest.daemon import launch_policy
from guest.machine import Guest
from guest.postgres import BILLING, LAUNCH_DATA_DIR, SHOP
from guest.protocol import PACKAGE_FILE, PAYLOAD_DIR, RELEASED_PACKAGE_FILE, Json
from guest.scenario import scenario
from guest.shell import run
from scenarios.service_common import (
    GROUPS,
    HOME_NODES,
    checkpointer,
    expect_free,
    host_settings,
    load_lightly,
    wait_for_new_daemon,
    wait_pinned,
)


def _what_must_last(guest: Guest) -> Json:
    status = guest.daemon.status()
    poolers = [(pooler["pid"], pooler["port"]) for pooler in status["poolers"]]
    expect(len(poolers) == 2 and all(pid for pid, _ in poolers), f"the poolers are {poolers}")
    expect_equal(status["engine"]["state"], "running", "the engine")
    engine = {key: status["engine"][key] for key in ("pid", "restarts", "pending_restart")}
    return {"poolers": poolers, "engine": engine, "set": [status["overrides"], status["pins"]]}


def _tuning() -> dict[str, str]:
    """Without each node's count of huge pages, which the kernel shifts with a page that moves."""
    shifting = {str(kernel.huge_page_file(node)) for node in kernel.node_cpus()}
    return {path: value for path, value in host_settings().items() if path not in shifting}


@scenario(groups=GROUPS, package=True, own_boot=True)
def upgrade_adopts_everything(guest: Guest) -> None:
    """The server, poolers, clients, overrides and pins all last; a rollback is then exact."""
    released = PAYLOAD_DIR / RELEASED_PACKAGE_FILE
    expect(released.exists(), "give lab/run --released-deb; `make lab` does")
    run("dpkg", "--purge", "numasteer")
    run("dpkg", "--install", released)
    untouched = host_settings()
    rules = "local all all peer\nhost all all 127.0.0.1/32 scram-sha-256\n"
    (LAUNCH_DATA_DIR / "pg_hba.conf").write_text(rules)
    cluster = guest.daemon.launch(launch_policy(huge_pages=True, pools={"pooler": {"port": 6432}}))
    cluster.sql("CREATE ROLE app LOGIN PASSWORD 'right'")
    login = {"host": "127.0.0.1", "port": "6432", "user": "app", "password": "right"}
    guest.daemon.ctl("set", "host.swappiness", 7)
    guest.daemon.ctl("set", "placement.move_budget", "50MB/s")
    for tenant in (SHOP, BILLING):
        guest.daemon.ctl("pin", "--database", tenant.database, "--node", HOME_NODES[tenant])
    load_lightly(guest, cluster)
    wait_pinned(guest)
    before, tuned = wait_until("the poolers", lambda: _what_must_last(guest)), _tuning()
    helper, old_daemon = checkpointer(cluster), guest.daemon.pid()

    with wait_until("a pooled client", lambda: cluster.connect("shop", **login)) as pooled:
        run("dpkg", "--install", PAYLOAD_DIR / PACKAGE_FILE)
        wait_for_new_daemon(guest, old_daemon)
        program = Path(f"/proc/{guest.daemon.pid()}/exe")
        expect(program.samefile(program.resolve()), "the old release still runs")
        wait_pinned(guest)
        after = wait_until("the adoption", lambda: _what_must_last(guest), in_a_row=10)
        expect_equal(after, before, "the processes, overrides and pins")
        expect_equal(pooled.value("SELECT 1"), "1", "the pooled client's answer")
    expect_equal((checkpointer(cluster), _tuning()), (helper, tuned), "the server and host")

    guest.daemon.ctl("pause")
    expect_free(guest)
    guest.finish_loads()
    guest.daemon.ctl("engine", "stop")
    guest.daemon.ctl("rollback")
    expect_equal(host_settings(), untouched, "the settings after the rollback")
    expect_equal(kernel.read_setting(Path("/proc/sys/vm/nr_hugepages")), "0", "huge pages")
