"""Models that crash, hang, give NaN, load slowly or not at all."""

import shutil

import pytest

from benchmarks.rig import until
from models.cache import recall
from models.runtimes.base import Verdict
from models.sources import TOY_BANK, TOY_CLASSIFIER
from tests.conftest import bucketline, hooked, stock_celery
from tests.support.jobs import classify, draw, failure, filler, rerank
from tests.support.messages import envelope


@pytest.mark.parametrize(
    ("fault", "named"), [("crash", "crashed"), ("hang", "hung"), ("nan", "NaN")]
)
def test_the_guilty_job_fails_and_its_batch_mates_succeed(fault, named, redis, start, faults):
    ids = redis.push([rerank(), rerank("kettle"), rerank(getattr(faults, fault)), rerank("office")])
    node = start(env=faults.env, batch_timeout_seconds=1 if fault == "hang" else 60)
    states = redis.states(ids)
    reason = failure(states.pop(2))
    assert reason.startswith("InferenceFailed: run alone, the job failed 3 times")
    assert named in reason
    assert [state["status"] for state in states] == ["SUCCESS"] * 3
    assert node.events("model.fault")[0]["jobs"] > 1
    assert redis.client.hlen("bucketline:dead") == 1


def test_a_model_process_killed_while_idle_is_replaced(redis, start):
    node = start()
    redis.run([rerank()])
    node.children()[0].kill()
    assert redis.run([rerank()])[0]["status"] == "SUCCESS"


def test_a_missing_model_fails_its_jobs_alone_and_they_can_be_replayed(redis, start, tmp_path):
    start(classifier=tmp_path / "later", prompt_bank=tmp_path / "bank.json")
    ids = redis.push([classify(), draw(), rerank(), draw(bank="toy")])
    model, bank, *others = redis.states(ids)
    assert failure(model).startswith("ModelUnavailable: cannot load the classifier")
    assert "BUCKETLINE_CLASSIFIER" in failure(model)
    assert "BUCKETLINE_PROMPT_BANK" in failure(bank)
    assert [state["status"] for state in others] == ["SUCCESS"] * 2
    shutil.copytree(TOY_CLASSIFIER, tmp_path / "later")
    shutil.copyfile(TOY_BANK, tmp_path / "bank.json")
    assert bucketline("dead", "replay", "--all", url=redis.url).returncode == 0
    assert [state["status"] for state in redis.states(ids[:2])] == ["SUCCESS"] * 2
    assert not redis.client.exists("bucketline:dead", "bucketline:dead:why")


def test_a_loading_model_holds_up_no_other_kind_of_job(redis, start, faults, tmp_path):
    (tmp_path / "hold-loading").touch()
    waiting = redis.push([rerank()] * 900)
    start(env=faults.env)
    assert redis.run([draw()])[0]["status"] == "SUCCESS"
    assert redis.client.llen("celery") > 300
    (tmp_path / "hold-loading").unlink()
    assert {state["status"] for state in redis.states(waiting)} == {"SUCCESS"}


def test_a_stalled_model_hoards_no_backlog_and_holds_up_no_other_kind(redis, start, faults):
    backlog = redis.push([rerank(faults.gate, [filler(100, n) for n in range(5)])] * 300)
    start(env=faults.env)
    faults.reached()
    assert [state["status"] for state in redis.run([draw(), classify()])] == ["SUCCESS"] * 2
    until(lambda: redis.leased() < 100)
    start()
    until(lambda: not redis.client.llen("celery"))
    faults.open()
    assert {state["status"] for state in redis.states(backlog)} == {"SUCCESS"}


def test_a_small_job_passes_a_huge_one(redis, start):
    start()
    redis.run([rerank()])
    huge, small = redis.run([rerank(documents=[filler(300, n) for n in range(1000)]), rerank()])
    assert small["date_done"] < huge["date_done"]


def test_urgent_jobs_are_claimed_first(redis, start):
    for step in ("\x06\x169", "\x06\x166", "\x06\x163", ""):
        redis.client.lpush(f"celery{step}", *(envelope(f"{step[2:] or 0}-{n}") for n in range(50)))
    start()
    ids = [f"{step}-{n}" for step in (0, 3, 6, 9) for n in range(50)]
    done = [state["date_done"] for state in redis.states(ids)]
    assert done == sorted(done)


def test_a_running_job_can_be_revoked_or_run_out_of_time(redis, start, faults):
    node = start(env=faults.env)
    job = rerank(faults.gate)
    with stock_celery(redis.url) as app:
        inspect = app.control.inspect([node.name], timeout=5)
        revoked = app.send_task(job["task"], kwargs=job["kwargs"])
        late = app.send_task(job["task"], kwargs=job["kwargs"], time_limit=0.5)
        assert failure(redis.states([late.id])[0]).startswith("TimeLimitExceeded")
        assert [each["id"] for each in until(inspect.active)[node.name]] == [revoked.id]
        revoked.revoke(terminate=True)
        until(lambda: not redis.leased())
    faults.open()
    assert redis.run([rerank()])[0]["status"] == "SUCCESS"
    assert redis.state(revoked.id)["status"] == "REVOKED"


def test_no_answer_waits_for_timings_and_an_idle_node_stores_them(start, redis, tmp_path):
    def stored_seconds():
        [path] = (tmp_path / "cache").rglob("verdict-*.json")
        return Verdict(*recall(path)[0]).seconds

    begun = tmp_path / "begun"
    node = start(env=hooked(endless_timing=str(begun)), cache_dir=tmp_path / "cache")
    for _ in range(2):  # before the timing, and in the middle of it
        assert redis.states(redis.push([classify()]))[0]["status"] == "SUCCESS"
        begun.unlink(missing_ok=True)
        until(begun.exists)
    node.kill()
    assert not stored_seconds()
    later = start(cache_dir=tmp_path / "cache", preload="classifier")
    assert min(until(stored_seconds)) > 0
    assert redis.run([classify()])[0]["status"] == "SUCCESS"
    assert not later.events("model.fault") and not later.events("model.progress")
