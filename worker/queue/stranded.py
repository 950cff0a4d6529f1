"""Finding jobs on lists that no node reads, as when a producer has other transport options."""

import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from redis import ResponseError

from bucketline.errors import quoted
from bucketline.layout import Layout
from tasks import KINDS
from worker.queue.fleet import Fleet

_SECONDS = 3  # every stored result is a key to pass, and there may be millions
_ROUTING_KEY = re.compile(rb'"routing_key": ?"([^"\\]+)"')


class Stranded(NamedTuple):
    lists: dict[str, int]  # each with its length
    warnings: list[str]


def find_stranded(fleet: Fleet, more_queues: Iterable[str] = ()) -> Stranded:
    """A known queue that has no node at all is left to `Fleet.status`."""
    client, layout, found = fleet.client, fleet.keys.layout, Stranded({}, [])
    queues = fleet.queues(more_queues)
    unheard = (queue for queue in queues if not fleet.listening(queue))
    explained = _read(fleet) | {key for queue in unheard for key in layout.lists(queue).values()}
    try:
        for key in _lists(client):
            with suppress(ResponseError):  # an ACL may keep another app's keys from us
                if key not in explained and (advice := _advice(fleet, key)):
                    found.lists[key] = length = client.llen(key)
                    found.warnings.append(
                        f"no node reads the list {quoted(key)}, where {length} wait: {advice}"
                    )
            explained.add(key)  # a scan may repeat itself
    except TimeoutError:
        found.warnings.append(f"the search for lists that no node reads stopped after {_SECONDS} s")
    except ResponseError:
        found.warnings.append("SCAN is refused, so lists that no node reads were not looked for")
    return found


def _lists(client: Any) -> Iterator[str]:
    """Raises `TimeoutError` once the time is up, counting what the caller does with each."""
    deadline, cursor = time.monotonic() + _SECONDS, None
    keys: list[bytes] = []
    while keys or cursor != 0:
        if time.monotonic() > deadline:
            raise TimeoutError
        if keys:
            yield keys.pop().decode(errors="replace")
        else:
            cursor, keys = client.scan(cursor or 0, count=2000, _type="list")


def _read(fleet: Fleet) -> set[str]:
    """The lists of live nodes. One whose report names none has Celery's default layout."""
    lists: set[str] = set()
    for node in fleet.nodes():
        if node["alive"]:
            usual = (key for queue in node["queues"] for key in Layout().lists(queue).values())
            lists.update(node.get("lists") or usual)
    return lists


def _advice(fleet: Fleet, key: str) -> str | None:
    """Why a list with jobs of ours is not read. None if it has none, or is another fleet's."""
    if not KINDS.keys() & set(fleet.foremost_tasks(key)):
        return None
    client, layout = fleet.client, fleet.keys.layout
    named = _ROUTING_KEY.search(client.lindex(key, -1) or b"")
    queue = named[1].decode(errors="replace") if named else ""
    parts = re.fullmatch(rf"(.*){re.escape(queue)}(?:(.*?)(\d))?", key, re.DOTALL)
    if not queue or not parts:
        return "compare its producer's queue and transport options with the nodes'"
    prefix, sep, step = parts.groups()
    if key in _read(Fleet(client, replace(layout, prefix=prefix))):
        return None
    differences = []
    if prefix != layout.prefix:
        differences.append(f"the global_keyprefix {quoted(prefix)}")
    if step and sep != layout.sep:
        differences.append(f"the sep {quoted(sep)}")
    if step and int(step) not in layout.steps:
        differences.append(f"{step} among its priority_steps")
    if differences:
        return f"its producer has {' and '.join(differences)} (BUCKETLINE_TRANSPORT_OPTIONS)"
    if fleet.listening(queue):
        return "its queue's nodes have other BUCKETLINE_TRANSPORT_OPTIONS than this command"
    return f"start one with -Q {quoted(queue)}"
