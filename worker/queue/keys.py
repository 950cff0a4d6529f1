"""Our keys and scripts in Redis. `lua/prelude.lua` describes the layout."""

from pathlib import Path

from bucketline.wire import STATUS_LUA

FORMAT_VERSION = 1
FORMAT = "bucketline:format"
LEASES = "bucketline:leases"
NODES = "bucketline:nodes"
QUEUES = "bucketline:queues"
HELD = "bucketline:held:"
DEAD = "bucketline:dead"
DEAD_WHY = "bucketline:dead:why"


def script(name: str) -> str:
    folder = Path(__file__).parent / "lua"
    return (folder / "prelude.lua").read_text() + STATUS_LUA + (folder / f"{name}.lua").read_text()
