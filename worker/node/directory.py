"""Which station a job goes to. A job picks among configured names, and nothing else."""

from collections.abc import Iterator

from bucketline.errors import InvalidJob, ModelUnavailable, quoted
from config.names import DEFAULT, FAMILIES, TOY, Family
from tasks import KINDS
from tasks.kind import ModelKind
from worker.celery.canvas import Canvas
from worker.node.cores import Cores
from worker.node.job import Job
from worker.node.stations.bank import BankStation
from worker.node.stations.base import Context, Station
from worker.node.stations.guest import ForeignStation
from worker.node.stations.model import ModelStation


class Directory:
    def __init__(self, context: Context, canvas: Canvas, cores: Cores) -> None:
        settings = context.settings
        self.foreign = ForeignStation(context, canvas)
        self._named: dict[Family, dict[str, Station]] = {}
        self.all: list[Station] = [self.foreign]
        for family in FAMILIES:
            by_source: dict[str, Station] = {}  # two names for one source share its process
            for name, source in settings.sources(family).items():
                if source in by_source:
                    continue
                if family == "bank":
                    by_source[source] = BankStation(context, name, source, self._bank)
                    by_source[source].preloaded = name != TOY  # so that its digest is reported
                else:
                    by_source[source] = ModelStation(context, family, name, source, cores)
            sources = settings.sources(family)
            self._named[family] = by_source | {name: by_source[sources[name]] for name in sources}
            self.all += by_source.values()
        self.awaited = [self._named[family][name] for family, name in settings.preloaded()]
        for station in self.awaited:
            station.preloaded = True
        self._settings = settings

    def station_for(self, job: Job) -> Station:
        kind = KINDS.get(job.message.task)
        if kind is None:
            return self.foreign
        if isinstance(kind, ModelKind):
            return self._find(kind.family, job.arguments.model, "model")
        stations = list(map(self._bank, kind.banks(job.arguments)))
        return stations[0] if stations else self._bank(TOY)  # no draws need no bank

    def reports(self) -> Iterator[dict[str, object]]:
        for family, stations in self._named.items():
            for name in self._settings.sources(family):
                station = stations[name]
                if name != TOY or station.source != TOY:  # the toys are the same everywhere
                    yield station.report() | {"name": name}

    def _bank(self, name: str | None) -> Station:
        if name is None and DEFAULT not in self._named["bank"]:
            raise ModelUnavailable("this node has no prompt bank: set BUCKETLINE_PROMPT_BANK")
        return self._find("bank", name, "bank")

    def _find(self, family: Family, name: str | None, field: str) -> Station:
        station = self._named[family].get(DEFAULT if name is None else name)
        if station is None:
            known = ", ".join(self._settings.sources(family))
            raise InvalidJob(
                f"{field}: this node has no {family} named {quoted(name)}; it has {known}"
            )
        return station
