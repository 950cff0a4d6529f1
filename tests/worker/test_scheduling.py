"""Who runs what, and when. No server, process or real time is involved."""

import asyncio
import random
import time
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from bucketline.errors import ModelUnavailable
from bucketline.sampler import PromptSampler
from models.sources import TOY_BANK, HubUnreachable
from tasks import KINDS
from tests.support.jobs import classify, draw, failure, succeeded
from tests.support.messages import envelope
from tests.support.simulation import simulate
from worker.node.outbox import Outbox

SECOND = {"classifiers": {"second": "owner/second"}}
MISSING = ModelUnavailable("there is no such folder")
LARGE = classify("my " * 200)


def scenario(story):
    def test(monkeypatch):
        simulate(story, monkeypatch)

    return test


def at(seconds):
    return datetime.fromtimestamp(time.time() + seconds, UTC).isoformat()


def in_order(fleet, ids):
    wanted = set(ids)
    return [each for each in fleet.started if each in wanted] == ids


@scenario
async def test_a_node_without_a_model_or_bank_leaves_its_jobs_to_one_that_has_it(fleet):
    fleet.start(errors={"toy": MISSING}, prompt_bank=None)
    good = fleet.start(load_seconds=20, **SECOND)
    ids = fleet.push([classify(), classify(model="second"), draw()] * 100)
    assert succeeded(await fleet.results(ids))
    assert set(fleet.started.values()) == {good.name}


def test_a_draw_goes_to_the_node_whose_bank_has_its_digest(tmp_path, monkeypatch):
    (newer := tmp_path / "bank.json").write_bytes(TOY_BANK.read_bytes() + b" ")
    digest = PromptSampler(newer).digest[:12].upper()

    async def story(fleet):
        fleet.start()
        owner = fleet.start(prompt_bank=str(newer))
        await asyncio.sleep(6)
        pinned = [fleet.push([draw(bank_digest=digest)] * count) for count in (1, 2000)]
        wrong, plain = await fleet.results(fleet.push([draw(bank_digest="0" * 12), draw()]))
        assert failure(wrong).startswith("InvalidJob: bank_digest: this node's bank is")
        assert succeeded([plain, *await fleet.results(pinned[0] + pinned[1])])
        assert set(map(fleet.started.get, pinned[1])) == {owner.name}

    simulate(story, monkeypatch)


@scenario
async def test_a_peer_on_another_queue_is_no_reason_to_wait(fleet):
    fleet.start(queues=["other"], **SECOND)
    fleet.start()
    [state] = await fleet.results(fleet.push([classify(model="second")]), 10)
    assert "no classifier named 'second'" in failure(state)
    assert fleet.redis.hlen("bucketline:dead") == 1


@scenario
async def test_jobs_fail_when_every_node_has_failed_and_later_ones_get_a_new_try(fleet):
    nodes = [fleet.start(errors={"toy": MISSING}) for _ in range(2)]
    states = await fleet.results(fleet.push([classify()] * 600), 20)
    assert {failure(state).split(":")[0] for state in states} == {"ModelUnavailable"}
    assert sum(node.loads for node in nodes) <= 4
    await asyncio.sleep(1)
    for node in nodes:
        node.errors.clear()
    assert succeeded(await fleet.results(fleet.push([classify()]), 5))


@scenario
async def test_many_wrong_names_fail_without_holding_up_the_rest(fleet):
    fleet.start(preload=["classifier"])
    await asyncio.sleep(6)
    ids = fleet.push([job for n in range(150) for job in (classify(model=f"x{n}"), classify())])
    states = await fleet.results(ids, 5)
    assert [state["status"] for state in states] == ["FAILURE", "SUCCESS"] * 150


@scenario
async def test_jobs_wait_for_a_node_that_restarts_but_not_for_ever(fleet):
    fleet.start(model_wait_seconds=20)
    for comes_back in (True, False):
        owner = fleet.start("owner", **SECOND)
        await asyncio.sleep(6)
        await fleet.stop(owner)
        ids = fleet.push([classify(model="second")] * 3)
        await asyncio.sleep(18)
        assert not any(fleet.states(ids))
        if comes_back:
            owner = fleet.start("owner", **SECOND)
        assert succeeded(await fleet.results(ids, 4)) == comes_back
        await fleet.stop(owner)


@scenario
async def test_a_node_that_is_back_without_a_model_is_not_waited_for(fleet):
    owner = fleet.start("owner", **SECOND)
    await asyncio.sleep(1)
    await fleet.stop(owner)
    await asyncio.sleep(1)
    fleet.start("owner")
    [state] = await fleet.results(fleet.push([classify(model="second")]), 10)
    assert failure(state).startswith("InvalidJob")


