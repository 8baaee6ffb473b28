"""The package from install to purge, and the daemon inside its unit's sandbox."""

import json
import os
from pathlib import Path
from urllib.request import urlopen

from guest import kernel
from guest.check import eventually, expect, expect_equal, wait_until
from guest.daemon import POLICY_FILE, STATE_DIR, UNIT, launch_policy
from guest.machine import Guest
from guest.postgres import start_debian_cluster
from guest.protocol import PACKAGE_FILE, PAYLOAD_DIR, RPM_FILE, Json
from guest.scenario import scenario
from guest.shell import run, unit_property
from guest.system import DEBIAN_13
from scenarios.service_common import (
    GROUPS,
    INTERLEAVE,
    RULES,
    attach,
    attach_policy,
    checkpointer,
    expect_free,
    expect_says,
    host_settings,
    load_lightly,
    segment_policy,
    wait_for_new_daemon,
    wait_interleaved,
    wait_pinned,
)

Options = tuple[str | Path, ...]

_SWAPPINESS = Path("/proc/sys/vm/swappiness")
_SOCKET = Path("/run/numasteer/control.sock")


@scenario(groups=GROUPS, package=True, own_boot=True)
def package_leaves_nothing_behind(guest: Guest) -> None:
    """Under load: installing changes nothing, an upgrade keeps all, and removal undoes all."""
    install, remove = ("--install", PAYLOAD_DIR / PACKAGE_FILE), ("--remove", "numasteer")
    _install_upgrade_and_remove(guest, "dpkg", install, install, remove)
    run("dpkg", "--purge", "numasteer")
    expect_equal(_files_left(), [], "files left")


@scenario(system=DEBIAN_13, groups=["dist"], package=True, own_boot=True)
def rpm_installs_upgrades_and_removes(guest: Guest) -> None:
    """The same under rpm, which keeps an edited policy and the state directory."""
    # This rpm's database knows nothing of what dpkg installed.
    rpm = ("--nodeps", PAYLOAD_DIR / RPM_FILE)
    remove = ("--erase", "numasteer")
    _install_upgrade_and_remove(guest, "rpm", ("--install", *rpm), ("--reinstall", *rpm), remove)
    kept = ["/etc/numasteer", str(STATE_DIR)]
    expect_equal(_files_left(), kept, "files left")
    expect(POLICY_FILE.with_suffix(".yaml.rpmsave").exists(), "the edited policy is gone")


def _files_left() -> list[str]:
    left = run("find", "/etc", "/usr", "/var/lib", "/run", "-name", "*numasteer*").stdout.split()
    return [path for path in left if not path.startswith("/run/systemd/")]


def _install_upgrade_and_remove(
    guest: Guest, manager: str, install: Options, upgrade: Options, remove: Options
) -> None:
    run("dpkg", "--purge", "numasteer")
    run("groupdel", "numasteer")
    untouched = host_settings()
    cluster = start_debian_cluster()
    load_lightly(guest, cluster)
    postmaster, before = cluster.postmaster_pid(), checkpointer(cluster)

    run(manager, *install)
    run("getent", "group", "numasteer")
    states = [unit_property(UNIT, name) for name in ("ActiveState", "UnitFileState")]
    expect_equal(states, ["inactive", "disabled"], "the unit after installing")
    run("systemctl", "enable", "--now", UNIT)
    wait_until(
        "a share", lambda: guest.daemon.status()["remote_share_all"] is not None, timeout=120
    )
    expect_equal(host_settings(), untouched, "the settings while observing")
    expect_equal(segment_policy(postmaster), "default", "the segment's policy while observing")
    expect_free(guest)

    host = {"hugepages": "auto"}
    guest.daemon.reload(attach_policy(host=host, pools=RULES, placement=INTERLEAVE))
    wait_pinned(guest)
    wait_interleaved(cluster)
    expect(host_settings() != untouched, "the policy changed no setting")

    tuned, policy, old = host_settings(), POLICY_FILE.read_text(), guest.daemon.pid()
    run(manager, *upgrade)
    wait_for_new_daemon(guest, old)
    wait_pinned(guest)
    expect_equal((host_settings(), POLICY_FILE.read_text()), (tuned, policy), "after an upgrade")
    expect_equal(unit_property(UNIT, "UnitFileState"), "enabled", "the unit after an upgrade")

    run(manager, *remove)
    expect_equal(host_settings(), untouched, "the settings after removal")
    expect_equal(segment_policy(postmaster), "default", "the segment's policy after removal")
    expect_free(guest)
    expect_equal(checkpointer(cluster), before, "the checkpointer")
    guest.finish_loads()


@scenario(groups=GROUPS, package=True, own_boot=True)
def purge_keeps_a_private_cluster(guest: Guest) -> None:
    """The sandbox lets the daemon create a cluster, and no removal takes it or its data away."""
    cluster = guest.daemon.launch({"version": 1, "engine": {"mode": "launch"}})
    cluster.sql("CREATE TABLE precious AS SELECT 1")
    expect_says(run("dpkg", "--purge", "numasteer").stderr, "keeps running")
    expect_equal(cluster.sql("TABLE precious"), [["1"]], "the data")
    expect((STATE_DIR / "cluster/PG_VERSION").exists(), "the cluster is gone")


