"""The object that every scenario is given."""

import base64
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from guest.daemon import Daemon
from guest.load import Load
from guest.postgres import Cluster, Tenant
from guest.protocol import Json, emit


class Reboot(BaseException):
    """Carries a reboot request from a scenario to the agent."""

    def __init__(self, then: Callable[["Guest"], None], crash: bool) -> None:
        self.then, self.crash = then, crash


@dataclass
class Guest:
    daemon: Daemon = field(default_factory=Daemon)
    # Anything that JSON can hold; it survives a reboot.
    notes: Json = field(default_factory=dict)
    loads: list[Load] = field(default_factory=list)

    @property
    def kernel(self) -> str:
        """The series, such as "6.12"."""
        return ".".join(os.uname().release.split(".")[:2])

    def load(
        self,
        cluster: Cluster,
        tenant: Tenant,
        *,
        clients: int = 4,
        write: bool = False,
        options: Sequence[str] = (),
    ) -> Load:
        """Starts pgbench. `options` are further options of pgbench's."""
        self.loads.append(Load(cluster, tenant, clients=clients, write=write, options=options))
        return self.loads[-1]

    def load_from_outside(
        self,
        cluster: Cluster,
        tenant: Tenant,
        *,
        clients: int = 8,
        write: bool = False,
        options: Sequence[str] = (),
        queue: int = 0,
    ) -> Load:
        """Starts pgbench on the other host, after `network.connect`."""
        load = Load(cluster, tenant, clients=clients, write=write, options=options, queue=queue)
        self.loads.append(load)
        return load

    def load_each(
        self, cluster: Cluster, tenants: Sequence[Tenant], *, clients: int = 4, write: bool = False
    ) -> None:
        """Starts pgbench on each tenant, and waits until all clients are connected."""
        started = [self.load(cluster, tenant, clients=clients, write=write) for tenant in tenants]
        for load in started:
            load.wait_connected()

    def finish_loads(self) -> None:
        """Ends every load, expecting no failed transaction."""
        while self.loads:
            count = self.loads[0].finish()
            print(f"{self.loads.pop(0).tenant}: {count} transactions, none failed")

    def record(self, **values: object) -> None:
        """Hands measurements to the host, which keeps them with the scenario's result."""
        emit("record", values=values)

    def keep(self, file: Path) -> None:
        """Hands a small file to the host, which puts it in target/lab."""
        self.record(files={file.name: base64.b64encode(file.read_bytes()).decode()})

    def reboot(self, then: Callable[["Guest"], None], *, crash: bool = False) -> NoReturn:
        """Reboots, and goes on in the module-level function `then`. `crash` skips shutdown."""
        raise Reboot(then, crash)
