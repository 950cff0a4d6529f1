"""The `bucketline` command, as a person uses it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jsonschema
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.rig import until
from tests.conftest import bucketline, get, hooked, is_gone, status
from tests.support.jobs import classify, draw, expected_draw, rerank
from worker.cli.private import free_port


def lines(*jobs):
    return "".join(json.dumps(job, ensure_ascii=False) + "\n" for job in jobs)


def printed(ended):
    return [json.loads(line) for line in ended.stdout.splitlines()]


def processes_in(folder):
    environments = (each.info["environ"] or {} for each in psutil.process_iter(["environ"]))
    return any(each.get("TMPDIR") == str(folder) for each in environments)


@pytest.mark.parametrize("path", [os.environ["PATH"], ""], ids=["redis-server if any", "fakeredis"])
def test_the_demo_answers_all_three_kinds_and_cleans_up(path, tmp_path):
    env = {"PATH": path, "TMPDIR": str(tmp_path), "BUCKETLINE_RUNTIME": "openvino"}
    ended = bucketline("run", "examples/jobs.jsonl", env=env)
    assert ended.returncode == 0, ended.stderr
    classified, ranked, drawn = (line["result"] for line in printed(ended))
    assert {head: each["label"] for head, each in classified["results"].items()} == {
        "topic": "billing",
        "urgency": "urgent",
    }
    assert ranked["results"][0]["index"] == 1
    assert drawn == expected_draw(draw(12)["kwargs"])
    assert until(lambda: not processes_in(tmp_path), 20)


def test_a_killed_run_leaves_nothing_behind(tmp_path):
    (tmp_path / "jobs.jsonl").write_text(lines(*[classify(model="toy")] * 2000))
    command = [Path(sys.executable).with_name("bucketline"), "run", tmp_path / "jobs.jsonl"]
    env = os.environ | {"TMPDIR": str(tmp_path), "BUCKETLINE_RUNTIME": "openvino"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as run:
        assert b"SUCCESS" in run.stdout.readline()  # the rest fills the pipe, so it cannot end
        children = psutil.Process(run.pid).children(recursive=True)
        assert len(children) >= 3
        run.kill()
    assert until(lambda: all(map(is_gone, children)), 20)
    assert not list(tmp_path.glob("tmp*"))


def test_submit_reports_bad_lines_by_number_and_runs_the_rest(fleet, tmp_path):
    good = lines(draw(episode_uid="é\u2028") | {"note": "ignored"}).encode()
    content = (
        b"\xef\xbb\xbf"
        + good
        + b"\n{oops\n"
        + lines(draw(0.5)).encode()
        + b'"\xe9"\n[]\n'
        + good.rstrip()
    )
    (tmp_path / "jobs.jsonl").write_bytes(content.replace(b"\n", b"\r\n"))
    ended = bucketline("submit", tmp_path / "jobs.jsonl", url=fleet.url)
    results = printed(ended)
    assert [(each["line"], each["status"][0]) for each in results] == list(
        zip((1, 3, 4, 5, 6, 7), "SFFFFS", strict=True)
    )
    assert results[0]["result"] == expected_draw(draw(episode_uid="é\u2028")["kwargs"])
    for said in (
        "line 3: InvalidJob: not JSON",
        "line 4: InvalidJob: frame_index",
        "line 5: InvalidJob: the line is not UTF-8",
    ):
        assert said in ended.stderr
    assert ended.returncode == 1


def test_submit_reuses_finished_work_until_the_fleet_changes(redis, start):
    def submit(*jobs, flags=()):
        return [
            each["result"]
            for each in printed(
                bucketline("submit", "-", *flags, url=redis.url, stdin=lines(*jobs))
            )
        ]

    node = start()
    [first] = submit(rerank())
    again, drawn = submit(rerank(), draw(3))
    assert again == first != submit(rerank(), flags=["--fresh"])[0]  # `meta` holds timings
    node.process.terminate()
    node.process.wait(60)
    start(seed=5)
    assert (drawn["language_seed"], submit(draw(3))[0]["language_seed"]) == (0, 5)


def test_submit_says_when_no_worker_listens(redis):
    ended = bucketline("submit", "-", "--wait", 0.2, url=redis.url, stdin=lines(draw()))
    assert (ended.returncode, ended.stdout, redis.client.llen("bucketline")) == (1, "", 0)
    assert "no worker is listening on the queue bucketline" in ended.stderr


@pytest.mark.parametrize(
    ("arguments", "env", "said"),
    [
        (["run", "absent.jsonl"], {}, "absent.jsonl"),
        (["run", "docs"], {}, "docs"),
        (["run", "examples/jobs.jsonl"], {"BUCKETLINE_SEAD": "1"}, "did you mean BUCKETLINE_SEED"),
        (
            ["status"],
            {"BUCKETLINE_REDIS_URL": "redis://:hunter2@127.0.0.1:{port}"},
            "cannot use Redis",
        ),
        (["dead", "purge"], {}, "--all"),
        (["build", "./absent", "--out", "{tmp}/out"], {}, "no such folder"),
        (["build", "toy", "--out", "{tmp}"], {}, "not empty"),
        (["check", "nothing"], {}, "'nothing'"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(arguments, env, said, redis, tmp_path):
    env = {name: value.format(port=redis.port) for name, value in env.items()}
    ended = bucketline(*(each.format(tmp=tmp_path) for each in arguments), url=redis.url, env=env)
    assert ended.returncode == 1
    assert said in ended.stderr
    assert "Traceback" not in ended.stderr
    assert "hunter2" not in ended.stderr


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"lease_secs": 3}, "BUCKETLINE_LEASE_SECS is not a setting"),
        ({"env": {"CELERY_BROKER_URL": "redis://127.0.0.1:1/0"}}, "names another Redis"),
        pytest.param(
            {"runtime": "coreml"},
            "Core ML needs macOS",
            marks=pytest.mark.skipif(sys.platform == "darwin", reason="a Mac"),
        ),
    ],
)
def test_a_node_with_a_wrong_setting_does_not_start(settings, said, start):
    node = start(**settings)
    assert node.process.wait(60) == 1
    assert said in node.log.read_text()
    assert "Traceback" not in node.log.read_text()


def test_status_shows_the_fleet_and_flags_differences(redis, start):
    start(preload="reranker")
    start(seed=1, rerankers='{"second": "owner/name"}')
    redis.push([draw()] * 3, "celery\x06\x169")
    redis.push([draw()] * 2, "unheard")

    def settled():
        found = status(redis.url, "--queue", "unheard")
        states = [model["state"] for node in found["nodes"] for model in node["models"]]
        return len(found["nodes"]) == 2 and states.count("ready") >= 2 and found

    found = until(settled)
    assert (found["queues"], found["leased"], found["dead_letters"]) == (
        {"bucketline": 0, "celery": 0, "unheard": 2},
        0,
        0,
    )
    assert [warning.split(":")[0] for warning in found["warnings"]] == [
        "no node listens on unheard",
        "seed differs",
        "reranker second differs",
    ]
    table = bucketline("status", url=redis.url).stdout
    assert "warning: seed differs" in table
    assert "TinyBERT" in table


def test_dead_letters_are_listed_shown_and_purged(redis, start):
    start()
    redis.client.lpush("celery", "\x1b[2Jfirst", "second")
    until(lambda: redis.client.hlen("bucketline:dead") == 2)

    def dead(*arguments):
        return bucketline("dead", *arguments, url=redis.url).stdout

    first, second = json.loads(dead("list", "--json"))
    assert (first["queue"], first["error"]) == ("celery", "InvalidJob")
    assert dead("show", first["letter"]) == "\x1b[2Jfirst"
    dead("purge", first["letter"])
    assert first["letter"] not in dead("list")
    assert second["letter"] in dead("list")


def test_check_measures_the_candidate_that_serves(redis):
    ended = bucketline("check", "reranker", url=redis.url, env={"BUCKETLINE_RUNTIME": "openvino"})
    assert ended.returncode == 0, ended.stdout
    [(*_, error, rate, _)] = [
        line.split() for line in ended.stdout.splitlines() if line.endswith(" ok")
    ]
    assert float(error) <= 0.02 and float(rate) > 0
    assert (
        bucketline(
            "check", "classifier", url=redis.url, env={"BUCKETLINE_CLASSIFIER": "/absent"}
        ).returncode
        == 1
    )


def test_the_schemas_describe_real_jobs_and_results(fleet):
    schemas = json.loads(bucketline("schema").stdout)
    heads = {"a": ["x", "y"], "b": {"x": "ex"}, "c": {"labels": ["x"], "multi_label": True}}
    jobs = [
        classify(tasks=heads),
        rerank(documents=["a", {"text": "b"}], return_documents=True),
        draw(episode_uid=7),
    ]
    jobs.append({"task": "tasks.sample_prompts", "kwargs": {"draws": [draw()["kwargs"]]}})
    for job, state in zip(jobs, fleet.run(jobs), strict=True):
        jsonschema.validate(job["kwargs"], schemas[job["task"]]["arguments"])
        jsonschema.validate(state["result"], schemas[job["task"]]["result"])
    for job in (rerank(top_n=0), rerank(top_k=1), classify(tasks={"a": []})):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(job["kwargs"], schemas[job["task"]]["arguments"])


def test_metrics_health_and_readiness_share_a_loopback_port(redis, start, tmp_path):
    port, hold = free_port(), Path(tmp_path, "hold-loading")
    hold.touch()
    hooks = hooked(
        tokens=dict.fromkeys(("crash", "hang", "nan", "gate"), -1) | {"folder": str(tmp_path)}
    )
    node = start(env=hooks, metrics_port=port, preload="rerank")

    redis.run([draw(), draw(0.5)])
    listening = [
        each.laddr.ip
        for each in psutil.Process(node.process.pid).net_connections()
        if each.status == "LISTEN"
    ]
    assert (listening, get(port, "/health")) == (["127.0.0.1"], "ok\n")
    assert until(lambda: get(port, "/ready") == "503 not loaded: reranker default\n")
    hold.unlink()
    until(lambda: get(port, "/ready") == "ok\n")
    [state] = redis.run([rerank()])
    samples = [
        sample
        for family in text_string_to_metric_families(get(port, "/metrics"))
        for sample in family.samples
    ]

    def total(name, **labels):
        return sum(
            each.value
            for each in samples
            if each.name == f"bucketline_{name}" and labels.items() <= each.labels.items()
        )

    assert total("jobs_total", kind="sample_prompt", outcome="InvalidJob") == 1
    assert total("jobs_total", outcome="success") == 2
    assert (
        total("real_tokens_total")
        == state["result"]["meta"]["tokens"]
        <= total("padded_tokens_total")
    )
    assert (
        total("batch_rows_sum"),
        total("wait_seconds_count"),
        total("encode_seconds_count"),
    ) == (3, 1, 1)
    redis.kill()
    assert until(lambda: get(port, "/ready") == "503 Redis does not answer\n")
