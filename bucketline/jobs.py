"""The arguments of each kind of job. The client and the worker validate with these same types."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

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
    WrapValidator,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticSerializationError, to_json, to_jsonable_python
from typing_extensions import Self

from bucketline.errors import InvalidJob, JobTooLarge, hint, quoted
from bucketline.values import plain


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


def _not_blank(text: object) -> object:
    if isinstance(text := text if type(text) is str else plain(text), str) and not text.strip():
        raise ValueError("must not be blank")
    return text


def _exact_whole(value: object) -> object:
    """pydantic would read a NumPy integer through a float, and round a large one."""
    if type(value) is not int and isinstance(value := plain(value), bool):
        raise ValueError("must be a whole number, not true or false")
    return value


def _episode(value: object) -> object:
    return str(value) if type(value := plain(value)) is int else value


def _distinct(labels: list[str]) -> list[str]:
    if len(set(labels)) < len(labels):
        raise ValueError(f"the label {quoted(Counter(labels).most_common(1)[0][0])} is repeated")
    return labels


def _mended(text: Any) -> Any:
    """Half of a surrogate pair, as is left where JavaScript cuts a string, reads as U+FFFD."""
    if not isinstance(text := text if type(text) is str else plain(text), str) or text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return text


def _storable(document: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(text := _mended(document.get("text")), str):
        raise ValueError("an object needs a string under 'text'")
    document = document | {"text": text}
    try:
        to_json(document)
    except PydanticSerializationError:
        try:
            document = to_jsonable_python(document, fallback=plain)
            to_json(document)
        except (ValueError, TypeError, PydanticSerializationError):
            raise ValueError(
                "holds half of a surrogate pair, or a value that is not JSON"
            ) from None
    return document


def _is_ready(texts: Any) -> bool:
    """Whether this is a list of plain, whole strings, which then needs no call for each."""
    if type(texts) is not list or set(map(type, texts)) != {str}:
        return False
    return all(map(str.isascii, texts)) or _mended(whole := "".join(texts)) is whole


def _documents(value: Any, validate: Callable[[Any], Any]) -> Any:
    return value.copy() if _is_ready(value) else validate(value)


def _labels(value: Any, validate: Callable[[Any], Any]) -> Any:
    is_ready = _is_ready(value) and all(map(str.strip, value))
    return _distinct(value.copy()) if is_ready else validate(value)


def _shape(value: object) -> str | None:
    if isinstance(value, str):
        return "<string>"
    if isinstance(value, (list, tuple)):
        return "<list>"
    return "<object>" if isinstance(value, dict) else None


def _by_shape(expected: str) -> Discriminator:
    return Discriminator(_shape, custom_error_type="shape", custom_error_message=expected)


_PLAIN = BeforeValidator(plain)
# A length bound makes pydantic decode the string, which refuses half of a surrogate pair.
_String = Annotated[str, Field(strict=True, min_length=0)]
Text = Annotated[_String, _PLAIN]
Prose = Annotated[_String, BeforeValidator(_mended)]  # what only a model reads
Name = Annotated[_String, BeforeValidator(_not_blank)]
Whole = Annotated[int, BeforeValidator(_exact_whole)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_exact_whole)]
Flag = Annotated[bool, Field(strict=True), _PLAIN]
Overflow = Literal["chunk", "truncate", "error"]
Split = Literal["train", "unseen", "canonical"]
LabelList = Annotated[list[Name], Field(min_length=1, fail_fast=True), AfterValidator(_distinct)]
LabelMap = Annotated[dict[Name, Prose], Field(min_length=1)]
Labels = Annotated[
    Annotated[LabelList, Tag("<list>")] | Annotated[LabelMap, Tag("<object>")],
    _by_shape("must be a list of labels, or a map of label to description"),
    _PLAIN,
    WrapValidator(_labels),
]
Document = Annotated[
    Annotated[Prose, Tag("<string>")]
    | Annotated[dict[str, Any], AfterValidator(_storable), Tag("<object>")],
    _by_shape("must be a string, or an object with 'text'"),
    _PLAIN,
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
            job: Self = cls.__pydantic_validator__.validate_python(kwargs)
        except ValidationError as error:
            faults = error.errors(include_url=False, include_input=False, include_context=False)
            faults.sort(key=lambda fault: fault["type"] != "extra_forbidden")
            raise InvalidJob("; ".join(map(cls._explain, faults[:3]))) from None
        return job

    @classmethod
    def _explain(cls, fault: ErrorDetails) -> str:
        parts = [part for part in fault["loc"] if part not in ("<string>", "<object>", "<list>")]
        field = "".join(
            f".{part}" if str(part).isidentifier() and len(str(part)) < 60 else f"[{quoted(part)}]"
            for part in parts
        ).lstrip(".")
        if fault["type"] == "extra_forbidden":
            holder = cls if len(parts) == 1 else Head if parts[0] == "tasks" else SamplePrompt
            return f"{field}: unknown argument{hint(parts[-1], holder.model_fields)}"
        if fault["type"] == "string_unicode":
            return f"{field or 'a name'}: holds half of a surrogate pair, which is not text"
        return f"{field or 'arguments'}: {fault['msg'].removeprefix('Value error, ')}"

    def check(self, limits: Limits) -> None:
        """Raise `JobTooLarge` if the job is past a limit."""


class Head(Arguments):
    """One question about the text."""

    labels: Labels
    multi_label: Flag = False
    cls_threshold: Annotated[float, Field(strict=True, ge=0, le=1), _PLAIN] = 0.5
    top_k: Count | None = None
    class_act: Annotated[Literal["auto", "softmax", "sigmoid"], _PLAIN] = "auto"
    prompt: Prose | None = None
    examples: Annotated[list[tuple[Prose, Text]], Field(fail_fast=True)] | None = None
    label_descriptions: dict[Text, Prose] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_bare_labels(cls, value: object) -> object:
        if isinstance(value, list):  # asked first, since abstract classes are slow to say no
            return {"labels": value}
        whole = (isinstance(value, Mapping) and "labels" in value) or isinstance(value, cls)
        return value if whole else {"labels": value}

    def descriptions(self) -> dict[str, str]:
        """As in gliner2, a map of labels wins over `label_descriptions`."""
        return self.labels if isinstance(self.labels, dict) else self.label_descriptions or {}

    def characters(self) -> int:
        texts = [*self.labels, *self.descriptions().values(), self.prompt or ""]
        for example in self.examples or ():
            texts += example
        return sum(map(len, texts))


AnyHead = Annotated[
    Head, BeforeValidator(lambda head: head, json_schema_input_type=Head | LabelList | LabelMap)
]


class Classify(Job):
    """One text's labels: by the heads in `tasks`, or without them by a fixed-label model."""

    task_name = "tasks.classify"

    text: Prose
    tasks: Annotated[dict[Name, AnyHead], Field(min_length=1)] | None = None
    model: Text | None = None
    overflow: Annotated[Overflow, _PLAIN] = "chunk"

    def check(self, limits: Limits) -> None:
        tasks, labels, schema = self.tasks or {}, 0, 0
        for name, head in tasks.items():
            labels, schema = labels + len(head.labels), schema + len(name) + head.characters()
        limits.require("max_text_chars", len(self.text), "characters in text")
        limits.require("max_heads", len(tasks), "heads in tasks")
        limits.require("max_labels", labels, "labels in tasks")
        limits.require("max_text_chars", schema, "characters in tasks")


