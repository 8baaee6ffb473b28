"""The operating systems that a guest can run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class System:
    name: str
    suite: str
    architecture: str
    # The first is the default.
    kernels: tuple[str, ...]
    # Whose disk it is made from.
    base: "System | None" = None
    kernel_arguments: str = ""

    @property
    def is_arm(self) -> bool:
        return self.architecture == "arm64"


DEBIAN_12 = System("debian-12", "bookworm", "amd64", ("6.12", "6.1"))
DEBIAN_13 = System("debian-13", "trixie", "amd64", ("6.12",))
ARM = System("arm64", "trixie", "arm64", ("6.12", "6.12-16k"), DEBIAN_13)
# The nearest that Debian has to RHEL 8: Debian 12 on the kernel of Debian 11, with cgroup v1.
OLD_KERNEL = System(
    "old-kernel", "bullseye", "amd64", ("5.10",), DEBIAN_12, "systemd.unified_cgroup_hierarchy=0"
)
SYSTEMS = {system.name: system for system in (DEBIAN_12, DEBIAN_13, ARM, OLD_KERNEL)}
