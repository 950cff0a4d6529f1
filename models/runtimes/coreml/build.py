"""A build: a folder with a checkpoint's Core ML package, and all else a node needs to serve it."""

import json
import shutil
from pathlib import Path

from models import progress
from models.cache import seal
from models.checkpoint import Checkpoint
from models.probes import Probes
from models.rows import Bucket
from models.runtimes.coreml.manifest import PACKAGE, PROBES, Manifest
from models.runtimes.coreml.mil_ops import save_package

# Length and lanes, most needed first: the longest fits any row, one lane suits a lone job.
# Rows share lanes, so these few shapes stay full.
_SHAPES = ((512, 1), (128, 1), (256, 16), (256, 4), (512, 2), (128, 8), (64, 1), (256, 1))
# A narrow model's call costs as much as its arithmetic, unless it holds this many tokens.
_NARROW_ONLY, _WIDE = (256, 16), 768
_LONG_LENGTHS = (1024, 2048, 4096)
# GLiNER2's label takes two slots or more. A row for a sequence head seldom takes under sixteen.
_SLOTS_PER_LABEL, _SLOTS_PER_ROW = 2, 16


def buckets_for(checkpoint: Checkpoint) -> list[Bucket]:
    longest, is_narrow = checkpoint.length, checkpoint.backbone_config["hidden_size"] < _WIDE
    shapes = [shape for shape in _SHAPES if is_narrow or shape != _NARROW_ONLY]
    wanted = ((longest, 1), *shapes, *((length, 1) for length in _LONG_LENGTHS))
    distinct = dict.fromkeys((min(length, longest), lanes) for length, lanes in wanted)
    slots = _SLOTS_PER_ROW if checkpoint.labels else _SLOTS_PER_LABEL
    return [Bucket(length, lanes, -(-length // slots)) for length, lanes in distinct]


def write_build(checkpoint: Checkpoint, precision: str, folder: Path) -> None:
    buckets = buckets_for(checkpoint)
    graph = checkpoint.graph()
    for name in checkpoint.small_files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(checkpoint.folder / name, folder / name)
    (folder / PROBES).write_text(json.dumps(Probes.compute(checkpoint, graph).as_json()))
    progress.tell(f"building a Core ML package in {precision}")
    save_package(graph, buckets, precision, folder / PACKAGE)
    source = str(checkpoint.folder) if Path(checkpoint.source).is_dir() else checkpoint.source
    inputs = list(graph.backbone.inputs)
    Manifest(
        checkpoint.family, source, checkpoint.digest, precision, inputs, buckets, checkpoint.outputs
    ).save(folder)
    seal(folder)
