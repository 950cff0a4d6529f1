"""A build: a folder with a checkpoint's Core ML package, and all else a node needs to serve it."""

import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from bucketline.errors import ModelUnavailable
from config.names import ModelFamily
from models.cache import content_digest, damaged, seal
from models.checkpoint import Checkpoint
from models.probes import Probes
from models.rows import Bucket
from models.runtimes.coreml.mil_ops import save_package
from models.sources import read_json

FORMAT = 2  # 1 has no checksums, and of the checkpoint's small files only tokenizer.json
MANIFEST = "bucketline.json"
PACKAGE = "model.mlpackage"
PROBES = "probes.json"
# Length and lanes, most needed first: the longest fits any row, one lane suits a lone job.
# Rows share lanes, so these few shapes stay full.
_SHAPES = ((512, 1), (128, 1), (256, 4), (512, 2), (128, 8), (64, 1), (256, 1))
_LONG_LENGTHS = (1024, 2048, 4096)
# GLiNER2's label takes two slots or more. A row for a sequence head seldom takes under sixteen.
_SLOTS_PER_LABEL, _SLOTS_PER_ROW = 2, 16


@dataclass(frozen=True)
class Manifest:
    family: ModelFamily
    source: str
    digest: str  # of the checkpoint
    precision: str
    inputs: list[str]
    buckets: list[Bucket]
    outputs: int = 1  # logits for each marker
    format: int = FORMAT

    @classmethod
    def load(cls, folder: Path) -> Self:
        content = read_json(folder / MANIFEST)
        if (found := content.get("format")) not in (1, FORMAT):
            raise ModelUnavailable(f"{MANIFEST} has format {found}; this release reads 1 and 2")
        content["buckets"] = [Bucket(*shape) for shape in content["buckets"]]
        return cls(**content)

    def save(self, folder: Path) -> None:
        shapes = [(bucket.length, bucket.lanes, bucket.markers) for bucket in self.buckets]
        content = asdict(self) | {"buckets": shapes}
        (folder / MANIFEST).write_text(json.dumps(content))

    @property
    def length(self) -> int:
        return max(self.buckets).length

    def damaged(self, folder: Path) -> list[str]:
        return damaged(folder) if self.format > 1 else []

    def is_from(self, checkpoint: Checkpoint) -> bool:
        if self.format > 1:
            return checkpoint.digest == self.digest
        names = "config.json", "model.safetensors", "tokenizer.json", "encoder_config/config.json"
        files = (checkpoint.folder / name for name in names)
        return content_digest(filter(Path.exists, files)) == self.digest


def write_build(checkpoint: Checkpoint, precision: str, folder: Path) -> None:
    longest = checkpoint.length
    wanted = ((longest, 1), *_SHAPES, *((length, 1) for length in _LONG_LENGTHS))
    shapes = dict.fromkeys((min(length, longest), lanes) for length, lanes in wanted)
    slots = _SLOTS_PER_ROW if checkpoint.labels else _SLOTS_PER_LABEL
    buckets = [Bucket(length, lanes, -(-length // slots)) for length, lanes in shapes]
    graph = checkpoint.graph()
    for name in checkpoint.small_files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(checkpoint.folder / name, folder / name)
    (folder / PROBES).write_text(json.dumps(Probes.compute(checkpoint, graph).as_json()))
    save_package(graph, buckets, precision, folder / PACKAGE)
    source = str(checkpoint.folder) if Path(checkpoint.source).is_dir() else checkpoint.source
    inputs = list(graph.backbone.inputs)
    Manifest(
        checkpoint.family, source, checkpoint.digest, precision, inputs, buckets, checkpoint.outputs
    ).save(folder)
    seal(folder)
