"""A Hub model's files, in the Hub's own cache.

Other tools share that cache and move its branches, so a node pins the commit that it first took,
with the checksum of each file. The pin also tells a file that was lost from one that never was.
"""

import hashlib
import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bucketline.errors import ModelUnavailable
from models import progress
from models.cache import files_in, recall, sha256, store
from models.sources import Files, HubUnreachable

_TIMEOUT_SECONDS = 15
_FIRST_WORD_SECONDS, _WORD_SECONDS = 1, 3
_REFUSALS = {
    400: "the id or revision is malformed",
    401: "it does not exist, or is private or gated and HF_TOKEN does not open it",
    403: "access is denied; for a gated model, accept its terms and set HF_TOKEN",
    404: "there is no such model, revision or file",
    410: "it is gone",
    451: "it is blocked",
}
_SHA256_DIGITS = 64  # the Hub knows large files by SHA-256, and small ones by Git's SHA-1


def known_commit(repo: str, revision: str, pin_path: Path) -> str:
    """The commit that a node would load, or "" if only the Hub can tell."""
    if pin := recall(pin_path):
        return str(pin["commit"])
    branch = _cached(repo) / "refs" / revision
    commit = branch.read_text().strip() if branch.is_file() else revision
    return commit if (_cached(repo) / "snapshots" / commit).is_dir() else ""


def _cached(repo: str) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")


class HubFiles(Files):
    _checksums: dict[str, str | None]  # of every file that the commit has
    _unlisted: Exception | None = None  # why those are known only from the cache

    def __init__(self, repo: str, revision: str, pin_path: Path) -> None:
        self._repo, self._pin_path, self._cached = repo, pin_path, _cached(repo)
        self._commit = known_commit(repo, revision, pin_path)
        self._checksums = (recall(pin_path) or {}).get("checksums") or {}
        if not self._checksums:
            try:
                self._list(self._commit or revision)
            except (ModelUnavailable, HubUnreachable) as error:
                if not self._commit:
                    raise
                self._unlisted = error
                self._checksums = self._list_offline()
                self._pin(None)
        super().__init__(self._cached / "snapshots" / self._commit)

    def has(self, name: str) -> bool:
        return name in self._checksums

    def fetch(self, names: Iterable[str]) -> None:
        for name in names:
            if not self.has(name):
                raise self.lacks(name)
            if not self._is_sound(name):
                self._download(name)

    def lacks(self, what: str) -> Exception:
        return self._unlisted or super().lacks(what)

    def _pin(self, checksums: dict[str, str | None] | None) -> None:
        with suppress(OSError):  # a read-only cache
            store(self._pin_path, {"commit": self._commit, "checksums": checksums})

    def _list(self, revision: str) -> None:
        from huggingface_hub import list_repo_tree, model_info

        with hub_errors(f"its files at {revision}"):
            self._commit = str(
                model_info(self._repo, revision=revision, timeout=_TIMEOUT_SECONDS).sha
            )
            entries: Any = list_repo_tree(self._repo, revision=self._commit, recursive=True)
            self._checksums = {
                entry.path: entry.lfs.sha256 if entry.lfs else entry.blob_id
                for entry in entries
                if hasattr(entry, "blob_id")
            }
        self._pin(self._checksums)
        with suppress(OSError):  # so that a copy of the Hub's cache alone serves offline
            branch = self._cached / "refs" / revision
            if revision != self._commit and not branch.exists():
                branch.parent.mkdir(parents=True, exist_ok=True)
                branch.write_text(self._commit)

    def _list_offline(self) -> dict[str, str | None]:
        """What another tool's download shows of the model. A link is named for its checksum."""
        from huggingface_hub import get_cached_repo_tree
        from huggingface_hub.errors import CachedRepoTreeNotFoundError

        folder = self._cached / "snapshots" / self._commit
        try:
            expected = [
                each.path for each in get_cached_repo_tree(self._repo, revision=self._commit)
            ]
        except CachedRepoTreeNotFoundError:
            usual = "tokenizer_config.json"
            expected = (
                [] if (self._cached / ".no_exist" / self._commit / usual).exists() else [usual]
            )
        return dict.fromkeys(expected) | {
            str(file.relative_to(folder)): file.readlink().name if file.is_symlink() else None
            for file in files_in(folder)
        }

    def _is_sound(self, name: str) -> bool:
        file, checksum = self.folder / name, self._checksums[name]
        if not file.is_file():
            return False
        if checksum is None:
            return True
        if len(checksum) == _SHA256_DIGITS:
            return sha256(file) == checksum
        content = file.read_bytes()
        return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest() == checksum

    def _download(self, name: str) -> None:
        from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

        is_large = len(self._checksums[name] or "") == _SHA256_DIGITS
        afresh = not is_large or (self.folder / name).exists()  # else another commit may have it
        if is_large:
            progress.tell(f"downloading {self._repo}: {name}")
        with hub_errors(f"{name}, which is missing or damaged here"):
            # The download itself would sleep through an outage, and hide a refusal's status.
            url = hf_hub_url(self._repo, name, revision=self._commit)
            get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS)
            hf_hub_download(
                self._repo,
                name,
                revision=self._commit,
                force_download=afresh,
                tqdm_class=progress_bar(self._repo),
            )
        if self._is_sound(name):
            return
        if is_large:
            raise HubUnreachable(f"{name} arrived damaged from the Hub")
        self._checksums[name] = sha256(self.folder / name)  # a mirror with ids of its own
        self._pin(self._checksums)


def progress_bar(repo: str) -> Any:
    """A class for the library's progress bars, which tells of a long download now and then."""
    from huggingface_hub.utils.tqdm import tqdm

    class Told(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options |= {"delay": _FIRST_WORD_SECONDS, "mininterval": _WORD_SECONDS, "miniters": 1}
            options |= {"file": io.StringIO(), "disable": False}
            super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]

        def display(self, *arguments: Any, **options: Any) -> None:
            if self.unit == "B" and self.total:
                progress.tell(
                    f"downloading {repo}: {self.n / 1e6:.0f} of {self.total / 1e6:.0f} MB"
                )

    return Told


@contextmanager
def hub_errors(wanted: str) -> Iterator[None]:
    """Sorts the library's errors into refusals and passing trouble, by their first cause."""
    from huggingface_hub.errors import HFValidationError, OfflineModeIsEnabled

    try:
        yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ and not hasattr(cause, "response"):
            cause = cause.__cause__
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, OfflineModeIsEnabled):
            refusal = "HF_HUB_OFFLINE is set"
        elif isinstance(cause, HFValidationError):
            refusal = _REFUSALS[400]
        elif status in _REFUSALS:
            refusal = f"{_REFUSALS[status]} (HTTP {status})"
        elif isinstance(cause, OSError) and cause.filename:
            raise  # this machine's disk, not the Hub
        else:
            trouble = f"HTTP {status}" if status else f"{type(error).__name__}: {cause}"
            raise HubUnreachable(f"the Hub did not serve {wanted}: {trouble}") from None
        raise ModelUnavailable(
            f"it is not a folder, and the Hub cannot serve {wanted}: {refusal}"
        ) from None
