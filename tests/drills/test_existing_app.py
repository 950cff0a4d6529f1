"""A node in a Celery app whose keys are not where Celery's defaults put them."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
from base64 import b64decode
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from celery import chord, group
from celery.exceptions import TaskRevokedError

from benchmarks.rig import Node, Server, until
from bucketline import AsyncClient, Client, JobRevoked
from bucketline.address import Address
from tests.conftest import ROOT, bucketline, hooked, needs, status, stock_celery
from tests.support.jobs import draw, expected_draw, rerank
from tests.support.messages import POSITIONAL

DRAW = draw()["kwargs"]
OPTIONS = {"global_keyprefix": "shop's:", "priority_steps": list(range(10)), "sep": ":"}
RESULT_OPTIONS = {"global_keyprefix": "done"}


@contextmanager
def shop(folder, program="redis-server"):
    """Its user may touch no key outside the two prefixes."""
    needs(program)
    with Server(folder, program=program) as server:
        rights = ("on", ">word", "~shop's:*", "~done_*", "&*", "+@all", "-@admin")
        server.client.execute_command("ACL", "SETUSER", "shop", *rights)
        url = f"redis://shop:word@127.0.0.1:{server.port}/2"
        layout = {
            "result_url": f"redis://localhost:{server.port}/5",
            "transport_options": json.dumps(OPTIONS),
            "result_transport_options": json.dumps(RESULT_OPTIONS),
        }
        env = {f"BUCKETLINE_{name.upper()}": value for name, value in layout.items()}
        with stock_celery(url) as app:
            app.conf.update(
                result_backend=layout["result_url"],
                broker_transport_options=OPTIONS,
                result_backend_transport_options=RESULT_OPTIONS,
                result_extended=True,
            )
            yield SimpleNamespace(
                server=server,
                url=url,
                layout=layout,
                app=app,
                job=lambda job, **given: app.signature(job["task"], kwargs=job["kwargs"], **given),
                run=lambda *words, **given: bucketline(*words, url=url, env=env, **given),
            )


@pytest.fixture(scope="module")
def joined(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    settings = {"prompt_bank": "toy", "result_extended": True, "track_started": True}
    settings |= {"model_wait_seconds": 0, "env": hooked()}
    flags = ("--include", "tests.support.guests")
    with shop(folder) as found, Node(found.url, folder, *flags, **settings, **found.layout) as node:
        found.node = node
        yield found


together = pytest.mark.xdist_group("joined")


@together
def test_every_priority_is_answered_where_the_app_looks(joined):
    sent = [joined.job(draw(n)).apply_async(priority=n) for n in range(10)]
    until(lambda: all(each.state == "SUCCESS" for each in sent))
    assert [each.get() for each in sent] == [expected_draw(draw(n)["kwargs"]) for n in range(10)]
    assert set(joined.server.client.info("keyspace")) == {"db2", "db5"}


@together
def test_chains_chords_maps_and_etas_end(joined):
    app, step = joined.app, lambda: joined.job(draw(), immutable=True)
    ends = [
        (step() | step().set(priority=7)).delay(),
        chord([step(), step()], step(), app=app).delay(),
        (step() | group(step(), step(), app=app) | step()).delay(),
        step().apply_async(countdown=0.3, priority=4),
        app.send_task("guests.ask", [draw()["task"], DRAW]),
    ]
    assert [each.get(timeout=60) for each in ends] == [expected_draw(DRAW)] * len(ends)
    mapped = app.send_task("celery.starmap", [{"task": draw()["task"]}, [POSITIONAL]])
    assert mapped.get(timeout=60) == [expected_draw(DRAW)]
    broken = (joined.job(draw(0.5)) | step()).delay()
    until(lambda: broken.state == "FAILURE")


@pytest.mark.parametrize("ordered", [True, False])
def test_a_wide_chord_sends_its_body_once_though_two_nodes_meet_copies(ordered, tmp_path, stack):
    found, draws = stack.enter_context(shop(tmp_path)), [draw(n) for n in range(300)]
    options = json.dumps(RESULT_OPTIONS | {"result_chord_ordered": ordered})
    settings = found.layout | {"prompt_bank": "toy", "result_transport_options": options}
    broker, results = (Address.parse(found.server.url).in_database(n).connect() for n in (2, 5))
    body = found.app.signature("next", queue="next")
    sent = chord(list(map(found.job, draws)), body, app=found.app).delay()
    last = broker.lpop("shop's:celery")
    broker.lpush("shop's:celery", *broker.lrange("shop's:celery", 0, -1)[::7])

    def is_idle():
        """In one step, since a job may move from the list to a lease between two."""
        return not any(
            broker.pipeline().exists("shop's:celery").keys("shop's:bucketline:[hs]*").execute()
        )

    for _ in range(2):
        stack.enter_context(Node(found.url, tmp_path, **settings))
    until(is_idle)
    key = found.app.backend.get_key_for_group(sent.parent.id).decode()
    assert (results.scard(f"{key}.d"), broker.exists("shop's:next")) == (299, 0)
    assert min(results.ttl(f"{key}.{each}") for each in "jds") > 0
    broker.lpush("shop's:celery", last, last)
    until(is_idle)
    [message] = broker.lrange("shop's:next", 0, -1)
    [[given], _, _] = json.loads(b64decode(json.loads(message)["body"]))
    expected = [expected_draw(each["kwargs"]) for each in draws]
    assert given == expected if ordered else sorted(given, key=str) == sorted(expected, key=str)


@together
def test_remote_control_reaches_a_scheduled_job(joined):
    inspect = joined.app.control.inspect([joined.node.name])
    sent = joined.job(draw(episode_uid="expired")).apply_async(countdown=3600, priority=1)
    until(lambda: (inspect.scheduled() or {}).get(joined.node.name))
    sent.revoke()
    with pytest.raises(TaskRevokedError):
        sent.get(timeout=60)
    until(lambda: not json.loads(joined.run("status", "--json").stdout)["scheduled"])


@together
def test_extended_results_are_as_celerys_own(joined):
    ours = joined.job(draw()).stamp(team="search").set(queue="bucketline").delay()
    guest = joined.app.signature("guests.echo", [1]).stamp(team="search").delay()
    for each in (ours, guest):
        each.get(timeout=60)
    assert (ours.name, ours.args, ours.kwargs) == (draw()["task"], [], DRAW)
    assert (ours.worker, ours.retries, ours.queue) == (joined.node.name, 0, "bucketline")
    states = [joined.app.backend.get_task_meta(each.id) for each in (ours, guest)]
    assert states[0].keys() == states[1].keys()
    assert (states[0]["team"], guest.name, guest.args) == ("search", "guests.echo", [1])


@together
def test_clients_and_commands_follow(joined):
    async def call():
        async with AsyncClient(joined.url, **joined.layout) as client:
            return await client.sample_prompt(**DRAW, priority=8, timeout=60)

    with Client(joined.url, timeout=60, **joined.layout) as client:
        first, again = (
            client.submit.sample_prompt(**DRAW, priority=1, idempotency_key="k") for _ in range(2)
        )
        assert first.result() == again.result() == asyncio.run(call())
        first.forget()
        assert [each.json for each in client.stream([draw()])] == [expected_draw(DRAW)]
        unread = client.submit.sample_prompt(**DRAW, queue="unread")
        assert unread.cancel()
        assert joined.app.AsyncResult(unread.id).state == "REVOKED"
    for command in ("submit", "run"):
        ended = joined.run(command, "-", stdin=json.dumps(draw(bank="toy")))
        assert json.loads(ended.stdout)["result"] == expected_draw(DRAW), ended.stderr
    assert joined.run("check", "toy").returncode == 0


@together
def test_a_command_that_would_miss_the_results_says_so(joined):
    until(lambda: joined.node.events("node.ready"))
    env = {"BUCKETLINE_TRANSPORT_OPTIONS": joined.layout["transport_options"]}
    ended = bucketline("submit", "-", url=joined.url, env=env, stdin=json.dumps(draw()))
    assert ended.returncode == 1
    assert "stores results in done_celery-task-meta-<id> of database 5" in ended.stderr


def test_the_manuals_app_works_beside_its_own_worker(redis, stack, start, tmp_path):
    def block(page, language):
        text = (ROOT / "docs" / page).read_text().replace("6379", str(redis.port))
        return re.search(f"```{language}\n(.*?)```", text, re.S)[1]

    app = block("celery.md", "python") + block("tracing.md", "python")
    (tmp_path / "shop.py").write_text(app)
    celery = f"{sys.executable} -m celery"
    script = block("celery.md", "sh").replace("celery -A", f"exec {celery} -A")
    stack.enter_context(Node("", tmp_path, command=["sh", "-c", script]))
    own = [*celery.split(), "-A", "shop", "worker", "--pool", "solo", "--without-mingle"]
    theirs = stack.enter_context(Node("", tmp_path, command=own))
    code = (
        "from shop import triage; triage(7); end = triage('I forgot my password');"
        "print(end.get(timeout=60), end.parent.get()['meta']['queue_ms'] > 0)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) == b"login True\n"
    until(lambda: "text: Input should be a valid string" in theirs.log.read_text())


@pytest.mark.parametrize("program", ["redis-server", "valkey-server"])
def test_a_killed_nodes_jobs_and_its_dead_letters_are_recovered(
    program, stack, start, faults, tmp_path
):
    found = stack.enter_context(shop(tmp_path, program))
    settings = found.layout | {"lease_seconds": 1, "track_started": True, "model_wait_seconds": 0}
    killed = start(url=found.url, env=faults.env, **settings)
    dead = found.job(draw(bank="later")).apply_async(priority=5)
    held = chord([found.job(rerank(faults.gate), priority=2)], found.job(draw(), immutable=True))
    body = held.delay()
    faults.reached()
    [part] = body.parent.results
    assert (part.state, part.info["hostname"]) == ("STARTED", killed.name)
    until(lambda: found.app.AsyncResult(dead.id).state == "FAILURE")
    killed.kill()
    faults.open()

    found.server.client.config_set("maxmemory", 1)
    start(url=found.url, banks='{"later": "toy"}', **settings)
    assert body.get(timeout=60) == expected_draw(DRAW)
    [letter] = json.loads(found.run("dead", "list", "--json").stdout)
    assert (letter["id"], letter["queue"]) == (dead.id, "celery")
    assert found.run("dead", "replay", "--all").returncode == 0
    until(lambda: found.app.AsyncResult(dead.id).result == expected_draw(DRAW))


def test_a_running_job_is_cancelled(redis, start, faults):
    start(env=faults.env)
    with Client(redis.url) as client:
        handle = client.submit.rerank(faults.gate, ["a"])
        faults.reached()
        assert handle.cancel()
        until(lambda: not redis.leased())
        faults.open()
        client.rerank("the next job", ["a"])
        with pytest.raises(JobRevoked):
            handle.result()


def test_celerys_flags_serve_where_ours_are_unset(stack, tmp_path):
    needs("redis-server")
    socket = f"/tmp/bucketline-{os.getpid()}.sock"  # a socket's path must be short
    options = ("--unixsocket", socket, "--requirepass", "s3cret")
    stack.callback(os.unlink, socket)
    server = stack.enter_context(Server(tmp_path, *options, url="redis://:s3cret@127.0.0.1:{port}"))
    broker, backend = (f"redis+socket://:s3cret@{socket}?virtual_host={db}" for db in (3, 4))
    flags = ("--broker", broker, "--result-backend", backend)
    command = (sys.executable, "-m", "celery", "-A", "worker", *flags, "worker", "-l", "debug")
    node = stack.enter_context(Node("", tmp_path, command=command, prompt_bank="toy"))
    with stock_celery(server.url + "/3") as app:
        app.conf.result_backend = server.url + "/4"
        sent = app.send_task(draw()["task"], kwargs=DRAW)
        until(lambda: sent.state == "SUCCESS")
        stats = until(app.control.inspect([node.name]).stats)
    assert "s3cret" not in json.dumps(stats) + node.log.read_text()


def test_jobs_on_lists_that_no_node_reads_are_named(redis, start):
    nodes = start(), start(transport_options='{"global_keyprefix": "served:"}', prompt_bank="")
    until(lambda: all(node.events("node.ready") for node in nodes))
    nodes[1].process.send_signal(signal.SIGSTOP)  # it is alive until its lease ends
    redis.client.lpush("another app's", "a", "b")
    for options, queue, priority in [
        ({"global_keyprefix": "shop:"}, "celery", 0),
        ({"global_keyprefix": "served:"}, "celery", 0),
        ({"priority_steps": list(range(10))}, "bucketline", 5),
        ({"sep": ":"}, "celery", 9),
        ({}, "misspelt", 0),
    ]:
        with stock_celery(redis.url) as app:
            app.conf.broker_transport_options = options
            app.send_task(draw()["task"], kwargs=DRAW, queue=queue, priority=priority)
            app.send_task("service.own", queue="theirs")
    found = status(redis.url)
    lists = "shop:celery", "bucketline\x06\x165", "celery:9", "misspelt"
    assert found["stranded"] == dict.fromkeys(lists, 1)
    checked = bucketline("check", "bank", url=redis.url, env={"BUCKETLINE_PROMPT_BANK": "toy"})
    for advice in ("global_keyprefix 'shop:'", "5 among its priority_steps", "sep ':'", "-Q 'mis"):
        assert advice in " ".join(found["warnings"])
        assert advice in checked.stdout
