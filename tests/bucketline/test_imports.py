import ast
import subprocess
import sys

import pytest

from tests.conftest import ROOT

LAYERS = ["bucketline", "config", "models", "tasks", "worker"]


@pytest.mark.parametrize("package", LAYERS[:-1])
def test_imports_point_one_way(package):
    forbidden = set(LAYERS[LAYERS.index(package) + 1 :])
    if package == "models":
        forbidden |= {"celery", "kombu", "redis"}
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = (
                    [node.module]
                    if isinstance(node, ast.ImportFrom)
                    else [each.name for each in node.names]
                )
                assert not {name.split(".")[0] for name in names} & forbidden, path


def test_the_client_loads_no_model_library_and_none_of_a_services_modules(tmp_path):
    for name in LAYERS[1:]:
        (tmp_path / f"{name}.py").write_text(
            "raise SystemExit('a module of the service was imported')"
        )
    code = (
        "import sys; from bucketline import *; Client(); AsyncClient();"
        "print({'numpy', 'celery', 'tokenizers', 'openvino', 'torch'} & set(sys.modules))"
    )
    ended = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert (ended.stdout, ended.stderr) == ("set()\n", "")
