"""One typed method for each kind of job, shared by both clients and their `submit`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar
from uuid import UUID

from typing_extensions import Unpack

from bucketline.jobs import Classify, Job, Overflow, Rerank, SamplePrompt, SamplePrompts, Split
from bucketline.options import Options

ForClassify = TypeVar("ForClassify")
ForRerank = TypeVar("ForRerank")
ForPrompt = TypeVar("ForPrompt")
ForPrompts = TypeVar("ForPrompts")


class Methods(Generic[ForClassify, ForRerank, ForPrompt, ForPrompts]):
    def __init__(self, dispatch: Callable[..., Any]) -> None:
        self._dispatch = dispatch

    def classify(
        self,
        text: str,
        tasks: Mapping[str, Any] | None = None,
        model: str | None = None,
        overflow: Overflow = "chunk",
        **options: Unpack[Options],
    ) -> ForClassify:
        """Label a text. `tasks` maps each head to its labels, or to an object with `labels`.

        A fixed-label model takes no `tasks`, and answers with one head, `label`.
        """
        result: ForClassify = self._call(Classify, (text, tasks, model, overflow), options)
        return result

    def rerank(
        self,
        query: str,
        documents: Sequence[str | dict[str, Any]],
        top_n: int | None = None,
        return_documents: bool = False,
        raw_scores: bool = False,
        model: str | None = None,
        overflow: Overflow = "chunk",
        **options: Unpack[Options],
    ) -> ForRerank:
        """Put documents in order of relevance to a query."""
        arguments = (query, documents, top_n, return_documents, raw_scores, model, overflow)
        result: ForRerank = self._call(Rerank, arguments, options)
        return result

    def sample_prompt(
        self,
        task: str,
        canonical: str,
        episode_uid: str | int | UUID,
        frame_index: int,
        epoch: int = 0,
        draw_index: int = 0,
        split: Split = "train",
        seed: int | None = None,
        bank: str | None = None,
        bank_digest: str | None = None,
        **options: Unpack[Options],
    ) -> ForPrompt:
        """Draw the paraphrase of an instruction for one frame."""
        arguments = (
            task,
            canonical,
            episode_uid,
            frame_index,
            epoch,
            draw_index,
            split,
            seed,
            bank,
            bank_digest,
        )
        result: ForPrompt = self._call(SamplePrompt, arguments, options)
        return result

    def sample_prompts(
        self, draws: Sequence[SamplePrompt | Mapping[str, Any]], **options: Unpack[Options]
    ) -> ForPrompts:
        """Many draws in one job, which is far cheaper than a job for each."""
        result: ForPrompts = self._call(SamplePrompts, (draws,), options)
        return result

    def _call(self, kind: type[Job], arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
        known = {name: value for name, value in options.items() if name in Options.__annotations__}
        misspelt = {name: value for name, value in options.items() if name not in known}
        return self._dispatch(kind.parse(arguments, misspelt), **known)
