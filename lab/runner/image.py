"""The guest image, built once for each version of lab/image/ and cached."""

import hashlib
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from guest.system import DEBIAN_12, System
from runner import LAB_DIR, LabError
from runner.lock import exclusive
from runner.tools import cache_dir, find_tool

RECIPE_DIR = LAB_DIR / "image"


@dataclass(frozen=True)
class Image:
    directory: Path
    system: System

    @property
    def disk(self) -> Path:
        return self.directory / "disk.raw"

    def kernel(self, series: str) -> Path:
        return self.directory / f"vmlinuz-{series}"

    def initramfs(self, series: str) -> Path:
        return self.directory / f"initramfs-{series}"


def ensure_image(system: System = DEBIAN_12) -> Image:
    directory = cache_dir() / f"image-{system.name}-{_recipe_hash()}"
    with exclusive(cache_dir() / f"build-{system.name}.lock", "another run to build the image"):
        if not directory.exists():
            base = ensure_image(system.base).disk if system.base else None
            _build(system, directory, base)
    return Image(directory, system)


def _recipe_hash() -> str:
    digest = hashlib.sha256()
    for path in sorted(RECIPE_DIR.iterdir()):
        digest.update(path.name.encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()[:12]


def _apt_sources(release: str) -> list[str]:
    """Debian's archive and security archive, at the mirrors that this host uses."""
    listing = subprocess.run(
        [find_tool("apt-get"), "indextargets", "--format", "$(LABEL) $(REPO_URI)"],
        check=True,
        capture_output=True,
        text=True,
    ).stdout
    mirrors = dict(line.rsplit(" ", 1) for line in listing.splitlines() if " " in line)
    suites = {"Debian": release, "Debian-Security": f"{release}-security"}
    if not suites.keys() <= mirrors.keys():
        raise LabError(
            "the image needs Debian's archive and its security archive among this host's "
            "apt sources; add them and run `apt-get update`"
        )
    if release == "bullseye":
        del suites["Debian-Security"]
    return [f"deb {mirrors[label]} {suite} main" for label, suite in suites.items()]


def _build(system: System, directory: Path, base: Path | None) -> None:
    for tool in ("mmdebstrap", "cpio", "mke2fs", "xz"):
        find_tool(tool)
    partial = directory.with_suffix(".partial")
    log_path = directory.with_suffix(".log")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    print(
        f"lab: building the {system.name} image, once (a few minutes; log: {log_path})", flush=True
    )

    as_root = [] if os.geteuid() == 0 else [find_tool("sudo")]
    owner = f"{os.getuid()}:{os.getgid()}"
    what = [system.suite, system.architecture, str(base or ""), *_apt_sources(system.suite)]
    with log_path.open("w") as log:
        build = subprocess.run(
            [*as_root, str(RECIPE_DIR / "build"), str(partial), owner, *what],
            check=False,
            stdout=log,
            stderr=subprocess.STDOUT,
        )
    if build.returncode != 0:
        last_lines = log_path.read_text(errors="replace").splitlines()[-20:]
        raise LabError("\n".join(["the image build failed:", *last_lines]))
    partial.rename(directory)
