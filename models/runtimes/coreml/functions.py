"""What both Core ML runtimes share: a function for each bucket, loaded when first needed."""

from abc import ABC, abstractmethod

from models.graphs.ops import Array
from models.rows import Batch, Bucket
from models.runtimes.base import Inspection, Request, Stream
from models.runtimes.coreml.apple import Function


class FunctionRuntime(ABC):
    def __init__(self, request: Request) -> None:
        self._request = request
        self._functions: dict[Bucket, Function] = {}

    def stream(self) -> Stream:
        return lambda batch: self._run(self._functions[batch.bucket], batch)

    def is_ready(self, bucket: Bucket) -> bool:
        return bucket in self._functions

    def prepare(self, bucket: Bucket) -> None:
        function = self._load(bucket)
        self._require_sound(function, bucket)
        self._functions[bucket] = function

    def inspect(self, bucket: Bucket) -> Inspection:
        if not self.is_ready(bucket):
            self._functions[bucket] = self._load(bucket)
        return self._inspect(self._functions[bucket], bucket)

    @abstractmethod
    def _load(self, bucket: Bucket) -> Function: ...

    @abstractmethod
    def _run(self, function: Function, batch: Batch) -> Array: ...

    @abstractmethod
    def _require_sound(self, function: Function, bucket: Bucket) -> None:
        """Raise if the function must not serve."""

    @abstractmethod
    def _inspect(self, function: Function, bucket: Bucket) -> Inspection: ...
