"""The guest image, built once for each version of lab/image/ and cached."""

import hashlib
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from runner import LAB_DIR, LabError
from runner.lock import exclusive
from runner.tools import cache_dir, find_tool

KERNELS = ("6.12", "6.1")
RECIPE_DIR = LAB_DIR / "image"


@dataclass(frozen=True)
class Image:
    directory: Path

    @property
    def disk(self) -> Path:
        return self.directory / "disk.raw"

    def kernel(self, series: str) -> Path:
        return self.directory / f"vmlinuz-{series}"

    def initramfs(self, series: str) -> Path:
        return self.directory / f"initramfs-{series}"


def ensure_image() -> Image:
    directory = cache_dir() / f"image-{_recipe_hash()}"
    with exclusive(cache_dir() / "build.lock", "another run to build the image"):
        if not directory.exists():
            _build(directory)
    return Image(directory)


def _recipe_hash() -> str:
    digest = hashlib.sha256()
    for path in sorted(RECIPE_DIR.iterdir()):
        digest.update(path.name.encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()[:12]


def _apt_sources() -> list[str]:
    """Debian 12's archive and security archive, at the mirrors that this host uses."""
    listing = subprocess.run(
        [find_tool("apt-get"), "indextargets", "--format", "$(LABEL) $(REPO_URI)"],
        check=True,
        capture_output=True,
        text=True,
    ).stdout
    mirrors = dict(line.rsplit(" ", 1) for line in listing.splitlines() if " " in line)
    suites = {"Debian": "bookworm", "Debian-Security": "bookworm-security"}
    if not suites.keys() <= mirrors.keys():
        raise LabError(
            "the image needs Debian's archive and its security archive among this host's "
            "apt sources; add them and run `apt-get update`"
        )
    return [f"deb {mirrors[label]} {suite} main" for label, suite in suites.items()]


def _build(directory: Path) -> None:
    for tool in ("mmdebstrap", "cpio", "mke2fs", "xz"):
        find_tool(tool)
    partial = directory.with_suffix(".partial")
    log_path = directory.with_suffix(".log")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    print(f"lab: building the guest image, once (a few minutes; log: {log_path})", flush=True)

    as_root = [] if os.geteuid() == 0 else [find_tool("sudo")]
    owner = f"{os.getuid()}:{os.getgid()}"
    with log_path.open("w") as log:
        build = subprocess.run(
            [*as_root, str(RECIPE_DIR / "build"), str(partial), owner, *_apt_sources()],
            check=False,
            stdout=log,
            stderr=subprocess.STDOUT,
        )
    if build.returncode != 0:
        last_lines = log_path.read_text(errors="replace").splitlines()[-20:]
        raise LabError("\n".join(["the image build failed:", *last_lines]))
    partial.rename(directory)
