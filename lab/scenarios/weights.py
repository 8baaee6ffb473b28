"""Classes and neighbours, judged by the CPU time that each side gets."""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from guest.check import eventually, expect, expect_equal, wait_until
from guest.daemon import POLICY_FILE, STATE_DIR, UNIT, launch_policy, write_policy
from guest.machine import Guest
from guest.postgres import BIN_DIR, DEBIAN_UNIT, SHOP, Cluster, start_debian_cluster
from guest.protocol import Json
from guest.scenario import scenario
from guest.servers import container
from guest.shell import run, unit_property

_AUTOGROUPS = Path("/proc/sys/kernel/sched_autogroup_enabled")
_CLASSES = [{"name": "reports", "application": "reports", "weight": 20}]
_ENDLESS = "SELECT count(*) FROM (SELECT generate_series(1, 1e12::int8)) AS endless;\n"
_ATTACH: Json = {"version": 1, "engine": {"mode": "attach"}, "placement": {"strategy": "off"}}
_WINDOW_SECONDS = 2


@contextmanager
def _spinning(guest: Guest, cluster: Cluster, application: str) -> Iterator[int]:
    """A backend that wants all of CPU 0."""
    script = Path("/tmp/endless.sql")
    script.write_text(f"SET application_name = {application};\n{_ENDLESS}")
    guest.load(cluster, SHOP, clients=1, options=[f"--file={script}@1000000"])
    backend = "SELECT pid FROM pg_stat_activity WHERE application_name = $1 AND state = 'active'"
    ((own,),) = wait_until(application, lambda: cluster.sql(backend, application))
    (pid,) = cluster.pids_here([int(own)])
    os.sched_setaffinity(pid, {0})
    try:
        yield pid
    finally:
        guest.loads.pop().kill()
        cluster.sql("SELECT pg_terminate_backend($1)", own)


def _expect_split(pids: Sequence[int], wanted: float, what: str) -> None:
    """Waits until the first of two gets this share of the CPU time of both."""

    def times() -> list[int]:
        return [int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in pids]

    def split() -> float:
        before = times()
        time.sleep(_WINDOW_SECONDS)
        used = [now - then for now, then in zip(times(), before, strict=True)]
        share = used[0] / sum(used)
        expect(abs(share - wanted) <= 0.04, f"its share is {share:.2f}")
        return share

    print(f"{what}: {wait_until(f'a share of {wanted:.2f} {what}', split, timeout=30):.2f}")


def _priorities(pid: int) -> tuple[int, int]:
    group = Path(f"/proc/{pid}/autogroup").read_text().split()[-1]
    return os.getpriority(os.PRIO_PROCESS, pid), int(group)


def _kill_and_start(guest: Guest, policy: Json) -> None:
    """The whole unit dies at once, before any of it can see the next policy."""
    run("systemctl", "kill", "--signal=STOP", UNIT)
    write_policy(policy)
    run("systemctl", "kill", "--signal=KILL", UNIT, check=False)
    run("systemctl", "stop", UNIT, check=False)
    guest.daemon.start()


def _weighed(guest: Guest, cluster: Cluster, autogroups: bool, way: str) -> None:
    """The running daemon splits the CPU, and a stop and a kill each restore everything."""
    # Only sessions that start afterwards follow it.
    _AUTOGROUPS.write_text(str(int(autogroups)))
    with ExitStack() as stack:
        pids = [stack.enter_context(_spinning(guest, cluster, it)) for it in ("reports", "web")]
        _expect_split(pids, 20 / 120, f"with autogroups {'on' if autogroups else 'off'}")
        weights = guest.daemon.status()["clusters"][0]["weights"]
        expect_equal((weights["by"], weights["reason"]), (way, None), "status")
        guest.daemon.stop()
        expect_equal(_priorities(pids[0]), (0, 0), "its priorities after a stop")
        _expect_split(pids, 0.5, "after a stop")
        guest.daemon.start()
        wait_until("its weight", lambda: _priorities(pids[0]) == (7, 7))
        policy = json.loads(POLICY_FILE.read_text())
        _kill_and_start(guest, {**policy, "classes": []})
        wait_until("its priorities after a kill", lambda: _priorities(pids[0]) == (0, 0))
    guest.daemon.reload(policy)


