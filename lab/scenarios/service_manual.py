"""The service's manual page, followed as an operator would."""

import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from guest import kernel
from guest.check import expect, expect_equal
from guest.machine import Guest
from guest.postgres import start_debian_cluster
from guest.protocol import PACKAGE_FILE, PAYLOAD_DIR
from guest.scenario import scenario
from guest.shell import run
from scenarios.service_common import (
    GROUPS,
    checkpointer,
    expect_free,
    load_lightly,
    wait_pinned,
)

# A shell block, or a paragraph that opens with a command.
_COMMANDS = re.compile(r"^```sh\n(.*?)^```$|\n\n`(numasteerctl [^`]+)`", re.MULTILINE | re.DOTALL)


def _follow(page: str, heading: str, checkout: Path) -> None:
    """Types a section's commands into a terminal. The package is built already."""
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    commands = [block or inline for block, inline in _COMMANDS.findall(section)]
    expect(commands, f"the section {heading} has no commands")
    for typed in commands:
        steps = checkout / "steps"
        steps.write_text(f"stty rows 24 cols 80\ncd {checkout}\n" + typed.replace("make deb\n", ""))
        # `q` ends top, and `y` answers apt.
        keys = "q" if " top" in typed else "y\n"
        terminal = ["script", "--quiet", "--return", "--command", f"bash -ex {steps}", "/dev/null"]
        shown = run(*terminal, stdin=keys, env={"TERM": "xterm", "PAGER": "cat"}).stdout
        print(typed if " top" in typed else shown)


@scenario(groups=GROUPS, package=True, own_boot=True)
def manual_leads_to_steering(guest: Guest) -> None:
    """The commands of docs/service.md end in a daemon that steers, and then in a clean host."""
    run("dpkg", "--purge", "numasteer")
    balancing = kernel.read_setting(kernel.BALANCING_FILE)
    cluster = start_debian_cluster()
    load_lightly(guest, cluster)
    before = checkpointer(cluster)
    with TemporaryDirectory() as name:
        checkout = Path(name)
        package = checkout / "target/debian/numasteer_0_amd64.deb"
        package.parent.mkdir(parents=True)
        shutil.copy(PAYLOAD_DIR / PACKAGE_FILE, package)
        # The guest's dpkg leaves /usr/share/doc out.
        run("dpkg-deb", "--extract", package, checkout / "unpacked")
        page = (checkout / "unpacked/usr/share/doc/numasteer/service.md").read_text()

        for heading in ("Install", "Observe first", "Steer"):
            _follow(page, heading, checkout)
        guest.daemon.wait_for_engine()
        status = guest.daemon.status()
        expect(not status["paused"], "the daemon is left paused")
        found = [status["engine"]["mode"], status["placement"]["strategy"], status["overrides"]]
        expect_equal(found, ["attach", "adaptive", {}], "the engine, strategy and overrides")
        expect_equal(kernel.read_setting(kernel.BALANCING_FILE), "0", "NUMA balancing")
        for database, node in (("shop", 0), ("billing", 1)):
            guest.daemon.ctl("pin", "--database", database, "--node", node)
        wait_pinned(guest)

        _follow(page, "Uninstall", checkout)
    expect_equal(kernel.read_setting(kernel.BALANCING_FILE), balancing, "NUMA balancing")
    expect_free(guest)
    expect_equal(checkpointer(cluster), before, "the checkpointer")
    guest.finish_loads()
