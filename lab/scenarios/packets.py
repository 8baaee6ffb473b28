"""Clients on another host: backends go to their packets, or the packets come to them."""

import signal
import subprocess
import time
from pathlib import Path

from guest import cpu, kernel, network
from guest.bare_server import set_kernel_balancing, start_bare_server
from guest.check import eventually, expect, expect_equal, wait_until
from guest.daemon import write_policy
from guest.load import Load
from guest.machine import Guest
from guest.network import Card
from guest.postgres import SHOP, Cluster
from guest.protocol import Json
from guest.scenario import scenario
from guest.shell import run
from guest.traffic import POLICY

_RULED: Json = {**POLICY, "pools": {"rules": [{"database": "shop", "node": 1}]}}


def _server(card: Card) -> Cluster:
    set_kernel_balancing(False)
    network.connect(card)
    cluster = start_bare_server(settings={"autovacuum": "off"})
    cluster.load_in_order([SHOP])
    return cluster


def _load_queues(guest: Guest, cluster: Cluster, clients: list[int]) -> list[list[int]]:
    """Starts so many clients on each queue, and returns each queue's backends."""
    for queue, count in enumerate(clients):
        guest.load_from_outside(cluster, SHOP, clients=count, queue=queue)
    wait_until("the clients to connect", lambda: len(guest.loads[0].backends()) == sum(clients))
    peers = run("ss", "--no-header", "--tcp", "--numeric", "--processes").stdout.splitlines()

    def backends(queue: int) -> list[int]:
        own = (line for line in peers if f"{network.address(queue)}:{cluster.port} " in line)
        return [int(line.partition("pid=")[2].partition(",")[0]) for line in own]

    return [backends(queue) for queue in range(len(clients))]


def _expect_with_their_queues(backends: list[list[int]]) -> None:
    for queue, pids in enumerate(backends):
        interrupt = network.interrupt_of(queue) / "effective_affinity_list"
        arrives_on = kernel.parse_list(interrupt.read_text())
        node = next(cpus for cpus in kernel.node_cpus().values() if arrives_on <= cpus)
        expect_equal([kernel.allowed_cpus(pid) for pid in pids], [node] * len(pids), "their CPUs")


def _expect_no_node_idles(load: Load) -> None:
    use = cpu.watch(load.backends(), 3)
    print(f"busy {use.node_busy}, waiting {use.waiting:.1f}")
    expect(min(use.node_busy.values()) >= 0.9, f"the nodes are busy for {use.node_busy}")


@scenario(has_card=True)
def an_uneven_hash_idles_no_node(guest: Guest) -> None:
    """With three quarters of the connections on one node's queue, both nodes stay full."""
    backends = _load_queues(guest, _server(Card.BY_ADDRESS), [12, 4])
    guest.daemon.launch(POLICY)

    def mostly_with_their_packets() -> None:
        placement = guest.daemon.status()["placement"]
        expect_equal(placement["shape"], "with_packets", "the shape")
        masks = [(queue, kernel.allowed_cpus(it)) for queue in (0, 1) for it in backends[queue]]
        away = sum(mask != {queue} for queue, mask in masks) / len(masks)
        print(f"{away:.2f} away, and status says {placement['away_from_packets_share']}")
        expect(away <= 0.25, f"{away:.0%} are away from their packets")
        expect(abs(placement["away_from_packets_share"] - away) <= 0.1, "status disagrees")
        _expect_no_node_idles(guest.loads[0])

    eventually("the backends to be placed", mostly_with_their_packets)
    guest.finish_loads()


