"""From a Hub id or a path to a folder on this machine."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from bucketline.errors import ModelUnavailable
from config.names import DECIDE, TOY

TOY_CLASSIFIER = Path(__file__).parent / "toy" / "classifier"
TOY_BANK = Path(__file__).parent / "toy" / "bank.json"
_PINNED = {DECIDE: "65624f1a0265b3f612bae66a2685a06b94a68a9d"}
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(@(?P<revision>\S+))?")

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def local_folder(source: str) -> Path | None:
    """The folder that `source` names, or None if it is a Hub id."""
    folder = TOY_CLASSIFIER if source == TOY else Path(source).expanduser().absolute()
    if folder.is_dir():
        return folder
    if _HUB_ID.fullmatch(source):
        return None
    raise ModelUnavailable("there is no such folder, and it is not a Hub id like owner/name")


def locate(source: str, required: Sequence[str], optional: Sequence[str] = ()) -> Path:
    """The folder with a model's files. What was downloaded once is never looked up again."""
    folder = local_folder(source) or _download(source, required, optional)
    if missing := [name for name in required if not (folder / name).is_file()]:
        raise ModelUnavailable(f"it has no {', '.join(missing)}")
    return folder


def _download(source: str, required: Sequence[str], optional: Sequence[str]) -> Path:
    from huggingface_hub import try_to_load_from_cache

    repo, _, revision = source.partition("@")
    revision = revision or _PINNED.get(repo, "main")
    cached = [try_to_load_from_cache(repo, name, revision=revision) for name in required]
    if all(isinstance(path, str) for path in cached):
        return Path(str(cached[0])).parent
    from huggingface_hub import snapshot_download  # slow to import

    try:
        patterns = [*required, *optional]
        return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns))
    except Exception as error:
        raise OSError(f"it is not a folder, and the Hub did not serve it: {error}") from None
