"""Celery's Redis result backend, on our connection and with an atomic SUCCESS guard."""

import json
from functools import cached_property
from typing import Any

from celery.backends.redis import RedisBackend
from redis import ResponseError
from redis.commands.core import Script

from worker.queue.store import Part, Settlement, settle_arguments


class Backend(RedisBackend):  # type: ignore[misc]
    @property
    def client(self) -> Any:
        return self.app.result_writer

    def as_uri(self, include_password: bool = False) -> str:
        return str(self.app.bucketline_settings.address.in_database(self.app.keys.layout.result_db))

    def on_task_call(self, producer: Any, task_id: str) -> None:
        """Celery would subscribe to the result of all that a node sends. `get` does so itself."""

    def store_final(self, job_id: str, result: bytes) -> dict[str, Any] | None:
        """Store a result, unless SUCCESS stands there. Returns what stands there now."""
        self._set_with_state(self.get_key_for_task(job_id), result)
        stored = self.get(self.get_key_for_task(job_id))
        return json.loads(stored) if stored else None

    def fail_what_follows(self, request: Any, error: Exception, status: str) -> None:
        """Give the rest of a chain the job's failure, and call its errbacks."""
        self._fail_chain(request.chain, error, state=status)
        if request.errbacks and status == "FAILURE":
            self._call_task_errbacks(request, error, None)

    def part(self, job_id: str, group: str, index: int | None, result: Any) -> Part:
        """What `on_chord_part_return` would record of a success."""
        score = "+inf" if index is None else f"{index:d}"
        return Part(
            self.get_key_for_group(group).decode(),
            f"{job_id}:{score}",
            score,
            self.encode([1, job_id, "SUCCESS", result]),
            bool(self._chord_zset),
            f"{self.chord_expires:d}",
        )

    def is_joining(self, group: str) -> bool:
        """Whether some node has the right to send this chord's callback, and has not yet."""
        claim, size = self.mget([self.get_key_for_group(group, suffix) for suffix in (".c", ".s")])
        return claim not in (None, b"done") and size is not None

    @cached_property
    def _settle(self) -> Any:
        return Script(self.app.writer, self.app.keys.script("settle"))

    def _set_with_state(self, key: bytes, value: Any, state: str = "") -> None:
        if not key.startswith(self.task_keyprefix):  # a group's
            self.client.set(key, value, ex=self.expires)
            return
        result = Settlement(b"", key.removeprefix(self.task_keyprefix).decode(), value)
        for _, cause in self._settle((), ["", self.expires, *settle_arguments([result])]):
            raise ResponseError(cause.decode(errors="replace"))
