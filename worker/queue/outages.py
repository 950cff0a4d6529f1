"""Waiting for Redis: for ever, with back-off, and without flooding the log."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import structlog
from kombu.exceptions import OperationalError
from redis import RedisError

T = TypeVar("T")
REDIS_TROUBLE = (RedisError, OSError, OperationalError)
log = structlog.get_logger()


class Outages:
    """When Redis last failed this node."""

    def __init__(self) -> None:
        self.last = self._logged = float("-inf")

    def pause_after(self, error: Exception, failures: int) -> float:
        self.last = time.monotonic()
        if self.last - self._logged > 10:
            self._logged = self.last
            # A pipeline's error quotes its commands, and so users' text, before the cause.
            cause = str(error).rpartition("caused error: ")[2]
            log.warning("redis.unavailable", error=type(error).__name__, cause=cause[:200])
        return min(0.05 * 2.0 ** min(failures, 8), 1.0) * random.uniform(0.5, 1)

    async def outlast(self, call: Callable[[], Awaitable[T]]) -> T:
        failures = 0
        while True:
            try:
                return await call()
            except REDIS_TROUBLE as error:
                await asyncio.sleep(self.pause_after(error, failures))
                failures += 1

    def outlast_blocking(self, call: Callable[[], T]) -> T:
        failures = 0
        while True:
            try:
                return call()
            except REDIS_TROUBLE as error:
                time.sleep(self.pause_after(error, failures))
                failures += 1
