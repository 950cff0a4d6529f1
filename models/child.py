"""A new interpreter that talks over sockets, and never outlives the process that started it."""

import ctypes
import fcntl
import os
import signal
import socket
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

_BUFFER_BYTES = 2**18  # holds all batches in flight, so that sending never blocks
_NICENESS = 5  # a parent's short turns should not wait behind its child's long ones


class Child:
    """Runs `main()` of a module, which calls `attach`."""

    def __init__(self, module: str, connections: int) -> None:
        ours, theirs = zip(*(socket.socketpair() for _ in range(connections + 1)), strict=True)
        first = max(end.fileno() for end in theirs) + 1  # so that no copy overwrites a source
        copies = {end.fileno(): number for number, end in enumerate(theirs, first)}
        root = str(Path(__file__).parents[1])  # it must find this copy of the code
        start = f"import sys; sys.path.append({root!r}); import {module}; {module}.main()"
        # Not `subprocess`, which would fork. On macOS, a threaded process's fork can crash.
        pid = os.posix_spawn(
            sys.executable,
            [sys.executable, "-P", "-c", start, *map(str, copies.values())],
            _environment(),
            file_actions=[
                *((os.POSIX_SPAWN_DUP2, *copy) for copy in copies.items()),
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            ],
            setpgroup=0,  # Ctrl-C is for the worker, which then drains
        )
        self._process = psutil.Process(pid)
        for end in theirs:
            end.close()
        for end in ours:
            end.setblocking(True)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self._lifeline, *self.connections = (Connection(end.detach()) for end in ours)

    def exit_status(self, seconds: float) -> int | None:
        """Negative for a signal. None if it still runs after so long."""
        try:
            return int(self._process.wait(seconds) or 0)
        except psutil.TimeoutExpired:
            return None

    def kill(self) -> None:
        for connection in (self._lifeline, *self.connections):
            connection.close()
        with suppress(psutil.NoSuchProcess):
            self._process.kill()
        self.exit_status(1)


def _environment() -> dict[str, str]:
    return {
        # Huge pages are about 5% faster. With the threshold, large arrays go back to the system.
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=2097152",
        "HF_HUB_VERBOSITY": "error",  # its warnings would stand among the log's JSON
        **os.environ,
    }


def attach() -> list[Connection]:
    """The child's ends of its connections."""
    descriptors = list(map(int, sys.argv[1:]))
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)  # or its own children would hide its death
    _exit_with_parent(descriptors[0])
    os.nice(_NICENESS)
    # A service manager may signal every process. The worker needs this one while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    return list(map(Connection, descriptors[1:]))


def _exit_with_parent(lifeline: int) -> None:
    """Exit when the other end closes, even inside a call that holds the GIL, as Core ML's do.

    The closing raises SIGIO, and its handler is C's `_exit` itself.
    """
    libc = ctypes.CDLL(None)
    libc.signal(int(signal.SIGIO), libc._exit)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if Connection(os.dup(lifeline)).poll():  # it closed before that was set up
        os._exit(1)
