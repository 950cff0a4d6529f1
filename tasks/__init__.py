"""The kinds of job: one file each, from arguments to rows and from logits to a result."""

from tasks import classify, rerank, sample
from tasks.kind import BankKind, ModelKind

KINDS: dict[str, ModelKind | BankKind] = {
    kind.job.task_name: kind for kind in (classify.KIND, rerank.KIND, sample.ONE, sample.MANY)
}
