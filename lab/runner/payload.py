"""The guest's second disk: the product under test, the lab's guest code and the job."""

import compileall
import json
import py_compile
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from guest.protocol import (
    JOB_FILE,
    PACKAGE_FILE,
    PAYLOAD_DIR,
    RELEASED_PACKAGE_FILE,
    RPM_FILE,
    SCRIPT_FILE,
    Json,
)
from runner import CHECKOUT, LAB_DIR, LabError
from runner.tools import find_tool

BINARIES = ("numasteerd", "numasteerctl")


@dataclass(frozen=True)
class Payload:
    """With neither binaries nor a package, the guest has no numasteer."""

    bin_dir: Path | None = None
    package: Path | None = None
    script: Path | None = None
    released_package: Path | None = None
    rpm: Path | None = None

    def __post_init__(self) -> None:
        binaries = [self.bin_dir / name for name in BINARIES] if self.bin_dir else []
        for path in binaries:
            if not path.is_file():
                raise LabError(f"{path} is missing; run `make build`, or name a --bin-dir")
        for other in (self.package, self.script, self.released_package, self.rpm):
            if other and not other.is_file():
                raise LabError(f"{other} is not a file")

    def write_disk(self, job: Json, work_dir: Path) -> Path:
        tree, disk = work_dir / "payload", work_dir / "payload.raw"
        (tree / "bin").mkdir(parents=True)
        sources = [LAB_DIR / name for name in ("guest", "scenarios")]
        sources += [CHECKOUT / name for name in ("ansible", "policies", "units", "scripts")]
        for source in filter(Path.exists, sources):
            shutil.copytree(
                source, tree / source.name, ignore=shutil.ignore_patterns("__pycache__")
            )
        if self.bin_dir:
            for name in BINARIES:
                shutil.copy(self.bin_dir / name, tree / "bin")
        if self.package:
            shutil.copy(self.package, tree / PACKAGE_FILE)
        if self.released_package:
            shutil.copy(self.released_package, tree / RELEASED_PACKAGE_FILE)
        if self.rpm:
            shutil.copy(self.rpm, tree / RPM_FILE)
        if self.script:
            shutil.copy(self.script, tree / SCRIPT_FILE)
        (tree / JOB_FILE).write_text(json.dumps(job))
        # Compiling here spares the emulated guest, where its Python is the same version.
        compileall.compile_dir(
            tree,
            ddir=PAYLOAD_DIR,
            quiet=2,
            invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH,
        )

        paths = [tree, *tree.rglob("*")]
        for path in paths:
            path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)
        megabytes = 32 + sum(path.stat().st_size for path in paths) * 5 // 4 // 2**20
        options = ["-q", "-t", "ext4", "-O", "^has_journal", "-d", str(tree)]
        subprocess.run(
            [find_tool("mke2fs"), *options, str(disk), f"{megabytes}M"],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        return disk
