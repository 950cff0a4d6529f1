"""Our keys and scripts in Redis. `lua/prelude.lua` describes the layout."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from bucketline.wire import AS_REPLY_LUA, DEFAULT_QUEUE, STATUS_LUA, queue_lists

FORMAT_VERSION = 1
FORMAT = "bucketline:format"
LEASES = "bucketline:leases"
NODES = "bucketline:nodes"
QUEUES = "bucketline:queues"
HELD = "bucketline:held:"
SCHEDULE = "bucketline:schedule"
SCHEDULE_OF = "bucketline:schedule:of:"
SCHEDULED = "bucketline:schedule:messages"
DEAD = "bucketline:dead"
DEAD_WHY = "bucketline:dead:why"
UNUSED = "bucketline:unused"  # deleting it is a write that changes nothing

# A full Redis refuses a script's first write, unless it frees memory, and none after that. Nodes
# must go on working then, or a queue that filled Redis would never drain.
PAST_MAXMEMORY = f"""{AS_REPLY_LUA}
local first_write = redis.pcall('DEL', '{UNUSED}')
if type(first_write) == 'table' then return as_reply(first_write) end
"""


class Line(NamedTuple):
    """One of a queue's four lists."""

    priority: int  # from 0, the most urgent, to 3
    queue: str
    key: str

    def __str__(self) -> str:
        return f"{self.queue} (priority {self.celery_priority})" if self.priority else self.queue

    @property
    def celery_priority(self) -> int:
        """From 0 to 9, as producers write it."""
        return 3 * self.priority

    @property
    def is_shared(self) -> bool:
        """Whether other apps may have tasks here."""
        return not self.queue.startswith(DEFAULT_QUEUE)


def lines(queue: str) -> list[Line]:
    return [Line(priority, queue, key) for priority, key in enumerate(queue_lists(queue))]


@cache
def script(name: str) -> str:
    folder = Path(__file__).parent / "lua"
    prelude, body = ((folder / f"{each}.lua").read_text() for each in ("prelude", name))
    return ("" if name == "census" else PAST_MAXMEMORY) + prelude + STATUS_LUA + body
