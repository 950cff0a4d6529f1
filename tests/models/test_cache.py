import os
import shutil
import subprocess
import sys
import time

import pytest

from models.cache import CHECKSUMS, build_once, content_digest, files_in, remember, workspace
from models.runtimes import base
from tests.conftest import ROOT
from tests.support.jobs import classify
from tests.support.oracles import Local

BUILD = """
import os, sys, time
from pathlib import Path
from models.cache import build_once

def build(folder):
    folder.mkdir()
    (folder / "first").touch()
    print("building", flush=True)
    time.sleep(0.3) if sys.argv[2] == "finish" else os._exit(9)
    (folder / "second").touch()

build_once(Path(sys.argv[1]), build)
"""


def builder(target, how):
    return subprocess.Popen([sys.executable, "-c", BUILD, target, how], stdout=subprocess.PIPE)


def test_a_killed_build_leaves_nothing_and_the_next_starts_clean(tmp_path):
    target = tmp_path / "entry"
    assert builder(target, "die").wait() == 9
    assert not target.exists()
    build_once(target, lambda folder: folder.mkdir())
    assert list(target.iterdir()) == [target / CHECKSUMS]


def test_of_builders_that_start_together_one_builds(tmp_path):
    builders = [builder(tmp_path / "entry", "finish") for _ in range(3)]
    assert sorted(each.communicate()[0] for each in builders) == [b"", b"", b"building\n"]
    assert [each.returncode for each in builders] == [0, 0, 0]
    assert {path.name for path in (tmp_path / "entry").iterdir()} == {"first", "second", CHECKSUMS}


def test_a_digest_follows_content_and_not_place(tmp_path):
    one, other = tmp_path / "one", tmp_path / "other"
    one.write_text("same")
    other.write_text("same")
    assert content_digest([one]) == content_digest([other])
    other.write_text("changed")
    assert content_digest([one]) != content_digest([other])


def zero_the_middle(file):
    before, size = file.stat(), file.stat().st_size
    with file.open("r+b") as stream:
        stream.seek(size // 3)
        stream.write(bytes(size // 3))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "spoil", [zero_the_middle, lambda file: file.write_bytes(b""), lambda file: file.unlink()]
)
def test_no_damage_to_the_cache_changes_an_answer(spoil, tmp_path, monkeypatch):
    monkeypatch.setattr("models.probes._MOST_TOKENS", 1000)

    def answer():
        local = Local("toy", "classifier", tmp_path, precision="auto")
        return local.answer(classify()), local.loaded.passed_over

    expected = answer()
    files = [file for file in files_in(tmp_path) if file.stat().st_size]
    assert {"model.bin", "model.xml", CHECKSUMS} <= {file.name for file in files}
    for file in files:
        spoil(file)
        assert answer() == expected, file


def test_a_complete_cache_is_read_without_a_write(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError("read-only")

    expected = Local("toy", "classifier", tmp_path, precision="auto").answer(classify())
    for name in ("models.cache.FileLock", "pathlib.Path.write_text", "pathlib.Path.mkdir"):
        monkeypatch.setattr(name, refuse)
    assert Local("toy", "classifier", tmp_path, precision="auto").answer(classify()) == expected
    assert remember(tmp_path / "new", lambda: 7) == 7


def test_old_builds_are_pruned_unless_a_process_uses_them(tmp_path):
    def process(owner, version):
        code = "import sys, pathlib, models.cache as c; parent, *rest = sys.argv[1:]; "
        code += "print(c.workspace(pathlib.Path(parent), *rest).name, flush=True); sys.stdin.read()"
        started = subprocess.Popen(
            [sys.executable, "-c", code, tmp_path, owner, version],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        return started, tmp_path / started.stdout.readline().strip()

    running, in_use = process("a", "1")
    ended = [process(*each) for each in (("a", "2"), ("b", "3"), ("c", "4"))]
    for each, _ in ended:
        each.communicate()
    _, recent, forgotten = (folder for _, folder in ended)
    (tmp_path / "download").mkdir()
    for folder in (forgotten, tmp_path / "download"):
        os.utime(folder, (0, time.time() - 31 * 86_400))
    current = workspace(tmp_path, "a", "5")
    assert set(tmp_path.glob("[!.]*")) == {current, in_use, recent, tmp_path / "download"}
    running.communicate()
    workspace(tmp_path, "a", "5")
    assert not in_use.exists()


@pytest.mark.parametrize(
    ("changed", "rebuilt"),
    [
        ("runtimes/coreml/mil_ops.py", {"coreml"}),
        ("runtimes/openvino/ops.py", {"openvino"}),
        ("backbones/bert.py", {"coreml", "openvino"}),
        ("batcher.py", set()),
    ],
)
def test_a_change_to_the_code_rebuilds_only_what_it_bears_on(
    changed, rebuilt, tmp_path, monkeypatch
):
    before = {runtime: base.code_digest(runtime) for runtime in ("coreml", "openvino")}
    copy = shutil.copytree(ROOT / "models", tmp_path / "models")
    (copy / changed).write_text("another release")
    monkeypatch.setattr(base, "__file__", str(copy / "runtimes/base.py"))
    assert {each for each in before if base.code_digest(each) != before[each]} == rebuilt
