"""This node's side of Redis: one method for each script."""

import asyncio
import itertools
import json
import math
import secrets
import time
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from pydantic_core import to_json

from bucketline.address import SOCKET_SECONDS
from bucketline.errors import BucketlineError
from config.settings import Settings
from worker.queue.keys import FORMAT_VERSION, Keys, Line
from worker.queue.outages import Outages

CLAIM_BYTES = 2**20
FOR_CELERY = "FOR_CELERY"  # a part that may complete its chord
_BLOCK_SECONDS = 2
_COPY_WAITS_SECONDS = 0.25  # for the copy that is being computed
_SCRIPTS = ("claim", "admit", "promote", "settle", "release", "renew", "reports", "revoked")
type Rules = dict[str | bytes, str | int]  # see `claim.lua`


class Taken(NamedTuple):
    tag: bytes  # its field in the node's lease
    raw: bytes
    size: int
    history: bytes


class Shown(NamedTuple):
    fingerprint: bytes
    raw: bytes
    size: int


class Walk(NamedTuple):
    length: int  # of the list, afterwards
    ended: bool  # the cursor has passed every message
    cursor_bytes: int  # each is a copy of a message, and every walk reads them
    taken: list[Taken]
    shown: list[Shown]


# A job's tag, its id, when it is due if that is still ahead, and the state to store if it starts.
type Admission = tuple[bytes, str, float | None, bytes]


class Part(NamedTuple):
    """A job's share of a chord, in the forms that Celery keeps it."""

    key: str  # its group's
    member: str
    score: str
    value: str
    ordered: bool
    seconds: str  # for which the chord's keys are kept


@dataclass(slots=True)
class Settlement:
    tag: bytes
    id: str
    result: bytes = b""
    dead_letter: bytes = b""
    sends: Sequence[tuple[str, bytes]] = ()  # each a list and a message
    part: Part | tuple[()] = ()


def settle_arguments(settlements: Sequence[Settlement]) -> list[bytes]:
    """redis-py takes far longer over many arguments than over one that is JSON."""
    facts = [(each.tag, each.id, each.dead_letter, each.sends, each.part) for each in settlements]
    return [to_json(facts), *[each.result for each in settlements]]


class Renewal(NamedTuple):
    was_unknown: bool  # Redis had no report of this node
    recovered: int  # jobs of dead nodes that went back to their lists
    lengths: list[int]


