"""Both distributions, each in an environment of its own, down to their lowest allowed versions."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import httpx
import pytest

from benchmarks.rig import Gateway, Node
from models.sources import TOY_BANK
from tests.conftest import ROOT, needs
from tests.support.jobs import ANSWER, OTHERS, QUERY, draw, expected_draw

pytestmark = pytest.mark.xdist_group("installs")
LOWEST = ("--resolution", "lowest-direct")
SERVICE = f"""
import asyncio, json, pickle, sys
import config, tasks
from bucketline import *

url, draw = sys.argv[1], {draw()["kwargs"]!r}

async def later():
    async with AsyncClient(url) as client:
        return await asyncio.gather(*(client.sample_prompt(**draw) for _ in range(3)))

client = pickle.loads(pickle.dumps(Client(url)))
[streamed] = client.stream([SamplePrompt(**draw)])
cancelled = client.submit.sample_prompt(**draw, queue="nobody", expires=60)
cancelled.cancel()
print(json.dumps([
    config.OWNER, tasks.OWNER, type(cancelled.wait().error).__name__,
    client.rerank({QUERY!r}, {[*OTHERS, ANSWER]!r}, idempotency_key="a").results[0].index,
    client.classify("I forgot my password", {{"t": ["billing", "login"]}}).results["t"].label,
    streamed.json, asyncio.run(later())[2].model_dump(),
    PromptSampler({str(TOY_BANK)!r}).sample(**draw),
]))
"""


def run(*command, **options):
    ended = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def uv(*arguments):
    return run(sys.executable, "-m", "uv", "--no-python-downloads", *arguments)


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


@pytest.fixture(scope="module")
def lowest_worker(tmp_path_factory):
    """The folder of its commands."""
    folder = tmp_path_factory.mktemp("worker")
    uv("venv", "-p", sys.executable, folder)
    uv("pip", "install", "-p", folder, *LOWEST, "--reinstall", f"{ROOT}[gateway,tracing]")
    return folder / "bin"


@pytest.fixture
def lowest_node(lowest_worker, redis, stack, tmp_path):
    command = [lowest_worker / "celery", "-A", "worker", "worker"]
    settings = {"classifier": "toy", "prompt_bank": "toy", "runtime": "openvino"}
    node = Node(redis.url, tmp_path, command=command, precision="half", **settings)
    return stack.enter_context(node)


def assert_serves_a_service(environment, url):
    """One with packages of the same names as the worker's."""
    [site] = environment.glob("lib/*/site-packages")
    for name in ("config", "tasks"):
        (site / name).mkdir()
        (site / name / "__init__.py").write_text("OWNER = 'service'")
    printed = run(environment / "bin/python", "-I", "-c", SERVICE, url)
    drawn = expected_draw(draw()["kwargs"])
    assert json.loads(printed) == ["service", "service", "JobRevoked", 2, "login", *[drawn] * 3]


def test_the_lowest_worker_runs_the_demo_with_no_redis_installed(lowest_worker, tmp_path):
    env = os.environ | {"PATH": str(lowest_worker), "BUCKETLINE_RUNTIME": "openvino"}
    env["BUCKETLINE_PRECISION"] = "half"  # one candidate for each model
    printed = run("bucketline", "run", ROOT / "examples/jobs.jsonl", env=env, cwd=tmp_path)
    assert [json.loads(line)["status"] for line in printed.splitlines()] == ["SUCCESS"] * 3


def test_the_lowest_gateway_reranks(lowest_worker, lowest_node, redis, stack, tmp_path):
    gateway = stack.enter_context(
        Gateway(redis.url, tmp_path, program=lowest_worker / "bucketline")
    )
    ask = {"query": QUERY, "texts": [*OTHERS, ANSWER]}
    response = httpx.post(gateway.url + "/rerank", json=ask, timeout=90, trust_env=False)
    assert response.json()[0]["index"] == 2


def test_the_clients_wheel_works_on_its_oldest_python_beside_celery(lowest_node, redis, tmp_path):
    python = os.environ.get("OLDEST_PYTHON", "")
    needs(python or "the Python 3.10 that OLDEST_PYTHON names")
    uv("build", ROOT / "client", "-o", tmp_path)  # by way of the sdist
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        tops = {Path(name).parts[0] for name in archive.namelist()}
    assert tops == {"bucketline", f"bucketline_client-{project(ROOT)['version']}.dist-info"}
    client = project(ROOT / "client")
    floors = [each.split(",")[0].replace(">=", "==") for each in client["dependencies"]]
    assert [each.split("==")[0] for each in floors] == ["pydantic", "redis"]
    uv("venv", "-p", python, environment := tmp_path / "service")
    assert (environment / f"lib/python{client['requires-python'].removeprefix('>=')}").is_dir()
    uv("pip", "install", "-p", environment, wheel, *floors, "celery[redis]==5.3.6")
    assert_serves_a_service(environment, redis.url)


def test_the_client_installs_from_a_git_url(lowest_node, redis, tmp_path):
    clone = tmp_path / "clone"
    for folder in ("bucketline", "client"):
        shutil.copytree(ROOT / folder, clone / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for step in ("init", "add .", "-c user.name=a -c user.email=a@example.com commit -m a"):
        run("git", *step.split(), cwd=clone)
    uv("venv", "-p", sys.executable, environment := tmp_path / "service")
    pip = (sys.executable, "-m", "pip", "--python", environment / "bin/python")
    run(*pip, "install", f"git+{clone.as_uri()}#subdirectory=client")
    assert_serves_a_service(environment, redis.url)
