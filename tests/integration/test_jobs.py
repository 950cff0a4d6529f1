"""Each kind of job through a real worker, on fakeredis and on redis-server."""

import json

import pytest

from models.sources import TOY_CLASSIFIER
from tests.support import oracles
from tests.support.jobs import (
    ANSWER,
    OTHERS,
    TINYBERT,
    classify,
    draw,
    expected_draw,
    failure,
    filler,
    rerank,
)


def result(fleet, job):
    [state] = fleet.run([job])
    assert state["status"] == "SUCCESS", state
    return state["result"]


def test_jobs_with_different_labels_share_batches_and_keep_their_answers(fleet):
    topics = ["billing", "login", "shipping", "bug", "refund"]
    texts = ["I was charged twice", "where is my parcel", "the app crashes", "", "I cannot log in"]
    jobs = [
        classify(text, {"topic": topics[n:] + topics[: max(n - 2, 0)]})
        for text in texts
        for n in range(4)
    ]
    for job, state in zip(jobs, fleet.run(jobs), strict=True):
        oracles.assert_classified_alike(state["result"], TOY_CLASSIFIER, job, 0.02)
        assert list(state["result"]["scores"]["topic"]) == job["kwargs"]["tasks"]["topic"]


def test_rerank_orders_cuts_and_returns_documents(fleet):
    whole = {"text": ANSWER, "id": 2**70, "when": {"__type__": "unknown", "__value__": "é"}}
    answer = result(
        fleet,
        rerank(documents=[OTHERS[0], whole, OTHERS[0], ANSWER], top_n=3, return_documents=True),
    )
    assert [row["index"] for row in answer["results"]] == [1, 3, 0]
    assert [row["document"] for row in answer["results"]] == [
        whole,
        {"text": ANSWER},
        {"text": OTHERS[0]},
    ]
    assert answer["results"][0]["relevance_score"] > 0.99
    meta = answer["meta"]
    assert (meta["model"], meta["runtime"], meta["rows"], meta["truncated"]) == (
        TINYBERT,
        "openvino",
        2,
        False,
    )
    assert meta["tokens"] / 2 <= meta["bucket"] <= 64
    assert min(meta["wait_ms"], meta["encode_ms"], meta["model_ms"]) >= 0


def test_no_documents_and_no_draws_give_nothing(fleet):
    assert result(fleet, rerank(documents=[]))["results"] == []
    assert result(fleet, {"task": "tasks.sample_prompts", "kwargs": {"draws": []}}) == []


def test_draws_are_exact_singly_and_in_bulk(fleet):
    jobs = [draw(frame, episode_uid="é", seed=2**65) for frame in range(50)]
    expected = [expected_draw(job["kwargs"]) for job in jobs]
    assert [state["result"] for state in fleet.run(jobs)] == expected
    bulk = {
        "task": "tasks.sample_prompts",
        "kwargs": {"draws": [job["kwargs"] for job in jobs] * 40},
    }
    assert result(fleet, bulk) == expected * 40


def test_an_answer_past_token_512_is_found_only_by_chunk(fleet):
    documents = [filler(700, 1), f"{filler(700, 2)} {ANSWER} {filler(30)}"]
    chunked, cut = (
        result(fleet, rerank(documents=documents, overflow=mode)) for mode in ("chunk", "truncate")
    )
    assert chunked["results"][0]["index"] == 1
    assert chunked["results"][0]["relevance_score"] > 100 * cut["results"][0]["relevance_score"]
    assert (chunked["meta"]["truncated"], cut["meta"]["truncated"]) == (False, True)


def test_a_long_text_is_classified_by_each_labels_best_window(fleet):
    tasks = {"topic": {"labels": ["login", "bug"], "multi_label": True}}
    text = "my " * 600 + "password"
    chunked, cut = (
        result(fleet, classify(text, tasks, overflow=mode)) for mode in ("chunk", "truncate")
    )
    assert (chunked["meta"]["rows"], cut["meta"]["rows"], cut["meta"]["truncated"]) == (2, 1, True)
    for label, score in cut["scores"]["topic"].items():
        assert chunked["scores"]["topic"][label] >= score - 0.02
    assert chunked["scores"] != cut["scores"]


def test_a_query_longer_than_the_window_is_cut_and_says_so(fleet):
    for mode in ("chunk", "truncate"):
        assert result(fleet, rerank(filler(900), overflow=mode))["meta"]["truncated"]


def test_bad_jobs_fail_alone_with_the_cause(fleet):
    bad = {
        "InvalidJob: documents: ": rerank(documents="one string"),
        "InvalidJob: querry: unknown argument": rerank(querry="a"),
        "InvalidJob: text: holds half of a surrogate": classify("\ud83d"),
        "InvalidJob: text: ": classify({"__type__": "bytes", "__value__": "a"}),
        "InvalidJob: model: this node has no reranker named '/etc'": rerank(model="/etc"),
        "InvalidJob: bank: this node has no bank named 'x'": draw(bank="x"),
        "InvalidJob: the bank has no prompt": draw(task="juggle"),
        "InvalidJob: draws[1]: bank_digest": {
            "task": "tasks.sample_prompts",
            "kwargs": {"draws": [draw()["kwargs"], draw(bank_digest="0" * 20)["kwargs"]]},
        },
        "JobTooLarge: the query with documents[1] needs 604 subwords, and 512 fit": rerank(
            "a", ["b", "c " * 600], overflow="error"
        ),
        "JobTooLarge: text with tasks needs": classify("my " * 600, overflow="error"),
        "JobTooLarge: tasks needs": classify(tasks={"t": {"a": filler(600)}}),
        "JobTooLarge: documents: 1001": rerank(documents=["a"] * 1001),
        "JobTooLarge: model rows": classify("! " * 400_000, {"t": {"a": "my " * 480}}),
    }
    letters = fleet.client.hlen("bucketline:dead")
    states = fleet.run([job for each in bad.values() for job in (each, rerank())])
    for start, state in zip(bad, states[::2], strict=True):
        assert failure(state).startswith(start)
    assert {state["status"] for state in states[1::2]} == {"SUCCESS"}
    assert fleet.client.hlen("bucketline:dead") == letters + 2  # a node may have the names later


def test_the_log_is_json_and_holds_no_text_of_jobs(fleet):
    secret = "sesame"
    fleet.run(
        [
            rerank(secret),
            classify(tasks={secret: [secret, secret]}),
            draw(task=secret),
            rerank(**{secret: 1}),
        ]
    )
    log = fleet.node.log.read_text()
    assert "job.failed" in {json.loads(line)["event"] for line in log.splitlines()}
    assert secret not in log


def test_300_long_documents_run_in_bounded_memory(fleet):
    result(fleet, rerank())
    before = fleet.node.megabytes()
    answer = result(fleet, rerank(documents=[filler(1200, seed) for seed in range(300)]))
    assert len(answer["results"]) == 300
    assert answer["meta"]["rows"] > 3000
    assert fleet.node.megabytes() - before < 150


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_any_pool_gives_the_same_answers(pool, redis, start):
    start("-P", pool, "-c", "1")
    assert redis.run([classify()])[0]["result"]["results"]["topic"]["label"] == "login"
