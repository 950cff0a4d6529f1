import subprocess
import sys

from models.cache import build_once, content_digest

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
    assert list(target.iterdir()) == []


def test_of_builders_that_start_together_one_builds(tmp_path):
    builders = [builder(tmp_path / "entry", "finish") for _ in range(3)]
    assert sorted(each.communicate()[0] for each in builders) == [b"", b"", b"building\n"]
    assert [each.returncode for each in builders] == [0, 0, 0]
    assert sorted(path.name for path in (tmp_path / "entry").iterdir()) == ["first", "second"]


def test_a_digest_follows_content_and_not_place(tmp_path):
    one, other = tmp_path / "one", tmp_path / "other"
    one.write_text("same")
    other.write_text("same")
    assert content_digest([one], tmp_path) == content_digest([other], tmp_path)
    other.write_text("changed")
    assert content_digest([one], tmp_path) != content_digest([other], tmp_path)
