"""Race Bucketline against its peers, from raw message to stored result.

python -m benchmarks.race [WORKLOAD ...] [--jobs FILE] [--chart FILE]
"""

import argparse
import json
import operator
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.rig import WORKER, Job, Node, Server, message, until
from benchmarks.workloads import CACHE, WORKLOADS
from models.cache import build_once
from models.runtimes.openvino.ops import openvino
from tasks.kind import sigmoid

OURS, PLAIN = "Bucketline", "plain Celery"


class Timing(NamedTuple):
    rate: float
    lone_ms: float
    answers: list[Any]


def peers(name: str, task: str) -> Iterator[tuple[str, list[str], dict[str, str]]]:
    def install(folder: Path) -> None:  # apart, because celery-batches needs an older Celery
        pip = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "-q",
            "--no-warn-conflicts",
            "--target",
            str(folder),
        ]
        subprocess.run([*pip, "celery-batches", "celery[redis]<5.7"], check=True)

    path = [build_once(CACHE / "peer-packages", install), Path(__file__).parent]
    cores, engines = os.cpu_count() or 1, {PLAIN: "plain"}
    if task == "tasks.sample_prompt":
        engines["celery-batches"] = "fp32"
    else:
        # Where PyTorch must emulate bf16, that is several times slower than fp32.
        native = openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        precision = "bf16" if "BF16" in native else "fp32"
        engines[f"celery-batches + PyTorch {precision}"] = precision
        engines["celery-batches + OpenVINO"] = "openvino"
    for label, engine in engines.items():
        # A large model does best in one process with every core.
        processes = 1 if name == "classify-large" and engine != "plain" else cores
        pool = ["-P", "solo"] if processes == 1 else ["-c", str(processes)]
        gather = {"tasks.rerank": 16, "tasks.classify": 32}.get(task, 64)
        env = {
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "PEER": engine,
            "OPENVINO_TELEMETRY_OPTOUT": "1",
        }
        env |= {"THREADS": str(cores // processes), "GATHER": str(gather)}
        yield label, [sys.executable, "-m", "celery", "-A", "peer", "worker", *pool], env


def drain(server: Server, jobs: list[Job]) -> tuple[float, list[Any]]:
    """Seconds from pushing a backlog until its last result, and the results."""
    ids = [str(uuid.uuid4()) for _ in jobs]
    messages, started = list(map(message, jobs, ids, strict=True)), time.perf_counter()
    server.client.lpush("celery", *messages)
    server.wait(ids, 900, pause=0.0005 if len(jobs) == 1 else 0.01)
    seconds, states = time.perf_counter() - started, server.states(ids)
    if failed := [state for state in states if state["status"] != "SUCCESS"]:
        raise SystemExit(f"a job failed: {failed[0]['result']}")
    return seconds, [state["result"] for state in states]


def measure(jobs: list[Job], command: Any, env: dict[str, str], settings: dict[str, Any]) -> Timing:
    """The first eighth of the jobs warms up, nine go alone, and the rest go at once."""
    warm = len(jobs) // 8 + 1
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder)) as server,
        Node(server.url, Path(folder), command=command, env=env, **settings) as node,
    ):
        [first] = server.push(jobs[:1])
        until(lambda: server.state(first) or node.process.poll() is not None, 900)
        if node.process.poll() is not None:
            raise SystemExit(f"the worker stopped:\n{node.log.read_text()}")
        for _ in range(2):  # so that each process of a peer has loaded its model
            drain(server, jobs[:warm])
        lone = [time.sleep(0.1) or drain(server, [job])[0] for job in jobs[warm : warm + 9]]
        seconds, answers = drain(server, jobs[warm + 9 :])
    return Timing(len(answers) / seconds, 1000 * statistics.median(lone), answers)


