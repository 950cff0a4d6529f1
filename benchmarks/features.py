"""Everything but the race: start-up, latency, memory, odd inputs, producers and Redis's share.

python -m benchmarks.features [SECTION ...]
"""

import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
from celery import Celery, chord
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import workloads
from benchmarks.proxy import Proxy
from benchmarks.race import drain
from benchmarks.rig import COMMAND, Job, Node, Server, message, until
from benchmarks.workloads import WORKLOADS, classify, draw, prose, rerank
from bucketline import Client
from bucketline.wire import RESULT_PREFIX, queue_lists
from models.runtimes.openvino.buckets import LENGTHS
from worker.cli.private import free_port

chance = random.Random(1)


@contextmanager
def fleet(**settings: object) -> Iterator[tuple[Server, Node]]:
    chosen = {"classifier": "toy", "prompt_bank": "toy"} | settings
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder)) as server,
        Node(server.url, Path(folder), **chosen) as node,
    ):
        yield server, node


def show(what: str, value: float, unit: str) -> None:
    print(f"{what:58} {value:10.1f} {unit}", flush=True)


def rate(server: Server, jobs: list[Job]) -> float:
    return len(jobs) / drain(server, jobs)[0]


def classifying(text: str, labels: list[str]) -> Job:
    return {"task": "tasks.classify", "kwargs": {"text": text, "tasks": {"topic": labels}}}


def start_up() -> None:
    times = []
    for _ in range(4):  # the first may build
        job, started = rerank(chance, 12, 25), time.perf_counter()
        with fleet() as (server, _):
            server.run([job])
            times.append(time.perf_counter() - started)
    show("start of Redis and worker to first rerank result", statistics.median(times[1:]), "s")
    code = "import time; t = time.time(); from bucketline import Client; print(time.time() - t)"
    show(
        "import of the client",
        1000 * float(subprocess.check_output([sys.executable, "-c", code])),
        "ms",
    )


def fairness() -> None:
    for name in (workloads.TINYBERT, workloads.MINILM):
        with fleet(reranker=name) as (server, _):
            small = [rerank(chance, 10, 25) for _ in range(18)]
            rate(server, small)
            idle = statistics.median(drain(server, [job])[0] for job in small)
            [huge], beside = server.push([rerank(chance, 1000, 300)]), []
            while not server.state(huge):
                beside.append(drain(server, [chance.choice(small)])[0])
                time.sleep(0.03)
        show(f"{name[23:]}: 10 documents, idle node", 1000 * idle, "ms")
        show(f"{name[23:]}: beside a 1,000-document job", 1000 * statistics.median(beside), "ms")


def live() -> None:
    """Lone jobs of 10 documents on MiniLM, five a second, beside a backlog."""
    backlogs = {
        "8 passages a job": [rerank(chance, 8, 120) for _ in range(2600)],
        "1,000 passages a job": [rerank(chance, 1000, 120) for _ in range(21)],
    }
    places = {"by priority": queue_lists("celery")[3], "by queue": "bucketline"}
    small, warm_up = [rerank(chance, 10, 25) for _ in range(10)], backlogs["8 passages a job"][:60]
    for (what, backlog), (how, key) in itertools.product(backlogs.items(), places.items()):
        with fleet(reranker=workloads.MINILM, metrics_port=(port := free_port())) as (server, _):
            server.run(warm_up, key)
            idle = [statistics.median(lone(server, job) for _ in range(5)) for job in small]
            server.push(backlog, key)
            time.sleep(10)  # until the node no longer expects live jobs
            counts, times = [total(port, "real")], [time.perf_counter()]
            beside = []
            for sleep, rounds in ((8, 0), (0, 20), (10, 0), (8, 0)):
                time.sleep(sleep)
                for job, alone in list(zip(small, idle, strict=True)) * rounds:
                    time.sleep(chance.uniform(0.1, 0.2))
                    beside.append(lone(server, job) / alone)
                counts.append(total(port, "real"))
                times.append(time.perf_counter())
            if not server.leased():
                sys.exit("the backlog ended too soon")
        before, together, _, after = np.diff(counts) / np.diff(times)
        p95, typical = statistics.quantiles(beside, n=20)[-1], 1000 * statistics.median(idle)
        show(f"{what}, {how}: p95", p95, f"times its idle time of {typical:.0f} ms")
        show("  tokens a second", 200 * together / (before + after), "% of the backlog's alone")


