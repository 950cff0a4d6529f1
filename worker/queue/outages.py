"""Waiting for Redis: for ever, with back-off, and without flooding the log.

An outage passes by itself. A refusal, as by an ACL or of a key of the wrong type, lasts until
somebody acts, so it is named for the part of the node that met it.
"""

import asyncio
import random
import re
import time
from collections.abc import Awaitable, Callable

import structlog
from kombu.exceptions import OperationalError
from redis import RedisError, ResponseError

from bucketline.address import NOT_PRIMARY

REDIS_TROUBLE = (RedisError, OSError, OperationalError)
REFUSAL_PAUSE = 1.0
NO_CLUSTER = "Redis is in cluster mode, which is not supported"
_PASSING = (
    "BUSY ",
    "MISCONF ",
    "NOREPLICAS ",
    "UNBLOCKED ",
    "command not allowed when used memory",
)
_SCRIPT_POSITION = re.compile(r"^.*@user_script: ?\d+: -?| script: [0-9a-f]{40}.*")  # Redis 6, 7
log = structlog.get_logger()


def is_refusal(error: Exception) -> bool:
    return (
        isinstance(error, ResponseError)
        and not isinstance(error, NOT_PRIMARY)
        and not cause_of(error).startswith(_PASSING)
    )


def cause_of(error: Exception) -> str:
    """A pipeline's error quotes its commands, and so users' text, before the cause."""
    return _SCRIPT_POSITION.sub("", str(error).rpartition("caused error: ")[2])[:200]


class Outages:
    """When Redis last failed this node, and what it refuses."""

    def __init__(self) -> None:
        self.last = self._logged = float("-inf")
        self.refusals: dict[str, str] = {}  # what was tried, and the cause

    def refused(self, what: str, cause: str) -> None:
        if self.refusals.get(what) != cause:
            self.refusals[what] = cause
            log.error("redis.refused", what=what, cause=cause)

    def allowed(self, what: str) -> None:
        if self.refusals.pop(what, None):
            log.info("redis.allowed", what=what)

    async def outlast[T](self, call: Callable[[], Awaitable[T]]) -> T:
        """Wait out outages. A refusal is raised."""
        failures = 0
        while True:
            try:
                return await call()
            except REDIS_TROUBLE as error:
                await asyncio.sleep(self._pause_after(error, failures))
                failures += 1

    def outlast_blocking[T](self, call: Callable[[], T]) -> T:
        failures = 0
        while True:
            try:
                return call()
            except REDIS_TROUBLE as error:
                time.sleep(self._pause_after(error, failures))
                failures += 1

    async def insist[T](self, what: str, call: Callable[[], Awaitable[T]]) -> T:
        """Try again for as long as Redis refuses."""
        while True:
            try:
                result = await call()
            except ResponseError as error:
                self.refused(what, cause_of(error))
                await asyncio.sleep(REFUSAL_PAUSE)
            else:
                self.allowed(what)
                return result

    def _pause_after(self, error: Exception, failures: int) -> float:
        if is_refusal(error):
            raise error
        self.last = time.monotonic()
        if self.last - self._logged > 10:
            self._logged = self.last
            log.warning("redis.unavailable", error=type(error).__name__, cause=cause_of(error))
        return min(0.05 * 2.0 ** min(failures, 8), 1.0) * random.uniform(0.5, 1)