@scenario
async def test_jobs_wait_for_the_hub_as_long_as_the_setting_says(fleet):
    down = {"toy": HubUnreachable("HTTP 503")}
    node = fleet.start(errors=down | {"owner/second": down["toy"]}, model_wait_seconds=40, **SECOND)
    lucky, unlucky = fleet.push([classify()] * 5), fleet.push([classify(model="second")])
    await asyncio.sleep(25)
    assert fleet.redis.llen("bucketline") == 6
    del node.errors["toy"]
    assert succeeded(await fleet.results(lucky, 12))
    assert not any(fleet.states(unlucky))
    assert "HTTP 503" in failure((await fleet.results(unlucky, 20))[0])


@scenario
async def test_a_job_expires_while_its_model_loads(fleet):
    fleet.start(load_seconds=1000)
    [state] = await fleet.results(fleet.push([classify()], expires=at(1)), 25)
    assert state["status"] == "REVOKED"


@scenario
async def test_a_cold_node_leaves_jobs_to_a_ready_one_and_then_joins_in(fleet):
    ready = fleet.start(preload=["classifier"])
    await asyncio.sleep(2)
    idle, cold = await fleet.seconds(classify()), fleet.start(load_seconds=5)
    assert max([await fleet.seconds(classify()) for _ in range(30)]) <= idle + 0.02
    assert set(fleet.started.values()) == {ready.name}
    await fleet.results(fleet.push([LARGE] * 200))
    assert cold.name in fleet.started.values()


@scenario
async def test_a_backlog_stays_in_its_list_and_holds_up_no_other_route(fleet):
    node = fleet.start(preload=["classifier", "second"], **SECOND)
    await asyncio.sleep(2)
    backlog = fleet.push([LARGE] * 400)
    assert await fleet.seconds(draw()) < 0.2
    assert await fleet.seconds(classify(model="second")) < 0.2
    assert fleet.redis.llen("bucketline") > 350
    await fleet.results(backlog)
    assert in_order(fleet, backlog)
    assert node.engine.unhealthy() is None


@pytest.mark.parametrize("seed", range(6))
def test_any_mix_runs_once_with_each_route_in_order_and_foreign_tasks_in_place(seed, monkeypatch):
    chance = random.Random(seed)
    kinds = [draw(), LARGE, classify(), classify("my " * 90, model="second"), None]

    async def story(fleet):
        fleet.start(load_seconds=chance.choice([0.1, 3]), **SECOND)
        sent, foreign = {}, []
        for _ in range(40):
            job, count = chance.choice(kinds), chance.choice([1, 1, 3, 30])
            if job:
                route = job["task"], job["kwargs"].get("model")
                sent.setdefault(route, []).extend(fleet.push([job] * count, "celery"))
            else:
                fresh = [
                    envelope(str(chance.random()), headers={"task": "x"}) for _ in range(count)
                ]
                fleet.redis.lpush("celery", *fresh)
                foreign += fresh
            if foreign and chance.random() < 0.3:  # their worker takes its oldest
                fleet.redis.lrem("celery", 1, foreign.pop(0))
            await asyncio.sleep(chance.choice([0, 0, 0.01, 0.5]))
        for ids in sent.values():
            assert succeeded(await fleet.results(ids, 60))
            assert in_order(fleet, ids)
        assert fleet.redis.lrange("celery", 0, -1) == foreign[::-1]

    simulate(story, monkeypatch)


