"""Nodes that differ: one lacks a model, is cold, or cannot reach the Hub."""

import json

from benchmarks.rig import until
from models.sources import TOY_CLASSIFIER
from tests.conftest import get, hooked, status
from tests.support.hub import REPO, Hub
from tests.support.jobs import classify, draw, failure, rerank, succeeded
from worker.cli.private import free_port

SECOND = json.dumps({"second": str(TOY_CLASSIFIER)})


def test_a_bad_node_fails_nothing_even_while_the_good_one_restarts(redis, start, tmp_path):
    good = start(classifiers=SECOND)
    until(lambda: good.events("node.ready"))
    bad = start(classifier=tmp_path / "absent", prompt_bank="", preload="classifier")
    until(lambda: bad.events("model.unavailable"))
    jobs = [classify(), classify(model="second"), draw()] * 300
    assert succeeded(redis.run(jobs))
    assert any("did not load" in warning for warning in status(redis.url)["warnings"])

    good.process.terminate()
    good.process.wait(60)
    ids = redis.push(jobs)
    [wrong, other] = redis.run([classify(model="third"), rerank()])
    assert "no classifier named 'third'" in failure(wrong)
    assert other["status"] == "SUCCESS"
    until(lambda: redis.client.llen("celery") == len(jobs))
    start(classifiers=SECOND)
    assert succeeded(redis.states(ids))
    assert redis.client.hlen("bucketline:dead") == 1


def test_a_cold_node_holds_no_job_of_its_model(redis, start, faults, tmp_path):
    start()
    redis.run([rerank()])
    (tmp_path / "hold-loading").touch()
    cold = start(env=faults.env, preload="reranker", metrics_port=(port := free_port()))
    until(lambda: cold.events("node.ready"))
    for count in (1,) * 20 + (300,):
        assert succeeded(redis.run([rerank()] * count))
    assert get(port, "/ready").startswith("503 not loaded")


def test_jobs_wait_out_the_hubs_trouble_and_not_its_refusal(redis, start, tmp_path):
    with Hub() as hub:
        hub.publish(TOY_CLASSIFIER)
        troubles = iter([429, 500, 503, 502])
        hub.fault = lambda method, path: next(troubles, None) if REPO in path else None
        env = hooked() | {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "hub")}
        names = json.dumps({"gone": "owner/gone"})
        node = start(env=env, classifier=REPO, classifiers=names, cache_dir=tmp_path / "cache")
        refused, *states = redis.run([classify(model="gone"), *[classify()] * 50])
    assert "HTTP 401" in failure(refused)
    assert succeeded(states)
    assert len(node.events("model.waiting")) == 4
