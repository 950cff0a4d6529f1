"""Our keys and scripts in Redis. `lua/prelude.lua` describes the layout."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from bucketline import scripts
from bucketline.layout import Layout
from bucketline.wire import DEFAULT_QUEUE

FORMAT_VERSION = 1


class Line(NamedTuple):
    """One of a queue's lists."""

    priority: int  # as producers write it: from 0, the most urgent, to 9
    queue: str
    key: str

    def __str__(self) -> str:
        return f"{self.queue} (priority {self.priority})" if self.priority else self.queue

    @property
    def is_shared(self) -> bool:
        """Whether other apps may have tasks here."""
        return not self.queue.startswith(DEFAULT_QUEUE)


class Keys:
    def __init__(self, layout: Layout) -> None:
        self.layout, own = layout, layout.own
        self.format, self.leases, self.nodes = own("format"), own("leases"), own("nodes")
        self.queues, self.held = own("queues"), own("held:")
        self.schedule, self.schedule_of = own("schedule"), own("schedule:of:")
        self.scheduled = own("schedule:messages")
        self.dead, self.dead_why = own("dead"), own("dead:why")
        self.unused = own("unused")  # deleting it is a write that changes nothing

    def lines(self, queue: str) -> list[Line]:
        """Most urgent first."""
        return [Line(step, queue, key) for step, key in self.layout.lists(queue).items()]

    def script(self, name: str) -> str:
        body = _lua("prelude") + _lua(name)
        is_read_only = name == "census"
        return self.layout.lua + scripts.SHARED + body if is_read_only else self.writing(body)

    def writing(self, body: str) -> str:
        """Nodes must go on writing to a full Redis, or a queue that filled it would never drain."""
        return self.layout.lua + scripts.SHARED + scripts.FIRST_WRITE + body


@cache
def _lua(name: str) -> str:
    return (Path(__file__).parent / "lua" / f"{name}.lua").read_text()
