"""The station of a prompt bank."""

from collections.abc import Callable
from functools import partial
from typing import Any

from models.sampler import Bank
from tasks import KINDS
from tasks.kind import BankKind
from worker.node.job import Job
from worker.node.stations.base import Context, Station


class BankStation(Station):
    bank: Bank

    def __init__(
        self, context: Context, name: str, source: str, find: Callable[[str | None], Any]
    ) -> None:
        super().__init__(context, "bank", name, source)
        self._find: Callable[[str | None], BankStation] = find

    async def load(self) -> None:
        self.bank = await self.context.loaders.run(Bank.load, self.source)

    def start(self, job: Job) -> None:
        kind, banks = KINDS[job.message.task], {}
        assert isinstance(kind, BankKind)
        for name in kind.banks(job.arguments):
            station = self._find(name)
            if not station.ready:  # a job of many draws may need several banks
                station.put_first(job)
                return
            banks[name] = station.bank
        answer = partial(kind.answer, job.arguments, banks, self.context.settings.seed)
        self.compute(job, answer, partial(self.context.outbox.succeed, job))

    def report(self) -> dict[str, Any]:
        return super().report() | ({"digest": self.bank.digest} if self.ready else {})
