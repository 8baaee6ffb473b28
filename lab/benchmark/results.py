"""The results file: every window by part and symbol, so that each figure can be derived again."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from runner import LabError
from runner.meter import Misses

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Run:
    load: str
    contender: str
    number: int
    transactions: float
    # For each transaction.
    parts: dict[str, Misses]
    symbols: dict[str, float]
    release: str
    host: str

    @property
    def key(self) -> tuple[str, str, int]:
        return self.load, self.contender, self.number

    @property
    def crossing(self) -> float:
        return sum(misses.crossing for misses in self.parts.values())


def load(path: Path) -> list[Run]:
    if not path.exists():
        return []
    try:
        document = json.loads(path.read_text())
        if document["version"] != FORMAT_VERSION:
            raise LabError(f"{path} has format {document['version']}, not {FORMAT_VERSION}")
        for run in document["runs"]:
            run["parts"] = {part: Misses(*counts) for part, counts in run["parts"].items()}
        return [Run(**run) for run in document["runs"]]
    except (ValueError, KeyError, TypeError) as error:
        raise LabError(f"{path} is not a results file ({error!r})") from error


def save(path: Path, runs: list[Run]) -> None:
    """One run a line, replaced whole, so that an interruption loses only the run under way."""
    lines = ",\n".join(json.dumps(asdict(run)) for run in sorted(runs, key=lambda run: run.key))
    draft = path.with_suffix(".new")
    draft.write_text(f'{{"version": {FORMAT_VERSION}, "runs": [\n{lines}\n]}}\n')
    draft.replace(path)
