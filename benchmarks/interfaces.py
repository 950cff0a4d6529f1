"""The ways in that are not Celery's: the sampler in process, the gateway, and the metrics port.

python -m benchmarks.interfaces [SECTION ...] [--jobs FILE]
"""

import argparse
import asyncio
import hashlib
import http.client
import json
import pickle
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks import workloads
from benchmarks.features import chance, fleet, show
from benchmarks.rig import Gateway, Job
from bucketline import Client, PromptSampler
from bucketline.jobs import parse_line
from models.sources import TOY_BANK
from worker.cli.private import free_port

CALLERS = 256


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def plain_rule(rows: Any, task: str, canonical: str, episode: Any, frame: Any) -> dict[str, Any]:
    """A training draw as docs/jobs.md states it, with no checks."""
    prompt_id, row = rows[task, canonical]
    key = ["v16-language-v1", 0, 0, str(episode), int(frame), 0, "train"]
    digest = hashlib.sha256(json.dumps(key, separators=(",", ":")).encode()).digest()
    text, variant = canonical, "canonical"
    if int.from_bytes(digest[:8]) / 2**64 >= 0.2:
        entry = int.from_bytes(digest[8:16]) % len(row["train"])
        text, variant = row["train"][entry], f"train:{entry}"
    return {
        "prompt": text,
        "task": text,
        "prompt_id": prompt_id,
        "prompt_variant": variant,
        "language_seed": 0,
        "language_epoch": 0,
    }


