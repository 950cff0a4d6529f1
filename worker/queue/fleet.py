"""The fleet as Redis shows it: nodes, queues and dead letters."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from redis import ResponseError

from bucketline.errors import quoted
from bucketline.layout import Layout
from bucketline.wire import CELERY_QUEUE, DEFAULT_QUEUE
from config.settings import Settings
from tasks import KINDS
from worker.queue.keys import Keys, Line
from worker.queue.outages import cause_of

_MOST_COUNTED = 20_000  # of each list's messages, by task
_MOST_LISTED = 1000  # scheduled jobs


class Fleet:
    def __init__(self, client: Any, layout: Layout | None = None) -> None:
        self.client, self.keys = client, Keys(layout or Layout())
        self._replay = client.register_script(self.keys.script("replay"))
        self._census = client.register_script(self.keys.script("census"))

    @classmethod
    def of(cls, settings: Settings) -> Fleet:
        return cls(settings.address.connect(), settings.layout)

    def nodes(self) -> list[dict[str, Any]]:
        """Each node's last report. One that is not `alive` holds its jobs until another looks."""
        seconds, microseconds = self.client.time()
        ends = dict(self.client.zrange(self.keys.leases, 0, -1, withscores=True))
        nodes = [
            json.loads(report)
            | {
                "alive": ends.get(node, 0) > seconds * 1000 + microseconds / 1000,
                "leased": self.client.hlen(self.keys.held.encode() + node),
            }
            for node, report in self.client.hgetall(self.keys.nodes).items()
        ]
        return sorted(nodes, key=lambda node: node["name"])

    def listening(self, queue: str) -> list[dict[str, Any]]:
        return [node for node in self.nodes() if node["alive"] and queue in node["queues"]]

    def results_elsewhere(self, nodes: Iterable[dict[str, Any]]) -> list[str]:
        """A warning for each node whose results would not be found under this layout."""
        here = self.keys.layout.results_place
        return [
            f"{node['name']} stores results in {there}, but this command looks in {here} "
            "(BUCKETLINE_RESULT_URL, BUCKETLINE_RESULT_TRANSPORT_OPTIONS)"
            for node in nodes
            if node["alive"] and (there := node.get("results", here)) != here
        ]

    def queues(self, more: Iterable[str] = ()) -> list[str]:
        """The default ones, and all that a node has listened on."""
        known = {queue.decode() for queue in self.client.smembers(self.keys.queues)}
        return sorted({DEFAULT_QUEUE, CELERY_QUEUE, *known, *more})

    def status(self, more_queues: Iterable[str] = ()) -> dict[str, Any]:
        nodes = self.nodes()
        alive = [node for node in nodes if node["alive"]]
        depths: dict[str, int] = {}
        untaken: dict[str, dict[str, int]] = {}
        warnings = self.results_elsewhere(nodes)
        for queue in self.queues(more_queues):
            listeners = [node for node in alive if queue in node["queues"]]
            try:
                depths[queue] = sum(self.client.llen(line.key) for line in self.keys.lines(queue))
                if listeners and (tasks := self._untaken(queue, listeners)):
                    untaken[queue] = tasks
            except ResponseError as error:
                warnings.append(f"Redis refuses the queue {queue}: {cause_of(error)}")
            if depths.get(queue) and not listeners:
                warnings.append(f"no node listens on {queue}")
        for queue, tasks in untaken.items():
            named = [f"{count} of {quoted(task)}" for task, count in list(tasks.items())[:10]]
            warnings.append(f"no node takes these tasks on {queue}: {', '.join(named)}")
        return {
            "queues": depths,
            "scheduled": self.count_scheduled(),
            "untaken": untaken,
            "leased": sum(node["leased"] for node in nodes),
            "dead_letters": self.client.hlen(self.keys.dead),
            "nodes": nodes,
            "warnings": warnings + differences(alive) + list(_troubles(alive)),
        }

    def _untaken(self, queue: str, listeners: list[dict[str, Any]]) -> dict[str, int]:
        """How many of the foremost messages have each task that no node has, commonest first."""
        counts: Counter[str] = Counter()
        for line in self.keys.lines(queue):
            counted = 0
            while counted < _MOST_COUNTED and (names := self.foremost_tasks(line.key, counted)):
                counts.update(names)
                counted += len(names)
        taken = {"", *KINDS, *(task for node in listeners for task in node.get("tasks", ()))}
        return {name: count for name, count in counts.most_common() if name not in taken}

    def foremost_tasks(self, key: str, skip: int = 0) -> list[str]:
        """The tasks of some messages at the front of a list."""
        return [name.decode(errors="replace") for name in self._census([key], [skip])]

    def count_scheduled(self) -> int:
        lists = self.client.zrange(self.keys.schedule, 0, -1)
        return sum(self.client.zcard(self.keys.schedule_of.encode() + key) for key in lists)

    def soonest(self, queues: Iterable[str]) -> list[tuple[Line, float, bytes]]:
        """The next scheduled jobs, each with its line, due time and message."""
        entries = sorted(
            (due, entry, line)
            for queue in queues
            for line in self.keys.lines(queue)
            for entry, due in self.client.zrange(
                self.keys.schedule_of + line.key, 0, _MOST_LISTED - 1, withscores=True
            )
        )[:_MOST_LISTED]
        names = [entry for _, entry, _ in entries]
        messages = self.client.hmget(self.keys.scheduled, names) if names else []
        found = zip(entries, messages, strict=True)
        return [(line, due / 1000, message) for (due, _, line), message in found if message]

    def dead_letters(self) -> list[dict[str, Any]]:
        """Oldest first."""
        notes = dict(self.client.hscan_iter(self.keys.dead_why, count=1000))
        letters = [{"letter": letter.decode()} | json.loads(note) for letter, note in notes.items()]
        for letter in letters:
            letter["queue"] = self.keys.layout.queue_of(letter["list"])
        return sorted(letters, key=lambda letter: letter["time"])

    def message(self, letter: dict[str, Any]) -> bytes:
        return self.client.hget(self.keys.dead, letter["letter"]) or b""

    def replay(self, letter: dict[str, Any]) -> None:
        self._replay((), [letter["letter"], letter["list"], letter["id"]])

    def purge(self, letter: dict[str, Any]) -> None:
        pipeline = self.client.pipeline()
        pipeline.hdel(self.keys.dead, letter["letter"]).hdel(
            self.keys.dead_why, letter["letter"]
        ).execute()


