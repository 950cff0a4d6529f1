"""The station of a model: jobs become rows, rows run in batches, logits become results."""

import asyncio
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import structlog

from bucketline.errors import InferenceFailed, ModelUnavailable
from config.names import DEFAULT, ModelFamily
from config.settings import Model
from models.batcher import Batcher, Entry
from models.cache import key
from models.protocol import Answer, Preparing, Progress
from models.rows import Batch
from models.runtimes.base import Loaded, Planned, Request
from models.stamps import stamp
from tasks import KINDS
from tasks.kind import ModelKind
from worker.node import metrics
from worker.node.context import Context
from worker.node.cores import Cores
from worker.node.job import HEAVY_BYTES, Job, NotHere, for_each
from worker.node.process import ModelFault, Process
from worker.node.stations.base import Load, Station
from worker.node.stations.pace import HELD_SECONDS, Pace
from worker.node.stations.run import Run, conclude, hand_out
from worker.queue.keys import Line

MOST_FAULTS = 3
_OUTRANKED_SECONDS = 2 * HELD_SECONDS
_STAMP_SECONDS = 0.5
log = structlog.get_logger()


type Sent = tuple[Batch, list[Entry[Run]]]


class ModelStation(Station):
    """Its room is in tokens."""

    _loaded: Loaded
    _batcher: Batcher[Run]

    def __init__(
        self, context: Context, family: ModelFamily, name: str, model: Model, cores: Cores
    ) -> None:
        super().__init__(context, family, name, model.source)
        self._model, self._stamp = model, stamp(model.source, context.settings.cache_dir)
        self._next_stamp = context.now() + _STAMP_SECONDS
        self._cores, self._pace, self._labels = cores, Pace(cores.streams), (family, name)
        self.capacity, self.typical_weight = self._pace.most_held, self._pace.most_held / 4
        self._request = partial(
            Request.of,
            context.settings,
            model,
            family,
            streams=cores.streams,
            threads=cores.threads,
        )
        self._kinds = {
            task: kind
            for task, kind in KINDS.items()
            if isinstance(kind, ModelKind) and kind.family == family
        }
        self._process: Process | None = None
        self._setbacks: list[tuple[str, str]] = []
        self._passed_over: Sequence[str] = ()
        self._kept: list[Planned] = []
        self.step: str | None = None  # the last slow one of its loading
        self._runs: dict[Job, Run] = {}
        self._has_stale_rows = False
        self._batches = 0
        self._last_turns: dict[object, float] = {}  # when each line last had a batch
        self._tokens_a_byte = 0.25  # of a message's body
        self._isolated: dict[Job, int] = {}  # in flight at a fault; how often each was alone then
        self._alone: Job | None = None  # the one of those that has the model
        cores.models.append(self)

    async def load(self) -> None:
        self._stamp = await self._read_stamp()
        request = self._request(setbacks=tuple(self._setbacks))
        process = self._process = self.context.start_process(
            request, self._on_answer, self._on_fault, self._on_news
        )
        try:
            loaded = await process.loaded
            self._encoders = {
                task: await self.context.loaders.run(
                    kind.encoder, loaded.tokenizer_folder, loaded.length, self._model
                )
                for task, kind in self._kinds.items()
            }
        except BaseException as error:
            self._note_setback(error)
            self._process = None
            process.kill()
            raise
        if self._process is None:
            raise ModelFault("its process ended")
        self._batcher = Batcher(loaded.functions[0].costs)
        self._follow(loaded)

    def _follow(self, loaded: Loaded) -> None:
        for reason in loaded.passed_over:
            if reason not in self._passed_over:
                log.info("model.passed_over", family=self.family, model=self.name, reason=reason)
        self._loaded, self._passed_over = loaded, loaded.passed_over
        self.context.budget.ask(self, loaded.functions)

    def keep(self, functions: frozenset[str]) -> None:
        """Use only these from now on."""
        assert self._process
        self._kept = [each for each in self._loaded.functions if each.name in functions]
        self._batcher.use({bucket: c for each in self._kept for bucket, c in each.costs.items()})
        self._process.keep(functions)

    def _on_news(self, news: Loaded | Progress | Preparing) -> None:
        match news:
            case Progress(step):
                self.step = step
                log.info("model.progress", family=self.family, model=self.name, step=step)
            case Preparing(what, done=True):
                self._setbacks = [each for each in self._setbacks if each[0] != what]
            case Loaded():
                self._follow(news)
                self.context.on_news()

    def _note_setback(self, error: BaseException) -> None:
        if isinstance(error, ModelFault) and error.loading:
            self._setbacks.append((error.loading, str(error)))

    def fail(self, reason: str) -> None:
        self._setbacks = []  # so that a later try starts from the top of the ladder
        super().fail(reason)

    def room(self, line: Line) -> int:
        return 0 if self._isolated else super().room(line)

    def reserve(self, job: Job) -> bool:
        return not self._isolated and super().reserve(job)

    def likely_weight(self, job: Job) -> float:
        return job.message.body_bytes * self._tokens_a_byte

    def release(self, job: Job) -> None:
        self._isolated.pop(job, None)
        if (run := self._runs.pop(job, None)) and run.missing:
            self._has_stale_rows = True
        super().release(job)

    def start(self, jobs: Sequence[Job]) -> None:
        light = []
        for job in jobs:
            if not self._may_run(job):
                job.conclude(NotHere())
            elif job.size < HEAVY_BYTES:
                light.append(job)
            else:
                encoding = self.context.encoders.run(self._encode, job)
                job.after(encoding, partial(self._enqueue_late, self._process))
        seconds = self._read_ahead(light)
        for run in for_each(light, self._encode):
            run.encode_seconds += seconds / len(light)
            self._enqueue(run)

    def _read_ahead(self, jobs: Sequence[Job]) -> float:
        started = time.perf_counter()
        for task, kind in self._kinds.items():
            if own := [job.arguments for job in jobs if job.message.task == task]:
                with suppress(Exception):  # the job that caused it meets it again, alone
                    kind.read_ahead(own, self._encoders[task])
        return time.perf_counter() - started

    def _may_run(self, job: Job) -> bool:
        return self.state is Load.READY and (not self._isolated or job is self._alone)

    def _encode(self, job: Job) -> Run:
        task, started = job.message.task, time.perf_counter()
        plan = self._kinds[task].plan(job.arguments, self._encoders[task], self.context.settings)
        rows = len(plan.rows)
        return Run(job, plan, [None] * rows, rows, time.perf_counter() - started)

    def _enqueue_late(self, process: Process | None, run: Run) -> None:
        if self._may_run(run.job) and process is self._process:
            self._enqueue(run)
        else:
            run.job.conclude(NotHere())

    def _enqueue(self, run: Run) -> None:
        if not run.missing:
            self._conclude([run])
            return
        line = run.job.line
        was_idle = not self._batcher.tokens_of(line)
        run.tokens = self._batcher.add(run, run.plan.rows, line)
        self._runs[run.job] = run
        self._pace.arrive(line, run.tokens, was_idle, self.context.now())
        self.weigh(run.job, run.tokens)
        self.typical_weight += (min(run.tokens, self.capacity / 4) - self.typical_weight) / 4
        self._tokens_a_byte += (run.tokens / run.job.message.body_bytes - self._tokens_a_byte) / 4
        self._cores.dispatch_soon()

    def _conclude(self, runs: Sequence[Run]) -> None:
        shown = self.source if self.name == DEFAULT else self.name
        conclude([run for run in runs if run.job.is_open], shown, self._loaded, self._labels)

    def tick(self) -> None:
        if self._has_stale_rows:
            self._has_stale_rows = False
            self._batcher.drop(lambda run: self._runs.get(run.job) is not run)
        if self.has_rows():
            self._let_go_of_outranked()
        if self._process:
            self._process.check_deadlines()
        elif self.context.now() > self._next_stamp:
            self._next_stamp = math.inf
            self.context.spawn(self._follow_files())
        super().tick()

    async def _follow_files(self) -> None:
        """Until a model is loaded, its answers are those of whatever its files hold."""
        found = await self._read_stamp()
        self._next_stamp = self.context.now() + _STAMP_SECONDS
        if not self._process and found != self._stamp:
            self._stamp = found
            self.context.on_news()

    async def _read_stamp(self) -> str:
        return await self.context.loaders.run(stamp, self.source, self.context.settings.cache_dir)

    def _let_go_of_outranked(self) -> None:
        """More urgent work may keep a job here for ever, while another node could run it."""
        priority = self._batcher.next_line().priority
        long_ago = self.context.now() - _OUTRANKED_SECONDS
        for job, run in list(self._runs.items()):
            last_turn = max(job.started, self._last_turns.get(job.line, 0))
            if job.line.priority > priority and last_turn < long_ago and not run.first_sent:
                job.interrupt(NotHere())

    def progress(self) -> int | None:
        """A batch in flight has a deadline of its own."""
        return self._batches if self._runs and not self.in_flight else None

    def close(self) -> None:
        super().close()
        if self._process:
            self._process.kill()

    def report(self) -> dict[str, Any]:
        settings = self.context.settings
        options = self._model, settings.precision, settings.chose_reranker
        report = super().report() | {"stamp": key(self._stamp, options)}
        if not self.ready:
            return report | ({"step": self.step} if self.state is Load.LOADING else {})
        names = "runtime", "precision", "digest", "passed_over"
        known = {name: getattr(self._loaded, name) for name in names}
        devices = {each.name: each.device for each in self._kept if each.device}
        return report | known | {"devices": devices, "fill": self._pace.fill}

    @property
    def in_flight(self) -> int:
        return self._process.in_flight if self._process else 0

    def has_rows(self) -> bool:
        return self.ready and self._batcher.tokens > 0

    def can_queue_ahead(self) -> bool:
        """Never where a small or an urgent job would then wait for two batches."""
        return (
            self._pace.is_quick
            and self._batcher.modest_tokens > self.capacity // 8
            and not self._pace.live_tokens(self._batcher.next_line(), self.context.now())
        )

    def send_batch(self) -> None:
        assert self._process
        now, line = self.context.now(), self._batcher.next_line()
        self._last_turns[line] = now
        share = self._pace.share(line, self._batcher.tokens_of(line), now)
        waiting = self._batcher.tokens
        batch, entries = self._batcher.take(share)
        if not self._batcher.tokens and not self._cores.is_busy():
            batch = batch._replace(alone=True)
        self._pace.start(batch, waiting - self._batcher.tokens, now)
        for entry in entries:
            if not entry.owner.first_sent:
                entry.owner.first_sent = now
        self._process.send(batch, (batch, entries))

    def _on_answer(self, sent: Sent, answer: Answer) -> None:
        batch, entries = sent
        tokens = self._pace.record(batch, answer.seconds)
        self.capacity = self._pace.most_held
        self._batches += 1
        self._cores.dispatch()  # now, so that the model works while this batch is decoded
        length, (logits, _, seconds) = batch.bucket.length, answer
        metrics.count_batch(self._labels, length, len(entries), tokens, batch.slots, seconds)
        self._conclude(hand_out(entries, logits, self._loaded.outputs, length, seconds / tokens))

    def _on_fault(self, error: Exception, in_flight: list[Sent]) -> None:
        """The jobs in flight stay, to run alone in a new process. The others go back."""
        self._process = None
        self._note_setback(error)
        self.context.budget.ask(self, ())
        if not self.ready:  # `load` is about to notice
            return
        self._pace.abandon()
        present = {entry.owner for _, entries in in_flight for entry in entries}
        metrics.RESTARTS.totals[self._labels] += 1
        log.warning(
            "model.fault", family=self.family, model=self.name, reason=str(error), jobs=len(present)
        )
        if isinstance(error, ModelUnavailable):
            self.fail(str(error))
        else:
            self.become(Load.IDLE)
        runs, self._runs, self._alone = self._runs, {}, None
        for job, run in runs.items():
            if run not in present:
                job.conclude(NotHere())
            elif isinstance(error, ModelUnavailable):
                job.conclude(self.unavailable())
            else:
                self._isolate(job, len(present) == 1, error)
        self.context.spawn(self._run_isolated())
        self._cores.dispatch()

    def _isolate(self, job: Job, was_alone: bool, fault: Exception) -> None:
        self._isolated[job] = self._isolated.get(job, 0) + was_alone
        if self._isolated[job] >= MOST_FAULTS:
            why = f"run alone, the job failed {MOST_FAULTS} times; the last time: {fault}"
            job.conclude(InferenceFailed(why))

    async def _run_isolated(self) -> None:
        """Which of the jobs in flight caused a fault shows when each has the model to itself."""
        while self._isolated:
            self.want()
            if self.state is not Load.LOADING and self._alone not in self._isolated:
                self._alone = next(iter(self._isolated))
                self.start([self._alone])
            await asyncio.sleep(0.005)