def sampler(_: list[Job]) -> None:
    row = json.loads(TOY_BANK.read_bytes())["prompts"]["fold_towel/0"]
    for size in (2, 10_000):
        prompts = {f"t{n}/0": row | {"task": f"t{n}"} for n in range(size)}
        with tempfile.NamedTemporaryFile("w") as file:
            json.dump({"sampling": {"canonical_probability": 0.2}, "prompts": prompts}, file)
            file.flush()
            ours = PromptSampler(file.name)
            read = json.loads(Path(file.name).read_bytes())["prompts"]
            rows = {(each["task"], each["canonical"]): (name, each) for name, each in read.items()}
            show(f"{size} rows: to load", 1000 * seconds(partial(PromptSampler, file.name)), "ms")
        show(
            f"{size} rows: to unpickle",
            1000 * seconds(partial(pickle.loads, pickle.dumps(ours))),
            "ms",
        )
        for what, episode, frame in (
            ("str and int", "ep-{}".format, int),
            ("NumPy", np.int64, np.int64),
        ):
            draws = [
                (f"t{n // 300 % size}", row["canonical"], episode(n // 300), frame(n % 300))
                for n in chance.choices(range(3_000_000), k=20_000)
            ]
            rules = {"PromptSampler": ours.sample, "the plain rule": partial(plain_rule, rows)}
            assert (
                len({json.dumps([rule(*each) for each in draws]) for rule in rules.values()}) == 1
            )
            for name, rule in rules.items():
                best = min(seconds(partial(_draw_all, rule, draws)) for _ in range(9))
                show(f"{size} rows, {what}: {name}", len(draws) / best, "draws/s")


def _draw_all(rule: Callable[..., object], draws: list[Any]) -> None:
    for task, canonical, episode, frame in draws:
        rule(task, canonical, episode, frame)


@contextmanager
def served() -> Iterator[tuple[Client, Gateway]]:
    with (
        fleet(reranker=workloads.TINYBERT) as (server, node),
        Gateway(server.url, node.log.parent) as gateway,
        Client(server.url) as client,
    ):
        yield client, gateway


def as_request(job: Job) -> tuple[str, bytes]:
    """The path and body that ask the gateway for the same work."""
    arguments = job["kwargs"]
    if job["task"] != "tasks.rerank":
        return "/" + job["task"].removeprefix("tasks."), json.dumps(arguments).encode()
    cut = {"max_chunks_per_doc": 1} if arguments.get("overflow") == "truncate" else {}
    return "/v2/rerank", json.dumps(arguments | cut).encode()


def fetch(connection: http.client.HTTPConnection, path: str, body: bytes | None = None) -> bytes:
    connection.request("POST" if body else "GET", path, body)
    response = connection.getresponse()
    assert response.status == 200, response.read()
    return response.read()


def lone(jobs: list[Job]) -> None:
    """Each job goes both ways in turn, so that the machine's drift cancels."""
    draws = [workloads.draw(chance)["kwargs"] for _ in range(10_000)]
    cases = {
        "rerank-short": jobs[:400],
        "1,000 documents": [workloads.rerank(chance, 1000, 25)] * 10,
        "classify-tiny": [workloads.classify(chance) for _ in range(200)],
        "one draw": [{"task": "tasks.sample_prompts", "kwargs": {"draws": draws[:1]}}] * 200,
        "10,000 draws": [{"task": "tasks.sample_prompts", "kwargs": {"draws": draws}}] * 5,
    }
    with (
        served() as (client, gateway),
        closing(http.client.HTTPConnection("127.0.0.1", gateway.port)) as connection,
    ):
        ways = {
            "Client": lambda job: client.send(parse_line(job)).result(),
            "HTTP": lambda job: json.loads(fetch(connection, *as_request(job))),
        }
        for what, case in cases.items():
            list(client.stream(case[:100]))
            times = [[seconds(partial(way, job)) for way in ways.values()] for job in case]
            for name, each in zip(ways, zip(*times, strict=True), strict=True):
                show(f"{what}, alone: {name}", 1000 * statistics.median(each), "ms")


async def call_in_turn(port: int, jobs: Iterator[Job]) -> None:
    """One caller. An HTTP library would take a good share of the cores that are being measured."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for path, body in map(as_request, jobs):
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        writer.write(head.encode() + body)
        reply = await reader.readuntil(b"\r\n\r\n")
        assert reply.startswith(b"HTTP/1.1 200"), reply
        json.loads(await reader.readexactly(int(re.findall(rb"content-length: (\d+)", reply)[0])))
    writer.close()


def loaded(jobs: list[Job]) -> None:
    jobs = jobs * -(-2000 // len(jobs))

    async def call() -> None:
        unsent = iter(jobs)
        await asyncio.gather(*(call_in_turn(gateway.port, unsent) for _ in range(CALLERS)))

    with served() as (client, gateway):
        ways = {
            "Client.stream": lambda: [each.result() for each in client.stream(jobs)],
            f"HTTP, {CALLERS} callers": lambda: asyncio.run(call()),
        }
        list(client.stream(jobs[:800]))
        process = psutil.Process(gateway.process.pid)
        before = sum(process.cpu_times()[:2])
        times = [[seconds(way) for way in ways.values()] for _ in range(3)]
        for name, each in zip(ways, zip(*times, strict=True), strict=True):
            show(f"rerank-short: {name}", len(jobs) / statistics.median(each), "jobs/s")
        spent = sum(process.cpu_times()[:2]) - before
        show("the gateway's CPU for each request", 1e6 * spent / (3 * len(jobs)), "µs")
        show("the gateway's memory", gateway.megabytes(), "MiB")


def scrape(jobs: list[Job]) -> None:
    with fleet(metrics_port=(port := free_port())) as (server, _):
        server.run(jobs[:10])
        connection = http.client.HTTPConnection("127.0.0.1", port)
        for depth in (0, 100_000):
            for _ in range(depth // 1000):
                server.push([{"task": "another.app", "kwargs": {}}] * 1000)
            time.sleep(2)
            times = [seconds(partial(fetch, connection, "/metrics")) for _ in range(30)]
            show(f"/metrics with {depth} messages waiting", 1000 * statistics.median(times), "ms")


SECTIONS = {each.__name__: each for each in (sampler, lone, loaded, scrape)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=", ".join(SECTIONS))
    parser.add_argument("--jobs", type=Path, help="rerank jobs, in place of generated ones")
    given = parser.parse_args()
    if set(given.sections) - set(SECTIONS):
        parser.error(f"sections: {', '.join(SECTIONS)}")
    if given.jobs:
        reranks = [json.loads(line) for line in given.jobs.read_text().splitlines()]
    else:
        reranks = [workloads.WORKLOADS["rerank-short"].job(chance) for _ in range(1000)]
    for section in given.sections or SECTIONS:
        SECTIONS[section](reranks)
