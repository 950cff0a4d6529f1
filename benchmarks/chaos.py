"""Mixed jobs on four workers, with a random fault every few seconds. Exits with 1 on any harm.

python -m benchmarks.chaos [--jobs 100000] [--seed 0]
"""

import argparse
import json
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import redis
from celery import Celery, chain

from benchmarks import workloads
from benchmarks.rig import Job, Node, Server, message, until
from bucketline.address import Address
from bucketline.jobs import parse_line
from bucketline.sampler import PromptSampler
from bucketline.wire import RESULT_PREFIX, queue_lists
from models.sources import TOY_BANK
from worker.queue.fleet import Fleet

LEASE = 3
JOBS_PER_SECOND = 600


class Chaos:
    """The first node is paused and loses its models, but is never ended: its memory is watched.

    The last has no model or bank that works.
    """

    def __init__(self, server: Server, folder: Path, chance: random.Random) -> None:
        self.server, self.folder, self.chance = server, folder, chance
        self.nodes = [self.new_node(at) for at in range(4)]
        self.faults: Counter[str] = Counter()
        self.garbage: set[bytes] = set()
        self.foreign: list[bytes] = []
        self.chained: dict[str, Job] = {}  # both steps of each chain
        self.memory: list[float] = []

    def new_node(self, at: int) -> Node:
        absent = dict.fromkeys(("classifier", "reranker"), self.folder / "absent")
        models = absent if at == 3 else {"classifier": "toy", "prompt_bank": "toy"}
        return Node(self.server.url, self.folder, lease_seconds=LEASE, **models)

    def run(self, stop: threading.Event) -> None:
        faults = [self.kill_node, self.stop_node, self.pause_node, self.kill_model]
        faults += [self.kill_redis, self.drop_connections, self.push_garbage]
        faults += [self.push_foreign, self.fill_with_chains]
        while not stop.wait(self.chance.uniform(1, 4)):
            self.memory.append(psutil.Process(self.nodes[0].process.pid).memory_info().rss / 2**20)
            fault = self.chance.choice(faults)
            fault()
            self.faults[fault.__name__] += 1

    def replace_node(self, how: int) -> None:
        at = self.chance.randint(1, 3)
        self.nodes[at].process.send_signal(how)
        self.nodes[at].process.wait(60)
        self.nodes[at] = self.new_node(at)

    def kill_node(self) -> None:
        self.replace_node(signal.SIGKILL)

    def stop_node(self) -> None:
        self.replace_node(signal.SIGTERM)

    def pause_node(self) -> None:
        process = self.chance.choice(self.nodes).process
        process.send_signal(signal.SIGSTOP)
        time.sleep(self.chance.uniform(0.5, 2) * LEASE)
        process.send_signal(signal.SIGCONT)

    def kill_model(self) -> None:
        with suppress(IndexError, psutil.NoSuchProcess):
            self.chance.choice(self.chance.choice(self.nodes).children()).kill()

    def kill_redis(self) -> None:
        self.server.kill()
        time.sleep(self.chance.uniform(0, 1.5) * LEASE)
        self.server.start()

    def drop_connections(self) -> None:
        self.server.client.client_kill_filter(_type="normal")

    def push_garbage(self) -> None:
        self.garbage.add(junk := self.chance.randbytes(40))
        self.server.client.lpush("celery", junk)

    def push_foreign(self) -> None:
        job = {"task": "mail.send", "kwargs": {}}
        theirs = [message(job, f"theirs-{len(self.foreign) + n}") for n in range(500)]
        self.server.client.lpush("celery", *theirs)
        self.foreign += theirs

    def fill_with_chains(self) -> None:
        with Celery(broker=self.server.url, set_as_current=False) as app:
            for _ in range(200):
                jobs = {f"chained-{len(self.chained) + n}": make_job(self.chance) for n in (0, 1)}
                steps = [
                    app.signature(job["task"], kwargs=job["kwargs"], task_id=each, immutable=True)
                    for each, job in jobs.items()
                ]
                chain(*steps, app=app).delay()
                self.chained |= jobs
        self.server.client.config_set("maxmemory", 1)
        time.sleep(self.chance.uniform(0.5, 2) * LEASE)
        self.server.client.config_set("maxmemory", 0)


