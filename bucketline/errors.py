"""The ways a job can end without an answer. A class's name is the `exc_type` stored in Redis."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import ClassVar


class BucketlineError(Exception):
    """The base of every error that Bucketline raises on purpose."""

    dead_letter: ClassVar[bool] = False


class InvalidJob(BucketlineError):
    """The arguments are wrong, or the message cannot be read. Sending it again will not help."""


class JobTooLarge(BucketlineError):
    """The job is past one of the node's limits, or its schema leaves no room for text."""


class ModelUnavailable(BucketlineError):
    """No node could load the model or bank. A later job makes them try again."""

    dead_letter = True


class InferenceFailed(BucketlineError):
    """The job, run alone, gave NaN, crashed or hung three times."""

    dead_letter = True


class JobRevoked(BucketlineError):
    """The job was cancelled or revoked, or expired before it started."""


class ResultTimeout(BucketlineError, TimeoutError):
    """No result came in time. The job is still queued or running."""


def quoted(text: object, limit: int = 60) -> str:
    """Users' text for an error message: short, on one line, with no terminal escapes."""
    shown = repr(text[: limit + 1] if isinstance(text, str) else text)
    return shown if len(shown) <= limit + 2 else shown[:limit] + "…"


def hint(name: object, known: Iterable[str]) -> str:
    """The nearest other name, as the end of an error message."""
    near = get_close_matches(str(name)[:60], [each for each in known if each != name], 1)
    return f" (did you mean {near[0]}?)" if near else ""
