import gc
import json
import os
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest
from celery import Celery
from hypothesis import HealthCheck, settings

from benchmarks.rig import Node, Server
from config.settings import Settings
from worker.queue.fleet import Fleet

pytest.register_assert_rewrite("tests.support")
ROOT = Path(__file__).parent.parent
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
for variable in [n for n in os.environ if n.startswith(("BUCKETLINE_", "CELERY_", "OTEL_"))]:
    del os.environ[variable]
# Short-lived processes gain nothing from huge pages, which some virtual machines are slow to map.
os.environ |= {"OMP_NUM_THREADS": "1", "GLIBC_TUNABLES": "", "NUMPY_MADVISE_HUGEPAGE": "0"}
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or hundreds of processes compile every module
gc.set_threshold(100_000)  # with PyTorch and coremltools loaded, a full pass takes half a second


def needs(program):
    """CI installs every program, so there a missing one is a failure."""
    if not shutil.which(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")


def hooked(**hooks):
    """The environment of a process with `support/hooks/sitecustomize.py`."""
    path = os.pathsep.join(map(str, (ROOT / "tests/support/hooks", ROOT)))
    return {"PYTHONPATH": path, "TEST_HOOKS": json.dumps(hooks)}


def bucketline(*arguments, url=None, env=None, stdin=None, cwd=ROOT):
    """Run the installed command."""
    return subprocess.run(
        [Path(sys.executable).with_name("bucketline"), *map(str, arguments)],
        env=os.environ | ({"BUCKETLINE_REDIS_URL": url} if url else {}) | (env or {}),
        input=stdin,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=300,
    )


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def status(url, *flags):
    return json.loads(bucketline("status", "--json", *flags, url=url).stdout)


def nodes(url):
    """As in `status`, but cheap enough to poll."""
    fleet = Fleet.of(Settings(redis_url=url))
    with fleet.client:
        return fleet.nodes()


def get(port, path):
    """A page of a node's metrics port, after its status if that is not 200."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://127.0.0.1:{port}{path}") as reply:
            return reply.read().decode()
    except urllib.error.HTTPError as error:
        return f"{error.code} {error.read().decode()}"


@contextmanager
def stock_celery(url):
    with Celery("producer", broker=url, backend=url, set_as_current=False) as app:
        yield app
        app.backend.result_consumer.stop()  # or results collected later wait for a dead Redis
        app.backend.result_consumer._pubsub = None


@pytest.fixture(scope="session", autouse=True)
def cache_dir(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    os.environ["BUCKETLINE_CACHE_DIR"] = str(folder)
    return folder


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """coremltools collects garbage at each build, which takes a second with PyTorch loaded."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def brief_timings(monkeypatch):
    monkeypatch.setattr("models.runtimes.timing._ENOUGH_SECONDS", 0)


@pytest.fixture(scope="session", params=["fakeredis", "redis-server"])
def fleet(request, tmp_path_factory, cache_dir):
    """One worker, started with no flags, that many tests share."""
    if request.param != "fakeredis":
        needs(request.param)
    folder = tmp_path_factory.mktemp("fleet")
    options = {"classifier": "toy", "prompt_bank": "toy", "env": hooked(), "runtime": "openvino"}
    with (
        Server(folder, program=request.param) as server,
        Node(server.url, folder, **options) as node,
    ):
        server.node = node
        yield server


@pytest.fixture
def stack():
    with ExitStack() as entered:
        yield entered


@pytest.fixture
def redis(stack, tmp_path):
    needs("redis-server")
    # Its file outlasts a kill unsynced, and a sync could wait long behind other tests' builds.
    return stack.enter_context(Server(tmp_path, "--appendonly", "yes", "--appendfsync", "no"))


@pytest.fixture
def start(stack, tmp_path, request):
    """Starts a node, on the `redis` fixture unless given a URL. fp32 is the quickest to judge."""

    def start(*flags, url=None, env=None, **given):
        chosen = {"classifier": "toy", "prompt_bank": "toy", "runtime": "openvino"}
        chosen |= {"precision": "fp32", **given}
        url = url or request.getfixturevalue("redis").url
        return stack.enter_context(Node(url, tmp_path, *flags, env=env or hooked(), **chosen))

    return start
