"""What a model process sends to its worker, besides `Loaded`."""

from typing import NamedTuple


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
    lasting: bool  # the model is refused: another try would end the same way
