"""`tasks.sample_prompt` and `tasks.sample_prompts`: draws from a prompt bank."""

from collections.abc import Mapping
from typing import Any

from bucketline.errors import InvalidJob
from bucketline.jobs import SamplePrompt, SamplePrompts
from models.sampler import Bank
from tasks.kind import BankKind


def one(job: SamplePrompt, banks: Mapping[str | None, Bank], seed: int) -> dict[str, Any]:
    return banks[job.bank].draw(job, seed)


def many(job: SamplePrompts, banks: Mapping[str | None, Bank], seed: int) -> list[dict[str, Any]]:
    results: list[dict[str, Any]] = []
    try:
        for draw in job.draws:
            results.append(one(draw, banks, seed))
    except InvalidJob as error:
        raise InvalidJob(f"draws[{len(results)}]: {error}") from None
    return results


ONE = BankKind(SamplePrompt, lambda job: {(job.bank, job.bank_digest)}, one)
MANY = BankKind(
    SamplePrompts, lambda job: {(draw.bank, draw.bank_digest) for draw in job.draws}, many
)
