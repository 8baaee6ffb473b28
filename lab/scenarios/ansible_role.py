"""The Ansible role, run in the guest against the guest."""

import json
import re
from pathlib import Path

from guest import kernel
from guest.check import expect, expect_equal
from guest.daemon import POLICY_FILE, UNIT
from guest.machine import Guest
from guest.postgres import start_debian_cluster
from guest.protocol import PACKAGE_FILE, PAYLOAD_DIR, Json
from guest.scenario import scenario
from guest.shell import run, unit_property
from guest.system import DEBIAN_13
from scenarios.service_common import attach_policy, expect_says, host_settings


def _play(policy: Json | str, *options: str, fails: bool = False) -> tuple[int, str]:
    """Returns how many tasks changed something, and the output."""
    variables = {"numasteer_package": str(PAYLOAD_DIR / PACKAGE_FILE), "numasteer_policy": policy}
    play = {"hosts": "all", "gather_facts": False, "vars": variables, "roles": ["numasteer"]}
    playbook = Path("/tmp/playbook.yml")
    playbook.write_text(json.dumps([play]))
    env = {
        "ANSIBLE_ROLES_PATH": str(PAYLOAD_DIR / "ansible/roles"),
        "ANSIBLE_PYTHON_INTERPRETER": "/usr/bin/python3",
        "ANSIBLE_PIPELINING": "1",
        "HOME": "/root",
    }
    command = ["ansible-playbook", "--inventory=localhost,", "--connection=local", *options]
    done = run(*command, playbook, env=env, check=False, timeout=400)
    expect_equal(done.returncode != 0, fails, f"{done.stdout}{done.stderr}whether it failed")
    print(done.stdout.strip().splitlines()[-1])
    return int(re.findall(r"changed=(\d+)", done.stdout)[-1]), done.stdout


@scenario(system=DEBIAN_13, package=True, own_boot=True, timeout=1200)
def the_role_converges(guest: Guest) -> None:
    """A second run changes nothing, check mode shows the plan, and a bad policy gets nowhere."""
    run("dpkg", "--purge", "numasteer")
    start_debian_cluster()
    policy = attach_policy(host={"swappiness": 7})
    expect(_play(policy)[0] > 0, "the first run changed nothing")
    expect_equal(kernel.read_setting(Path("/proc/sys/vm/swappiness")), "7", "swappiness")
    expect_equal(unit_property(UNIT, "UnitFileState"), "enabled", "the unit")

    def state() -> object:
        return host_settings(), POLICY_FILE.read_text(), guest.daemon.pid()

    converged = state()
    expect_equal(_play(policy)[0], 0, "the changes of a second run")
    changes, output = _play(attach_policy(host={"swappiness": 9}), "--check")
    expect(changes and re.search(r"swappiness +7 +9", output), f"no plan in: {output}")
    output = _play("version: 1\nhost:\n  swapiness: 9\n", fails=True)[1]
    expect_says(output, "did you mean `swappiness`")
    expect_equal(state(), converged, "the host, the policy and the daemon")
    expect_equal(guest.daemon.status()["last_reload_error"], None, "what the daemon refused")
