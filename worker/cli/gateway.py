"""`bucketline gateway`."""

from importlib.util import find_spec
from typing import Annotated

import typer

from bucketline.errors import BucketlineError
from bucketline.wire import DEFAULT_QUEUE
from config.logs import configure_logging
from config.settings import load_settings


def gateway(
    host: Annotated[
        str, typer.Option(help="Any but loopback needs BUCKETLINE_API_KEYS.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8080,
    queue: Annotated[str, typer.Option(help="Where the jobs go.")] = DEFAULT_QUEUE,
    timeout: Annotated[
        float, typer.Option(min=0.001, max=86_400, help="Seconds until a 504.")
    ] = 60,
    max_jobs: Annotated[int, typer.Option(min=1, help="Jobs under way before a 429.")] = 512,
) -> None:
    """Take jobs over HTTP, in Cohere's and text-embeddings-inference's shapes and in ours."""
    if not (find_spec("starlette") and find_spec("uvicorn")):
        raise BucketlineError("the gateway is an extra: in a clone, pip install '.[gateway]'")
    from worker.gateway.app import Gateway
    from worker.gateway.server import serve

    settings = load_settings()
    configure_logging(settings.log_level)
    serve(Gateway(settings, queue, timeout, max_jobs), settings, host, port)
