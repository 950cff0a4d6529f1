"""The model process. Its connections are one for news, and one for each stream.

It reads a `Request`, and answers with `Loaded` or `LoadFailure`. Then each stream takes a batch at
a time and answers with an `Answer`, while a thread tunes. Any other trouble ends the process.
"""

import math
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection

from bucketline.errors import ModelUnavailable
from models import progress
from models.child import attach
from models.protocol import Answer, Keep, LoadFailure, Preparing, Progress
from models.rows import Batch, Bucket, smallest_batch
from models.runtimes.base import Function
from models.runtimes.judge import Timing, describe
from models.runtimes.ladder import Choice, climb
from models.runtimes.serving import Serving
from models.runtimes.timing import measure
from models.sources import HubUnreachable

_WARM_UP_SECONDS = 0.4
_IDLE_SECONDS = 0.5  # with no batch for so long, a function is timed, or loaded ahead of need
_LONGEST_PAUSE = 1  # for the tuner's timings


class Host:
    def __init__(self, news: Connection, streams: Sequence[Connection]) -> None:
        self._news, self._streams = news, streams
        self._to_tune: queue.SimpleQueue[frozenset[str]] = queue.SimpleQueue()
        self._may_run = threading.Event()
        self._may_run.set()

    def run(self) -> None:
        progress.listen(lambda step: self._news.send(Progress(step)))
        self._choice: Choice = climb(self._news.recv())
        self._serving, loaded = Serving(self._choice.record), self._choice.loaded()
        first = loaded.functions[0]
        self._serving.keep({first.name})
        self._load(self._serving.wanted())
        with ThreadPoolExecutor(len(self._streams)) as threads:
            list(threads.map(partial(self._warm_up, first.costs), range(len(self._streams))))
        self._news.send(loaded)
        others = (partial(self._serve, number) for number in range(1, len(self._streams)))
        for work in (self._tune, *others):
            threading.Thread(target=self.end_after, args=(work,)).start()
        self._time_when_idle()
        self._serve(0)

    def end_after(self, work: Callable[[], None]) -> None:
        try:
            work()
        except EOFError, BrokenPipeError:
            pass
        except Exception as error:
            self._news.send(_failure(error))
        finally:
            os._exit(1)

    def _load(self, wanted: tuple[Function, str] | None) -> None:
        """Only the first stream does this. A runtime with more streams has a single function."""
        if wanted:
            what = self._choice.record.label(*wanted)
            self._streams[0].send(Preparing(what, done=False))
            self._serving.load(*wanted)
            self._streams[0].send(Preparing(what, done=True))

    def _warm_up(self, costs: dict[Bucket, float], stream: int) -> None:
        """Each shape's first call makes its kernels. A model too slow to try every shape would
        not notice that delay."""
        ends = math.inf
        for bucket in sorted(costs, key=costs.__getitem__):
            self._serving.run(stream, smallest_batch(bucket))
            ends = min(ends, time.monotonic() + _WARM_UP_SECONDS)
            if time.monotonic() > ends:
                return

    def _time_when_idle(self) -> None:
        """Here, since a judge would need a second copy of the model. Batches go first."""
        record, connection = self._choice.record, self._streams[0]

        def serve_until_idle() -> None:
            while connection.poll(_IDLE_SECONDS):
                self._answer_next(0)

        def make_way() -> None:
            if connection.poll():
                serve_until_idle()

        for function, device in record.untimed():
            self._answer_next(0)  # the worker takes no news until it has said what to keep
            serve_until_idle()
            seconds = measure(self._serving.first_stream(function), function.buckets, make_way)
            record.note_seconds(function, device, seconds)
            self._news.send(self._choice.loaded())

    def _serve(self, stream: int) -> None:
        while True:
            while self._serving.wanted() and not self._streams[stream].poll(_IDLE_SECONDS):
                self._load(self._serving.wanted())
            self._answer_next(stream)

    def _answer_next(self, stream: int) -> None:
        connection, serving = self._streams[stream], self._serving
        batch: Batch | Keep = connection.recv()
        if isinstance(batch, Keep):
            serving.keep(batch.functions)
            self._to_tune.put(batch.functions)
            return
        self._load(serving.wanted(batch.bucket))
        if not self._may_run.is_set() and not self._may_run.wait(_LONGEST_PAUSE):
            self._may_run.set()
        started = time.perf_counter()
        logits = serving.run(stream, batch).tolist()
        seconds = time.perf_counter() - started
        connection.send(Answer(logits, math.isfinite(sum(logits)), seconds))

    def _tune(self) -> None:
        while True:
            names = self._to_tune.get()
            if not self._to_tune.empty():
                continue
            known = self._choice.record.verdicts
            for news in self._choice.tune(names):
                (self._may_run.clear if news == Timing(begins=True) else self._may_run.set)()
                if self._choice.record.verdicts != known:
                    known = self._choice.record.verdicts
                    self._news.send(self._choice.loaded())


def _failure(error: Exception) -> LoadFailure:
    if isinstance(error, ModelUnavailable):
        return LoadFailure(str(error), "refused")
    if isinstance(error, HubUnreachable):
        return LoadFailure(str(error), "hub")
    return LoadFailure(describe(error), "other")


def main() -> None:
    news, *streams = attach()
    host = Host(news, streams)
    host.end_after(host.run)
