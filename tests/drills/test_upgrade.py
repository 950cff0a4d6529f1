"""Nodes of the last release beside today's, on one Redis."""

import subprocess
from datetime import UTC, datetime, timedelta

import pytest

from benchmarks.rig import until
from tests.conftest import ROOT, bucketline, nodes, status
from tests.support.jobs import classify, draw, expected_draw, succeeded
from tests.support.messages import KWARGS, envelope

LAST_RELEASE = "b01c605"


@pytest.fixture
def start_old(start, tmp_path):
    archive = subprocess.run(["git", "archive", LAST_RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this copy has no git history")
    (folder := tmp_path / "old").mkdir()
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)

    def start_old(**settings):
        node = start(env={"PYTHONPATH": str(folder)}, cache_dir=tmp_path / "cache", **settings)
        until(lambda: node.events("node.ready"))
        return node

    return start_old


def test_a_rolling_upgrade_loses_and_fails_nothing(redis, start, start_old, tmp_path):
    eta = {"eta": (datetime.now(UTC) + timedelta(days=1)).isoformat()}
    redis.client.lpush("celery", *(envelope(f"later-{n}", headers=eta) for n in range(200)), "junk")
    killed = start_old(lease_seconds=1)
    until(lambda: redis.leased() == 200 and redis.client.exists("bucketline:dead"))
    assert "tasks" not in status(redis.url)["nodes"][0]  # it really is the old code
    killed.kill()

    bad = start(classifier=tmp_path / "absent", prompt_bank="", lease_seconds=1)
    until(lambda: status(redis.url)["scheduled"] == 200)
    stopped = start_old()
    until(lambda: len(nodes(redis.url)) == 2)
    jobs = [classify(), draw()] * 500
    assert succeeded(redis.run(jobs))
    assert bad.events("model.unavailable")

    new = start(preload="classifier")
    until(lambda: new.events("model.ready")[1:])
    ids = redis.push(jobs * 4)
    stopped.process.terminate()
    states = redis.states(ids)
    assert succeeded(states)
    assert states[-1]["result"] == expected_draw(KWARGS)
    assert bucketline("dead", "list", url=redis.url).stdout.count("InvalidJob") == 1
