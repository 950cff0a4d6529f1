"""Faults for a real node. A model process misbehaves when a batch holds a certain token."""

import ctypes
import os
import signal
import sys
import time
from array import array
from pathlib import Path
from types import SimpleNamespace


def break_model(crash, hang, nan, gate, folder):
    from models.runtimes import ladder
    from models.runtimes.serving import Serving

    climb = ladder.climb

    def faulty(run):
        def stream(serving, number, batch):
            tokens = {
                token for lane in batch.lanes for row in lane for token in array("i", row.tokens)
            }
            if crash in tokens:
                os.kill(os.getpid(), signal.SIGKILL)
            if hang in tokens:
                Path(folder, "hung").touch()
                ctypes.PyDLL(None).sleep(600)  # with the GIL held, as in Core ML
            if gate in tokens:
                with Path(folder, "entered").open("a") as entries:
                    entries.write(".")
                while not Path(folder, "open").exists():
                    time.sleep(0.01)
            return run(serving, number, batch) * (float("nan") if nan in tokens else 1)

        return stream

    def climb_when_let(request):
        while Path(folder, "hold-loading").exists():
            time.sleep(0.01)
        return climb(request)

    ladder.climb, Serving.run = climb_when_let, faulty(Serving.run)


def time_for_ever(begun):
    from models.runtimes import timing

    def clock():
        Path(begun).touch()
        return 0

    timing.time, timing._MOST_ROUNDS = SimpleNamespace(perf_counter=clock), sys.maxsize


def break_worker(episode):
    from bucketline.sampler import PromptSampler

    draw = PromptSampler.answer

    def deadly(sampler, job):
        if job.episode_uid == episode:
            os.kill(os.getpid(), signal.SIGKILL)
        return draw(sampler, job)

    PromptSampler.answer = deadly


def break_watcher(how):
    import asyncio

    from worker.queue.store import Store

    async def watch(store, key):
        if how == "raises":
            raise LookupError("the watcher broke")
        await asyncio.Event().wait()

    Store.watch = watch
