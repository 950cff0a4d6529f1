"""Bucketline's client, sampler, job and result types, and errors. Needs none of the worker."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bucketline.errors import (
    BucketlineError,
    InferenceFailed,
    InvalidJob,
    JobRevoked,
    JobTooLarge,
    ModelUnavailable,
    ResultTimeout,
)

if TYPE_CHECKING:
    from bucketline.client import AsyncClient, AsyncHandle, Client, Handle
    from bucketline.exchange import Finished
    from bucketline.jobs import Classify, Limits, Rerank, SamplePrompt, SamplePrompts
    from bucketline.results import Classification, Prompt, Ranking
    from bucketline.sampler import PromptSampler

__all__ = [
    "AsyncClient",
    "AsyncHandle",
    "BucketlineError",
    "Classification",
    "Classify",
    "Client",
    "Finished",
    "Handle",
    "InferenceFailed",
    "InvalidJob",
    "JobRevoked",
    "JobTooLarge",
    "Limits",
    "ModelUnavailable",
    "Prompt",
    "PromptSampler",
    "Ranking",
    "Rerank",
    "ResultTimeout",
    "SamplePrompt",
    "SamplePrompts",
]


def __getattr__(name: str) -> Any:
    """On demand: a model process needs the errors, and neither pydantic nor Redis."""
    if name in __all__:
        for module in ("jobs", "results", "sampler", "exchange", "client"):
            if found := getattr(import_module(f"bucketline.{module}"), name, None):
                return found
    raise AttributeError(f"module 'bucketline' has no attribute {name!r}")