def _troubles(nodes: list[dict[str, Any]]) -> Iterator[str]:
    for node in nodes:
        for what, cause in node.get("refusals", {}).items():
            yield f"Redis refuses {what} on {node['name']}: {cause}"
        for model in node["models"]:
            if "reason" in model:
                what = f"{model['family']} {model['name']}"
                yield f"{what} did not load on {node['name']}: {model['reason']}"


def differences(nodes: list[dict[str, Any]]) -> list[str]:
    """Where nodes that share a queue would answer the same job differently."""
    found: dict[str, None] = {}
    for queue in sorted({queue for node in nodes for queue in node["queues"]}):
        values: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        peers = [node for node in nodes if queue in node["queues"]]
        models = [
            {f"{each['family']} {each['name']}": each for each in node["models"]} for node in peers
        ]
        for node in peers:
            values["seed"][str(node["seed"])].append(node["name"])
        for what in sorted({what for named in models for what in named}):
            each = [named.get(what, {}) for named in models]
            # Paths may differ where contents are equal. The published Decide has a digest of its
            # own, so nodes on different runtimes are compared by name.
            same_runtime = len({model.get("runtime") for model in each}) == 1
            same_source = len({model.get("source") for model in each}) == 1
            by_digest = all("digest" in model for model in each) and (
                same_runtime or not same_source
            )
            for node, model in zip(peers, each, strict=True):
                value = model["digest"][:12] if by_digest else model.get("source", "none")
                values[what][value].append(node["name"])
        for what, groups in values.items():
            if len(groups) > 1:
                sides = "; ".join(
                    f"{value} on {', '.join(names)}" for value, names in groups.items()
                )
                found[f"{what} differs: {sides}"] = None
    return list(found)
