"""From a Hub id or a path to a model's files on this machine."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bucketline.errors import ModelUnavailable
from config.names import DECIDE, TOY
from models.cache import key

TOY_CLASSIFIER = Path(__file__).parent / "toy" / "classifier"
TOY_BANK = Path(__file__).parent / "toy" / "bank.json"
_PINNED = {DECIDE: "65624f1a0265b3f612bae66a2685a06b94a68a9d"}
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(@(?P<revision>\S+))?")

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


class HubUnreachable(OSError):
    """The Hub did not serve a file, and may later. A definite refusal is `ModelUnavailable`."""


class Files:
    """A model's files, in a folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def has(self, name: str) -> bool:
        path = self.folder / name
        return path.is_file() or path.is_symlink()  # a broken link is a loss, not an absence

    def fetch(self, names: Iterable[str]) -> None:
        """Make sure that these are in the folder."""
        if missing := [name for name in names if not (self.folder / name).is_file()]:
            raise self.lacks(", ".join(missing))

    def lacks(self, what: str) -> Exception:
        return ModelUnavailable(f"it has no {what}")


def open_files(source: str, cache_dir: Path) -> Files:
    if folder := local_folder(source):
        return Files(folder)
    from models.hub import HubFiles

    return HubFiles(*repo_and_revision(source), pin_path(source, cache_dir))


def local_folder(source: str) -> Path | None:
    """The folder that `source` names, or None if it is a Hub id."""
    folder = TOY_CLASSIFIER if source == TOY else Path(source).expanduser().absolute()
    if folder.is_dir():
        return folder
    if _HUB_ID.fullmatch(source):
        return None
    raise ModelUnavailable("there is no such folder, and it is not a Hub id like owner/name")


def bank_path(source: str) -> Path:
    return TOY_BANK if source == TOY else Path(source)


def pin_path(source: str, cache_dir: Path) -> Path:
    """Where a node notes which commit it took for a Hub id."""
    repo, revision = repo_and_revision(source)
    return cache_dir / "pins" / f"{repo.replace('/', '--')}-{key(revision)}.json"


def repo_and_revision(source: str) -> tuple[str, str]:
    repo, _, revision = source.partition("@")
    return repo, revision or _PINNED.get(repo, "main")


def read_json(path: Path, shape: type = dict) -> Any:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ModelUnavailable(f"{path.name} is not JSON: {error}") from None
    if not isinstance(content, shape):
        raise ModelUnavailable(f"{path.name} is not a JSON {'object' if shape is dict else 'list'}")
    return content


def read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