@scenario(has_card=True)
def a_full_servers_backends_stay_behind_a_card_that_follows(guest: Guest) -> None:
    """They are held in even pools while both nodes are crowded, and freed once a node has room."""
    cluster = _server(Card.FOLLOWS)
    guest.load_from_outside(cluster, SHOP, clients=2, options=["--rate=40"])
    crowd = guest.load_from_outside(cluster, SHOP, clients=16)
    wait_until("the clients to connect", lambda: len(crowd.backends()) == 18)
    backends = crowd.backends()
    guest.daemon.launch(POLICY)

    def held_on(node: int) -> int:
        return sum(kernel.allowed_cpus(pid) == {node} for pid in backends)

    # Asking for the status this often would take the CPUs that the backends have to fill.
    wait_until("even pools", lambda: min(held_on(0), held_on(1)) >= 7, timeout=120, interval=2)
    expect_equal(guest.daemon.status()["placement"]["shape"], "with_packets", "the shape")
    eventually("both nodes to be full", lambda: _expect_no_node_idles(crowd))
    guest.loads.pop().finish()
    wait_until("the crowd to leave", lambda: len(guest.loads[0].backends()) == 2)
    backends = guest.loads[0].backends()
    wait_until("the others to be freed", lambda: held_on(0) + held_on(1) == 0)
    guest.finish_loads()


@scenario(has_card=True)
def tune_suggests_the_benchmarks_policy(guest: Guest) -> None:
    """For one database behind a card that hashes, and it changes nothing by looking."""
    _load_queues(guest, _server(Card.BY_ADDRESS), [3, 3])
    set_kernel_balancing(True)
    before = _card_settings()
    actions = guest.daemon.json("tune", "--duration", "30s")["actions"]
    found = {it["name"]: it for it in actions}
    expect({"placement", "numa_balancing"} <= found.keys(), f"it suggests only {list(found)}")
    action, balancing = found["placement"], found["numa_balancing"]
    print(action)
    expect("away from their packets" in action["expected"], "it expects no gain from packets")
    # A host with no policy is only observed, so the strategy is among the keys.
    suggested = set((action["policy"] + balancing["policy"]).replace('"', "").splitlines())
    used = {f"  {key}: {it}" for part in ("host", "placement") for key, it in POLICY[part].items()}
    expect_equal(suggested, {"host:", "placement:", *used}, "its policy")
    expect_equal(_card_settings(), before, "the card")
    guest.finish_loads()


