"""From a saved graph to streams that run batches."""

import mmap
import threading
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from models.cache import file_state
from models.graphs.inputs import Layout
from models.graphs.ops import Array
from models.rows import Batch, Bucket, smallest_batch
from models.runtimes.base import Stream
from models.runtimes.openvino.int8 import GROUP
from models.runtimes.openvino.ops import openvino

GRAPH, _WEIGHTS = "model.xml", "model.bin"
_MOST_BYTES_TWICE = 1.5e9  # a model with more weights is compiled only once


@cache
def core() -> Any:
    return openvino.Core()


class Saved(NamedTuple):
    folder: Path
    hint: str  # the precision of its arithmetic
    longest: int  # row

    def streams(self, count: int, threads: int) -> list[Stream]:
        """They share the threads, and one copy of the weights."""
        options = {
            "INFERENCE_PRECISION_HINT": self.hint,
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": GROUP,  # for int8 weights only
            "NUM_STREAMS": count,
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,  # other models and the worker share these cores
        }
        mapped = _mapped(self.folder / _WEIGHTS, file_state(self.folder / _WEIGHTS))
        weights = openvino.Tensor(np.frombuffer(mapped, np.uint8), shared_memory=True)
        model = core().read_model((self.folder / GRAPH).read_bytes(), weights)
        compiled = core().compile_model(model, "CPU", options)
        streams = [stream_of(compiled, self.longest) for _ in range(count)]
        # The first call copies most weights into the kernels' layout. Without this, the file's
        # pages would stay in the process too.
        streams[0](smallest_batch(Bucket(32, 1, 32)))
        mapped.madvise(mmap.MADV_DONTNEED)
        return streams


def with_every_core(streams: list[Stream], saved: Saved, threads: int) -> list[Stream]:
    """Streams that run a batch which is alone on all the threads, once that is compiled.

    A stream's threads are fixed, so it takes a second copy of the model. Under load, that one
    would be 3% to 9% slower than batches side by side.
    """
    whole: list[Stream] = []

    def compile_whole() -> None:
        with suppress(OSError, RuntimeError):  # the streams serve without it
            if (saved.folder / _WEIGHTS).stat().st_size < _MOST_BYTES_TWICE:
                whole.extend(saved.streams(1, threads))

    def run(stream: Stream, batch: Batch) -> Any:
        return (whole[0] if batch.alone and whole else stream)(batch)

    threading.Thread(target=compile_whole, daemon=True).start()
    return [partial(run, stream) for stream in streams]


@cache
def _mapped(path: Path, state: object) -> mmap.mmap:
    """Kept for good, because a compiled model reads its weights without holding on to them."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def stream_of(compiled: Any, longest: int) -> Stream:
    request, names = compiled.create_infer_request(), [port.any_name for port in compiled.inputs]

    def run(batch: Batch) -> Array:
        layout = Layout(batch, longest, all_markers=False)
        for number, name in enumerate(names):
            request.set_input_tensor(
                number, openvino.Tensor(layout.inputs[name], shared_memory=True)
            )
        return layout.read(request.infer(share_outputs=True)[0])

    return run
