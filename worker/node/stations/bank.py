"""The station of a prompt bank."""

from typing import Any

from bucketline.sampler import PromptSampler
from models.sources import bank_path
from tasks import KINDS
from tasks.kind import BankKind, FindBank
from worker.node.context import Context
from worker.node.job import HEAVY_BYTES, Job
from worker.node.outcomes import Outcome
from worker.node.stations.base import Station


class BankStation(Station):
    bank: PromptSampler
    capacity = 512  # jobs

    def __init__(self, context: Context, name: str, source: str, find: FindBank) -> None:
        super().__init__(context, "bank", name, source)
        self._find = find

    async def load(self) -> None:
        path, seed = bank_path(self.source), self.context.settings.seed
        self.bank = await self.context.loaders.run(PromptSampler, path, seed)

    def answers_at_once(self, job: Job) -> bool:
        return job.size < HEAVY_BYTES

    def reserve(self, job: Job) -> bool:
        """What is answered at once takes no room."""
        return self.ready if job.size < HEAVY_BYTES else super().reserve(job)

    async def answer(self, job: Job) -> Outcome:
        kind = KINDS[job.message.task]
        assert isinstance(kind, BankKind)
        if self.answers_at_once(job):
            return Outcome("SUCCESS", kind.answer(job.arguments, self._find))
        return Outcome(
            "SUCCESS", await self.context.encoders.run(kind.answer, job.arguments, self._find)
        )

    def report(self) -> dict[str, Any]:
        return super().report() | ({"digest": self.bank.digest} if self.ready else {})