@scenario()
def classes_split_an_attached_servers_cpu(guest: Guest) -> None:
    """Weights of 20 and 100 get a sixth and five sixths of a CPU, with autogroups and without."""
    cluster = start_debian_cluster()
    guest.daemon.launch({**_ATTACH, "classes": _CLASSES})
    _weighed(guest, cluster, True, _way_with_autogroups())
    _weighed(guest, cluster, False, "nice")


def _way_with_autogroups() -> str:
    handed_down = Path("/sys/fs/cgroup/cgroup.subtree_control").read_text().split()
    return "nice" if "cpu" in handed_down else "autogroup"


@scenario()
def classes_split_a_launched_servers_cpu(guest: Guest) -> None:
    """The same in the cgroups of a launched server's pools."""
    policy = launch_policy(pools={"rules": [{"database": "shop", "node": 0}]})
    del policy["extends"]
    cluster = guest.daemon.launch({**policy, "classes": _CLASSES})
    _weighed(guest, cluster, True, _way_with_autogroups())
    _weighed(guest, cluster, False, "nice")


@scenario()
def classes_split_a_containers_cpu(guest: Guest) -> None:
    """The same in podman, whose cgroup has the CPU controller."""
    with container("vault") as server:
        guest.daemon.launch({**_ATTACH, "classes": _CLASSES})
        _weighed(guest, server, True, _way_with_autogroups())
        _weighed(guest, server, False, "nice")


@contextmanager
def _installed(name: str, settings: str = "") -> Iterator[str]:
    """A unit that would keep a CPU busy."""
    file = Path(f"/etc/systemd/system/{name}.service")
    file.write_text(f"[Service]\nExecStart=/bin/sh -c 'while :; do :; done'\n{settings}\n")
    run("systemctl", "daemon-reload")
    try:
        yield file.name
    finally:
        run("systemctl", "stop", file.name.replace("@.", "@*."))
        file.unlink()


@scenario()
def a_neighbour_gives_way(guest: Guest) -> None:
    """A unit that starts later has its weight and nodes; the operator's win; all is undone."""
    cluster = start_debian_cluster()
    neighbours = [
        {"unit": "backup", "weight": 10, "nodes": 0},
        {"unit": "shipper", "weight": 10},
        {"unit": "bakcup", "weight": 10},
        {"unit": DEBIAN_UNIT, "weight": 10},
    ]
    with _installed("backup") as backup, _installed("shipper", "CPUWeight=70") as shipper:
        guest.daemon.launch({**_ATTACH, "neighbours": neighbours})

        def remarks() -> None:
            reasons = [it["reason"] or "" for it in guest.daemon.status()["neighbours"]]
            wanted = [
                "",
                "keeps the CPUWeight",
                "did you mean `backup.service`",
                "holds PostgreSQL",
            ]
            has = len(reasons) == 4 and all(map(str.__contains__, reasons, wanted))
            expect(has and not reasons[0], f"they are {reasons}")

        eventually("the warnings", remarks, in_a_row=1)
        expect_equal(unit_property(shipper, "CPUWeight"), "70", "the operator's weight")
        run("systemctl", "start", backup)
        pid = int(unit_property(backup, "MainPID"))

        def weight() -> int:
            file = Path("/sys/fs/cgroup/system.slice", backup, "cpu.weight")
            return int(file.read_text()) if file.exists() else 100

        def is_as_installed() -> bool:
            expect_equal(unit_property(backup, "CPUWeight"), "[not set]", "its weight")
            expect_equal(weight(), 100, "its cgroup's weight")
            files = [
                *Path("/run/systemd").glob("system*/*.d/*numasteer*"),
                *STATE_DIR.glob("neigh*"),
            ]
            expect_equal(files, [], "the files left")
            expect_equal(os.sched_getaffinity(pid), {0, 1}, "its CPUs")
            return True

        expect_equal(os.sched_getaffinity(pid), {0}, "the neighbour's CPUs")
        with _spinning(guest, cluster, "web") as backend:
            _expect_split([pid, backend], 10 / 110, "for the neighbour")
        print(guest.daemon.ctl("status").stdout)
        for end, again in (("pause", "resume"), ("rollback", "reload")):
            guest.daemon.ctl(end)
            wait_until(f"{end} to undo it", is_as_installed, timeout=10)
            guest.daemon.ctl(again)
            wait_until("its limits", lambda: os.sched_getaffinity(pid) == {0} and weight() == 10)
        guest.daemon.stop()
        wait_until("a stop to undo it", is_as_installed, timeout=10)
        guest.daemon.start()
        wait_until("its CPUs", lambda: os.sched_getaffinity(pid) == {0})
        _kill_and_start(guest, _ATTACH)
        wait_until("a kill to be made good", is_as_installed)
        os.sched_setaffinity(pid, {0})
        with _spinning(guest, cluster, "web") as backend:
            _expect_split([pid, backend], 0.5, "afterwards")


