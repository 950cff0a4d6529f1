"""Taking from one line what the node is about to run, and leaving the rest in its place.

A route whose jobs the node cannot start, because its model is busy, cold or absent, is a backlog.
Each backlog has a cursor that finds its oldest job when there is room again. One more cursor passes
all backlogs, and other apps' tasks, to find everything else.
"""

import asyncio
import hashlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from redis import ResponseError

from tasks import KINDS
from worker.node.context import Context, in_slices, until_set
from worker.node.directory import Directory
from worker.node.job import Job
from worker.node.lifecycle import Lifecycle
from worker.node.polling import Polling
from worker.node.reading import read
from worker.queue.keys import Line
from worker.queue.offers import Route
from worker.queue.outages import REFUSAL_PAUSE, cause_of
from worker.queue.store import Rules, Shown, Store

_PAUSED_SECONDS = 0.02
_LOOKS_A_STEP = 8  # looking at a message costs a fraction of running it
_OFFERS_SECONDS = 0.5
_FOREIGN: Route = ("another app",)
_ALL_ELSE: Route = ()


class Intake:
    def __init__(
        self,
        line: Line,
        more_urgent: Sequence[Intake],
        context: Context,
        store: Store,
        directory: Directory,
        lifecycle: Lifecycle,
        is_paused: Callable[[], bool],
    ) -> None:
        self.line = line
        self._length = 0  # of its list, as last seen
        self.resting = asyncio.Event()  # less urgent lines claim only meanwhile
        self._more_urgent, self._context, self._store = more_urgent, context, store
        self._directory, self._lifecycle, self._is_paused = directory, lifecycle, is_paused
        self._tasks = frozenset((*KINDS, *directory.guests))
        self._backlogs: dict[Route, float] = {}  # each with when it was noticed
        self._shown: dict[Route, dict[bytes, Route]] = {}  # by cursor, the routes of what it showed
        self._wake = asyncio.Event()
        self._polling = Polling()
        self._steps = 0
        self._stopped = False

    def on_room(self) -> None:
        for route in self._backlogs:
            if (station := self._directory.station(route, self.line)) and station.room(self.line):
                self.resting.clear()
                self._wake.set()

    def stop(self) -> None:
        """A claim under way is still seen through."""
        self._stopped = True

    def progress(self, length: int) -> int | None:
        """A number that must keep changing while the line has messages."""
        steps = sum(each._steps for each in (*self._more_urgent, self))
        return steps if length or not self.resting.is_set() else None

    async def run(self) -> None:
        outages, what = self._store.outages, f"the queue {self.line}"
        while not self._stopped:
            for other in self._more_urgent:
                await other.resting.wait()
            self._steps += 1
            if self._is_paused():
                self.resting.set()
                await asyncio.sleep(_PAUSED_SECONDS)
                continue
            try:
                if await self._step():
                    self.resting.clear()
                    continue
                outages.allowed(what)
                self.resting.set()
                await self._rest()
            except ResponseError as error:
                outages.refused(what, cause_of(error))
                self.resting.set()
                await asyncio.sleep(REFUSAL_PAUSE)
        self.resting.set()
        outages.refusals.pop(what, None)

    async def _rest(self) -> None:
        if self._length:
            await until_set(self._wake, self._polling.next - self._context.now())
        else:
            await self._store.watch(self.line.key)
            self._polling.hurry()

    async def _step(self) -> bool:
        """Move each cursor that has something to do. Returns whether there is more at once."""
        more = False
        await self._directory.ask_fleet(self._backlogs, _OFFERS_SECONDS)
        for route in list(self._backlogs):
            if route in self._backlogs and self._room(route):
                more = True
                if await self._walk(route, route, self._rules_for(route)):
                    self._forget(route)
        if not await self._is_time_to_look():
            return more
        for _ in range(_LOOKS_A_STEP):
            rules = self._rules_for_all_else()
            backlogs = tuple(sorted(self._backlogs))
            if await self._walk(_ALL_ELSE, (backlogs, "all else"), rules):
                return more
            if not self._backlogs or self._is_paused():
                break
        return True

    async def _is_time_to_look(self) -> bool:
        polling, now = self._polling, self._context.now()
        return now >= polling.next and (
            polling.is_cheap(now)
            or polling.has_changed(await self._store.length(self.line.key), now)
        )

    async def _walk(self, cursor: Route, purpose: tuple[Any, ...], rules: Rules) -> bool:
        """Returns whether the cursor has passed every message that is in the list."""
        walk = await self._store.claim(self.line.key, _cursor_name(self._tasks, purpose), rules)
        self._length, handed_back = walk.length, set()
        if walk.taken:
            self.resting.clear()
            handed_back = await self._lifecycle.receive(self.line, walk.taken, self._backlogs)
            if cursor is _ALL_ELSE:
                self._polling.hurry()
        if walk.shown or walk.ended:
            shown: dict[bytes, Route] = {}
            async for part in in_slices(walk.shown):
                shown |= {each.fingerprint: self._look(each) for each in part}
            self._shown[cursor] = shown
            await self._directory.ask_fleet({*shown.values()} - {_FOREIGN}, _OFFERS_SECONDS)
        if handed_back or not self._length:
            self._shown.clear()
        if not self._length and not handed_back:
            self._backlogs.clear()
        for route in handed_back:
            self._backlogs.setdefault(route, self._context.now())
            self._polling.hurry()
        if (ended := walk.ended and not handed_back) and cursor is _ALL_ELSE:
            self._polling.looked(walk, self._context.now())
        return ended

    def _forget(self, route: Route) -> None:
        self._backlogs.pop(route, None)
        self._shown.pop(route, None)
        self._polling.hurry()

    def _look(self, shown: Shown) -> Route:
        """The route of a message that is still in the list."""
        job = Job(b"", self.line, shown.size, self._context.now())
        read([(job, shown.raw)], self._context.settings, self._directory, self._backlogs)
        is_foreign = self.line.is_shared and job.message.is_foreign(self._tasks)
        return _FOREIGN if is_foreign else job.route

    def _room(self, route: Route) -> int:
        since = self._backlogs.get(route, self._context.now())
        return self._directory.room(route, self.line, since)

    def _rules_for(self, route: Route) -> Rules:
        rules: Rules = {"other": "leave", "unnamed": "show", "wanted": self._room(route)}
        others = self._tasks_of_backlogs(but=route)
        for task in self._directory.tasks_of(route):
            rules[f"task {task}"] = self._unread(task, others)
        for fingerprint, found in self._shown.get(route, {}).items():
            rules[b"#" + fingerprint] = "wanted" if found == route else "other"
        return rules

    def _rules_for_all_else(self) -> Rules:
        rules: Rules = {"unnamed": "show", "unwanted": "leave"}
        keys = {_FOREIGN: "unwanted"}
        for fingerprint, route in self._shown.get(_ALL_ELSE, {}).items():
            if route not in keys:
                if route in self._backlogs or not (room := self._room(route)):
                    self._backlogs.setdefault(route, self._context.now())
                    keys[route] = "unwanted"
                else:
                    keys[route] = f"route {len(keys)}"
                    rules[keys[route]] = room
            rules[b"#" + fingerprint] = keys[route]
        rules["other"] = "leave" if self.line.is_shared else "show"
        backlogged = self._tasks_of_backlogs()
        for task in self._tasks if self.line.is_shared else KINDS:
            rules[f"task {task}"] = self._unread(task, backlogged)
        return rules

    def _unread(self, task: str, backlogged: set[str]) -> str | int:
        """A header shows the task but not the model. Where that could matter, the node looks."""
        if task in backlogged:
            return "show"
        return self._directory.room_for_any(task, self.line) or "show"

    def _tasks_of_backlogs(self, but: Route = ()) -> set[str]:
        routes = (route for route in self._backlogs if route != but)
        return {task for route in routes for task in self._directory.tasks_of(route)}


@lru_cache(256)
def _cursor_name(tasks: frozenset[str], purpose: tuple[Any, ...]) -> str:
    """Nodes that would leave the same messages share a cursor, so the fleet reads each once."""
    return hashlib.sha256(ascii((sorted(tasks), purpose)).encode()).hexdigest()[:16]