def lone(server: Server, job: Job) -> float:
    """Seconds to a job's result. Polling for it would take a share of the cores."""
    job_id = str(uuid.uuid4())
    with server.client.pubsub() as results:
        results.subscribe(RESULT_PREFIX + job_id)
        results.get_message(timeout=60)
        raw, started = message(job, job_id), time.perf_counter()
        server.client.lpush("celery", raw)
        results.get_message(timeout=600)
        return time.perf_counter() - started


def distance() -> None:
    """Draws through a relay that makes each round trip 40 ms."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder)) as server,
        closing(Proxy(server.port, delay=0.02)) as relay,
        Node(relay.url, Path(folder), prompt_bank="toy"),
    ):
        server.run([draw(chance)])
        show(
            "draws, Redis 40 ms away", rate(server, [draw(chance) for _ in range(16_000)]), "jobs/s"
        )


def crowds() -> None:
    """What must not slow a node or Redis: jobs that are not due, and another app's tasks."""
    due = (datetime.now(UTC) + timedelta(days=1)).isoformat().encode()
    changes = {
        "jobs due tomorrow": (b'"expires":null', b'"eta":"%s"' % due),
        "tasks of another app": (b"tasks.sample_prompt", b"mail.send"),
    }
    for what, change in changes.items():
        with fleet() as (server, node):
            server.run([draw(chance)])
            server.client.config_set("slowlog-log-slower-than", 1000, "slowlog-max-len", 10**6)
            before, started = node.megabytes(), time.perf_counter()
            for chunk in range(100):
                raws = (message(draw(chance), f"{chunk}-{n}") for n in range(1000))
                server.client.lpush("celery", *(raw.replace(*change) for raw in raws))
            server.run([draw(chance)])
            show(f"100,000 {what}: to a draw behind them", time.perf_counter() - started, "s")
            show("  the node grew", node.megabytes() - before, "MB")
            show(
                "  draws behind them", rate(server, [draw(chance) for _ in range(16_000)]), "jobs/s"
            )
            node.process.terminate()
            node.process.wait()
            slow = server.client.slowlog_get(10**6)
            scripts = [each["duration"] for each in slow if each["command"].startswith(b"EVAL")]
            show("  the longest script", max(scripts, default=1000) / 1000, "ms")


def two_models() -> None:
    kinds = [
        [rerank(chance, 12, 25) for _ in range(1500)],
        [classify(chance, 4) for _ in range(6000)],
    ]
    mixed = chance.sample(kinds[0] + kinds[1], 7500)
    with fleet() as (server, _):
        rate(server, mixed)
        apart, together = sum(drain(server, jobs)[0] for jobs in kinds), drain(server, mixed)[0]
    show("two busy models: time together, against one by one", 100 * together / apart, "%")