@scenario(cpus=4, has_card=True, own_boot=True)
def backends_follow_irqbalance(guest: Guest) -> None:
    """With two CPUs a node, backends join their queue and go along when irqbalance moves it."""
    backends = _load_queues(guest, _server(Card.BY_ADDRESS), [2, 2, 2, 2])
    files = [network.interrupt_of(queue) / "smp_affinity_list" for queue in range(4)]

    def balance() -> list[int]:
        run("irqbalance", "--oneshot", "--foreground", "--interval=1")
        return [min(kernel.parse_list(file.read_text())) for file in files]

    # The other way round from how irqbalance would have them.
    for file, chosen in zip(files, balance(), strict=True):
        file.write_text(str(chosen ^ 2))
    guest.daemon.launch(POLICY)
    eventually("the backends to join their queues", lambda: _expect_with_their_queues(backends))
    before = [int(file.read_text()) for file in files]
    after, started = balance(), time.monotonic()
    print(f"irqbalance moved the queues from CPUs {before} to {after}")
    expect([it // 2 for it in before] != [it // 2 for it in after], "no queue changed its node")
    eventually("the backends to follow", lambda: _expect_with_their_queues(backends))
    print(f"followed after {time.monotonic() - started:.0f} s")
    guest.daemon.stop()
    for pid in guest.loads[0].backends():
        expect_equal(kernel.allowed_cpus(pid), {0, 1, 2, 3}, "a backend's CPUs after a stop")
    guest.finish_loads()


def _card_settings() -> dict[str, str]:
    files = [
        network.FLOW_TABLE_FILE,
        *network.QUEUES_DIR.glob("*/rps_*"),
        *network.QUEUES_DIR.glob("*/xps_cpus"),
        *(network.interrupt_of(it) / "smp_affinity_list" for it in range(network.queues())),
    ]
    return {str(file): file.read_text().strip() for file in files}


def _await_steering(guest: Guest, **wanted: int) -> None:
    def is_steered() -> None:
        found = guest.daemon.status()["packets"]
        expect(all(found[name] >= count for name, count in wanted.items()), f"status has {found}")
        expect_equal((network.QUEUES_DIR / "rx-0/rps_flow_cnt").read_text(), "32768\n", "RFS")

    eventually("packets to be steered", is_steered, interval=1, in_a_row=1)


def _replug_card() -> None:
    device = (network.QUEUES_DIR.parent / "device").resolve()
    driver = (device / "driver").resolve()
    for step in ("unbind", "bind"):
        (driver / step).write_text(device.name)
    network.connect(Card.BY_ADDRESS)


def _clear_xps() -> None:
    for file in network.QUEUES_DIR.glob("*/xps_cpus"):
        file.write_text("0")


@scenario(has_card=True)
def every_way_of_letting_go_restores_the_card(guest: Guest) -> None:
    """RFS, XPS and interrupts come back after a stop, a kill and rollback, and a card's return."""
    cluster = _server(Card.BY_ADDRESS)
    guest.load_from_outside(cluster, SHOP, clients=4, options=["--rate=80"])
    confined = {**POLICY, "pools": {"nodes": 1}}

    def expect_restored(after: str) -> None:
        eventually(after, lambda: expect_equal(_card_settings(), before, "the card"), in_a_row=1)

    _clear_xps()
    before = _card_settings()
    for way in ("a stop", "a kill", "a rollback with no daemon"):
        # With no unit, which would clean up after it.
        with subprocess.Popen(["numasteerd", "--policy", write_policy(confined)]) as daemon:
            try:
                _await_steering(guest, rfs_queues=2, xps_queues=2, interrupts=1)
                moved = network.interrupt_of(0) / "smp_affinity_list"
                expect_equal(moved.read_text(), "1\n", "the first queue's interrupt")
                if "rollback" in way:
                    run("pkill", "-KILL", "--parent", daemon.pid, "--full", "watchdog")
            finally:
                daemon.send_signal(signal.SIGTERM if way == "a stop" else signal.SIGKILL)
        if "rollback" in way:
            guest.daemon.ctl("rollback")
        expect_restored(way)

    guest.daemon.start(_RULED)
    _await_steering(guest, rfs_queues=2)
    _replug_card()
    # The driver sets XPS and the interrupts again.
    before = _card_settings() | {name: "0" for name in before if "rps_" in name}
    _await_steering(guest, rfs_queues=2)
    print(guest.daemon.ctl("status").stdout)
    theirs = network.QUEUES_DIR / "rx-1/rps_flow_cnt"
    theirs.write_text("512")
    guest.daemon.ctl("rollback")
    before[str(theirs)] = "512"
    expect_restored("a rollback")
    theirs.write_text("0")
    expect(not Path("/var/lib/numasteer/packets.json").exists(), "the record stays")
    guest.finish_loads()


@scenario(has_card=True)
def packets_come_to_the_poolers(guest: Guest) -> None:
    """A pooler stays on its node, so RFS brings its clients' packets there."""
    cluster = _server(Card.BY_ADDRESS)
    guest.daemon.launch({**POLICY, "pools": {"pooler": {"port": 6432}}})

    def poolers_run() -> bool:
        poolers = guest.daemon.status()["poolers"]
        return len(poolers) == 2 and all(it["pid"] and not it["reason"] for it in poolers)

    wait_until("the poolers", poolers_run)
    pooled = Cluster(cluster.socket_dir, 6432)
    guest.load_from_outside(pooled, SHOP, queue=1, options=["--protocol=simple", "--rate=80"])
    _await_steering(guest, rfs_queues=2)
    guest.finish_loads()
