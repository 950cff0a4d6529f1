"""What every runtime offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from config.names import ModelFamily
from models.cache import content_digest
from models.rows import Batch, Bucket

if TYPE_CHECKING:
    from config.settings import Model, Settings
    from models.checkpoint import Checkpoint

# Runs a batch, and gives the logits of its rows end to end, as a float32 array.
type Stream = Callable[[Batch], Any]
_LOADS_PER_TRY = 6  # one try at a model outlasts a hang on each device


def code_digest(runtime: str) -> str:
    """Part of every build's cache key, so that no release loads what another built differently."""
    root = Path(__file__).parent.parent
    folders = "graphs", "backbones", "heads", f"runtimes/{runtime}"
    modules = "architectures", "checkpoint", "probes", "probe_texts", "runtimes/refining"
    files = [file for folder in folders for file in sorted((root / folder).glob("*.py"))]
    return content_digest([*files, *(root / f"{name}.py" for name in modules)])


class Patience(NamedTuple):
    """How many seconds each step may take before it counts as a hang."""

    call: float
    build: float

    @property
    def load(self) -> float:
        return self.build / _LOADS_PER_TRY


@dataclass(frozen=True)
class Request:
    """A model to load, with the settings that bear on it."""

    source: str
    family: ModelFamily
    runtime: str
    precision: str
    cache_dir: Path
    patience: Patience
    streams: int = 1
    threads: int = 1
    compute_units: str = "auto"
    coreml_packages: str = "auto"
    max_tokens: int | None = None
    # Each time that loading a function ended a serving process: which it was, and how.
    setbacks: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, settings: Settings, model: Model, family: ModelFamily, **rest: Any) -> Request:
        return cls(
            model.source,
            family,
            settings.runtime,
            model.precision or settings.precision,
            settings.cache_dir,
            Patience(settings.batch_timeout_seconds, settings.load_timeout_seconds),
            compute_units=settings.compute_units,
            coreml_packages=settings.coreml_packages,
            max_tokens=model.max_tokens,
            **rest,
        )

    def checkpoint(self) -> Checkpoint:
        from models.checkpoint import Checkpoint

        return Checkpoint.open(self.source, self.family, self.cache_dir, self.max_tokens)


class Function(NamedTuple):
    """The buckets that are loaded together: one in Core ML, and all of them in OpenVINO."""

    name: str
    buckets: tuple[Bucket, ...]

    @property
    def reach(self) -> tuple[int, int]:
        """The longest row that it takes, and how many markers that may have."""
        return max((bucket.length, bucket.markers) for bucket in self.buckets)


class Verdict(NamedTuple):
    """How a function did on a device."""

    fault: str | None = None  # why it cannot serve
    stray: str | None = None  # how its answers are too far from fp32, which `half` allows
    error: float | None = None  # the largest score error seen
    seconds: Sequence[float] = ()  # for a full call of each of its buckets, once timed


type Examiner = Callable[[Function, Stream], Verdict]  # judges a loaded function by its answers


@dataclass
class Build(ABC):
    """A model in one runtime and precision. With one of its devices, it is a candidate.

    It is cheap to create, and is pickled to the process that judges it.
    """

    request: Request
    runtime: str
    name: str
    precision: str
    devices: Sequence[str]  # the likeliest first
    functions: Sequence[Function]  # the most needed first
    folder: Path  # for verdicts; another version of the build has another
    digest: str
    tokenizer_folder: Path
    outputs: int = 1  # logits for each marker
    # Its buckets' relative costs. With these it serves untimed; without, the judge times it.
    estimates: Mapping[Bucket, float] = field(default_factory=dict)

    @abstractmethod
    def make(self) -> None:
        """Write whatever is missing from the cache. This can take minutes."""

    @abstractmethod
    def load(self, function: Function, device: str) -> list[Stream]:
        """One for each of the request's streams."""

    @abstractmethod
    def examiner(self) -> Examiner:
        """Finding the right answers can take as long as a build."""

    def discard(self) -> None:  # noqa: B027
        """Free what disk `make` took, since the build will not serve."""

    def megabytes(self, function: Function) -> float:
        """What a loaded function counts against the node's Core ML budget."""
        return 0

    def has_placement(self, function: Function) -> bool:
        return False

    def placement(self, function: Function, device: str) -> dict[str, int]:
        """How many operations each kind of processor runs."""
        raise NotImplementedError


class PassedOver(NamedTuple):
    """A build that this machine cannot even try."""

    name: str
    reason: str


class Planned(NamedTuple):
    """A function of the build that serves."""

    name: str
    megabytes: float
    device: str | None  # None until it has passed on one
    costs: dict[Bucket, float]  # of a full call of each of its buckets there


@dataclass(frozen=True)
class Loaded:
    """What the worker needs to know about a loaded model. Tuning sends a new one."""

    runtime: str
    precision: str
    digest: str
    tokenizer_folder: Path
    length: int  # of the longest row
    outputs: int  # logits for each marker
    functions: Sequence[Planned]  # the most needed first; the very first takes any row
    passed_over: Sequence[str]

    @property
    def buckets(self) -> list[Bucket]:
        return sorted(bucket for function in self.functions for bucket in function.costs)
