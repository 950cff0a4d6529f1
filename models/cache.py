"""The cache folder: entries appear whole or not at all, and are never changed afterwards."""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock


def key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def build_once(target: Path, build: Callable[[Path], object]) -> Path:
    """Have `build` write a file or folder at the path it is given, unless `target` exists.

    One process builds while others wait. The lock dies with its holder, and the next builder
    clears what a killed one left.
    """
    if target.exists():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_name(f".{target.name}.lock")):
        if not target.exists():
            scratch = target.with_name(f".{target.name}.partial")
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            try:
                build(scratch / target.name)
                (scratch / target.name).rename(target)
            finally:
                shutil.rmtree(scratch)
    return target


def content_digest(files: list[Path], cache_dir: Path) -> str:
    """A digest of the files' bytes, computed once for each state of the files."""

    def compute(path: Path) -> None:
        digests = []
        for file in files:
            with file.open("rb") as stream:
                digests.append(hashlib.file_digest(stream, "sha256").hexdigest())
        path.write_text(key(*digests))

    stats = [(str(file), file.stat()) for file in files]
    state = key(*[(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats])
    return build_once(cache_dir / "digests" / state, compute).read_text()
