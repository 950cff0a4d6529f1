"""How many jobs a node's own Python can move, with models that take no time.

    python -m benchmarks.ceiling [WORKLOAD ...] [--jobs FILE] [--runs N] [--real]

Each run starts a new node and gives it each job once. A worker's Python runs on one core, so the
ceiling is a second divided by its CPU time for a job.
"""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil
from celery import Celery, chord

from benchmarks.rig import Job, Node, Server, message, until
from benchmarks.workloads import WORKLOADS, draw
from models.sources import TOY_BANK

INSTANT = Path(__file__).with_name("instant")
PARTS = 3000
_WARM_UP = 128  # jobs
_STAGED = "staged"  # a list that no node reads
type Stage = Callable[[Server], list[str]]  # fills that list, and returns the ids to wait for


def staged(jobs: Sequence[Job]) -> Stage:
    def stage(server: Server) -> list[str]:
        ids = [str(uuid.uuid4()) for _ in jobs]
        server.client.lpush(_STAGED, *map(message, jobs, ids, strict=True))
        return ids

    return stage


def staged_chords(size: int) -> Stage:
    """Chords of draws, as Celery's client sends them. The ids are their parts' and bodies'."""

    def stage(server: Server) -> list[str]:
        chance, ids = random.Random(0), []
        with Celery(broker=server.url, backend=server.url, set_as_current=False) as app:
            app.backend.result_consumer.consume_from = lambda _: None  # it awaits no result
            for _ in range(PARTS // size):
                jobs = [draw(chance) for _ in range(size + 1)]
                body, *parts = (app.signature(job["task"], kwargs=job["kwargs"]) for job in jobs)
                parts = [part.set(queue=_STAGED) for part in parts]
                sent = chord(parts, body.set(immutable=True), app=app).delay()
                ids += [*(part.id for part in sent.parent.results), sent.id]
        return ids

    return stage


def measure(
    settings: Mapping[str, object], warm_up: Sequence[Job], stage: Stage, real: bool
) -> list[float]:
    """Jobs a second, and the CPU microseconds for a job of the worker, its models and Redis."""
    path = os.pathsep.join(filter(None, (str(INSTANT), os.environ.get("PYTHONPATH"))))
    env = {} if real else {"PYTHONPATH": path}
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder)) as server,
        Node(server.url, Path(folder), env=env, **settings) as node,
    ):
        ids = stage(server)
        server.run(warm_up)
        until(lambda: not any(model.children() for model in node.children()), 600)  # tuning
        worker, redis = (psutil.Process(each.process.pid) for each in (node, server))
        groups = [worker], node.children(), [redis]
        before, started = list(map(_cpu_seconds, groups)), time.perf_counter()
        server.client.rename(_STAGED, "celery")
        server.wait(ids, 600)
        seconds, after = time.perf_counter() - started, list(map(_cpu_seconds, groups))
        if failed := [state for state in server.states(ids) if state["status"] != "SUCCESS"]:
            raise SystemExit(f"{len(failed)} jobs did not succeed, such as {failed[0]}")
    spent = [(end - start) / len(ids) * 1e6 for start, end in zip(before, after, strict=True)]
    return [len(ids) / seconds, *spent]


def _cpu_seconds(processes: Sequence[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def _split(jobs: Sequence[Job]) -> tuple[Sequence[Job], Stage]:
    warm_up = min(_WARM_UP, len(jobs) // 4)
    return jobs[:warm_up], staged(jobs[warm_up:])


def _case(name: str) -> tuple[Mapping[str, object], Sequence[Job], Stage]:
    chance = random.Random(0)
    if name.startswith("chord-"):
        return {"prompt_bank": TOY_BANK}, [draw(chance)], staged_chords(int(name.split("-")[1]))
    workload = WORKLOADS[name]
    return workload.settings(), *_split([workload.job(chance) for _ in range(workload.count)])


def main() -> None:
    usual = ["rerank-short", "rerank-long", "classify-tiny", "sample", "chord-3000", "chord-10"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=f"{', '.join(WORKLOADS)} or chord-<parts>")
    parser.add_argument("--jobs", type=Path, help="a job file, for the environment's settings")
    parser.add_argument("--runs", type=int, default=3, help="of which the medians are shown")
    parser.add_argument("--real", action="store_true", help="let the models compute")
    args = parser.parse_args()
    cases = {name: _case(name) for name in args.workloads or (() if args.jobs else usual)}
    if args.jobs:
        jobs = list(map(json.loads, args.jobs.read_bytes().splitlines()))
        cases[args.jobs.name] = {}, *_split(jobs)
    for name, case in cases.items():
        runs = [measure(*case, args.real) for _ in range(args.runs)]
        rate, worker, models, redis = map(statistics.median, zip(*runs, strict=True))
        print(
            f"{name:20} {rate:7.0f} jobs/s   CPU for a job: worker {worker:5.0f} µs, "
            f"models {models:5.0f} µs, Redis {redis:4.0f} µs",
            flush=True,
        )


if __name__ == "__main__":
    main()
