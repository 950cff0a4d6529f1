"""The reference libraries, and our own path from a job to its answer without a worker."""

from functools import cache, partial

import pytest

from bucketline.jobs import Limits, parse_line
from config.settings import Model
from models.probes import run_rows
from models.runtimes.base import Patience, Request
from models.runtimes.judge import try_functions
from models.runtimes.ladder import climb
from models.runtimes.record import Record
from models.runtimes.serving import Serving
from tasks import KINDS


@cache
def gliner2(folder):
    from gliner2 import AutoExtractor

    return AutoExtractor.from_pretrained(str(folder)).eval()


@cache
def cross_encoder(name):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(name), device="cpu", model_kwargs={"dtype": "float32"})


@cache
def pipeline(name):
    from transformers import pipeline

    return pipeline("text-classification", str(name), device="cpu", dtype="float32")


def reference_scores(name, text):
    found = pipeline(name)(text, top_k=None, truncation=True)
    return {each["label"]: each["score"] for each in found}


def collated(folder, text, tasks):
    """gliner2's token ids and label markers."""
    from gliner2.training.trainer import ExtractorCollator

    model = gliner2(folder)
    collator = ExtractorCollator(
        model.processor, is_training=False, architecture=model.architecture
    )
    batch = collator([(text, model._classification_schema(tasks).build())])
    markers = [int(at) for head in batch.schema_special_indices[0] for at in head[1:]]
    return batch.input_ids[0].tolist(), markers


def assert_classified_alike(result, folder, job, tolerance):
    kwargs = job["kwargs"]
    expected = gliner2(folder).classify_text(
        kwargs["text"], kwargs["tasks"], include_confidence=True
    )
    assert list(result["results"]) == list(expected)
    for head, wanted in expected.items():
        got = result["results"][head]
        assert type(got) is type(wanted)
        got, wanted = (each if isinstance(each, list) else [each] for each in (got, wanted))
        assert [choice["label"] for choice in got] == [choice["label"] for choice in wanted]
        confidences = [choice["confidence"] for choice in wanted]
        assert [choice["confidence"] for choice in got] == pytest.approx(confidences, abs=tolerance)


def scores_by_index(result):
    return [
        row["relevance_score"] for row in sorted(result["results"], key=lambda row: row["index"])
    ]


def reference_logits(name, job):
    kwargs = job["kwargs"]
    pairs = [(kwargs["query"], text) for text in kwargs["documents"]]
    return cross_encoder(name).predict(pairs, activation_fn=lambda logit: logit, batch_size=1)


def usual_cost(bucket):
    """About what a CPU measures, for tests that must not depend on a timing."""
    return (bucket.slots + 64) * (1 + bucket.length / 1024)


def inline_judge(build, device, functions):
    """In this process, which is quicker and sees a test's patches, but must not crash or hang."""
    news = []
    for function in functions:
        try_functions(build, device, [function], news.append)
        yield news[-1]


def request_for(source, family, cache_dir, runtime="openvino", precision="fp32", **rest):
    return Request(str(source), family, runtime, precision, cache_dir, Patience(60, 600), **rest)


class Local:
    """A model in this process."""

    def __init__(self, source, family, cache_dir, *settings, **rest):
        request = request_for(source, family, cache_dir, *settings, **rest)
        self.choice = climb(request, partial(Record, judge=inline_judge))
        self._serving = Serving(self.choice.record)
        self._follow()
        [kind] = (kind for kind in KINDS.values() if getattr(kind, "family", None) == family)
        self.encoder = kind.encoder(
            self.loaded.tokenizer_folder, self.loaded.length, Model(source=str(source))
        )
        self.batches = []

    def _follow(self):
        self.loaded = self.choice.loaded()
        self._serving.keep([function.name for function in self.loaded.functions])

    def tuned(self, *names):
        list(self.choice.tune(names or [function.name for function in self.loaded.functions]))
        self._follow()
        return self

    @property
    def devices(self):
        return {function.name: function.device for function in self.loaded.functions}

    def run(self, batch):
        self.batches.append(batch)
        if wanted := self._serving.wanted(batch.bucket):
            self._serving.load(*wanted)
        return self._serving.run(0, batch)

    def answer(self, *jobs, buckets=None):
        """The jobs' rows share batches."""
        plans = [KINDS[job["task"]].plan(parse_line(job), self.encoder, Limits()) for job in jobs]
        rows = [row for plan in plans for row in plan.rows]
        logits = iter(run_rows(self.run, rows, buckets or self.loaded.buckets))
        return [plan.decode([next(logits).tolist() for _ in plan.rows]) for plan in plans]
