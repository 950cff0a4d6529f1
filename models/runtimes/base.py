"""What every runtime offers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from config.names import ModelFamily
from models.rows import Batch, Bucket

if TYPE_CHECKING:
    from config.settings import Settings
    from models.checkpoint import Checkpoint

# Runs a batch, and gives the logits of its rows end to end, as a float32 array.
Stream = Callable[[Batch], Any]


@dataclass(frozen=True)
class Request:
    """A model to load, with the settings that bear on it."""

    source: str
    family: ModelFamily
    runtime: str
    precision: str
    cache_dir: Path
    streams: int = 1
    threads: int = 1
    compute_units: str = "ALL"
    coreml_packages: str = "published"
    coreml_memory_mb: int | None = None
    warm: bool = False  # load every bucket now

    @classmethod
    def of(cls, settings: "Settings", source: str, family: ModelFamily, **rest: Any) -> "Request":
        return cls(
            source,
            family,
            settings.runtime,
            settings.precision,
            settings.cache_dir,
            compute_units=settings.compute_units,
            coreml_packages=settings.coreml_packages,
            coreml_memory_mb=settings.coreml_memory_mb,
            **rest,
        )

    def checkpoint(self) -> "Checkpoint":
        from models.checkpoint import Checkpoint

        return Checkpoint.open(self.source, self.family, self.cache_dir)


@dataclass(frozen=True)
class Loaded:
    """What the worker needs to know about a loaded model."""

    runtime: str
    precision: str
    digest: str
    tokenizer_folder: Path
    buckets: Sequence[Bucket]
    note: str | None = None  # why the precision is not the 16-bit one

    @property
    def length(self) -> int:
        return max(bucket.length for bucket in self.buckets)


@dataclass(frozen=True)
class Inspection:
    """One bucket's self-check."""

    error: float | None  # the largest score error against fp32, where there is a reference
    fault: str | None
    placement: dict[str, int]  # how many operations each kind of device runs


class Runtime(Protocol):
    loaded: Loaded

    def stream(self) -> Stream:
        """A way to run batches, for one thread."""

    def is_ready(self, bucket: Bucket) -> bool: ...

    def prepare(self, bucket: Bucket) -> None:
        """Load and check a bucket that is not ready. This can take minutes."""

    def inspect(self, bucket: Bucket) -> Inspection: ...
