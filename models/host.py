"""The model process: its arguments are inherited sockets, a lifeline and then the streams.

It reads a `Request` from the first stream and answers with `Loaded` or `LoadFailure`. Then each
stream takes a batch at a time and answers with an `Answer`. Any other trouble ends the process.
"""

import ctypes
import fcntl
import math
import os
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection

from bucketline.errors import ModelUnavailable
from models.protocol import Answer, LoadFailure, Preparing
from models.rows import Batch, smallest_batch
from models.runtimes import load_runtime
from models.runtimes.base import Runtime, Stream
from models.sources import HubUnreachable

_WARM_UP_SECONDS = 0.4
_NICENESS = 5  # the worker's short turns should not wait behind the model's long ones


def exit_with_parent(lifeline: int) -> None:
    """Exit when the other end closes, even inside a call that holds the GIL, as Core ML's do.

    The closing raises SIGIO, and its handler is C's `_exit` itself.
    """
    libc = ctypes.CDLL(None)
    libc.signal(int(signal.SIGIO), libc._exit)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if Connection(os.dup(lifeline)).poll():  # it closed before that was set up
        os._exit(1)


def warm_up(runtime: Runtime, stream: Stream) -> None:
    """A first call lays out the weights, or shows a bad compile, and each shape's first call
    makes its kernels. A model too slow to try every shape would not notice that delay."""
    ends = math.inf
    ready = filter(runtime.is_ready, runtime.loaded.buckets)
    for bucket in sorted(ready, key=lambda bucket: bucket.length * bucket.lanes):
        stream(smallest_batch(bucket))
        ends = min(ends, time.monotonic() + _WARM_UP_SECONDS)
        if time.monotonic() > ends:
            return


def serve(runtime: Runtime, stream: Stream, connection: Connection) -> None:
    try:
        while True:
            batch: Batch = connection.recv()
            if not runtime.is_ready(batch.bucket):
                connection.send(Preparing(done=False))
                runtime.prepare(batch.bucket)
                connection.send(Preparing(done=True))
            started = time.perf_counter()
            logits = stream(batch).tolist()
            seconds = time.perf_counter() - started
            connection.send(Answer(logits, math.isfinite(sum(logits)), seconds))
    except (EOFError, ConnectionError):
        pass
    except Exception as error:
        connection.send(_failure(error))
    finally:
        os._exit(1)


def _failure(error: Exception) -> LoadFailure:
    if isinstance(error, ModelUnavailable):
        return LoadFailure(str(error), "refused")
    if isinstance(error, HubUnreachable):
        return LoadFailure(str(error), "hub")
    return LoadFailure(traceback.format_exception_only(error)[-1].strip(), "other")


def main() -> None:
    lifeline, *descriptors = map(int, sys.argv[1:])
    exit_with_parent(lifeline)
    os.nice(_NICENESS)
    # A service manager may signal every process. The worker needs this one while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    connections: list[Connection] = list(map(Connection, descriptors))
    try:
        request = connections[0].recv()
        runtime = load_runtime(request)
        buckets = runtime.loaded.buckets
        streams = [runtime.stream() for _ in connections]
        for bucket in buckets if request.warm else buckets[:1]:
            if not runtime.is_ready(bucket):
                runtime.prepare(bucket)
        with ThreadPoolExecutor(len(streams)) as threads:
            list(threads.map(partial(warm_up, runtime), streams))
    except Exception as error:
        connections[0].send(_failure(error))
        os._exit(1)
    connections[0].send(runtime.loaded)
    for stream, connection in zip(streams[1:], connections[1:], strict=True):
        threading.Thread(target=serve, args=(runtime, stream, connection)).start()
    serve(runtime, streams[0], connections[0])