def make_job(chance: random.Random) -> Job:
    roll = chance.random()
    if roll < 0.7:
        return workloads.draw(chance)
    return workloads.classify(chance) if roll < 0.85 else workloads.rerank(chance, 3, 20)


def produce(url: str, jobs: dict[str, Job], chance: random.Random) -> dict[str, bytes]:
    """Push at a steady pace, some jobs twice. Returns each result as it was first seen."""
    client, ids = Address.parse(url).connect(patient=True), list(jobs)
    first: dict[str, bytes] = {}
    pending: list[str] = []
    sent, deadline = 0, float("inf")
    while len(first) < len(ids) and time.monotonic() < deadline:
        if fresh := ids[sent : sent + JOBS_PER_SECOND // 10]:
            again = [ids[chance.randrange(max(sent - 300, 0), sent + 1)]]
            queue = chance.choice([*queue_lists("celery"), *queue_lists("bucketline")])
            with suppress(redis.OutOfMemoryError):
                client.lpush(queue, *(message(jobs[each], each) for each in fresh + again))
                sent, pending, deadline = sent + len(fresh), pending + fresh, time.monotonic() + 300
        stored = client.mget([RESULT_PREFIX + each for each in pending])
        first |= {each: result for each, result in zip(pending, stored, strict=True) if result}
        pending = [each for each in pending if each not in first]
        time.sleep(0.1)
    return first


def harms(chaos: Chaos, jobs: dict[str, Job], first: dict[str, bytes]) -> dict[str, int]:
    client, bank = chaos.server.client, PromptSampler(TOY_BANK)
    jobs, fleet = jobs | chaos.chained, Fleet(client)

    def unfinished() -> int:
        found = fleet.status()
        queued = sum(found["queues"].values()) - len(chaos.foreign)
        return int(queued + found["scheduled"] + found["leased"])

    with suppress(TimeoutError):
        until(lambda: not unfinished(), 10 * LEASE, 0.5)
    final = dict(zip(jobs, client.mget([RESULT_PREFIX + each for each in jobs]), strict=True))
    states = {each: json.loads(stored) for each, stored in final.items() if stored}
    draws = (each for each in states if jobs[each]["task"] == "tasks.sample_prompt")
    third = len(chaos.memory) // 3 + 1
    growth = statistics.median(chaos.memory[-third:]) - statistics.median(
        chaos.memory[third // 2 : third + 1]
    )
    print(f"the surviving worker: {chaos.memory[-1]:.0f} MB, {growth:+.1f} MB over the run")
    return {
        "lost": len(jobs) - len(states),
        "failed": sum(state["status"] != "SUCCESS" for state in states.values()),
        "stuck": unfinished(),
        "foreign tasks moved": int(client.lrange("celery", 0, -1) != chaos.foreign[::-1]),
        "changed": sum(final[each] != stored for each, stored in first.items()),
        "wrong draws": sum(
            states[each]["result"] != bank.answer(parse_line(jobs[each])) for each in draws
        ),
        "wrong dead letters": len(set(client.hvals("bucketline:dead")) ^ chaos.garbage),
        "nodes that died": sum(node.process.poll() is not None for node in chaos.nodes),
        "memory grew": int(growth > 25),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance, stop, started = random.Random(options.seed), threading.Event(), time.monotonic()
    jobs = {f"job-{number}": make_job(chance) for number in range(options.jobs)}
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder), "--appendonly", "yes", "--appendfsync", "always") as server,
    ):
        chaos = Chaos(server, Path(folder), random.Random(options.seed))
        faults = threading.Thread(target=chaos.run, args=(stop,))
        try:
            faults.start()
            first = produce(server.url, jobs, chance)
            ran_throughout = faults.is_alive()
            stop.set()
            faults.join()
            found = harms(chaos, jobs, first) | {"faults stopped early": int(not ran_throughout)}
        finally:
            stop.set()
            for node in chaos.nodes:
                node.kill()
    print(f"{len(jobs)} jobs in {time.monotonic() - started:.0f} s", chaos.faults, found, sep="\n")
    sys.exit(any(found.values()))


if __name__ == "__main__":
    main()
