"""The functions that a model process has loaded."""

from collections.abc import Collection
from typing import Any

from models.rows import Batch, Bucket, smallest_batch
from models.runtimes.base import Function, Stream
from models.runtimes.record import Record


class Serving:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._function_of = {
            bucket: function for function in record.build.functions for bucket in function.buckets
        }
        self._loaded: dict[str, tuple[str, list[Stream]]] = {}  # each function's device and streams
        self._wanted: dict[str, tuple[Function, str]] = {}

    def keep(self, names: Collection[str]) -> None:
        """Unload all others, and note which are not loaded where the latest verdicts want them."""
        self._loaded = {name: each for name, each in self._loaded.items() if name in names}
        self._wanted = {
            function.name: (function, device)
            for function in self._record.build.functions
            if function.name in names
            and (device := self._record.device(function))
            and device != self._loaded.get(function.name, [None])[0]
        }

    def wanted(self, bucket: Bucket | None = None) -> tuple[Function, str] | None:
        """What must be loaded for a bucket, or else what should be loaded next."""
        if bucket is None:
            return next(iter(self._wanted.values()), None)
        return self._wanted.get(self._function_of[bucket].name) if self._wanted else None

    def load(self, function: Function, device: str) -> None:
        self._loaded.pop(function.name, None)  # first, so that both are never in memory
        streams = self._record.build.load(function, device)
        streams[0](smallest_batch(function.buckets[0]))  # a bad compile shows now, not on a job
        self._loaded[function.name] = device, streams
        del self._wanted[function.name]

    def first_stream(self, function: Function) -> Stream:
        return self._loaded[function.name][1][0]

    def run(self, stream: int, batch: Batch) -> Any:
        return self._loaded[self._function_of[batch.bucket].name][1][stream](batch)
