"""A mark that changes whenever a model's files do, and costs no download and no hashing."""

import os
from functools import cache
from pathlib import Path

from bucketline.errors import ModelUnavailable
from models.cache import file_state, key, remember
from models.hub import known_commit
from models.sources import local_folder, pin_path, repo_and_revision

_FILES = ("*.json", "*.safetensors", "*.txt", "encoder_config/*", "*.mlpackage/**/*")


def stamp(source: str, cache_dir: Path) -> str:
    try:
        if folder := local_folder(source):
            files = sorted(file for pattern in _FILES for file in folder.glob(pattern))
            return key(*[(file.name, file_state(file)) for file in files])
        commit = known_commit(*repo_and_revision(source), pin_path(source, cache_dir))
    except ModelUnavailable, OSError, ValueError:
        return "unreadable"
    return commit or _cache_id(cache_dir)


@cache
def _cache_id(cache_dir: Path) -> str:
    """Stands for the commit of a model that is not here yet: this cache will only ever pin one."""
    return str(remember(cache_dir / "pins" / "id.json", lambda: os.urandom(12).hex()))