@pytest.mark.parametrize(
    ("bulk", "live", "most"),
    [({"priority": 9}, {}, 3), ({}, {"queue": "celery"}, 4)],
    ids=["by priority", "by queue"],
)
@pytest.mark.parametrize("words", [30, 3000], ids=["small jobs", "huge jobs"])
def test_live_jobs_pass_a_backlog(bulk, live, most, words, monkeypatch):
    async def story(fleet):
        fleet.start(preload=["classifier"])
        await asyncio.sleep(2)
        job = classify("my " * 700)
        idle = await fleet.seconds(job, **live)
        backlog = fleet.push([classify("my " * words)] * (150_000 // words), **bulk)
        for _ in range(10):
            await asyncio.sleep(0.3)
            assert await fleet.seconds(job, **live) <= most * idle
        assert 0 < len(fleet.ended.keys() & backlog) < len(backlog)
        assert fleet.starts == len(fleet.started)  # no job was sent back

    simulate(story, monkeypatch)


@scenario
async def test_a_huge_foreign_message_is_seldom_read_and_hides_nothing(fleet):
    fleet.redis.lpush("celery", envelope("theirs", [["x" * 1_500_000], {}], {"task": "mail.send"}))
    node, walks = fleet.start(), []
    await asyncio.sleep(1)
    claim = node.store.claim
    node.store.claim = lambda key, *rest: walks.append(key) or claim(key, *rest)
    await asyncio.sleep(5)
    assert walks.count("celery") <= 6
    assert await fleet.seconds(draw(), queue="celery") < 0.2


@scenario
async def test_an_outranked_job_goes_back_for_another_node(fleet):
    first = fleet.start(preload=["classifier"])
    await asyncio.sleep(2)
    bulk = fleet.push([LARGE] * 40, "celery", priority=9)
    await asyncio.sleep(0.3)
    urgent = fleet.push([LARGE] * 500)
    fleet.start(queues=["celery"])
    assert succeeded(await fleet.results(bulk))
    assert len(fleet.ended.keys() & urgent) < 300
    assert first.name in map(fleet.started.get, bulk)


@scenario
async def test_scheduled_jobs_wait_in_redis_and_keep_their_order(fleet):
    node = fleet.start()
    due = time.monotonic() + 20
    ids = fleet.push([classify()] * 30, eta=at(20))
    await asyncio.sleep(19)
    assert (node.engine.held(), node.loads, fleet.redis.llen("bucketline")) == ([], 0, 0)
    await fleet.stop(node)
    fleet.start()
    assert succeeded(await fleet.results(ids, 4))
    assert in_order(fleet, ids)
    assert min(fleet.ended.values()) >= due
    assert not fleet.redis.keys("bucketline:schedule*")


@pytest.mark.parametrize("step", ["read_ahead", "plan", "decode", "store"])
def test_a_bug_in_one_step_of_one_job_fails_only_that_job(step, monkeypatch):
    kind = KINDS["tasks.classify"]

    def read_ahead(jobs, encoder):
        assert step != "read_ahead"

    def plan(job, *rest):
        found = kind.plan(job, *rest)
        if job.text == "bad":
            assert step not in ("plan", "read_ahead")
            found.decode = lambda logits: {"results": object() if step == "store" else 1 / 0}
        return found

    async def story(fleet):
        fleet.start()
        ids = fleet.push([classify(), classify("bad"), classify()])
        before, bad, after = await fleet.results(ids)
        assert succeeded([before, after])
        assert failure(bad).startswith("InferenceFailed")

    monkeypatch.setitem(KINDS, "tasks.classify", replace(kind, plan=plan, read_ahead=read_ahead))
    simulate(story, monkeypatch)


@pytest.mark.parametrize("job", [draw(), draw(episode_uid="e" * 200_000)], ids=["light", "heavy"])
def test_a_bug_in_ending_a_job_ends_the_node(job, monkeypatch):
    async def story(fleet):
        node = fleet.start()
        fleet.push([job])
        await asyncio.wait([node.task], timeout=5)

    monkeypatch.setattr(Outbox, "finish", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        simulate(story, monkeypatch)


@scenario
async def test_a_watcher_that_raises_ends_the_node(fleet):
    async def broken(key):
        raise LookupError

    node = fleet.start()
    fleet.nodes.remove(node)
    node.store.watch = broken
    with pytest.raises(LookupError):
        await asyncio.wait_for(node.task, 5)


@pytest.mark.parametrize("part", ["watch", "admit", "settle", "dispatch"])
def test_a_node_with_work_and_no_progress_is_unhealthy(part, monkeypatch):
    async def story(fleet):
        node = fleet.start(lease_seconds=6, preload=["classifier"])
        await asyncio.sleep(1)
        if part == "dispatch":
            monkeypatch.setattr("worker.node.cores.Cores.dispatch", lambda _: None)
        else:
            setattr(node.store, part, lambda *_: asyncio.Event().wait())
        await asyncio.sleep(10)
        assert node.engine.unhealthy() is None
        fleet.push([classify()])
        await asyncio.sleep(9)
        assert node.engine.unhealthy().startswith("no progress: ")

    simulate(story, monkeypatch)


@scenario
async def test_an_error_with_no_message_is_not_called_a_timeout(fleet):
    fleet.start(errors={"toy": MemoryError()}, model_wait_seconds=0)
    assert failure((await fleet.results(fleet.push([classify()])))[0]).endswith("MemoryError")


@scenario
async def test_a_load_that_takes_too_long_is(fleet):
    fleet.start(load_seconds=100, load_timeout_seconds=2)
    assert "LOAD_TIMEOUT" in failure((await fleet.results(fleet.push([classify()])))[0])


def test_a_backlogs_results_wait_to_share_a_trip_but_not_its_last_or_a_draws(monkeypatch):
    async def story(fleet):
        node, waits = fleet.start(), {}
        settle = node.store.settle

        async def noted(ready):
            waits.update({each.id: time.monotonic() - fleet.ended[each.id] for each in ready})
            return await settle(ready)

        await fleet.seconds(classify())
        node.store.settle = noted
        backlog, draws = fleet.push([LARGE] * 600), []
        for _ in range(10):
            await asyncio.sleep(0.07)
            draws += fleet.push([draw()])
        await fleet.results(backlog + draws)
        assert 0.01 < max(waits.values()) <= 0.0501
        assert {waits[each] for each in (*draws, max(backlog, key=fleet.ended.get))} == {0}

    monkeypatch.setattr("tests.support.simulation.TOKENS_PER_SECOND", 80_000)
    simulate(story, monkeypatch)
