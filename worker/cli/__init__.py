"""The `bucketline` command."""

import signal
import sys

import redis
import typer

from bucketline.errors import BucketlineError
from worker.cli import build, check, dead, gateway, jobs, schema, status
from worker.cli.terminal import say

app = typer.Typer(
    help="Run jobs on Bucketline, and look after its nodes. A node is `celery -A worker worker`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    jobs.run,
    jobs.submit,
    gateway.gateway,
    status.status,
    check.check,
    build.build,
    schema.schema,
):
    app.command()(command)
app.add_typer(dead.app, name="dead")


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that `run` cleans up
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        app()
    except redis.RedisError as error:
        say(f"bucketline: cannot use Redis (BUCKETLINE_REDIS_URL): {error}")
        sys.exit(1)
    except (BucketlineError, OSError) as error:
        say(f"bucketline: {error}")
        sys.exit(1)
