"""Declaring and discovering scenarios."""

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from guest.machine import Guest
from guest.system import System

Body = Callable[[Guest], None]


@dataclass(frozen=True)
class Shape:
    nodes: int
    cpus: int
    node_memory_mb: int = 1024
    caches_per_node: int = 1
    # Under the traffic meter, which is several times slower.
    metered: bool = False
    # A network card, with clients on another host behind it.
    has_card: bool = False

    def __post_init__(self) -> None:
        if self.nodes < 1 or self.cpus < self.nodes or self.cpus % self.nodes:
            raise ValueError(f"{self.cpus} CPUs do not divide among {self.nodes} nodes")
        if self.cpus % self.caches:
            raise ValueError(f"{self.cpus} CPUs do not divide among {self.caches} caches")

    @property
    def caches(self) -> int:
        return self.nodes * self.caches_per_node

    def __str__(self) -> str:
        return f"{self.nodes} nodes, {self.cpus} CPUs"


@dataclass(frozen=True)
class Scenario:
    name: str
    body: Body
    shape: Shape
    groups: tuple[str, ...]
    timeout: int
    own_boot: bool
    package: bool
    system: System | None

    @property
    def summary(self) -> str:
        return (self.body.__doc__ or "").strip().partition("\n")[0]


_declared: list[Scenario] = []


def scenario(
    *,
    nodes: int = 2,
    cpus: int | None = None,
    node_memory_mb: int = 1024,
    caches_per_node: int = 1,
    has_card: bool = False,
    groups: Sequence[str] = (),
    timeout: int = 600,
    own_boot: bool = False,
    package: bool = False,
    system: System | None = None,
) -> Callable[[Body], Body]:
    """Declares a scenario, named after its function. docs/lab.md explains the arguments."""

    def declare(body: Body) -> Body:
        shape = Shape(nodes, cpus or nodes, node_memory_mb, caches_per_node, has_card=has_card)
        name = body.__name__.replace("_", "-")
        _declared.append(
            Scenario(name, body, shape, tuple(groups), timeout, own_boot, package, system)
        )
        return body

    return declare


def discover() -> dict[str, Scenario]:
    """Imports every module in lab/scenarios/. A scenario's module name is one of its groups."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent.parent / "scenarios")]):
        importlib.import_module(f"scenarios.{module.name}")
    found: dict[str, Scenario] = {}
    for declared in _declared:
        if declared.name in found:
            raise ValueError(f"two scenarios are named {declared.name}")
        module_group = declared.body.__module__.rpartition(".")[2].replace("_", "-")
        groups = tuple(dict.fromkeys([*declared.groups, module_group]))
        found[declared.name] = replace(declared, groups=groups)
    return found