class Store:
    """Every call waits out outages, raises a refusal, and is safe to send twice."""

    def __init__(self, settings: Settings, client: Any) -> None:
        self.node = uuid.uuid4().hex[:16]
        self.outages = Outages()
        self.client = client
        self.keys = keys = Keys(settings.layout)
        self._settings = settings
        self._lease_ms = round(settings.lease_seconds * 1000)
        self._scripts = {name: client.register_script(keys.script(name)) for name in _SCRIPTS}
        self._tags: set[bytes] = set()  # of the messages that this node knows it holds
        self._numbers = itertools.count()
        self._under_way: set[int] = set()  # the claims that have no reply yet

    async def require_format(self) -> None:
        found = await self.outages.outlast(partial(self.client.get, self.keys.format))
        if found not in (None, b"%d" % FORMAT_VERSION):
            raise BucketlineError(
                f"{self.keys.format} is {found!r}, not {FORMAT_VERSION}: upgrade this node"
            )

    async def claim(self, key: str, cursor: str, rules: Rules) -> Walk:
        """Walk a list from a cursor."""
        self._under_way.add(number := next(self._numbers))
        sizes = CLAIM_BYTES, self._settings.max_message_bytes
        arguments = [self._lease_ms, f"{number:012}", *sizes, cursor]
        try:
            length, ended, cursor_bytes, taken, shown = await self._call(
                "claim", [*arguments, *itertools.chain(*rules.items())], [key]
            )
        finally:
            self._under_way.remove(number)
        self._tags.update(taken[::4])
        return Walk(
            length, bool(ended), cursor_bytes, _grouped(taken, Taken), _grouped(shown, Shown)
        )

    async def admit(self, jobs: Sequence[Admission]) -> dict[int, str]:
        """By position, why some jobs do not start."""
        facts = [(tag, name, str(_ms(due)) if due else "", state) for tag, name, due, state in jobs]
        again, ttl = _ms(time.time() + _COPY_WAITS_SECONDS), self._settings.result_ttl_seconds
        replies = await self._call("admit", [again, ttl, to_json(facts)])
        verdicts = {position: verdict.decode() for position, verdict in replies}
        self._tags -= {jobs[at][0] for at, verdict in verdicts.items() if verdict == "SCHEDULED"}
        return verdicts

    async def revoked(self, ids: Sequence[str]) -> set[str]:
        return {job_id.decode() for job_id in await self._call("revoked", list(ids))}

    async def promote(self) -> float | None:
        """Queue some of the scheduled jobs that are due. Returns when the next one is."""
        due = await self._call("promote", [math.floor(time.time() * 1000)])
        return None if due is None else float(due) / 1000

    async def settle(self, settlements: Sequence[Settlement]) -> dict[int, str]:
        """By position, why some stay leased: Redis's refusal, or `FOR_CELERY`."""
        ttl = self._settings.result_ttl_seconds
        replies = await self._call("settle", [ttl, *settle_arguments(settlements)])
        refused = {position: cause.decode(errors="replace") for position, cause in replies}
        self._tags -= {each.tag for at, each in enumerate(settlements) if at not in refused}
        return refused

    async def hand_back(self, jobs: Sequence[tuple[bytes, str]]) -> None:
        """Takes each job's tag and id. If Redis refuses, a later renewal tries again."""
        try:
            if jobs:
                await self._call("release", list(itertools.chain(*jobs)))
        finally:
            self._tags -= {tag for tag, _ in jobs}

    async def renew(self, lines: Iterable[Line], report: bytes, trial: bytes) -> Renewal:
        """Also hands back what a claim took when its reply was lost."""
        lists = [name for line in lines for name in (line.queue, line.key)]

        def call() -> Any:
            # An outage ends every node's lease. Give the others time to come back and renew.
            steady = time.monotonic() - self.outages.last > self._settings.lease_seconds / 3
            arguments = [self.node, self._lease_ms, report, trial, int(steady), *lists]
            return self._scripts["renew"]((), arguments)

        known = set(self._tags)
        was_unknown, recovered, tags, lengths = await self.outages.outlast(call)
        strays = set(tags) - known - self._tags
        await self.hand_back(
            [(tag, "") for tag in strays if int(tag.partition(b".")[0]) not in self._under_way]
        )
        return Renewal(bool(was_unknown), recovered, lengths)

    async def reports(self, seconds: float) -> tuple[list[Any], list[Any]]:
        """The other nodes' reports, and those of nodes that left within so many seconds."""
        present, departed = await self._call("reports", [_ms(seconds)])
        return list(map(json.loads, present)), list(map(json.loads, departed))

    async def leave(self) -> None:
        """Hand back everything, and end the lease."""
        await self._call("release", [])

    async def length(self, key: str) -> int:
        return int(await self.outages.outlast(partial(self.client.llen, key)))

    async def watch(self, key: str) -> None:
        """Return when a list is not empty, or in a few seconds."""
        await self.outages.outlast(partial(self._until_not_empty, key))

    async def _until_not_empty(self, key: str) -> None:
        """Moving a list's last item to its own end blocks like a pop, and takes nothing.

        The reply is the message, which may be huge. It is skipped unparsed, up to an echo.
        """
        pool = self.client.connection_pool
        end = secrets.token_hex(16).encode()
        connection = await pool.get_connection()
        try:
            commands = [("BLMOVE", key, key, "RIGHT", "RIGHT", _BLOCK_SECONDS), ("ECHO", end)]
            await connection.send_packed_command(connection.pack_commands(commands))
            tail = b""
            while not tail.endswith(end + b"\r\n"):
                async with asyncio.timeout(_BLOCK_SECONDS + SOCKET_SECONDS):
                    chunk = await connection._reader.read(2**16)
                if not chunk:
                    raise ConnectionError("Redis closed the connection")
                if (not tail and chunk.startswith(b"-")) or b"\r\n-NOPERM" in chunk[-200:]:
                    # Refused, as by a full Redis, a replica or an ACL: poll, on a new connection.
                    await connection.disconnect()
                    await asyncio.sleep(0.2)
                    return
                tail = (tail + chunk)[-64:]
        except BaseException:
            await connection.disconnect(nowait=True)
            raise
        finally:
            await pool.release(connection)

    async def _call(self, script: str, arguments: list[Any], lists: Sequence[str] = ()) -> Any:
        return await self.outages.outlast(
            partial(self._scripts[script], lists, [self.node, *arguments])
        )


def _ms(seconds: float) -> int:
    return math.ceil(seconds * 1000)


def _grouped(flat: list[Any], kind: Any) -> list[Any]:
    return list(
        map(partial(tuple.__new__, kind), zip(*[iter(flat)] * len(kind._fields), strict=True))
    )
