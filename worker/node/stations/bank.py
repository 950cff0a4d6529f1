"""The station of a prompt bank."""

from collections.abc import Callable
from functools import partial
from typing import Any

from models.sampler import Bank
from tasks import KINDS
from tasks.kind import BankKind
from worker.node.context import Context
from worker.node.job import HEAVY_BYTES, Job
from worker.node.outcomes import Outcome
from worker.node.stations.base import Station


class BankStation(Station):
    bank: Bank
    capacity = 512  # jobs

    def __init__(
        self, context: Context, name: str, source: str, find: Callable[[str | None], Bank]
    ) -> None:
        super().__init__(context, "bank", name, source)
        self._find = find

    async def load(self) -> None:
        self.bank = await self.context.loaders.run(Bank.load, self.source)

    def answers_at_once(self, job: Job) -> bool:
        return job.size < HEAVY_BYTES

    def reserve(self, job: Job) -> bool:
        """What is answered at once takes no room."""
        return self.ready if job.size < HEAVY_BYTES else super().reserve(job)

    async def answer(self, job: Job) -> Outcome:
        kind = KINDS[job.message.task]
        assert isinstance(kind, BankKind)
        banks = {name: self._find(name) for name, _ in kind.banks(job.arguments)}
        draw = partial(kind.answer, job.arguments, banks, self.context.settings.seed)
        return Outcome("SUCCESS", await self.compute(job, draw))

    def report(self) -> dict[str, Any]:
        return super().report() | ({"digest": self.bank.digest} if self.ready else {})
