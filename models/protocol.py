"""What a worker and its model process send each other, besides `Request`, `Loaded` and batches."""

from typing import Literal, NamedTuple


class Answer(NamedTuple):
    logits: list[float]  # of the batch's rows, end to end
    finite: bool
    seconds: float


class Keep(NamedTuple):
    """To the process: the functions that the node has memory for."""

    functions: frozenset[str]


class Preparing(NamedTuple):
    """A function is being loaded, which may take far longer than a batch."""

    what: str  # the function and its candidate
    done: bool


class Progress(NamedTuple):
    step: str


class LoadFailure(NamedTuple):
    """The process's last message."""

    reason: str
    # Another try would end the same way, may work when the Hub is back, or may just work.
    cause: Literal["refused", "hub", "other"]
