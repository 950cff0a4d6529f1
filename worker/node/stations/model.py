"""The station of a model: jobs become rows, rows run in batches, logits become results."""

import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import structlog

from bucketline.errors import InferenceFailed, ModelUnavailable
from config.names import DEFAULT, ModelFamily
from models.batcher import Batcher, Entry
from models.protocol import Answer
from models.rows import Batch
from models.runtimes.base import Loaded, Request
from tasks import KINDS
from tasks.kind import ModelKind, Plan
from worker.node import metrics
from worker.node.cores import Cores
from worker.node.job import Job
from worker.node.process import ModelFault, ModelProcess
from worker.node.stations.base import Context, Station
from worker.node.stations.pace import Pace

MOST_FAULTS = 3
log = structlog.get_logger()


@dataclass(slots=True, eq=False)
class Run:
    """A job whose rows are under way."""

    job: Job
    plan: Plan
    logits: list[Any]
    missing: int
    tokens: int
    encode_seconds: float
    model_seconds: float = 0  # its share of its batches
    first_sent: float = 0
    bucket: int = 0


Ticket = tuple[Batch, list[Entry[Run]]]


class ModelStation(Station):
    _loaded: Loaded
    _batcher: Batcher[Run]

    def __init__(
        self, context: Context, family: ModelFamily, name: str, source: str, cores: Cores
    ) -> None:
        super().__init__(context, family, name, source)
        self._cores, self._pace, self._labels = cores, Pace(cores.streams), (family, name)
        self._request = partial(
            Request.of,
            context.settings,
            source,
            family,
            streams=cores.streams,
            threads=cores.threads,
        )
        self._kinds = {
            task: kind
            for task, kind in KINDS.items()
            if isinstance(kind, ModelKind) and kind.family == family
        }
        self._process: ModelProcess | None = None
        self._runs: dict[Run, int] = {}  # each with the tokens it counts for
        self._load = 0
        self._alone: Job | None = None
        cores.customers.append(self)

    async def load(self) -> None:
        settings = self.context.settings
        timeouts = settings.batch_timeout_seconds, settings.load_timeout_seconds
        request = self._request(warm=self.preloaded)
        process = self._process = ModelProcess(request, timeouts, self._on_answer, self._on_fault)
        try:
            loaded = await process.loaded
            self._encoders = {
                task: await self.context.loaders.run(
                    kind.encoder, loaded.tokenizer_folder, loaded.length
                )
                for task, kind in self._kinds.items()
            }
        except BaseException:
            process.kill()
            raise
        if self._process is None:
            raise ModelFault("its process ended")
        self._loaded, self._batcher = loaded, Batcher(loaded.buckets)

    @property
    def running(self) -> int:
        return super().running + len(self._runs)

    def has_room_for(self, job: Job) -> bool:
        if job.alone or (self._alone and self._alone.state == "running"):
            return not self.running and not self.in_flight
        return self._load < self._pace.most_held and super().has_room_for(job)

    def start(self, job: Job) -> None:
        self._alone = job if job.alone else None
        task, batcher = job.message.task, self._batcher

        def encode() -> tuple[Plan, float]:
            started = time.perf_counter()
            plan = self._kinds[task].plan(
                job.arguments, self._encoders[task], self.context.settings
            )
            return plan, time.perf_counter() - started

        def enqueue(encoded: tuple[Plan, float]) -> None:
            if job.state == "done":
                return
            if not self.ready or batcher is not self._batcher:  # the model was lost meanwhile
                self.put_first(job)
                return
            plan, seconds = encoded
            run = Run(job, plan, [None] * len(plan.rows), len(plan.rows), 0, seconds)
            run.tokens = batcher.add(run, plan.rows)
            # A huge job counts as a modest one, or nothing would be let in beside it.
            self._runs[run] = min(run.tokens, self._pace.most_held // 4)
            self._load += self._runs[run]
            if plan.rows:
                self._cores.dispatch_soon()
            else:
                self._conclude(run)

        self.compute(job, encode, enqueue)

    def tick(self) -> None:
        if ended := [run for run in self._runs if run.job.state == "done"]:
            self._batcher.drop(lambda run: run.job.state == "done")
            self._load -= sum(map(self._runs.pop, ended))
        if self._process:
            self._process.check_deadlines()
        super().tick()

    def close(self) -> None:
        super().close()
        if self._process:
            self._process.kill()

    def report(self) -> dict[str, Any]:
        if not self.ready:
            return super().report()
        known = {
            key: getattr(self._loaded, key) for key in ("runtime", "precision", "digest", "note")
        }
        return super().report() | known | {"fill": self._pace.fill}

    @property
    def in_flight(self) -> int:
        return self._process.in_flight if self._process else 0

    def has_rows(self) -> bool:
        return self.ready and self._batcher.tokens > 0

    def can_queue_ahead(self) -> bool:
        """Never for huge jobs alone: a small one would then wait for two of their batches."""
        return self._pace.is_quick and self._batcher.modest_tokens > self._pace.most_held // 8

    def send_batch(self) -> None:
        assert self._process
        now = time.monotonic()
        batch, entries = ticket = self._batcher.take(self._pace.share(self._batcher.tokens, now))
        self._pace.start(batch, sum([entry.length for entry in entries]), now)
        for entry in entries:
            entry.owner.first_sent = entry.owner.first_sent or now
        self._process.send(batch, ticket)

    def _on_answer(self, ticket: Ticket, answer: Answer) -> None:
        batch, entries = ticket
        self._pace.record(batch, answer.seconds)
        self._cores.dispatch()  # now, so that the model works while this batch is decoded
        length, tokens = batch.bucket.length, sum([entry.length for entry in entries])
        metrics.count_batch(self._labels, length, len(entries), tokens, batch.slots, answer.seconds)
        start = 0
        for entry in entries:
            run, end = entry.owner, start + len(entry.row.markers)
            run.logits[entry.index], start = answer.logits[start:end], end
            run.model_seconds += answer.seconds * entry.length / tokens
            run.bucket = max(run.bucket, length)
            run.missing -= 1
            if not run.missing and run in self._runs:
                self._conclude(run)
        self.pump()

    def _conclude(self, run: Run) -> None:
        self._load -= self._runs.pop(run)
        job, loaded = run.job, self._loaded
        waited = max((run.first_sent or job.started) - job.since - run.encode_seconds, 0)
        metrics.labelled(metrics.WAIT, *self._labels).observe(waited)
        metrics.labelled(metrics.ENCODE, *self._labels).observe(run.encode_seconds)
        meta = {
            "model": self.source if self.name == DEFAULT else self.name,
            "runtime": loaded.runtime,
            "precision": loaded.precision,
            "bucket": run.bucket,
            "tokens": run.tokens,
            "rows": len(run.logits),
            "truncated": run.plan.truncated,
            "wait_ms": round(waited * 1000, 3),
            "encode_ms": round(run.encode_seconds * 1000, 3),
            "model_ms": round(run.model_seconds * 1000, 3),
        }
        try:
            self.context.outbox.succeed(job, run.plan.decode(run.logits) | {"meta": meta})
        except Exception as error:
            self.context.outbox.fail(job, error)

    def _on_fault(self, error: Exception, tickets: list[Ticket]) -> None:
        """Every job starts afresh in a new process. Those in flight go first, each alone."""
        self._process, self.ready = None, False
        self._pace.abandon()
        present = dict.fromkeys(entry.owner.job for _, entries in tickets for entry in entries)
        metrics.labelled(metrics.RESTARTS, *self._labels).inc()
        log.warning(
            "model.fault", family=self.family, model=self.name, reason=str(error), jobs=len(present)
        )
        for job in present:
            job.alone = True
            job.faults += len(present) == 1
            if isinstance(error, ModelUnavailable):
                self.context.outbox.fail(job, self.unavailable(error))
            elif job.faults >= MOST_FAULTS:
                reason = f"run alone, the job failed {MOST_FAULTS} times; the last time: {error}"
                self.context.outbox.fail(job, InferenceFailed(reason))
        unfinished = [run.job for run in self._runs if run.job.state != "done"]
        for job in sorted(unfinished, key=lambda job: (job.alone, -job.since)):
            job.state = "waiting"
            self.waiting.appendleft(job)
        self._runs, self._load = {}, 0
        self.pump()
        self._cores.dispatch()
