"""The reference libraries, and our own path from a job to its answer without a worker."""

from functools import cache

import pytest

from bucketline.jobs import Limits, parse_line
from config.settings import Model
from models.probes import run_rows
from models.runtimes import load_runtime
from models.runtimes.base import Request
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


class Local:
    """A model in this process."""

    def __init__(self, source, family, cache_dir, runtime="openvino", precision="fp32", **rest):
        self.runtime = load_runtime(
            Request(str(source), family, runtime, precision, cache_dir, **rest)
        )
        self.loaded, self._stream = self.runtime.loaded, self.runtime.stream()
        [kind] = (kind for kind in KINDS.values() if getattr(kind, "family", None) == family)
        self.encoder = kind.encoder(
            self.loaded.tokenizer_folder, self.loaded.length, Model(source=str(source))
        )
        self.batches = []

    def run(self, batch):
        self.batches.append(batch)
        if not self.runtime.is_ready(batch.bucket):
            self.runtime.prepare(batch.bucket)
        return self._stream(batch)

    def answer(self, *jobs, buckets=None):
        """The jobs' rows share batches."""
        plans = [KINDS[job["task"]].plan(parse_line(job), self.encoder, Limits()) for job in jobs]
        rows = [row for plan in plans for row in plan.rows]
        logits = iter(run_rows(self.run, rows, buckets or self.loaded.buckets))
        return [plan.decode([next(logits).tolist() for _ in plan.rows]) for plan in plans]
