"""The station of a prompt bank."""

from collections.abc import Sequence
from typing import Any

from bucketline.sampler import PromptSampler
from models.sources import bank_path
from tasks import KINDS
from tasks.kind import BankKind, FindBank
from worker.node.context import Context
from worker.node.job import HEAVY_BYTES, Job, for_each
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

    def reserve(self, job: Job) -> bool:
        """What is answered at once takes no room."""
        return self.ready if job.size < HEAVY_BYTES else super().reserve(job)

    def start(self, jobs: Sequence[Job]) -> None:
        for_each(jobs, self._start)

    def _start(self, job: Job) -> None:
        if job.size < HEAVY_BYTES:
            job.conclude(self._answer(job))
        else:
            job.after(self.context.encoders.run(self._answer, job), job.conclude)

    def _answer(self, job: Job) -> Outcome:
        kind = KINDS[job.message.task]
        assert isinstance(kind, BankKind)
        return Outcome("SUCCESS", kind.answer(job.arguments, self._find))

    def report(self) -> dict[str, Any]:
        return super().report() | ({"digest": self.bank.digest} if self.ready else {})
