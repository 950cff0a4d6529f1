"""What every runtime offers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from bucketline.errors import ModelUnavailable
from config.names import ModelFamily
from models.cache import content_digest
from models.rows import Batch, Bucket

if TYPE_CHECKING:
    from config.settings import Model, Settings
    from models.checkpoint import Checkpoint

# Runs a batch, and gives the logits of its rows end to end, as a float32 array.
Stream = Callable[[Batch], Any]


def code_digest(runtime: str) -> str:
    """Part of every build's cache key, so that no release loads what another built differently."""
    root = Path(__file__).parent.parent
    folders = "graphs", "backbones", "heads", f"runtimes/{runtime}"
    modules = "architectures", "checkpoint", "probes"
    files = [file for folder in folders for file in sorted((root / folder).glob("*.py"))]
    return content_digest([*files, *(root / f"{name}.py" for name in modules)])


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
    max_tokens: int | None = None

    @classmethod
    def of(
        cls, settings: "Settings", model: "Model", family: ModelFamily, **rest: Any
    ) -> "Request":
        return cls(
            model.source,
            family,
            settings.runtime,
            model.precision or settings.precision,
            settings.cache_dir,
            compute_units=settings.compute_units,
            coreml_packages=settings.coreml_packages,
            coreml_memory_mb=settings.coreml_memory_mb,
            max_tokens=model.max_tokens,
            **rest,
        )

    def checkpoint(self) -> "Checkpoint":
        from models.checkpoint import Checkpoint

        return Checkpoint.open(self.source, self.family, self.cache_dir, self.max_tokens)


@dataclass(frozen=True)
class Loaded:
    """What the worker needs to know about a loaded model."""

    runtime: str
    precision: str
    digest: str
    tokenizer_folder: Path
    buckets: Sequence[Bucket]
    note: str | None = None  # why it is not in 16 bits throughout
    outputs: int = 1  # logits for each marker
    max_tokens: int | None = None  # where the settings ask for shorter rows than the buckets hold

    def __post_init__(self) -> None:
        if self.length > (longest := max(bucket.length for bucket in self.buckets)):
            raise ModelUnavailable(f"max_tokens is {self.length}, but it was built for {longest}")

    @property
    def length(self) -> int:
        return self.max_tokens or max(bucket.length for bucket in self.buckets)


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