def scale() -> None:
    """Rate, slot fill and memory, on the race's backlog and on ten times as much."""
    for name in ("rerank-short", "classify-tiny", "sample", "rerank-long"):
        workload, port = WORKLOADS[name], free_port()
        with fleet(metrics_port=port, **workload.settings()) as (server, node):
            rate(server, [workload.job(chance) for _ in range(workload.count // 8)])
            for times in (1, 10):
                jobs = [workload.job(chance) for _ in range(workload.count * times)]
                show(
                    f"{name}: {len(jobs)} jobs",
                    rate(server, jobs),
                    f"jobs/s, {node.megabytes():.0f} MB",
                )
            if name != "sample":
                show(f"{name}: slots with real tokens", fill(port), "%")


def total(port: int, kind: str) -> float:
    """A node's real or padded tokens so far."""
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
        families = {
            each.name: each for each in text_string_to_metric_families(reply.read().decode())
        }
    return sum(sample.value for sample in families[f"bucketline_{kind}_tokens"].samples)


def fill(port: int) -> float:
    return 100 * total(port, "real") / total(port, "padded")


def memory() -> None:
    """After lone jobs and a backlog, with documents of every length."""
    for name in ("rerank-short", "rerank-long", "rerank-multi"):
        with fleet(**WORKLOADS[name].settings()) as (server, node):
            for words in range(5, 400, 8):
                server.run([rerank(chance, 1, words)])
            rate(server, [rerank(chance, 8, chance.randrange(5, 300)) for _ in range(150)])
            show(f"{name}: memory", node.megabytes(), "MB")


def large() -> None:
    for precision in ("half", "fp32"):
        with fleet(precision=precision, classifier=workloads.decide_shape()) as (server, node):
            [state] = server.run([classify(chance)])  # builds, if need be
            what = f"Decide's shape in {state['result']['meta']['precision']}"
            for words in (length - 10 for length in LENGTHS):
                server.run([classifying("my " * words, ["bug"])] * (1 + 640 // words))
            jobs = [classify(random.Random(number), 4) for number in range(60)]
            show(what, rate(server, jobs), "jobs/s")
            show(f"{what}: memory, with every length used", node.megabytes(), "MB")


def coreml_build() -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [COMMAND, "build", workloads.decide_shape(), "--out", Path(folder, "build")]
        _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)  # it prints time and size
    if status:
        sys.exit("the build failed")
    kilobytes = usage.ru_maxrss / (1024 if sys.platform == "darwin" else 1)
    show("Decide's shape: peak memory of a Core ML build", kilobytes / 1024, "MB")


def inputs() -> None:
    def foreign(first: int, last: int, spaces: float) -> str:
        return "".join(
            " " if chance.random() < spaces else chr(chance.randint(first, last)) for _ in range(45)
        )

    def reranking(text: Any) -> Job:
        return {
            "task": "tasks.rerank",
            "kwargs": {"query": text()[:12], "documents": [text() for _ in range(12)]},
        }

    labels = [f"{word} {n}" for n in range(11) for word in workloads.HEADS["topic"]]
    bulk = {
        "task": "tasks.sample_prompts",
        "kwargs": {"draws": [draw(chance)["kwargs"] for _ in range(10_000)]},
    }
    cases = {
        "rerank, 12 Chinese sentences": [
            reranking(lambda: foreign(0x4E00, 0x9FA5, 0)) for _ in range(600)
        ],
        "rerank, 12 sentences of random Cyrillic words": [
            reranking(lambda: foreign(0x430, 0x44F, 0.15)) for _ in range(600)
        ],
        "rerank, chunk, 10 documents of 2,000 words": [
            rerank(chance, 10, 2000, "chunk") for _ in range(20)
        ],
        "rerank, chunk, 10 documents of 20,000 words": [
            rerank(chance, 10, 20_000, "chunk") for _ in range(3)
        ],
        "classify, 77 labels": [classifying(prose(chance, 8), labels) for _ in range(400)],
        "classify, Chinese": [
            classifying(foreign(0x4E00, 0x9FA5, 0), labels[:5]) for _ in range(3000)
        ],
        "classify, chunk, 2,000 words": [
            classifying(prose(chance, 2000), labels[:5]) for _ in range(30)
        ],
    }
    with fleet() as (server, _):
        server.run([rerank(chance, 2, 5), classifying("返金。", labels[:5])])
        for what, jobs in cases.items():
            seconds, results = drain(server, jobs)
            tokens = sum(result["meta"]["tokens"] for result in results)
            show(what, len(jobs) / seconds, f"jobs/s, {tokens / seconds:,.0f} tokens/s")
        show("sample_prompts, 10,000 a job", 10_000 * rate(server, [bulk] * 20), "draws/s")


def producers() -> None:
    jobs = [draw(chance) for _ in range(20_000)]

    def timed(what: str, count: int, work: Any) -> None:
        started = time.perf_counter()
        work()
        show(what, count / (time.perf_counter() - started), "jobs/s")

    with (
        fleet() as (server, node),
        Client(server.url) as client,
        Celery(broker=server.url, backend=server.url) as app,
    ):
        server.run(jobs[:100])
        send = [app.signature(job["task"], kwargs=job["kwargs"]) for job in jobs[:3000]]
        timed(
            "draws: send_task loop, then get",
            3000,
            lambda: [
                sent.get()
                for sent in [
                    app.send_task(job["task"], kwargs=job["kwargs"]) for job in jobs[:3000]
                ]
            ],
        )
        started = time.perf_counter()
        joined = chord(send, send[0].clone().set(immutable=True), app=app).delay()
        joined.get()
        show("draws: a chord, then get", 3000 / (time.perf_counter() - started), "jobs/s")
        joined.parent.get()  # unread parts would call Redis at exit, when it is gone
        timed(
            "draws: client, one at a time",
            1000,
            lambda: [client.sample_prompt(**job["kwargs"]) for job in jobs[:1000]],
        )
        timed("draws: client.stream", len(jobs), lambda: sum(1 for _ in client.stream(jobs)))
        file = node.log.with_name("jobs.jsonl")
        command = [COMMAND, "submit", "--fresh", file]
        env = os.environ | {"BUCKETLINE_REDIS_URL": server.url}
        for count in (20_000, 200_000):
            file.write_text("".join(json.dumps(draw(chance)) + "\n" for _ in range(count)))
            timed(
                f"draws: bucketline submit, {count} lines",
                count,
                lambda: subprocess.run(command, env=env, capture_output=True, check=True),
            )


def redis_share() -> None:
    """What one job costs Redis. The producer's push is counted, and its polling is not."""
    for name in ("sample", "classify-tiny", "rerank-short"):
        workload = WORKLOADS[name]
        jobs = [workload.job(chance) for _ in range(workload.count)]
        with fleet(**workload.settings()) as (server, _):
            server.run(jobs[:20])
            messages, before = (
                [message(job, f"{n:036}") for n, job in enumerate(jobs)],
                server.client.info(),
            )
            server.client.lpush("celery", *messages)
            until(lambda: not server.client.llen("celery") and not server.leased(), pause=0.2)
            after = server.client.info()
        each = {
            key: (after[key] - value) / len(jobs)
            for key, value in before.items()
            if isinstance(value, int | float)
        }
        print(
            f"{name:14} {each['total_commands_processed']:5.1f} commands,"
            f" {each['total_reads_processed']:5.2f} reads,"
            f" {1e6 * (each['used_cpu_user'] + each['used_cpu_sys']):4.0f} us of CPU,"
            f" {each['total_net_input_bytes'] + each['total_net_output_bytes']:6.0f} bytes moved,"
            f" message {statistics.mean(map(len, messages)):5.0f} bytes,"
            f" result {each['used_memory']:5.0f} bytes"
        )


def recovery() -> None:
    with fleet(reranker=workloads.MINILM) as (server, node):
        server.push([rerank(chance, 1000, 300)])
        until(server.leased)
        node.kill()
        started = time.perf_counter()
        with Node(server.url, node.log.parent, "-Q", "other"):
            until(lambda: server.client.llen("celery"))
        show("SIGKILL to jobs back in the queue, 30 s lease", time.perf_counter() - started, "s")


SECTIONS = {
    each.__name__: each
    for each in (
        start_up,
        fairness,
        live,
        distance,
        crowds,
        two_models,
        scale,
        memory,
        large,
        coreml_build,
        inputs,
        producers,
        redis_share,
        recovery,
    )
}

if __name__ == "__main__":
    if set(sys.argv[1:]) - set(SECTIONS):
        sys.exit(f"sections: {', '.join(SECTIONS)}")
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
