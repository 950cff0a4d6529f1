"""A build: a folder with a checkpoint's Core ML package, and all else a node needs to serve it."""

import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from bucketline.errors import ModelUnavailable
from config.names import ModelFamily
from models.checkpoint import MANIFEST, Checkpoint
from models.graphs import load_graph
from models.probes import Probes
from models.rows import Bucket
from models.runtimes.coreml.mil_ops import save_package
from models.sources import read_json

FORMAT = 1
PACKAGE = "model.mlpackage"
PROBES = "probes.json"
# Length and lanes, most needed first: the longest fits any row, one lane suits a lone job.
# Rows share lanes, so these few shapes stay full.
_SHAPES = ((512, 1), (128, 1), (256, 4), (512, 2), (128, 8), (64, 1), (256, 1))
# A label takes two slots or more. A query with its document seldom takes fewer than sixteen.
_SLOTS_PER_MARKER = {"classifier": 2, "reranker": 16}


@dataclass(frozen=True)
class Manifest:
    family: ModelFamily
    source: str
    digest: str  # of the checkpoint
    precision: str
    inputs: list[str]
    buckets: list[Bucket]

    @classmethod
    def load(cls, folder: Path) -> Self:
        content = read_json(folder / MANIFEST)
        if (found := content.pop("format", None)) != FORMAT:
            raise ModelUnavailable(f"{MANIFEST} has format {found}; this release reads {FORMAT}")
        content["buckets"] = [Bucket(*shape) for shape in content["buckets"]]
        return cls(**content)

    def save(self, folder: Path) -> None:
        shapes = [(bucket.length, bucket.lanes, bucket.markers) for bucket in self.buckets]
        content = {"format": FORMAT} | asdict(self) | {"buckets": shapes}
        (folder / MANIFEST).write_text(json.dumps(content))


def write_build(checkpoint: Checkpoint, precision: str, folder: Path) -> None:
    shapes = dict.fromkeys((min(length, checkpoint.length), lanes) for length, lanes in _SHAPES)
    slots = _SLOTS_PER_MARKER[checkpoint.family]
    buckets = [Bucket(length, lanes, -(-length // slots)) for length, lanes in shapes]
    graph = load_graph(checkpoint)
    folder.mkdir()
    shutil.copyfile(checkpoint.folder / "tokenizer.json", folder / "tokenizer.json")
    (folder / PROBES).write_text(json.dumps(Probes.compute(checkpoint, graph).as_json()))
    save_package(graph, buckets, precision, folder / PACKAGE)
    source = str(checkpoint.folder) if Path(checkpoint.source).is_dir() else checkpoint.source
    digest = checkpoint.digest
    Manifest(checkpoint.family, source, digest, precision, list(graph.inputs), buckets).save(folder)
