import subprocess
import sys

import pytest

from tests.conftest import ROOT


@pytest.mark.parametrize("name", ["ceiling", "chaos", "features", "interfaces", "race"])
def test_a_benchmark_still_imports(name):
    command = [sys.executable, "-c", f"import benchmarks.{name}"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
