"""Each kind of job through a real worker, on fakeredis and on redis-server."""

import json

import pytest

from benchmarks.rig import until
from models.sources import TOY_CLASSIFIER
from tests.conftest import bucketline, nodes
from tests.support import checkpoints, oracles
from tests.support.jobs import (
    ANSWER,
    OTHERS,
    SST2,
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
        "InvalidJob: model: holds half of a surrogate": classify(model="\ud83d"),
        "InvalidJob: tasks: required": classify(tasks=None),
        "InvalidJob: text: ": classify({"__type__": "base64", "__value__": "/w=="}),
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


FOREIGN = {
    "退款需要多长时间？": ["我们九点开门。", "蓝色的水壶能装两升水。", "退款需要五个工作日。"],
    "Сколько длится возврат денег?": [
        "Мы открываемся в девять.",
        "Чайник синий.",
        "Деньги возвращаются за пять дней.",
    ],
    "Wann bekomme ich mein Geld zurück?": [
        "Ich bekomme ein Paket.",
        "Der Kessel ist blau.",
        "Die Erstattung dauert fünf Tage.",
    ],
}


def test_a_node_with_no_reranker_chosen_reranks_any_language(redis, start):
    start()
    jobs = [rerank(query, documents) for query, documents in FOREIGN.items()]
    chosen = rerank(*FOREIGN.copy().popitem(), model="default")
    *foreign, english, named = (state["result"] for state in redis.run([*jobs, rerank(), chosen]))
    for answer in foreign:
        assert (answer["meta"]["model"], answer["results"][0]["index"]) == ("multilingual", 2)
    assert english["meta"]["model"] == named["meta"]["model"] == TINYBERT


def test_each_model_runs_by_its_own_table(redis, start, tmp_path):
    (tmp_path / "node.toml").write_text(
        f"""
        [reranker]
        source = "{TINYBERT}"
        max_tokens = 64
        [rerankers]
        whole = {{ source = "{TINYBERT}", precision = "fp32" }}
        [classifiers]
        mood = {{ source = "{SST2}", precision = "fp32" }}
        characters = {{ source = "toy", word_splitter = "char" }}
        """
    )
    start(config=tmp_path / "node.toml")
    texts = ["A wonderful film.", "Dull, and far too long \ud83d"]
    jobs = [
        rerank("退款", [filler(99)], overflow="truncate", model=name) for name in (None, "whole")
    ]
    jobs += [classify("我忘了密码", model=name) for name in (None, "characters")]
    jobs += [
        {"task": "tasks.classify", "kwargs": {"text": text, "model": "mood"}} for text in texts
    ]
    cut, whole, words, characters, *moods = (state["result"] for state in redis.run(jobs))
    assert (cut["meta"]["model"], cut["meta"]["tokens"]) == (TINYBERT, 64)
    assert (whole["meta"]["model"], whole["meta"]["truncated"]) == ("whole", False)
    assert characters["meta"]["tokens"] > words["meta"]["tokens"]
    for text, mood in zip(texts, moods, strict=True):
        expected = oracles.reference_scores(SST2, text.replace("\ud83d", "\ufffd"))
        assert mood["scores"] == {"label": pytest.approx(expected, abs=1e-3)}
        assert mood["meta"]["precision"] == "fp32"


def test_a_thousand_labels_are_scored_as_one_head(fleet):
    labels = [*(f"{number} kettles" for number in range(997)), "login"]
    answer = result(fleet, classify(tasks={"topic": labels, "mood": ["positive", "negative"]}))
    assert list(answer["scores"]["topic"]) == labels
    assert sum(answer["scores"]["topic"].values()) == pytest.approx(1)
    assert answer["results"]["topic"]["label"] == "login"


def test_submit_reuses_results_only_while_a_models_files_are_the_same(redis, start, tmp_path):
    folder = checkpoints.copy(TINYBERT, tmp_path / "model")

    def stamps():
        models = [each for node in nodes(redis.url) for each in node["models"]]
        return [each["stamp"] for each in models if "stamp" in each]

    def submit(change=lambda: None):
        node = start(reranker=folder)
        before = until(stamps)
        if change():
            until(lambda: stamps() != before)
        ended = bucketline("submit", "-", url=redis.url, stdin=json.dumps(rerank()))
        node.process.terminate()
        node.process.wait(60)
        return json.loads(ended.stdout)["result"]

    first = submit()
    assert submit() == first  # with the times in its `meta`
    changed = submit(lambda: not checkpoints.edit(folder / "config.json", layer_norm_eps=0.1))
    assert changed["results"] != first["results"]
