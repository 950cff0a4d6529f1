"""The fleet as Redis shows it: nodes, queues and dead letters."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from bucketline.wire import DEFAULT_QUEUE, PRIORITY_SEPARATOR, queue_lists
from worker.queue import keys


class Fleet:
    def __init__(self, client: Any) -> None:
        self._client = client
        self._replay = client.register_script(keys.script("replay"))

    def nodes(self) -> list[dict[str, Any]]:
        """Each node's last report. One that is not `alive` holds its jobs until another looks."""
        seconds, microseconds = self._client.time()
        ends = dict(self._client.zrange(keys.LEASES, 0, -1, withscores=True))
        nodes = [
            json.loads(report)
            | {
                "alive": ends.get(node, 0) > seconds * 1000 + microseconds / 1000,
                "leased": self._client.hlen(keys.HELD.encode() + node),
            }
            for node, report in self._client.hgetall(keys.NODES).items()
        ]
        return sorted(nodes, key=lambda node: node["name"])

    def listening(self, queue: str) -> list[dict[str, Any]]:
        return [node for node in self.nodes() if node["alive"] and queue in node["queues"]]

    def status(self, more_queues: Iterable[str] = ()) -> dict[str, Any]:
        nodes = self.nodes()
        known = {queue.decode() for queue in self._client.smembers(keys.QUEUES)}
        heard = {queue for node in nodes if node["alive"] for queue in node["queues"]}
        depths = {
            queue: sum(map(self._client.llen, queue_lists(queue)))
            for queue in sorted({DEFAULT_QUEUE, *known, *heard, *more_queues})
        }
        unheard = [
            f"no node listens on {queue}"
            for queue in depths
            if depths[queue] and queue not in heard
        ]
        return {
            "queues": depths,
            "leased": sum(node["leased"] for node in nodes),
            "dead_letters": self._client.hlen(keys.DEAD),
            "nodes": nodes,
            "warnings": unheard + differences([node for node in nodes if node["alive"]]),
        }

    def dead_letters(self) -> list[dict[str, Any]]:
        """Oldest first."""
        notes = dict(self._client.hscan_iter(keys.DEAD_WHY, count=1000))
        letters = [{"letter": letter.decode()} | json.loads(note) for letter, note in notes.items()]
        for letter in letters:
            letter["queue"] = letter["list"].partition(PRIORITY_SEPARATOR)[0]
        return sorted(letters, key=lambda letter: letter["time"])

    def message(self, letter: dict[str, Any]) -> bytes:
        return self._client.hget(keys.DEAD, letter["letter"]) or b""

    def replay(self, letter: dict[str, Any]) -> None:
        self._replay((), [letter["letter"], letter["list"], letter["id"]])

    def purge(self, letter: dict[str, Any]) -> None:
        pipeline = self._client.pipeline()
        pipeline.hdel(keys.DEAD, letter["letter"]).hdel(keys.DEAD_WHY, letter["letter"]).execute()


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
