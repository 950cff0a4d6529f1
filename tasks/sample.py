"""`tasks.sample_prompt` and `tasks.sample_prompts`: draws from a prompt bank."""

from typing import Any

from bucketline.errors import InvalidJob
from bucketline.jobs import SamplePrompt, SamplePrompts
from tasks.kind import BankKind, FindBank


def one(job: SamplePrompt, bank: FindBank) -> dict[str, Any]:
    return bank(job.bank).answer(job)


def many(job: SamplePrompts, bank: FindBank) -> list[dict[str, Any]]:
    results: list[dict[str, Any]] = []
    try:
        for draw in job.draws:
            results.append(one(draw, bank))
    except InvalidJob as error:
        raise InvalidJob(f"draws[{len(results)}]: {error}") from None
    return results


ONE = BankKind(SamplePrompt, lambda job: {(job.bank, job.bank_digest)}, one)
MANY = BankKind(
    SamplePrompts, lambda job: {(draw.bank, draw.bank_digest) for draw in job.draws}, many
)
