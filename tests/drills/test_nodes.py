"""Nodes that are killed, paused and stopped."""

import json
import signal
import time
from datetime import UTC, datetime, timedelta

import pytest
from celery import chord

from benchmarks.rig import message, until
from tests.conftest import get, hooked, is_gone, status, stock_celery
from tests.support.jobs import draw, expected_draw, failure, rerank, succeeded
from tests.support.messages import KWARGS, envelope
from worker.cli.private import free_port


def test_jobs_of_a_node_killed_mid_batch_return_to_the_front_of_their_lists(redis, start, faults):
    doomed = start("-Q", "celery,other", env=faults.env, lease_seconds=1)
    held = [message(rerank(faults.gate), f"held-{n}") for n in range(3)]
    redis.client.lpush("celery\x06\x166", *held)
    redis.client.lpush("other", elsewhere := message(rerank(faults.gate), "elsewhere", "wrong"))
    faults.reached()
    until(lambda: redis.leased() == 4)
    doomed.kill()
    redis.client.lpush("celery\x06\x166", newer := message(rerank(), "newer"))
    start("-Q", "unrelated", lease_seconds=1)
    until(lambda: not redis.leased())
    assert redis.client.lrange("celery\x06\x166", 0, -1) == [newer, *reversed(held)]
    assert redis.client.lrange("other", 0, -1) == [elsewhere]
    start("-Q", "celery,other")
    assert succeeded(redis.states(["held-0", "held-1", "held-2", "elsewhere", "newer"]))
    assert redis.client.keys("bucketline:[hr]*") == []


def test_a_job_pushed_to_a_paused_node_that_is_then_killed_is_not_lost(redis, start):
    paused = start(lease_seconds=1)
    redis.run([draw()])
    paused.process.send_signal(signal.SIGSTOP)
    ids = redis.push([draw(1)])
    paused.kill()
    start(lease_seconds=1)
    assert succeeded(redis.states(ids))


def test_a_node_that_wakes_after_its_lease_changes_no_result(redis, start, faults):
    sleeper = start(env=faults.env, lease_seconds=1)
    [job_id] = redis.push([rerank(faults.gate)])
    faults.reached()
    sleeper.process.send_signal(signal.SIGSTOP)
    other = start(lease_seconds=1)
    [first] = redis.states([job_id])
    other.kill()
    faults.open()
    sleeper.process.send_signal(signal.SIGCONT)
    assert succeeded(redis.run([rerank()]))
    until(lambda: not redis.leased())
    assert redis.state(job_id) == first


def test_a_model_call_longer_than_the_lease_runs_once(redis, start, faults):
    nodes = [start(env=faults.env, lease_seconds=2) for _ in range(2)]
    until(lambda: all(node.events("node.ready") for node in nodes))
    duplicate = message(rerank(faults.gate, ["one row, so one call"]), "slow")
    redis.client.lpush("celery", duplicate)
    faults.reached()
    for _ in range(6):  # copies, for either node to claim
        redis.client.lpush("celery", duplicate)
        time.sleep(1)
    faults.open()
    assert succeeded(redis.states(["slow"]))
    until(lambda: not redis.leased())
    assert faults.entries() == 1
    assert not any(node.events("jobs.recovered") for node in nodes)


def test_a_thousand_jobs_with_one_eta_outlive_their_node(redis, start):
    doomed = start(lease_seconds=1)
    redis.run([draw()])
    eta = datetime.now(UTC) + timedelta(seconds=6)
    ids = [f"eta-{n}" for n in range(1000)]
    redis.client.lpush(
        "celery", *(envelope(each, headers={"eta": eta.isoformat()}) for each in ids)
    )
    assert succeeded(redis.run([draw()]))
    doomed.kill()
    start(lease_seconds=1)
    states = redis.states(ids)
    assert succeeded(states)
    assert min(datetime.fromisoformat(state["date_done"]) for state in states) >= eta


def test_sigterm_finishes_what_has_started_and_leaves_the_rest(redis, start, faults):
    node = start(env=faults.env, drain_seconds=60)
    [running] = redis.push([rerank(faults.gate)])
    faults.reached()
    children = node.children()
    node.process.terminate()
    until(lambda: node.events("node.draining"))
    redis.client.lpush("celery", later := envelope("later"))
    faults.open()
    assert node.process.wait(60) == 0
    assert redis.state(running)["status"] == "SUCCESS"
    assert all(map(is_gone, children))
    assert redis.client.lrange("celery", 0, -1) == [later]
    assert redis.client.keys("bucketline:[hln]*") == []


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGQUIT])
def test_a_job_that_outlasts_the_drain_is_handed_back(how, redis, start, faults):
    node = start(env=faults.env, drain_seconds=0.5)
    [job_id] = redis.push([rerank(faults.gate)])
    faults.reached()
    node.process.send_signal(how)
    node.process.wait(60)
    assert (redis.client.llen("celery"), redis.leased(), redis.state(job_id)) == (1, 0, None)


