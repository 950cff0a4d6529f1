"""What each kind of job returns. Unknown fields are kept, so a newer node may add some."""

from functools import cache
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter

from bucketline.jobs import Classify, Rerank, SamplePrompt, SamplePrompts


class Result(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True, protected_namespaces=())


class Meta(Result):
    """How an answer was computed."""

    model: str
    runtime: str
    precision: str
    bucket: int
    tokens: int
    rows: int
    truncated: bool
    queue_ms: float | None = None
    wait_ms: float
    encode_ms: float
    model_ms: float


class Choice(Result):
    label: str
    confidence: float


class Classification(Result):
    """`results` has one choice for a head, or a list of them for a multi-label head."""

    results: dict[str, Choice | list[Choice]]
    scores: dict[str, dict[str, float]]
    meta: Meta


class Ranked(Result):
    index: int
    relevance_score: float
    document: dict[str, Any] | None = None


class Ranking(Result):
    """`results` stands best first."""

    results: list[Ranked]
    meta: Meta


class Prompt(Result):
    """`prompt` and `task` are both the chosen text."""

    prompt: str
    task: str
    prompt_id: str
    prompt_variant: str
    language_seed: int
    language_epoch: int


RESULTS: dict[str, Any] = {
    Classify.task_name: Classification,
    Rerank.task_name: Ranking,
    SamplePrompt.task_name: Prompt,
    SamplePrompts.task_name: list[Prompt],
}


@cache
def result_type(task_name: str) -> TypeAdapter[Any]:
    return TypeAdapter(RESULTS[task_name])
