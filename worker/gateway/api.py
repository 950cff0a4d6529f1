"""What the gateway needs to know about an API that it speaks."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import ConfigDict

from bucketline import Finished
from bucketline.errors import BucketlineError
from bucketline.jobs import Job, Limits
from config.names import DEFAULT


class HttpError(BucketlineError):
    """A request that ends with this status, for a reason that is not a job's."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Endpoint:
    path: str
    summary: str
    body: type[Job]  # one of our jobs, or a `Foreign`
    response: Any  # its type


@dataclass(frozen=True)
class Api:
    name: str
    endpoints: Sequence[Endpoint]
    error_type: Any
    error: Callable[[int, BucketlineError], Any]  # the body that goes with a status
    statuses: Mapping[int, int] = field(default_factory=dict)  # where this API's differ from ours


class Foreign(Job):
    """The body of another product's request. It is checked as a job is, and never queued."""

    # That product's clients send the fields of its newest release.
    model_config = ConfigDict(extra="ignore")

    @abstractmethod
    def jobs(self, limits: Limits) -> Sequence[Job]:
        """The jobs that answer it."""

    @abstractmethod
    def response(self, ends: Sequence[Finished]) -> Any:
        """From those jobs' successes."""

    def urgency(self) -> int:
        """Its jobs' priority."""
        return 0


def chosen(model: str | None) -> str | None:
    """Some clients must name a model. `default` leaves the choice to the node, as no name does."""
    return None if model == DEFAULT else model
