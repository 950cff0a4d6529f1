import json
import os
from types import SimpleNamespace

import httpx
import pytest

from benchmarks.rig import Gateway, Node, Server
from tests.conftest import hooked, needs
from tests.support.jobs import SST2, TINYBERT

os.environ["LANGSMITH_TRACING"] = os.environ["LANGCHAIN_TRACING_V2"] = "false"
os.environ["no_proxy"] = ",".join(filter(None, [os.environ.get("no_proxy"), "127.0.0.1"]))


@pytest.fixture(scope="package")
def served(tmp_path_factory, cache_dir):
    """A Redis, a node and a gateway with two keys, which many tests share."""
    needs("redis-server")
    folder = tmp_path_factory.mktemp("gateway")
    models = {
        "classifier": "toy",
        "prompt_bank": "toy",
        "classifiers": json.dumps({"sentiment": {"source": SST2, "precision": "fp32"}}),
        "rerankers": json.dumps({"rerank-v3.5": TINYBERT}),
    }
    with (
        Server(folder) as redis,
        Node(redis.url, folder, env=hooked(), runtime="openvino", **models),
        Gateway(redis.url, folder, "--timeout", "200", api_keys="first,second") as gateway,
        httpx.Client(
            base_url=gateway.url, headers={"Authorization": "Bearer second"}, timeout=200
        ) as http,
    ):
        yield SimpleNamespace(redis=redis, gateway=gateway, http=http, url=gateway.url)


@pytest.fixture
def open_gateway(stack, redis, tmp_path):
    """Starts a gateway on the `redis` fixture, which has no node yet."""

    def start(*flags, **settings):
        gateway = stack.enter_context(Gateway(redis.url, tmp_path, *flags, **settings))
        gateway.http = stack.enter_context(httpx.Client(base_url=gateway.url, timeout=60))
        return gateway

    return start
