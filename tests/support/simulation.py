"""Whole nodes in process: the real scripts on fakeredis, with a made-up clock and model."""

import asyncio
import itertools
import json
import selectors
import time
from concurrent.futures import Future
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

import fakeredis

from benchmarks.rig import message
from bucketline import wire
from config.settings import Settings
from models.protocol import Answer
from tests.support.oracles import Local, usual_cost
from worker.celery.canvas import Canvas
from worker.celery.events import Events
from worker.node.engine import Engine
from worker.node.threads import Threads
from worker.queue.store import Store

TOKENS_PER_SECOND = 2000  # on each of two streams


class Clock(selectors.SelectSelector):
    """Where the event loop would sleep, time jumps."""

    now = 0.0

    def select(self, timeout=None):
        self.now += timeout
        return []


class Inline(Threads):
    def submit(self, call, /, *args):
        self._fulfil(future := Future(), lambda: call(*args))
        return future


@cache
def toy():
    loaded = Local("toy", "classifier", Settings().cache_dir).loaded
    [function] = loaded.functions
    costs = {bucket: usual_cost(bucket) for bucket in function.costs}
    return replace(loaded, functions=[function._replace(costs=costs)])


class Process:
    """Takes as long as its batches' slots say, and answers with zeros."""

    def __init__(self, node, request, on_answer, on_fault, on_news):
        self._node, self._on_answer, self._loop = node, on_answer, asyncio.get_running_loop()
        self._free, self._source = [0.0] * request.streams, request.source
        self.loaded, self.in_flight = self._loop.create_future(), 0
        self._loop.call_later(node.load_seconds, self._load)

    def _load(self):
        self._node.loads += 1
        if self.loaded.done():
            return
        if error := self._node.errors.get(self._source):
            self.loaded.set_exception(error)
        else:
            self.loaded.set_result(toy())

    def send(self, batch, owner):
        stream, seconds = self._free.index(min(self._free)), batch.slots / TOKENS_PER_SECOND
        self._free[stream] = max(self._free[stream], self._loop.time()) + seconds
        logits = [0.0 for lane in batch.lanes for row in lane for _ in row.markers]
        self.in_flight += 1
        self._loop.call_at(self._free[stream], self._answer, owner, logits, seconds)

    def _answer(self, owner, logits, seconds):
        self.in_flight -= 1
        self._on_answer(owner, Answer(logits, True, seconds))

    def keep(self, functions):
        """It has only one."""

    def check_deadlines(self):
        """It never hangs for good."""

    def kill(self):
        self._on_answer = lambda *_: None


class Simulation:
    def __init__(self):
        self.server = fakeredis.FakeServer()
        self.redis = fakeredis.FakeRedis(server=self.server)
        self.nodes, self._numbers = [], itertools.count()
        self.started = {}  # job id to its node's name, in order
        self.starts = 0
        self.ended = {}  # job id to when

    def start(self, name=None, queues=("bucketline", "celery"), load_seconds=1, **given):
        node = SimpleNamespace(load_seconds=load_seconds, loads=0)
        node.errors, node.name = given.pop("errors", {}), name or f"node-{len(self.nodes)}"
        settings = Settings(**{"classifier": "toy", "prompt_bank": "toy", "threads": 2} | given)
        node.store = Store(settings, fakeredis.FakeAsyncRedis(server=self.server))
        node.store.watch = self._watch
        app = SimpleNamespace(tasks={})
        events = Events(app, node.name, lambda: False)
        events.started = partial(self._on_start, node.name)
        events.finished = lambda job, outcome, now: self.ended.setdefault(job.message.id, now)
        node.engine = Engine(
            node.name,
            settings,
            "openvino",
            lambda: queues,
            node.store,
            Canvas(app, node.name, node.store.outages),
            events,
            lambda *arguments: Process(node, *arguments),
            Inline,
        )
        node.task = asyncio.create_task(node.engine.run())
        self.nodes.append(node)
        return node

    async def stop(self, node):
        node.engine.stop(10)
        await node.task

    def push(self, jobs, queue="bucketline", priority=0, **headers):
        sent = {f"job-{next(self._numbers):05}": job for job in jobs}
        raws = [json.loads(message(job, job_id)) for job_id, job in sent.items()]
        raws = [json.dumps(raw | {"headers": raw["headers"] | headers}) for raw in raws]
        self.redis.lpush(wire.queue_lists(queue)[priority // 3], *raws)
        return list(sent)

    def states(self, ids):
        return [wire.finished_state(self.redis.get(wire.RESULT_PREFIX + each)) for each in ids]

    async def results(self, ids, seconds=300):
        async with asyncio.timeout(seconds):
            while not all(each in self.ended for each in ids) or not all(self.states(ids)):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        return self.states(ids)

    async def seconds(self, job, **where):
        sent, [job_id] = time.monotonic(), self.push([job], **where)
        await self.results([job_id])
        return self.ended[job_id] - sent

    def _on_start(self, name, job):
        self.starts += 1
        self.started.setdefault(job.message.id, name)

    async def _watch(self, key):
        for _ in range(200):
            if key.encode() in self.server.dbs[0]:
                return
            await asyncio.sleep(0.01)


def simulate(scenario, monkeypatch):
    async def run():
        simulation = Simulation()
        try:
            await scenario(simulation)
        finally:
            for node in simulation.nodes:
                node.engine.stop(0)
            await asyncio.gather(*(node.task for node in simulation.nodes))

    toy()
    clock = Clock()
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: 1000 + clock.now)
        patch.setattr(time, "time", lambda: 1_800_000_000 + clock.now)
        with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(clock)) as runner:
            runner.run(run())