class Rerank(Job):
    """Documents to put in order of relevance to a query."""

    task_name = "tasks.rerank"

    query: Prose
    documents: Annotated[list[Document], Field(fail_fast=True), _PLAIN, WrapValidator(_documents)]
    top_n: Count | None = None
    return_documents: Flag = False
    raw_scores: Flag = False
    model: Text | None = None
    overflow: Annotated[Overflow, _PLAIN] = "chunk"

    def texts(self) -> list[str]:
        return [item if isinstance(item, str) else item["text"] for item in self.documents]

    def check(self, limits: Limits) -> None:
        limits.require("max_text_chars", len(self.query), "characters in query")
        limits.require("max_documents", len(self.documents), "documents")
        lengths = list(map(len, self.texts()))
        if lengths and (longest := max(lengths)) > limits.max_text_chars:
            field = f"documents[{lengths.index(longest)}]"
            limits.require("max_text_chars", longest, f"characters in {field}")


class SamplePrompt(Job):
    """One draw: the paraphrase of an instruction for one frame of an episode."""

    task_name = "tasks.sample_prompt"

    task: Text
    canonical: Text
    episode_uid: Annotated[_String, BeforeValidator(_episode, json_schema_input_type=str | int)]
    frame_index: Whole
    epoch: Whole = 0
    draw_index: Whole = 0
    split: Annotated[Split, _PLAIN] = "train"
    seed: Whole | None = None
    bank: Text | None = None
    bank_digest: Annotated[_String, Field(pattern="^[0-9a-fA-F]{1,64}$"), _PLAIN] | None = None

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
