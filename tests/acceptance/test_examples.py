"""What the README, `examples/` and `deploy/` tell people to do."""

import configparser
import json
import os
import plistlib
import re
import shutil
import subprocess
import sys
import zipfile

from benchmarks.rig import Gateway, Node
from bucketline.jobs import parse_line
from config.settings import load_settings
from models.sources import TOY_BANK
from tests.conftest import ROOT, needs
from tests.support.jobs import draw, expected_draw


def run(*command, url="", cwd=ROOT, **env):
    ended = subprocess.run(
        command,
        cwd=cwd,
        env=os.environ | {"BUCKETLINE_REDIS_URL": url} | env,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert ended.returncode == 0, ended.stderr
    return ended.stdout.splitlines()


def test_the_client_example(fleet):
    best, choice, prompts, error = run(sys.executable, "examples/client.py", url=fleet.url)
    assert best == "A refund takes five working days."
    assert choice.startswith("label='login'")
    different = {expected_draw(draw(n)["kwargs"])["prompt"] for n in range(1000)}
    assert prompts == f"{len(different)} different prompts"
    assert error.startswith("documents: ")


def test_the_data_loader_example():
    assert run(sys.executable, "examples/loader.py", TOY_BANK) == [
        expected_draw(draw(n % 4, episode_uid=f"ep-{n // 4}", epoch=epoch, seed=7)["kwargs"])[
            "prompt"
        ]
        for epoch in range(2)
        for n in range(8)
    ]


def test_the_chain_example(redis, start, stack, tmp_path):
    start()
    command = [
        sys.executable,
        "-m",
        "celery",
        "-A",
        "examples.chain",
        "worker",
        "-Q",
        "service",
        "-P",
        "solo",
    ]
    stack.enter_context(Node(redis.url, tmp_path, command=command, env={"PYTHONPATH": str(ROOT)}))
    assert run(sys.executable, "-m", "examples.chain", url=redis.url) == ["shipping"]


def test_the_node_example(redis, start, tmp_path):
    needs("npm")
    start()
    folder = shutil.copytree(ROOT / "examples/node", tmp_path / "node")
    run("npm", "install", "--no-audit", "--no-fund", cwd=folder)
    assert run("node", "producer.js", url=redis.url, cwd=folder) == [
        "A refund takes five working days."
    ]


def test_the_manuals_python_runs(redis, start, stack, tmp_path):
    start()
    gateway = stack.enter_context(Gateway(redis.url, tmp_path))
    pages = [ROOT / "README.md", ROOT / "docs/jobs.md", ROOT / "docs/client.md"]
    pages += [ROOT / "docs/sampler.md", ROOT / "docs/gateway.md"]
    blocks = [
        block
        for page in pages
        for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    ]
    assert len(blocks) >= 4
    for block in blocks:
        assert run(
            sys.executable,
            "-c",
            block.replace("redis://localhost:6379/0", redis.url).replace(
                "http://127.0.0.1:8080", gateway.url
            ),
            url=redis.url,
        )


def test_the_job_for_decide_is_valid():
    assert parse_line(json.loads((ROOT / "examples/decide.jsonl").read_bytes())).model is None


def test_the_service_files_outwait_the_drain(monkeypatch):
    monkeypatch.setenv("BUCKETLINE_CONFIG", str(ROOT / "deploy/bucketline.toml"))
    drain = load_settings().drain_seconds
    plist = plistlib.loads((ROOT / "deploy/bucketline.plist").read_bytes())
    unit = configparser.ConfigParser(strict=False)
    unit.read(ROOT / "deploy/bucketline.service")
    assert min(plist["ExitTimeOut"], int(unit["Service"]["TimeoutStopSec"])) > drain + 5
    assert plist["ProgramArguments"][-1].endswith(unit["Service"]["ExecStart"])


def test_the_toy_adds_little_to_the_wheel(tmp_path):
    run(sys.executable, "-m", "uv", "build", "--wheel", "-o", tmp_path, ROOT)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert (
            0 < sum(each.file_size for each in archive.infolist() if "toy" in each.filename) < 5e6
        )
