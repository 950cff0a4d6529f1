"""`bucketline check`."""

import asyncio
import json
import sys
from collections.abc import Callable
from importlib.metadata import distributions
from typing import Annotated, Any

import redis
import typer

from bucketline.errors import BucketlineError
from config.names import TOY, ModelFamily
from config.settings import Model, Settings, load_settings
from models import progress
from worker.cli.terminal import plain, say
from worker.queue.checks import examine

_ROW = "  {:17} {:12} {:12} {:>7} {:>9}  {}"  # each is printed when known: some take minutes
type Report = dict[str, Any]
type Tell = Callable[[str], None]


def check(
    names: Annotated[
        list[str] | None,
        typer.Argument(help="classifier, reranker, bank or a configured name. Default: all."),
    ] = None,
    queue: Annotated[
        list[str] | None, typer.Option(help="Also check a queue that no node has used.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one report, as JSON.")] = False,
    every_candidate: Annotated[
        bool, typer.Option(help="Also build and try those that a node would not need.")
    ] = False,
) -> None:
    """Check Redis, and each model and bank as this node would load it. Exits with 1 on a fault."""
    from models import machine
    from models.runtimes import first_runtime

    def tell(line: str) -> None:
        print(plain(line), file=sys.stderr if as_json else sys.stdout, flush=True)

    progress.listen(lambda step: None if step.startswith("trying") else say(f"  {step}"))
    settings = load_settings()
    wanted = settings.named(names or ["all"], "check")
    report: Report = {"machine": machine.describe(), "versions": _versions()}
    report["redis"] = _check_redis(settings, queue or [], tell)
    report["runtime"] = first_runtime(settings.runtime)
    tell(f"runtime: {report['runtime']}")
    report["models"] = []
    for family, name in wanted:
        model = settings.models(family)[name]
        tell(f"{family} {name}: {model.source}" + (" (a toy)" if model.source == TOY else ""))
        found: Report = {"family": family, "name": name, "source": model.source, "fault": None}
        report["models"].append(found)
        try:
            if family == "bank":
                _check_bank(model, found, tell)
            else:
                _check_model(settings, family, model, every_candidate, found, tell)
        except Exception as error:
            is_worded = isinstance(error, BucketlineError | OSError)
            found["fault"] = str(error) if is_worded else repr(error)
            tell(f"  FAULT: {found['fault']}")
    report["sound"] = not (report["redis"]["faults"] or any(m["fault"] for m in report["models"]))
    tell("all is well" if report["sound"] else "there are faults")
    if as_json:
        print(json.dumps(report, indent=2))
    raise typer.Exit(not report["sound"])


def _versions() -> dict[str, str]:
    names = ("bucketline", "coremltools", "openvino", "numpy")
    return {name: each.version for name in names for each in distributions(name=name)}


def _check_redis(settings: Settings, queues: list[str], tell: Tell) -> Report:
    """The report leaves the address out, since it is made to be sent on."""
    tell(f"redis: {settings.address}")
    try:
        faults, risks = asyncio.run(examine(settings, queues))
    except (redis.RedisError, BucketlineError) as error:
        faults, risks = [str(error)], []
    for line in [f"FAULT: {fault}" for fault in faults] + [f"warning: {risk}" for risk in risks]:
        tell(f"  {line}")
    return {"faults": faults, "warnings": risks}


def _check_bank(model: Model, found: Report, tell: Tell) -> None:
    from bucketline.sampler import PromptSampler
    from models.sources import bank_path

    bank = PromptSampler(bank_path(model.source))
    tell(f"  {len(bank.rows)} prompts, digest {bank.digest}")
    found["digest"] = bank.digest


def _check_model(
    settings: Settings, family: ModelFamily, model: Model, every: bool, found: Report, tell: Tell
) -> None:
    from models.runtimes import first_runtime
    from models.runtimes.base import Request
    from tasks import KINDS
    from tasks.kind import ModelKind
    from worker.cli.survey import Finding, Survey, plan
    from worker.node.cores import streams_and_threads

    def on_finding(each: Finding) -> None:
        if not found["candidates"]:
            tell(_ROW.format("build", "device", "function", "error", "tokens/s", "verdict"))
        found["candidates"].append(each)
        error = None if each["error"] is None else f"{each['error']:.4f}"
        cells = each["build"], each["device"], each["function"], error, each["tokens_per_second"]
        tell(_ROW.format(*(cell or "-" for cell in cells), each["verdict"]))

    streams, threads = streams_and_threads(first_runtime(settings.runtime), settings.threads)
    survey = Survey(
        Request.of(settings, model, family, streams=streams, threads=threads), on_finding
    )
    found["candidates"] = []
    choice = survey.choose()
    if every:
        survey.try_the_rest()
    loaded = choice.loaded()
    for kind in KINDS.values():
        if isinstance(kind, ModelKind) and kind.family == family:
            kind.encoder(loaded.tokenizer_folder, loaded.length, model)  # it may refuse
    found |= {"runtime": loaded.runtime, "precision": loaded.precision}
    found |= {"passed_over": loaded.passed_over, "plan": plan(choice, loaded)}
    for reason in loaded.passed_over:
        tell(f"  passed over: {reason}")
    tell(f"  it serves as {choice.record.build.name}")
    for each in found["plan"]:
        counts = (each["operations"] or {}).items()
        details = [f"{each['megabytes']} MB"] if each["megabytes"] else []
        details += [f"{count} operations on {kind}" for kind, count in counts]
        details += [f"no plan: {each['plan_error']}"] if "plan_error" in each else []
        tell(", ".join([f"    {each['function']} on {each['device']}", *details]))
