"""A job, from its claim to its ack."""

from dataclasses import dataclass, field
from typing import Any, Literal

from bucketline.wire import PRIORITY_SEPARATOR
from worker.celery.messages import Message

# Larger jobs are encoded on another thread, so that small ones pass them.
HEAVY_BYTES = 100_000


@dataclass(slots=True, eq=False)
class Job:
    tag: bytes  # its field in the node's lease
    size: int
    since: float  # when it began to wait, on the monotonic clock
    state: Literal["waiting", "scheduled", "running", "done"] = "waiting"
    started: float = 0
    message: Message = field(default_factory=Message)
    arguments: Any = None

    # What happened to nodes that held it before. See `trials`.
    deaths: int = 0
    strikes: int = 0
    life: int = 0

    # What happened to model processes that ran it here. See `stations.model`.
    alone: bool = False
    faults: int = 0

    @property
    def list(self) -> str:
        return self.tag.partition(b" ")[2].decode()

    @property
    def queue(self) -> str:
        return self.list.partition(PRIORITY_SEPARATOR)[0]
