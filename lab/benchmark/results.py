"""The results file: raw readings only, so that every figure can be derived again."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from runner import LabError

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Run:
    kernel: str
    workload: str
    contender: str
    number: int
    # The oracle's readings, and when each ended, counted from the start of the load.
    seconds: list[float]
    remote: list[float]
    moved_bytes: int
    release: str
    host: str
    # The host's one-minute load average at the end. It includes the guest's own CPUs.
    host_load: float

    @property
    def key(self) -> tuple[str, str, str, int]:
        return self.kernel, self.workload, self.contender, self.number


def load(path: Path) -> list[Run]:
    if not path.exists():
        return []
    try:
        document = json.loads(path.read_text())
        if document["version"] != FORMAT_VERSION:
            raise LabError(f"{path} has format {document['version']}, not {FORMAT_VERSION}")
        return [Run(**run) for run in document["runs"]]
    except (ValueError, KeyError, TypeError) as error:
        raise LabError(f"{path} is not a results file ({error!r})") from error


def save(path: Path, runs: list[Run]) -> None:
    """One run a line, replaced whole, so that an interruption loses only the run under way."""
    lines = ",\n".join(json.dumps(asdict(run)) for run in sorted(runs, key=lambda run: run.key))
    draft = path.with_suffix(".new")
    draft.write_text(f'{{"version": {FORMAT_VERSION}, "runs": [\n{lines}\n]}}\n')
    draft.replace(path)
