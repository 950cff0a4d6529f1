"""Packages with the published Decide signature, made from a small checkpoint."""

import shutil

import numpy as np

from models.checkpoint import Checkpoint
from models.runtimes.coreml.apple import ct
from models.runtimes.coreml.mil_ops import MilOps, mb, mil


def write_packages(source, folder, shapes, scale=1.0):
    checkpoint = Checkpoint.open(str(source))
    graph = checkpoint.graph()
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(checkpoint.folder / "tokenizer.json", folder / "tokenizer.json")
    for length, heads, labels in shapes:
        name = f"gliner2_decide_classification_fp16_L{length}_H{heads}_K{labels}.mlpackage"
        _write(graph, length, (1, heads, labels), scale, folder / name)
    return folder


def _write(graph, length, grid, scale, path):
    int32, fp32 = mil.types.int32, mil.types.fp32
    kinds = [((1, length), int32), ((1, length), int32), (grid, int32), (grid, fp32)]

    @mb.program([mb.TensorSpec(*kind) for kind in kinds], opset_version=ct.target.macOS14)
    def program(input_ids, attention_mask, marker_indices, marker_mask):
        markers = mb.reshape(x=marker_indices, shape=(1, -1))
        inputs = {"input_ids": input_ids, "segment_ids": attention_mask, "markers": markers}
        flat = mb.cast(x=graph.logits(MilOps(np.float16), inputs), dtype="fp32")
        scaled = mb.mul(x=mb.reshape(x=flat, shape=grid), y=np.float32(scale))
        used = mb.greater(x=marker_mask, y=0.5)
        logits = mb.select(cond=used, a=scaled, b=np.full(grid, -1e4, np.float32), name="logits")
        return logits, mb.softmax(x=logits, axis=-1, name="probabilities")

    program.skip_all_passes = True
    ct.convert(
        program,
        minimum_deployment_target=ct.target.macOS14,
        compute_precision=ct.precision.FLOAT32,
        skip_model_load=True,
        package_dir=str(path),
    )