def test_no_model_process_outlives_its_worker_even_when_hung(redis, start, faults, tmp_path):
    node = start(env=faults.env)
    redis.push([rerank(faults.hang)])
    until((tmp_path / "hung").exists)
    [model] = node.children()
    node.process.kill()
    assert until(lambda: is_gone(model), 20)


def test_a_job_that_kills_workers_is_stopped_and_its_neighbours_are_not(redis, start):
    poison, *innocent = redis.push([draw(episode_uid="poison"), draw(1), draw(2)])
    for deaths in range(10):  # noqa: B007
        node = start(env=hooked(poison="poison"), lease_seconds=1)
        until(lambda node=node: node.process.poll() is not None or redis.state(poison))
        if redis.state(poison):
            break
    assert deaths == 5
    assert "killed its worker 3 times" in failure(redis.state(poison))
    assert succeeded(redis.states(innocent))
    assert redis.client.hlen("bucketline:dead") == 1


def test_a_job_on_a_node_that_is_killed_again_and_again_is_not_blamed(redis, start, faults):
    ids = redis.push([rerank(faults.gate, ["one row, so one call"])])
    for attempt in range(6):
        node = start(env=faults.env, lease_seconds=1)
        if attempt < 3:  # the third is a trial
            until(lambda attempt=attempt: faults.entries() > attempt)
        else:
            until(lambda node=node: node.events("model.ready"))
            time.sleep(0.5)
        node.kill()
    faults.open()
    start(lease_seconds=1)
    assert succeeded(redis.states(ids))
    assert not redis.client.exists("bucketline:dead")


def test_a_chain_goes_on_from_a_result_stored_before_a_crash(redis, start):
    with stock_celery(redis.url) as app:
        last = (
            app.signature("tasks.sample_prompt", kwargs=KWARGS)
            | app.signature("next", queue="next")
        ).delay()
    stored = json.dumps({"result": "the first answer", "status": "SUCCESS"}).encode()
    redis.client.set(f"celery-task-meta-{last.parent.id}", stored)
    start()
    sent = json.loads(until(lambda: redis.client.lindex("next", 0)))
    assert (sent["headers"]["id"], sent["headers"]["argsrepr"]) == (
        last.id,
        "('the first answer',)",
    )
    assert redis.client.get(f"celery-task-meta-{last.parent.id}") == stored


def test_a_chord_counts_parts_once_and_survives_the_death_of_its_last_node(redis, start):
    with stock_celery(redis.url) as app:
        parts = [app.signature("tasks.sample_prompt", kwargs=draw(n)["kwargs"]) for n in range(3)]
        body = chord(parts, app.signature("next", queue="next"), app=app).delay()
    last = redis.client.lpop("celery")
    redis.client.lpush("celery", *redis.client.lrange("celery", 0, -1))
    start()
    until(lambda: not redis.client.llen("celery") and not redis.leased())
    assert not redis.client.exists("next")
    redis.client.set(f"celery-taskset-meta-{body.parent.id}.c", "a dead node's claim", px=1500)
    redis.client.lpush("celery", last, last)
    until(lambda: redis.client.exists("next") and not redis.leased())
    [sent] = redis.client.lrange("next", 0, -1)
    assert json.loads(sent)["headers"]["id"] == body.id
    assert redis.state(body.parent.results[2].id)["result"] == expected_draw(draw(2)["kwargs"])


def test_jobs_due_tomorrow_wait_in_redis_untouched_by_the_nodes_fates(redis, start):
    doomed = start(lease_seconds=1)
    redis.run([draw()])
    before = doomed.megabytes()
    eta = {"eta": (datetime.now(UTC) + timedelta(days=1)).isoformat()}
    redis.client.lpush("celery", *(envelope(f"later-{n}", headers=eta) for n in range(30_000)))
    until(lambda: not redis.client.llen("celery") and not redis.leased())
    assert doomed.megabytes() - before < 20
    doomed.kill()
    node = start(lease_seconds=1)
    until(lambda: node.events("node.ready") and redis.client.zcard("bucketline:leases") == 1)
    node.process.terminate()
    assert node.process.wait(60) == 0
    found = status(redis.url)
    assert (found["scheduled"], found["leased"], found["queues"]["celery"]) == (30_000, 0, 0)
    assert not redis.client.exists("bucketline:history")


def test_a_node_whose_watcher_raises_exits(redis, start):
    node = start(env=hooked(watcher="raises"))
    assert node.process.wait(60) == 1
    assert "the watcher broke" in node.events("node.failed")[0]["exception"]


def test_a_node_whose_watcher_hangs_is_unhealthy_once_it_has_work(redis, start):
    node = start(env=hooked(watcher="hangs"), metrics_port=(port := free_port()), lease_seconds=1)
    until(lambda: node.events("node.ready") and get(port, "/ready") == "ok\n")
    time.sleep(1)
    assert get(port, "/health") == "ok\n"
    redis.push([draw()])
    assert until(lambda: get(port, "/health") == "503 no progress: the queue celery\n")
