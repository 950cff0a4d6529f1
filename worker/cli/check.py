"""`bucketline check`."""

import asyncio
import time
from typing import Annotated

import redis
import typer

from bucketline.errors import BucketlineError
from config.names import TOY, Family, ModelFamily
from config.settings import Model, Settings, load_settings
from worker.cli.terminal import plain
from worker.queue.checks import examine

_TIMED_SECONDS = 0.05
_ROW = "  {:9} {:>7} {:>9}  {:10}  {}"  # each is printed when known: a large model takes minutes


def check(
    names: Annotated[
        list[str] | None,
        typer.Argument(help="classifier, reranker, bank or a configured name. Default: all."),
    ] = None,
    queue: Annotated[
        list[str] | None, typer.Option(help="Also check a queue that no node has used.")
    ] = None,
) -> None:
    """Check Redis, and each model and bank as this node would load it. Exits with 1 on a fault."""
    from models.runtimes import choose_runtime

    settings = load_settings()
    wanted = settings.named(names or ["all"], "check")
    sound = _check_redis(settings, queue or [])
    runtime = choose_runtime(settings.runtime)
    _tell(f"runtime: {runtime}")
    for family, name in wanted:
        model = settings.models(family)[name]
        source = model.source
        _tell(f"{family} {name}: {source}" + (" (a toy)" if source == TOY else ""))
        try:
            sound &= _check_source(settings, runtime, family, model)
        except Exception as error:
            cause = error if isinstance(error, BucketlineError | OSError) else repr(error)
            _tell(f"  FAULT: {cause}")
            sound = False
    _tell("all is well" if sound else "there are faults")
    raise typer.Exit(not sound)


def _tell(line: str) -> None:
    print(plain(line), flush=True)


def _check_redis(settings: Settings, queues: list[str]) -> bool:
    _tell(f"redis: {settings.address}")
    try:
        faults, risks = asyncio.run(examine(settings, queues))
    except (redis.RedisError, BucketlineError) as error:
        faults, risks = [str(error)], []
    for line in [f"FAULT: {fault}" for fault in faults] + [f"warning: {risk}" for risk in risks]:
        _tell(f"  {line}")
    return not faults


def _check_source(settings: Settings, runtime: str, family: Family, model: Model) -> bool:
    if family != "bank":
        return _check_model(settings, runtime, family, model)
    from models.sampler import Bank

    bank = Bank.load(model.source)
    _tell(f"  {len(bank.rows)} prompts, digest {bank.digest}")
    return True


def _check_model(settings: Settings, runtime_name: str, family: ModelFamily, model: Model) -> bool:
    from models.rows import TOKEN_BYTES, Batch, Row
    from models.runtimes import load_runtime
    from models.runtimes.base import Request
    from tasks import KINDS
    from tasks.kind import ModelKind
    from worker.node.cores import streams_and_threads

    _, threads = streams_and_threads(runtime_name, settings.threads)
    runtime = load_runtime(Request.of(settings, model, family, threads=threads))
    loaded, stream = runtime.loaded, runtime.stream()
    for kind in KINDS.values():
        if isinstance(kind, ModelKind) and kind.family == family:
            kind.encoder(loaded.tokenizer_folder, loaded.length, model)  # it may refuse
    _tell(f"  precision {loaded.precision}" + (f", as {loaded.note}" if loaded.note else ""))
    _tell(_ROW.format("bucket", "error", "rows/s", "operations", "verdict"))
    sound = True
    for bucket in loaded.buckets:
        found = runtime.inspect(bucket)
        row = Row(bytes(bucket.length * TOKEN_BYTES), (0,), bucket.length)
        calls, started = 0, time.perf_counter()
        while (seconds := time.perf_counter() - started) < _TIMED_SECONDS or not calls:
            stream(Batch(bucket, [[row]] * bucket.lanes))
            calls += 1
        placement = ", ".join(f"{count} on {device}" for device, count in found.placement.items())
        error = "-" if found.error is None else f"{found.error:.4f}"
        verdict = f"FAULT: {found.fault}" if found.fault else "ok"
        rate = f"{calls * bucket.lanes / seconds:.1f}"
        _tell(_ROW.format(bucket.name, error, rate, placement or "CPU", verdict))
        sound &= not found.fault
    return sound
