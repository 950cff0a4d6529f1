"""What the other nodes can run, as their reports in Redis say."""

import asyncio
from typing import Any

from worker.queue.store import Store

# What a job needs of a node: "reranker default", "bank kitchen", "task celery.map" and the like.
type Route = tuple[str, ...]
DIGEST = "digest "  # starts the need for a bank's digest, which sorts after the bank
# Nodes that start together, or that find Redis again, report within this many seconds.
GATHERING_SECONDS = 5


def digest_need(bank: str, digest: str) -> str:
    return f"{DIGEST}{digest} of {bank}"


def offered(report: dict[str, Any]) -> set[str]:
    """A job names a model by its name or its source. One that has not failed may yet load."""
    needs = {f"task {task}" for task in report.get("tasks", ())}
    for model in report["models"] + report.get("toys", []):
        if model["state"] != "failed":
            names = {f"{model['family']} {model[key]}" for key in ("name", "source")}
            digest = model.get("digest", "") if model["family"] == "bank" else ""
            starts = [digest[: end + 1] for end in range(len(digest))]
            needs |= names | {digest_need(name, start) for name in names for start in starts}
    return needs


class Offers:
    """A node that has left counts for `wait` seconds more, unless it is back under its name."""

    def __init__(self, store: Store, name: str, started: float, wait: float) -> None:
        self._store, self._wait = store, wait
        self._myself: dict[str, Any] = {"name": name, "started": started}
        self._nodes: list[tuple[list[str], set[str]]] = []
        self._asked = float("-inf")
        self._loop = asyncio.get_running_loop()
        self.gather()

    def gather(self) -> None:
        """Some nodes may not have reported yet."""
        self._gathered = self._loop.time() + min(GATHERING_SECONDS, self._wait)

    async def refresh(self, if_older: float = 0) -> None:
        if (now := self._loop.time()) - self._asked < if_older:
            return
        present, departed = await self._store.reports(self._wait)
        last_start: dict[str, float] = {}
        for report in (*present, *departed, self._myself):
            name = report["name"]
            last_start[name] = max(last_start.get(name, 0), report.get("started", 0))
        awaited = [each for each in departed if each.get("time", 0) >= last_start[each["name"]]]
        self._nodes = [(report["queues"], offered(report)) for report in present + awaited]
        self._asked = now

    def may_include(self, queue: str, route: Route) -> bool:
        return self._asked < self._gathered or any(
            queue in queues and names.issuperset(route) for queues, names in self._nodes
        )
