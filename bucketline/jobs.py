"""The arguments of each kind of job. The client and the worker validate with these same types."""

from collections import Counter
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from numbers import Integral
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    PositiveInt,
    Tag,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticSerializationError, to_json

from bucketline.errors import InvalidJob, JobTooLarge, quoted


class Limits(BaseModel):
    """How large a job may be. Each is a node's setting."""

    max_message_bytes: PositiveInt = 16 * 2**20
    max_text_chars: PositiveInt = 1_000_000
    max_documents: PositiveInt = 1_000
    max_heads: PositiveInt = 16
    max_labels: PositiveInt = 1_000
    max_rows: PositiveInt = 10_000
    max_draws: PositiveInt = 10_000

    def require(self, setting: str, amount: int, what: str) -> None:
        limit = getattr(self, setting)
        if amount > limit:
            raise JobTooLarge(
                f"{what}: {amount}, but the limit is {limit} (BUCKETLINE_{setting.upper()})"
            )


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be blank")
    return text


def _exact_whole(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a whole number, not true or false")
    # pydantic would read a NumPy integer through a float, and round a large one.
    return int(value) if isinstance(value, Integral) else value


def _episode(value: object) -> object:
    return str(value) if type(value) is int else value


def _distinct(labels: list[str]) -> list[str]:
    if len(set(labels)) < len(labels):
        raise ValueError(f"the label {quoted(Counter(labels).most_common(1)[0][0])} is repeated")
    return labels


def _mended(text: Any) -> Any:
    """Half of a surrogate pair, as is left where JavaScript cuts a string, reads as U+FFFD."""
    if not isinstance(text, str) or text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return text


def _storable(document: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(document.get("text"), str):
        raise ValueError("an object needs a string under 'text'")
    document = document | {"text": _mended(document["text"])}
    try:
        to_json(document)
    except PydanticSerializationError:
        raise ValueError("holds half of a surrogate pair, or a value that is not JSON") from None
    return document


def _shape(value: object) -> str | None:
    for kind, tag in ((str, "<string>"), (dict, "<object>"), ((list, tuple), "<list>")):
        if isinstance(value, kind):
            return tag
    return None


def _by_shape(expected: str) -> Discriminator:
    return Discriminator(_shape, custom_error_type="shape", custom_error_message=expected)


# A length bound makes pydantic decode the string, which refuses half of a surrogate pair.
Text = Annotated[str, Field(strict=True, min_length=0)]
Prose = Annotated[Text, BeforeValidator(_mended)]  # what only a model reads
Name = Annotated[Text, AfterValidator(_not_blank)]
Whole = Annotated[int, BeforeValidator(_exact_whole)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_exact_whole)]
Flag = Annotated[bool, Field(strict=True)]
Overflow = Literal["chunk", "truncate", "error"]
Split = Literal["train", "unseen", "canonical"]
LabelList = Annotated[list[Name], Field(min_length=1, fail_fast=True), AfterValidator(_distinct)]
LabelMap = Annotated[dict[Name, Prose], Field(min_length=1)]
Labels = Annotated[
    Annotated[LabelList, Tag("<list>")] | Annotated[LabelMap, Tag("<object>")],
    _by_shape("must be a list of labels, or a map of label to description"),
]
Document = Annotated[
    Annotated[Prose, Tag("<string>")]
    | Annotated[dict[str, Any], AfterValidator(_storable), Tag("<object>")],
    _by_shape("must be a string, or an object with 'text'"),
]


class Arguments(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, defer_build=True, ser_json_inf_nan="constants"
    )


class Job(Arguments):
    """A job's arguments. Fields stand in their positional order."""

    task_name: ClassVar[str]

    @classmethod
    def parse(cls, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Self:
        """Validate a call's arguments, or raise `InvalidJob` naming the field."""
        if args:
            names = list(cls.model_fields)
            if len(args) > len(names):
                raise InvalidJob(f"{cls.task_name} takes {len(names)} arguments, not {len(args)}")
            positional = dict(zip(names, args, strict=False))
            if twice := positional.keys() & kwargs.keys():
                raise InvalidJob(f"{min(twice)}: given both by position and by keyword")
            kwargs = {**positional, **kwargs}
        try:
            return cls.model_validate(kwargs)
        except ValidationError as error:
            faults = error.errors(include_url=False, include_input=False, include_context=False)
            faults.sort(key=lambda fault: fault["type"] != "extra_forbidden")
            raise InvalidJob("; ".join(map(cls._explain, faults[:3]))) from None

    @classmethod
    def _explain(cls, fault: ErrorDetails) -> str:
        parts = [part for part in fault["loc"] if part not in ("<string>", "<object>", "<list>")]
        field = "".join(
            f".{part}" if str(part).isidentifier() and len(str(part)) < 60 else f"[{quoted(part)}]"
            for part in parts
        ).lstrip(".")
        if fault["type"] == "extra_forbidden":
            known = [*cls.model_fields, *Head.model_fields, *SamplePrompt.model_fields]
            near = get_close_matches(str(parts[-1])[:60], known, 1)
            return f"{field}: unknown argument" + (f" (did you mean {near[0]}?)" if near else "")
        if fault["type"] == "string_unicode":
            return f"{field or 'a name'}: holds half of a surrogate pair, which is not text"
        return f"{field or 'arguments'}: {fault['msg'].removeprefix('Value error, ')}"

    def check(self, limits: Limits) -> None:
        """Raise `JobTooLarge` if the job is past a limit."""


class Head(Arguments):
    """One question about the text."""

    labels: Labels
    multi_label: Flag = False
    cls_threshold: Annotated[float, Field(strict=True, ge=0, le=1)] = 0.5
    top_k: Count | None = None
    class_act: Literal["auto", "softmax", "sigmoid"] = "auto"
    prompt: Prose | None = None
    examples: Annotated[list[tuple[Prose, Text]], Field(fail_fast=True)] | None = None
    label_descriptions: dict[Text, Prose] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_bare_labels(cls, value: object) -> object:
        whole = isinstance(value, cls) or (isinstance(value, dict) and "labels" in value)
        return value if whole else {"labels": value}

    def descriptions(self) -> dict[str, str]:
        """As in gliner2, a map of labels wins over `label_descriptions`."""
        return self.labels if isinstance(self.labels, dict) else self.label_descriptions or {}

    def characters(self) -> int:
        described = self.descriptions().values()
        examples = (text for example in self.examples or () for text in example)
        return sum(map(len, (*self.labels, *described, *examples, self.prompt or "")))


AnyHead = Annotated[
    Head, BeforeValidator(lambda head: head, json_schema_input_type=Head | LabelList | LabelMap)
]


class Classify(Job):
    """One text's labels: by the heads in `tasks`, or without them by a fixed-label model."""

    task_name = "tasks.classify"

    text: Prose
    tasks: Annotated[dict[Name, AnyHead], Field(min_length=1)] | None = None
    model: Text | None = None
    overflow: Overflow = "chunk"

    def check(self, limits: Limits) -> None:
        tasks = self.tasks or {}
        heads = tasks.values()
        limits.require("max_text_chars", len(self.text), "characters in text")
        limits.require("max_heads", len(heads), "heads in tasks")
        limits.require("max_labels", sum(len(head.labels) for head in heads), "labels in tasks")
        schema = sum(map(len, tasks)) + sum(head.characters() for head in heads)
        limits.require("max_text_chars", schema, "characters in tasks")


class Rerank(Job):
    """Documents to put in order of relevance to a query."""

    task_name = "tasks.rerank"

    query: Prose
    documents: Annotated[list[Document], Field(fail_fast=True)]
    top_n: Count | None = None
    return_documents: Flag = False
    raw_scores: Flag = False
    model: Text | None = None
    overflow: Overflow = "chunk"

    def texts(self) -> list[str]:
        return [item if isinstance(item, str) else item["text"] for item in self.documents]

    def check(self, limits: Limits) -> None:
        limits.require("max_text_chars", len(self.query), "characters in query")
        limits.require("max_documents", len(self.documents), "documents")
        lengths = list(map(len, self.texts()))
        if longest := max(lengths, default=0):
            field = f"documents[{lengths.index(longest)}]"
            limits.require("max_text_chars", longest, f"characters in {field}")


class SamplePrompt(Job):
    """One draw: the paraphrase of an instruction for one frame of an episode."""

    task_name = "tasks.sample_prompt"

    task: Text
    canonical: Text
    episode_uid: Annotated[Text, BeforeValidator(_episode, json_schema_input_type=str | int)]
    frame_index: Whole
    epoch: Whole = 0
    draw_index: Whole = 0
    split: Split = "train"
    seed: Whole | None = None
    bank: Text | None = None
    bank_digest: Annotated[Text, Field(pattern="^[0-9a-fA-F]{1,64}$")] | None = None

    def check(self, limits: Limits) -> None:
        limits.require("max_text_chars", len(self.episode_uid), "characters in episode_uid")


class SamplePrompts(Job):
    """Many draws in one job."""

    task_name = "tasks.sample_prompts"

    draws: Annotated[list[SamplePrompt], Field(fail_fast=True)]

    def check(self, limits: Limits) -> None:
        limits.require("max_draws", len(self.draws), "draws")
        for draw in self.draws:
            draw.check(limits)


JOBS: dict[str, type[Job]] = {
    job.task_name: job for job in (Classify, Rerank, SamplePrompt, SamplePrompts)
}


def parse_line(line: object) -> Job:
    """A job from `{"task": ..., "kwargs": ...}`, the form of a line in a job file."""
    if not isinstance(line, Mapping) or not isinstance(line.get("task"), str):
        raise InvalidJob('a job is an object with "task" and "kwargs"')
    if line["task"] not in JOBS:
        raise InvalidJob(f"task: {quoted(line['task'])} is not one of {', '.join(JOBS)}")
    if not isinstance(line.get("kwargs"), Mapping):
        raise InvalidJob("kwargs: must be an object")
    return JOBS[line["task"]].parse((), line["kwargs"])
