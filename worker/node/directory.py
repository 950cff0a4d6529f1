"""Which station a job goes to, and what becomes of a job that has none.

A job picks among configured names, and nothing else.
"""

from collections.abc import Iterable
from typing import Any

from bucketline.errors import InvalidJob, ModelUnavailable, quoted
from bucketline.sampler import PromptSampler
from config.names import DEFAULT, FAMILIES, TOY, or_default
from config.settings import Model
from tasks import KINDS
from tasks.kind import ModelKind
from worker.celery.canvas import Canvas
from worker.node.context import Context
from worker.node.cores import Cores
from worker.node.stations.bank import BankStation
from worker.node.stations.base import Load, Station
from worker.node.stations.guest import GuestStation
from worker.node.stations.model import ModelStation
from worker.queue.keys import Line
from worker.queue.offers import DIGEST, Offers, Route, digest_need

_NO_LIMIT = 10**6
_FAMILY_OF = {
    task: kind.family if isinstance(kind, ModelKind) else "bank" for task, kind in KINDS.items()
}


class UnknownName(InvalidJob):
    """No node has the model, bank or task. One may have it later, so the message is kept."""

    dead_letter = True


class Directory:
    def __init__(self, context: Context, canvas: Canvas, cores: Cores, offers: Offers) -> None:
        self._settings, self._offers = context.settings, offers
        self.guests = sorted(canvas.tasks - KINDS.keys())
        self._named: dict[str, Station] = {
            f"task {task}": GuestStation(context, task, canvas) for task in self.guests
        }
        self._families: dict[str, list[Station]] = {}
        for family in FAMILIES:
            models = self._settings.models(family)
            by_model: dict[Model, Station] = {}  # two names for one model share its process
            for name, model in models.items():
                if model in by_model:
                    continue
                if family == "bank":
                    by_model[model] = BankStation(context, name, model.source, self._bank)
                    by_model[model].preloaded = name != TOY  # so that its digest is reported
                else:
                    by_model[model] = ModelStation(context, family, name, model, cores)
            by_source = {model.source: by_model[model] for model in reversed(by_model)}
            by_name = by_source | {name: by_model[model] for name, model in models.items()}
            self._named |= {f"{family} {name}": station for name, station in by_name.items()}
            self._families[family] = list(by_model.values())
        self.all = list(dict.fromkeys(self._named.values()))
        self.awaited = [self._named[" ".join(each)] for each in self._settings.preloaded()]
        for station in self.awaited:
            station.preloaded = True

    def route(self, task: str, arguments: Any) -> Route:
        kind = KINDS.get(task)
        if kind is None:
            return (f"task {task}",)
        if isinstance(kind, ModelKind):
            return (f"{kind.family} {kind.model_name(arguments, self._settings)}",)
        needs = set()
        for name, digest in kind.banks(arguments) or {(TOY, None)}:  # no draws need no bank
            needs.add(bank := f"bank {or_default(name)}")
            if digest and self._has_other_digest(bank, digest.lower()):
                needs.add(digest_need(bank, digest.lower()))
        return tuple(sorted(needs))

    def tasks_of(self, route: Route) -> list[str]:
        family, _, name = route[0].partition(" ")
        return [task for task in KINDS if _FAMILY_OF[task] == family] or [name]

    def station(self, route: Route, line: Line) -> Station | None:
        """The one that runs a route's jobs, if all that they need is ready.

        A job that asks for another digest runs, and fails, only if no node has that one.
        """
        for name in route:
            if station := self._named.get(name):
                if not station.ready:
                    return None
            elif not name.startswith(DIGEST) or self._offers.may_include(line.queue, route):
                return None
        return self._named[route[0]]

    def room(self, route: Route, line: Line, since: float) -> int:
        """How many of a route's jobs this node can deal with now. Loads what they need."""
        if not route:
            return _NO_LIMIT
        if station := self.station(route, line):
            return station.room(line)
        is_last_hope = not self._offers.may_include(line.queue, route)
        for station in filter(None, map(self._named.get, route)):
            station.want(at_once=is_last_hope and station.tried < since)
        return _NO_LIMIT if self.refusal(route, line, since) else 0

    def room_for_any(self, task: str, line: Line) -> int:
        """How many of a task's jobs can be taken unread: every station in use has room for them."""
        stations = self._families[_FAMILY_OF[task]] if task in KINDS else ()
        return min([each.room(line) for each in stations if each.state is not Load.IDLE], default=0)

    async def ask_fleet(self, routes: Iterable[Route], if_older: float = 0) -> None:
        """Learn what other nodes offer, if that decides the fate of any of these routes."""
        stations = (self._named.get(name) for route in routes for name in route)
        if any(station is None or station.state is Load.FAILED for station in stations):
            await self._offers.refresh(if_older)

    def refusal(self, route: Route, line: Line, since: float) -> Exception | None:
        """The error for jobs that have waited `since` then, if no node on their queue can run them.

        A failure to load counts only for jobs that were waiting by then. Later ones get a new try.
        """
        if self._offers.may_include(line.queue, route):
            return None
        for name in route:
            station = self._named.get(name)
            if station is None and not name.startswith(DIGEST):
                return self._unknown(*name.split(" ", 1))
            if station and station.state is Load.FAILED and station.tried >= since:
                return station.unavailable()
        return None

    def report(self) -> dict[str, Any]:
        """The toys are the same everywhere, so they stand apart from what `status` compares."""
        report: dict[str, Any] = {"models": [], "toys": [], "tasks": self.guests}
        for family in FAMILIES:
            for name, source in self._settings.sources(family).items():
                each = self._named[f"{family} {name}"].report() | {"name": name}
                report["toys" if name == source == TOY else "models"].append(each)
        return report

    def _has_other_digest(self, bank: str, digest: str) -> bool:
        station = self._named.get(bank)
        return (
            isinstance(station, BankStation)
            and station.ready
            and not station.bank.digest.startswith(digest)
        )

    def _bank(self, name: str | None) -> PromptSampler:
        station = self._named[f"bank {or_default(name)}"]
        assert isinstance(station, BankStation)
        return station.bank

    def _unknown(self, family: Any, name: str) -> Exception:
        if family == "task":
            return UnknownName(f"task: {quoted(name)} is not one of {', '.join(KINDS)}")
        if (family, name) == ("bank", DEFAULT):
            return ModelUnavailable("this node has no prompt bank: set BUCKETLINE_PROMPT_BANK")
        field = "bank" if family == "bank" else "model"
        known = ", ".join(self._settings.sources(family))
        return UnknownName(
            f"{field}: this node has no {family} named {quoted(name)}, and no other on the queue "
            f"offers one; it has {known}"
        )
