"""What the worker needs to know about a kind of job."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bucketline.jobs import Job, Limits
from bucketline.sampler import PromptSampler
from config.names import ModelFamily, or_default
from config.settings import Model, Settings
from models.rows import Row

type FindBank = Callable[[str | None], PromptSampler]  # takes the name that a job gives


@dataclass(slots=True)
class Plan:
    rows: list[Row]
    truncated: bool
    decode: Callable[[Sequence[Sequence[float]]], dict[str, Any]]  # takes each row's logits


def named_model(job: Any, settings: Settings) -> str:
    return or_default(job.model)


@dataclass(frozen=True)
class ModelKind:
    """A job that a model answers. Its arguments have a `model` field."""

    job: type[Job]
    family: ModelFamily
    encoder: Callable[[Path, int, Model], Any]  # takes the tokenizer's folder and the longest row
    plan: Callable[[Any, Any, Limits], Plan]  # takes the arguments and the encoder
    model_name: Callable[[Any, Settings], str] = named_model  # of the model that answers a job
    # Takes several jobs' arguments and the encoder, to do at once what each plan would do alone.
    read_ahead: Callable[[Sequence[Any], Any], None] = lambda jobs, encoder: None


@dataclass(frozen=True)
class BankKind:
    """A job answered from prompt banks, with no model."""

    job: type[Job]
    # The names that the arguments pick, each with the digest that they ask of it.
    banks: Callable[[Any], set[tuple[str | None, str | None]]]
    answer: Callable[[Any, FindBank], Any]


def sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(min(-logit, 700)))
