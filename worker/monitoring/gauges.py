"""Metrics that are read when Prometheus asks, so that they cost a job nothing."""

import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress

import psutil
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from redis import RedisError, ResponseError

from bucketline.errors import BucketlineError
from config.settings import Settings
from worker.celery.messages import Message
from worker.node.engine import Engine
from worker.node.stations.base import Load
from worker.node.threads import Threads
from worker.queue.ages import Age
from worker.queue.fleet import Fleet

_PATIENCE = 3  # seconds; a scrape usually has 10
_STATES = (Load.IDLE, Load.LOADING, Load.READY, Load.FAILED)


def _gauge(name: str, meaning: str, *labels: str, value: float | None = None) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"bucketline_{name}", meaning, value, labels or None)


class NodeGauges(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[GaugeMetricFamily]:
        engine = self._engine
        yield _gauge("healthy", "1 if /health answers 200", value=not engine.unhealthy())
        yield _gauge("ready", "1 if /ready answers 200", value=not engine.unready())
        yield _gauge("leased_jobs", "Jobs that this node holds", value=len(engine.held()))
        states = _gauge(
            "model_state", "1 for a model's or bank's state", "family", "model", "state"
        )
        for station in engine.stations():
            if station.family != "task":
                current = station.state.reported
                for state in _STATES:
                    states.add_metric((station.family, station.name, state), state is current)
        yield states
        memory = _gauge("memory_bytes", "Resident memory", "process")
        worker = psutil.Process()
        memory.add_metric(("worker",), _resident([worker]))
        memory.add_metric(("models",), _resident(worker.children(recursive=True)))
        yield memory


def _resident(processes: Iterable[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.Error):  # it has just ended
            total += process.memory_info().rss
    return total


class QueueGauges(Collector):
    """The whole fleet's, so every node shows the same. They are absent while Redis is."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._fleet = Fleet.of(settings)
        self._client = self._fleet.client
        self._ages: dict[str, Age] = {}
        self._lock = threading.Lock()
        self._reader = Threads("gauges", 1)
        self._reading: Future[list[GaugeMetricFamily]] | None = None

    def describe(self) -> list[GaugeMetricFamily]:
        """Without this, registering would read Redis."""
        return []

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """A Redis that hangs must not cost the scrape the node's other metrics."""
        with self._lock:
            if self._reading is None or self._reading.done():
                self._reading = self._reader.submit(self._read)
            reading = self._reading
        try:
            gauges = reading.result(_PATIENCE)
        except RedisError, TimeoutError:
            gauges = []
        yield _gauge("redis_up", "1 if the queues could be read", value=bool(gauges))
        yield from gauges

    def _read(self) -> list[GaugeMetricFamily]:
        fleet = self._fleet
        depths = _gauge("queue_depth", "Messages waiting", "queue")
        ages = _gauge("queue_oldest_seconds", "The longest wait at a list's front", "queue")
        nodes = _gauge("queue_nodes", "Live nodes that listen", "queue")
        alive = [node for node in fleet.nodes() if node["alive"]]
        for queue in fleet.queues():
            nodes.add_metric((queue,), sum(queue in node["queues"] for node in alive))
            with suppress(ResponseError):  # a queue that Redis refuses does not hide the others
                lengths = {
                    line.key: self._client.llen(line.key) for line in fleet.keys.lines(queue)
                }
                depths.add_metric((queue,), sum(lengths.values()))
                ages.add_metric((queue,), max(self._age(*each) for each in lengths.items()))
        return [
            depths,
            ages,
            nodes,
            _gauge("scheduled_jobs", "Jobs that are not yet due", value=fleet.count_scheduled()),
            _gauge("dead_letters", "Messages kept", value=self._client.hlen(fleet.keys.dead)),
        ]

    def _age(self, key: str, depth: int) -> float:
        if key not in self._ages:
            self._ages[key] = Age(self._client, key, self._queued_at)
        return self._ages[key].look(depth, time.time())

    def _queued_at(self, raw: bytes) -> float | None:
        message = Message()
        if len(raw) <= self._settings.max_message_bytes:
            with suppress(BucketlineError):
                message.read(raw, self._settings)
        return message.enqueued