def error(job: Job, answer: Any, reference: Any) -> float:
    """The largest difference in a score, from 0 to 1."""
    if job["task"] == "tasks.sample_prompt":
        return float(answer != reference)
    if job["task"] == "tasks.rerank":
        scale = sigmoid if job["kwargs"].get("raw_scores") or "meta" not in answer else float
        ours = {row["index"]: scale(row["relevance_score"]) for row in answer["results"]}
        return max(
            (
                abs(ours[row["index"]] - sigmoid(row["relevance_score"]))
                for row in reference["results"]
            ),
            default=0,
        )
    errors = [0.0]
    for head, wanted in reference["results"].items():
        got = answer["results"][head]
        pairs = zip(got, wanted, strict=False) if isinstance(wanted, list) else [(got, wanted)]
        for one, other in pairs:
            flipped = other["confidence"] - 0.5 if one["label"] != other["label"] else 0
            errors += [abs(one["confidence"] - other["confidence"]), flipped]
    return max(errors)


def top(answer: Any) -> Any:
    results = answer.get("results", answer)
    if isinstance(results, list):
        return [row["index"] for row in results[:1]]
    return [each.get("label") if isinstance(each, dict) else None for each in results.values()]


def race(name: str, jobs: list[Job], settings: dict[str, Any]) -> float:
    timings: dict[str, Timing] = {}
    for label, command, env in [*peers(name, jobs[0]["task"]), (OURS, WORKER, {})]:
        timing = timings[label] = measure(jobs, command, env, settings)
        got, wanted = timing.answers, timings[PLAIN].answers
        worst = max(map(error, jobs[-len(got) :], got, wanted, strict=True))
        same = map(operator.eq, map(top, got), map(top, wanted), strict=True)
        print(
            f"  {label:30} {timing.rate:9.1f} jobs/s  lone {timing.lone_ms:7.1f} ms",
            f" error {worst:.4f}  same top answer {statistics.mean(same):.1%}",
            flush=True,
        )
    ratio = timings.pop(OURS).rate / max(timing.rate for timing in timings.values())
    print(f"{name}: {ratio:.2f}x the best peer", flush=True)
    if worst > 0.02:
        raise SystemExit("the answers are not equal")
    return ratio


def chart(ratios: dict[str, float]) -> str:
    """An SVG bar chart."""
    unit, parts = 400 / max(*ratios.values(), 2), []
    for row, (name, ratio) in enumerate(ratios.items()):
        y = 40 + 30 * row
        parts += [
            f'<text x="120" y="{y + 15}" text-anchor="end">{name}</text>',
            f'<rect x="130" y="{y}" width="{ratio * unit:.0f}" height="20" fill="#3572a5"/>',
            f'<text x="{136 + ratio * unit:.0f}" y="{y + 15}">{ratio:.1f}x</text>',
        ]
    bottom, peer = 40 + 30 * len(ratios), f"{130 + unit:.0f}"
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="600" height="{bottom + 25}"',
            '     font-family="sans-serif" font-size="14">',
            '<rect width="100%" height="100%" fill="white"/>',
            '<text x="130" y="22" font-weight="bold">Jobs a second, against the best peer</text>',
            *parts,
            f'<path d="M{peer} 34V{bottom}" stroke="#222" stroke-dasharray="4 3"/>',
            f'<text x="{peer}" y="{bottom + 16}" text-anchor="middle">best peer</text>',
            "</svg>\n",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; default: all")
    parser.add_argument(
        "--jobs", type=Path, help="a job file of one task, run on the workload's model"
    )
    parser.add_argument("--chart", type=Path, help="where to write an SVG of the ratios")
    options, ratios = parser.parse_args(), {}
    if set(options.workloads) - set(WORKLOADS) or (options.jobs and len(options.workloads) != 1):
        parser.error(f"name some of {', '.join(WORKLOADS)}; with --jobs, exactly one")
    for name in options.workloads or WORKLOADS:
        workload, chance = WORKLOADS[name], random.Random(0)
        if options.jobs:
            lines = options.jobs.read_text(encoding="utf-8-sig").split("\n")
            jobs = [json.loads(line) for line in lines if line.strip()]
            if len(jobs) < 20:
                parser.error("a race needs 20 jobs or more")
        else:
            jobs = [workload.job(chance) for _ in range(workload.count)]
        given = {
            key: os.environ.get(f"BUCKETLINE_{key.upper()}", value)
            for key, value in workload.settings().items()
        }
        ratios[name] = race(name, jobs, given)
    if options.chart:
        options.chart.write_text(chart(ratios))


if __name__ == "__main__":
    main()
