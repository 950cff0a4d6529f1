"""What a model process sends to its worker, besides `Loaded`."""

from typing import Literal, NamedTuple


class Answer(NamedTuple):
    logits: list[float]  # of the batch's rows, end to end
    finite: bool
    seconds: float


class Preparing(NamedTuple):
    """The batch's bucket is being loaded, which may take far longer than a batch."""

    done: bool


class LoadFailure(NamedTuple):
    """The process's last message."""

    reason: str
    # Another try would end the same way, may work when the Hub is back, or may just work.
    cause: Literal["refused", "hub", "other"]
