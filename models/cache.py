"""The cache folder. Each entry carries checksums, and one that fails them is made again.

Reading a sound entry needs no write, so a complete cache may be read-only.
"""

import fcntl
import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock

CHECKSUMS = "checksums.json"
_UNUSED_SECONDS = 30 * 86_400
_OWNER = "owner"
_KEYED = re.compile(r"(verdict-)?[0-9a-f]{24}(\.\w+)?")  # what may be pruned


def key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def file_state(file: Path) -> tuple[int, ...]:
    """Any write to the file changes this."""
    stat = file.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def sha256(file: Path) -> str:
    """Each process reads the bytes for itself: a power cut can zero them and keep the dates."""
    return _sha256(file, file_state(file))


@cache
def _sha256(file: Path, state: object) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def content_digest(files: Iterable[Path]) -> str:
    return key(*map(sha256, files))


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def recall(path: Path) -> Any:
    """What `store` wrote, or None if that is missing or damaged."""
    try:
        checksum, value = json.loads(path.read_bytes())
    except OSError, ValueError, TypeError:
        return None
    return value if checksum == key(json.dumps(value)) else None


def store(path: Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    scratch.write_text(json.dumps([key(json.dumps(value)), value]))
    scratch.replace(path)


def remember(path: Path, compute: Callable[[], Any]) -> Any:
    """A JSON value other than null, computed once. A read-only cache just does not keep it."""
    if (value := recall(path)) is not None:
        return value
    with locked_if_writable(path):
        if (value := recall(path)) is None:
            value = compute()
            with suppress(OSError):
                store(path, value)
    return value


def seal(folder: Path) -> None:
    files = (file for file in files_in(folder) if file != folder / CHECKSUMS)
    store(folder / CHECKSUMS, {str(file.relative_to(folder)): sha256(file) for file in files})


def damaged(folder: Path) -> list[str]:
    """The files that are no longer as `seal` found them."""
    if (checksums := recall(folder / CHECKSUMS)) is None:
        return [CHECKSUMS]
    return [
        name
        for name, checksum in checksums.items()
        if not (folder / name).is_file() or sha256(folder / name) != checksum
    ]


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """One process writes while others wait. The lock dies with its holder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        yield


@contextmanager
def locked_if_writable(path: Path) -> Iterator[None]:
    with ExitStack() as held:
        with suppress(OSError):
            held.enter_context(locked(path))
        yield


def link_copies(folder: Path, root: Path, name: str) -> None:
    """Make the folder's files of this name hard links to equal ones under `root`."""
    for file in sorted(folder.rglob(name)):
        with suppress(OSError):  # another process may be pruning, or the disk may have no links
            for other in sorted(root.rglob(name)):
                is_alike = other.stat().st_size == file.stat().st_size and not other.samefile(file)
                if is_alike and sha256(other) == sha256(file):
                    link = file.with_name(f".{name}.link")
                    link.hardlink_to(other)
                    link.replace(file)
                    break


def build_once(target: Path, build: Callable[[Path], object]) -> Path:
    """Have `build` create a folder at the path it is given, unless `target` is sound."""
    if not damaged(target):
        return target
    with locked(target):
        if damaged(target):
            scratch = target.with_name(f".{target.name}.partial")
            shutil.rmtree(scratch, ignore_errors=True)  # what a killed builder left
            try:
                build(scratch)
                seal(scratch)
                shutil.rmtree(target, ignore_errors=True)
                scratch.rename(target)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    return target


def workspace(parent: Path, owner: object, *version: object) -> Path:
    """The folder for one version of a model's builds. It stays while this process lives.

    The owner's other versions are deleted, and so is any that nobody has opened for a month.
    """
    folder = parent / key(*version)
    with suppress(OSError), locked(parent / "pruning"):
        folder.mkdir(exist_ok=True)
        _hold(folder, folder.stat().st_ino)
        store(folder / _OWNER, key(owner))  # which also dates the folder
        for other in parent.iterdir():
            if (
                other != folder
                and _KEYED.fullmatch(other.name)
                and (
                    recall(other / _OWNER) == key(owner)
                    or other.stat().st_mtime < time.time() - _UNUSED_SECONDS
                )
            ):
                _delete_unless_held(other)
    return folder


@cache
def _hold(folder: Path, inode: int) -> None:
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)


def _delete_unless_held(entry: Path) -> None:
    descriptor = os.open(entry, os.O_RDONLY)
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()
    os.close(descriptor)