def _main_pid(unit: str) -> int:
    return int(unit_property(unit, "MainPID"))


@scenario()
def a_templates_weight_counts_against_postgresql(guest: Guest) -> None:
    """Its instances have a slice of their own, and PostgreSQL's template is left alone."""
    cluster = start_debian_cluster()
    instance = "pg-backup@daily.service"
    neighbours = [
        {"unit": "pg-backup@.service", "weight": 10},
        {"unit": "postgresql@.service", "weight": 10},
    ]
    with _installed("pg-backup@"):
        try:
            guest.daemon.launch({**_ATTACH, "neighbours": neighbours})
            run("systemctl", "start", instance)
            os.sched_setaffinity(_main_pid(instance), {0})
            with _spinning(guest, cluster, "web") as backend:
                _expect_split([_main_pid(instance), backend], 10 / 110, "for the instance")

            def is_reported() -> None:
                statuses = guest.daemon.status()["neighbours"]
                expect(statuses, "systemd has yet to answer")
                backup, server = statuses
                shown = (backup["is_running"], backup["weight"], backup["reason"])
                expect_equal(shown, (True, 10, None), "the template's status")
                expect("holds PostgreSQL" in str(server["reason"]), str(server))

            eventually("status", is_reported, in_a_row=1)
            expect_equal(unit_property(DEBIAN_UNIT, "CPUWeight"), "[not set]", "the server's")
            guest.daemon.stop()
            expect_equal(_drop_ins(), [], "the drop-ins left")
        finally:
            run("systemctl", "stop", instance)


def _drop_ins() -> list[Path]:
    return list(Path("/run/systemd/system").glob("*.d/*numasteer*"))


@contextmanager
def _bystander() -> Iterator[Callable[[str], None]]:
    """Another service with a mask of its own. It gives a check that it still has that."""
    run("systemd-run", "--unit=bystander", "--collect", "-p", "CPUAffinity=1", "sleep", "infinity")
    pid = _main_pid("bystander.service")
    wait_until("its mask", lambda: os.sched_getaffinity(pid) == {1})
    try:
        yield lambda when: expect_equal(os.sched_getaffinity(pid), {1}, f"its CPUs {when}")
    finally:
        run("systemctl", "stop", "bystander.service")