@scenario(groups=GROUPS, package=True)
def peer_credentials_decide(guest: Guest) -> None:
    """The numasteer group may only read, others nothing, whatever the socket's mode."""
    guest.daemon.start({"version": 1})
    reader = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--groups=numasteer", "numasteerctl"]
    for command in ("status", "history"):
        run(*reader, command)
    for change in ("pause", "reload", "rollback", "engine stop", "apply postgres-oltp"):
        expect_says(run(*reader, *change.split(), check=False).stderr, "only root")
    for mode in (0o660, 0o666):
        _SOCKET.chmod(mode)
        refused = guest.daemon.ctl("status", check=False, user="postgres")
        expect_says(refused.stderr, "permission denied")
    expect(not guest.daemon.status()["paused"], "a reader paused the daemon")

    run("chown", "postgres", POLICY_FILE)
    refused = guest.daemon.ctl("reload", check=False)
    expect_equal(refused.returncode, 2, "reloading a policy that postgres can write")


def _journal(event: str) -> list[Json]:
    run("journalctl", "--sync")
    entries = run("journalctl", "-q", "-o", "json", f"--unit={UNIT}", f"EVENT={event}").stdout
    return [json.loads(line) for line in entries.splitlines()]


@scenario(groups=GROUPS, package=True)
def service_shows_what_it_does(guest: Guest) -> None:
    """The status line, the journal's fields and the metrics tell of a pin and its effect."""
    load_lightly(guest, attach(guest, metrics={"listen": "127.0.0.1:9187"}))
    for rule in RULES["rules"]:
        guest.daemon.ctl("pin", "--database", str(rule["database"]), "--node", str(rule["node"]))
    wait_pinned(guest)

    def scraped() -> None:
        with urlopen("http://127.0.0.1:9187/metrics", timeout=10) as response:
            text = response.read().decode()
        expect_says(text, 'numasteer_pool_backends{node="1"} 2')
        expect_says(text, "numasteer_overrides 2")
        expect("shop" not in text, "a database's name is in the metrics")

    eventually("the metrics", scraped)
    expect_says(unit_property(UNIT, "StatusText"), "engine running")
    changes = {entry["KEY"]: entry["AFTER"] for entry in _journal("setting")}
    expect("never" in changes.values(), f"the journal has these settings: {changes}")
    expect_equal([entry["PEER_UID"] for entry in _journal("request")], ["0", "0"], "who asked")
    guest.finish_loads()


def _wait_for_swappiness(value: str) -> None:
    wait_until(f"swappiness {value}", lambda: kernel.read_setting(_SWAPPINESS) == value)


@scenario(groups=GROUPS, package=True)
def host_follows_the_operator(guest: Guest) -> None:
    """Drift is corrected only when asked; a rollback holds, over a crash too, until a reload."""
    original = kernel.read_setting(_SWAPPINESS)
    guest.daemon.start({"version": 1})
    guest.daemon.ctl("set", "host.sysctl.vm.swappiness", 3)
    expect_equal(kernel.read_setting(_SWAPPINESS), "3", "swappiness")

    _SWAPPINESS.write_text("7")
    (drift,) = wait_until("drift", lambda: guest.daemon.status()["host"]["drift"], in_a_row=10)
    expect_equal((drift["current"], drift["wanted"]), ("7", "3"), "the drift")
    guest.daemon.ctl("set", "host.drift", "correct")
    _SWAPPINESS.write_text("8")
    _wait_for_swappiness("3")

    guest.daemon.ctl("rollback")
    old = guest.daemon.pid()
    guest.daemon.kill()
    wait_for_new_daemon(guest, old)
    eventually(
        "the rollback to hold",
        lambda: expect_equal(kernel.read_setting(_SWAPPINESS), original, "swappiness"),
        in_a_row=15,
    )
    run("systemctl", "reload", UNIT)
    expect_equal(kernel.read_setting(_SWAPPINESS), "3", "swappiness after a reload")
    guest.daemon.ctl("reset")
    expect_equal(kernel.read_setting(_SWAPPINESS), original, "swappiness after a reset")


@scenario(groups=GROUPS, package=True, own_boot=True)
def sandbox_forbids_no_setting(guest: Guest) -> None:
    """Under its unit the daemon sets all that an unconfined root could."""
    host: Json = {
        "sysctl": {"net.ipv4.tcp_keepalive_time": 600, "fs.aio-max-nr": 99999},
        "somaxconn": 5000,
        "dirty_bytes": "256MB",
        "sched_migration_cost_ns": 600000,
        "transparent_hugepages_defrag": "never",
        "cpu_latency": 10,
        "disk_readahead": "4MB",
        "disk_scheduler": "none",
        "page_cache_spread": "on",
        "irq_affinity": "0",
    }
    guest.daemon.launch(launch_policy(huge_pages=True, host=host))
    print(guest.daemon.ctl("status").stdout)
    expect_equal(guest.daemon.json("plan", POLICY_FILE)["changes"], [], "what is left to set")
    expect_equal(guest.daemon.status()["limitations"], [], "limitations")
    descriptors = Path(f"/proc/{guest.daemon.pid()}/fd").iterdir()
    expect("/dev/cpu_dma_latency" in map(os.readlink, descriptors), "no latency limit is held")
    print(run("systemd-analyze", "security", UNIT).stdout.splitlines()[-1])
