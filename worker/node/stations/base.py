"""What stations share: loading on demand, and room for the jobs that they are about to run."""

import asyncio
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import StrEnum
from typing import Any

import structlog

from bucketline.errors import ModelUnavailable
from config.names import DEFAULT, MULTILINGUAL, TOY
from models.sources import HubUnreachable
from worker.node.context import Context
from worker.node.job import Job
from worker.queue.keys import Line

_TRIES = 3
_LONGEST_PAUSE = 10
RETRY_SECONDS = 30  # after a failure, unless a job has no other node to turn to
log = structlog.get_logger()


class Load(StrEnum):
    IDLE = "idle"
    LOADING = "loading"
    READY = "ready"
    FAILED = "failed"
    RETRYING = "retrying"  # to the fleet, it has still failed

    @property
    def reported(self) -> Load:
        return Load.FAILED if self is Load.RETRYING else self


class Station(ABC):
    """Room is in the station's own unit, of which it holds about `capacity` for each line."""

    capacity: float
    typical_weight: float = 1

    def __init__(self, context: Context, family: str, name: str, source: str) -> None:
        self.context, self.family, self.name, self.source = context, family, name, source
        self.state = Load.IDLE
        self.preloaded = False
        self.reason: str | None = None  # why the last try at loading failed
        self.tried = float("-inf")  # when that try ended
        self._hub_down_since: float | None = None
        self._weights: dict[Job, float] = {}
        self._held: dict[Line, float] = {}

    @abstractmethod
    async def load(self) -> None:
        """Raise `ModelUnavailable` if another try would not help."""

    @abstractmethod
    def start(self, jobs: Sequence[Job]) -> None:
        """Conclude each job, now or later."""

    @property
    def ready(self) -> bool:
        return self.state is Load.READY

    def room(self, line: Line) -> int:
        """About how many more jobs it wants from a line. A sliver is not worth a claim."""
        free = self.capacity - self._held_before(line)
        if not self.ready or free < self.capacity / 8:
            return 0
        return max(int(free / self.typical_weight), 1)

    def reserve(self, job: Job) -> bool:
        """Jobs may be larger than `room` took them for, so more than `capacity` is let in."""
        if not self.ready or self._held_before(job.line) >= 2 * self.capacity:
            return False
        self.weigh(job, self.likely_weight(job))
        return True

    def likely_weight(self, job: Job) -> float:
        return self.capacity / 4

    def weigh(self, job: Job, weight: float) -> None:
        """A huge job counts as a modest one, or nothing would be let in beside it."""
        if weight > self.capacity / 4:
            weight = self.capacity / 4
        change = weight - self._weights.get(job, 0)
        self._weights[job] = weight
        self._held[job.line] = self._held.get(job.line, 0) + change
        if change < 0:
            self.context.on_room()

    def release(self, job: Job) -> None:
        if job in self._weights:
            self._held[job.line] -= self._weights.pop(job)
            self.context.on_room()

    def _held_before(self, line: Line) -> float:
        """Less urgent work takes no room from a line, and nor does another queue's equal."""
        held = 0.0
        for other, weight in self._held.items():
            if other.priority < line.priority or other == line:
                held += weight
        return held

    def want(self, at_once: bool = False) -> None:
        """Load, if that is due. `at_once` does not wait after a failure."""
        is_due = at_once or self.context.now() > self.tried + RETRY_SECONDS
        if self.state is Load.IDLE or (self.state is Load.FAILED and is_due):
            self.state = Load.LOADING if self.state is Load.IDLE else Load.RETRYING
            self.context.spawn(self._load_with_retries())

    def tick(self) -> None:
        if self.preloaded:
            self.want()

    def progress(self) -> int | None:
        """A number that must keep changing, or None if nothing is expected of the station."""
        return None

    def close(self) -> None:
        self.preloaded = False

    def report(self) -> dict[str, Any]:
        state = self.state.reported
        known = {"family": self.family, "name": self.name, "source": self.source, "state": state}
        return known | ({"reason": self.reason} if self.reason else {})

    def unavailable(self) -> ModelUnavailable:
        setting = (
            "built in" if self.name == self.source == TOY else _setting_of(self.family, self.name)
        )
        return ModelUnavailable(
            f"cannot load the {self.family} {self.source} ({setting}): {self.reason}"
        )

    def fail(self, reason: str) -> None:
        self.reason, self.tried = reason, self.context.now()
        log.error("model.unavailable", family=self.family, model=self.name, reason=reason)
        self.become(Load.FAILED)

    def become(self, state: Load) -> None:
        self.state = state
        self.context.on_news()
        self.context.on_room()

    async def _load_with_retries(self) -> None:
        named, started = log.bind(family=self.family, model=self.name), self.context.now()
        named.info("model.loading", source=self.source)
        if started > self.tried + self.context.settings.model_wait_seconds:
            self._hub_down_since = None  # that was another outage
        for tries in itertools.count(1):
            limit = asyncio.timeout(self.context.settings.load_timeout_seconds)
            try:
                async with limit:
                    await self.load()
                break
            except Exception as error:
                self.reason = (
                    "it took too long (BUCKETLINE_LOAD_TIMEOUT_SECONDS)"
                    if limit.expired()
                    else str(error) or type(error).__name__
                )
                if self._waits_for_hub(error):
                    named.warning("model.waiting", reason=self.reason)
                    self.become(Load.LOADING)
                elif isinstance(error, ModelUnavailable) or tries >= _TRIES:
                    self.fail(self.reason)
                    return
            await asyncio.sleep(min(0.25 * 2 ** min(tries, 8), _LONGEST_PAUSE))
        self.reason = self._hub_down_since = None
        self.become(Load.READY)
        log.info("model.ready", seconds=round(self.context.now() - started, 2), **self.report())

    def _waits_for_hub(self, error: Exception) -> bool:
        if not isinstance(error, HubUnreachable):
            return False
        now = self.context.now()
        if self._hub_down_since is None:
            self._hub_down_since = now
        return now < self._hub_down_since + self.context.settings.model_wait_seconds


def _setting_of(family: str, name: str) -> str:
    """Where a model or bank is configured."""
    if (family, name) == ("reranker", MULTILINGUAL):
        return f"rerankers.{name}, for text that is not English; BUCKETLINE_RERANKER turns that off"
    if name != DEFAULT:
        return f"{family}s.{name} in the settings file"
    return "BUCKETLINE_PROMPT_BANK" if family == "bank" else f"BUCKETLINE_{family.upper()}"