@scenario()
def a_neighbours_nodes_change_no_other_affinity(guest: Guest) -> None:
    """Before Linux 6.2, turning the cpuset controller on would reset every service's mask."""
    with _bystander() as is_untouched, _installed("backup") as backup:
        run("systemctl", "start", backup)
        guest.daemon.start({"version": 1, "neighbours": [{"unit": backup, "nodes": 0}]})
        wait_until("its CPUs", lambda: os.sched_getaffinity(_main_pid(backup)) == {0})
        is_untouched("beside a neighbour")
        run("systemctl", "restart", backup)
        wait_until("its CPUs again", lambda: os.sched_getaffinity(_main_pid(backup)) == {0})
        guest.daemon.stop()
        expect_equal(os.sched_getaffinity(_main_pid(backup)), {0, 1}, "the neighbour's CPUs")
        is_untouched("afterwards")


@scenario()
def a_launch_changes_no_other_affinity(guest: Guest) -> None:
    """The same for the cpuset controller of a launched server's unit."""
    with _bystander() as is_untouched:
        policy = launch_policy(pools={"rules": [{"database": "shop", "node": 0}]})
        del policy["extends"]
        guest.daemon.launch(policy)
        is_untouched("beside a launched server")
        guest.daemon.ctl("engine", "stop")
        is_untouched("afterwards")


@scenario()
def every_way_of_letting_go_frees_a_neighbour(guest: Guest) -> None:
    """The ways that the daemon's unit would hide, since it kills and releases by itself."""
    policy = write_policy({"version": 1, "neighbours": [{"unit": "backup", "weight": 10}]})

    def weight() -> str:
        return unit_property("backup.service", "CPUWeight")

    def signal(name: str, whom: str = "all") -> None:
        options = [f"--kill-whom={whom}", f"--signal={name}"]
        run("systemctl", "kill", *options, "by-hand.service", check=False)

    ways: dict[str, Callable[[], object]] = {
        "a stall": lambda: signal("STOP", "main"),
        "rollback": lambda: guest.daemon.ctl("rollback"),
        "--release": lambda: run("numasteerd", "--release"),
        "a removal": lambda: run("numasteerd", "--release", "--reset-segment"),
    }
    with _installed("backup"):
        for name, let_go in ways.items():
            run("systemd-run", "--unit=by-hand", "--collect", "numasteerd", "--policy", policy)
            try:
                wait_until("its weight", lambda: weight() == "10")
                if name != "a stall":
                    signal("STOP")
                    signal("KILL")
                    wait_until("its end", lambda: _main_pid("by-hand.service") == 0)
                    expect_equal(weight(), "10", "its weight after the kill")
                let_go()
                wait_until(f"{name} to undo it", lambda: weight() == "[not set]", timeout=30)
                expect_equal(_drop_ins(), [], f"the drop-ins after {name}")
                if name == "a stall":
                    signal("CONT")
                    wait_until("its weight after the stall", lambda: weight() == "10")
            finally:
                run("systemctl", "stop", "by-hand.service", check=False)


@scenario()
def only_roots_unit_vouches_for_an_ordinary_users_server(guest: Guest) -> None:
    """A unit with `User=` vouches for it. One like cron's, which runs anybody's jobs, does not."""
    home = Path("/tmp/theirs")
    run("install", "-d", "-o", "nobody", home)
    run(BIN_DIR / "initdb", "--no-sync", home / "data", user="nobody")
    server = [str(BIN_DIR / "postgres"), "-D", str(home / "data"), "-k", str(home), "-h", ""]
    classes = [{"name": "up", "application": "up", "weight": 1000}]
    guest.daemon.start({**_ATTACH, "classes": classes})
    as_a_job = ["timeout", "1h", "setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
    for start, weight in ((["--uid=nobody"], 1000), (as_a_job, 100)):
        run("systemd-run", "--unit=theirs", "--collect", *start, *server)
        try:

            def is_weighed(weight: int = weight) -> None:
                (cluster,) = guest.daemon.status()["clusters"]
                expect(cluster["weights"]["by"], "no weight is in force")
                expect_equal(cluster["classes"][0]["weight"], weight, "the class's weight")

            eventually(f"weight {weight}", is_weighed)
        finally:
            run("systemctl", "stop", "theirs.service")
    shutil.rmtree(home)
