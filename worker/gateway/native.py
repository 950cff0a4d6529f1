"""Our own jobs over HTTP: the body is a job's arguments, and the response is its result."""

from typing import TypedDict

from bucketline.errors import BucketlineError
from bucketline.jobs import Classify, SamplePrompts
from bucketline.results import RESULTS
from worker.gateway.api import Api, Endpoint


class Error(TypedDict):
    type: str
    message: str


def _error(status: int, error: BucketlineError) -> Error:
    return {"type": type(error).__name__, "message": str(error)}


API = Api(
    "Bucketline",
    [
        Endpoint("/classify", "Label a text", Classify, RESULTS[Classify.task_name]),
        Endpoint(
            "/sample_prompts", "Draw prompts", SamplePrompts, RESULTS[SamplePrompts.task_name]
        ),
    ],
    Error,
    _error,
)
