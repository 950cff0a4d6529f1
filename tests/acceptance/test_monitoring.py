"""A node's gauges, and the rules and dashboard in `deploy/`, on a real Prometheus."""

import json
import math
import re
import signal
import subprocess
import time
from urllib.parse import urlencode

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.rig import until
from bucketline import Client
from bucketline.jobs import parse_line
from tests.conftest import ROOT, get, needs, stock_celery
from tests.support.jobs import classify, draw
from worker.cli.private import child, free_port
from worker.queue.ages import Age

ALERTS = ROOT / "deploy/alerts.yml"


def scrape(port):
    """A function from a metric's name and labels to its value, or None."""
    families = text_string_to_metric_families(get(port, "/metrics"))
    samples = [sample for family in families for sample in family.samples]
    return lambda name, **labels: next(
        (each.value for each in samples if each[:2] == (f"bucketline_{name}", labels)), None
    )


def test_gauges_show_the_queues_and_the_node(redis, start):
    options = {"global_keyprefix": "shop:", "priority_steps": [0, 5], "sep": ":"}
    with Client(redis.url, transport_options=options) as client:
        early, sent = client.send(parse_line(draw())), time.time()
        settings = {"transport_options": json.dumps(options), "reranker": "./absent"}
        node = start(metrics_port=(port := free_port()), preload="reranker", **settings)
        until(lambda: node.events("node.ready"))
        early.result()
        client.send(parse_line(classify())).result()
        redis.client.sadd("shop:bucketline:queues", "left")
        before = time.time()
        for priority in (7, 0):
            client.send(parse_line(draw()), queue="left", priority=priority)
    with stock_celery(redis.url) as app:
        app.conf.broker_transport_options = options
        app.send_task("tasks.sample_prompt", kwargs=draw()["kwargs"], countdown=1000)
        app.send_task("another.app")
    redis.client.lpush("shop:bucketline", "garbage")
    until(lambda: (value := scrape(port))("dead_letters") and value("scheduled_jobs"))
    until(lambda: node.events("model.unavailable"))
    time.sleep(0.2)

    value = scrape(port)
    depths = [value("queue_depth", queue=queue) for queue in ("bucketline", "celery", "left")]
    assert (depths, value("dead_letters"), value("scheduled_jobs")) == ([0, 1, 2], 1, 1)
    assert [value("queue_nodes", queue=queue) for queue in ("celery", "left")] == [1, 0]
    assert value("queue_oldest_seconds", queue="bucketline") == 0
    for queue in ("left", "celery"):
        assert 0.2 <= value("queue_oldest_seconds", queue=queue) <= time.time() - before
    waited = value("since_enqueue_seconds_sum", queue="bucketline", kind="sample_prompt")
    assert 0.2 < waited < before - sent  # it waited for the node to start
    for family, state in (("classifier", "ready"), ("reranker", "failed")):
        assert value("model_state", family=family, model="default", state=state) == 1
        assert value("model_state", family=family, model="default", state="idle") == 0
    assert (value("healthy"), value("ready"), value("redis_up")) == (1, 0, 1)
    memory = [value("memory_bytes", process=each) / 2**20 for each in ("worker", "models")]
    assert min(memory) > 20 and sum(memory) == pytest.approx(node.megabytes(), rel=0.2)

    redis.process.send_signal(signal.SIGSTOP)
    value = scrape(port)
    assert (value("redis_up"), value("dead_letters"), value("healthy")) == (0, None, 1)


def test_a_message_with_no_time_is_aged_to_within_a_few_looks(redis):
    @given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=80))
    def check(seconds):
        redis.client.delete("line")
        age, pushed_at = Age(redis.client, "line", lambda message: None), []
        for now, (pushes, pops) in enumerate(seconds, 1):
            for n in range(pushes):
                redis.client.lpush("line", f"{now} {n}")
            if pops:
                redis.client.rpop("line", pops)
            pushed_at = (pushed_at + [now] * pushes)[pops:]
            truth = now - pushed_at[0] if pushed_at else 0
            assert truth * 0.8 - 2 <= age.look(len(pushed_at), now) <= truth

    check()
    check.hypothesis.inner_test([(2, 1)] * 200)  # a backlog that grows past the marks


def test_the_rules_pass_promtool_and_fire_when_they_should():
    needs("promtool")
    cases = ROOT / "tests/acceptance/alerts.test.yml"
    for command in (("check", "rules", ALERTS), ("test", "rules", cases)):
        ended = subprocess.run(["promtool", *command], capture_output=True, text=True)
        assert ended.returncode == 0, ended.stdout + ended.stderr
    names = set(re.findall(r"- alert: (\w+)", ALERTS.read_text()))
    assert names == set(re.findall(r'alertname="(\w+)"', cases.read_text()))
    assert names == set(re.findall(r"`(Bucketline\w+)`", (ROOT / "docs/monitoring.md").read_text()))


def test_prometheus_answers_every_query_of_the_dashboard(redis, start, stack, tmp_path):
    needs("prometheus")
    node_port, port = free_port(), free_port()
    start(metrics_port=node_port)
    targets = {"job_name": "nodes", "static_configs": [{"targets": [f"127.0.0.1:{node_port}"]}]}
    config = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [targets]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command = ["prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"]
    stack.enter_context(child(command, cwd=tmp_path, stderr=subprocess.DEVNULL))
    client = stack.enter_context(Client(redis.url))

    def answered(query):
        client.send(parse_line(classify())).result()
        query = query.replace("$job", "nodes").replace("$__rate_interval", "1m")
        page = get(port, "/api/v1/query?" + urlencode({"query": query}))
        assert not page.startswith(("400", "422")), page
        found = json.loads(page)["data"]["result"] if page.startswith("{") else []
        return found and all(math.isfinite(float(each["value"][1])) for each in found) and found

    client.send(parse_line(classify())).result()
    dashboard = json.loads((ROOT / "deploy/dashboard.json").read_bytes())
    for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
        series = until(lambda target=target: answered(target["expr"]), 60, 0.2)
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= series[0]["metric"].keys()
    used = re.findall(r"bucketline_\w+", ALERTS.read_text() + json.dumps(dashboard))
    shown = get(node_port, "/metrics")
    assert [name for name in used if not re.search(rf"^(# TYPE )?{name}\b", shown, re.M)] == []
