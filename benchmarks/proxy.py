"""A loopback TCP relay that can delay or swallow what passes, or lead to another port."""

import socket
import threading
import time
from contextlib import suppress
from queue import SimpleQueue


class Proxy:
    def __init__(self, port, delay=0):
        self._delay = delay  # seconds, each way
        self.port, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}/0"
        self.lose_reply_with = None  # the first reply that holds these bytes ends its connection
        self._open, self._silent = [], set()
        threading.Thread(target=self._accept, daemon=True).start()

    def go_silent(self):
        """Today's connections stay open and carry nothing. New ones work."""
        self._silent.update(self._open)

    def close(self):
        for each in (self._listener, *self._open):
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, far = (
                    self._listener.accept()[0],
                    socket.create_connection(("127.0.0.1", self.port)),
                )
                self._open += [near, far]
                for ends in ((near, far, False), (far, near, True)):
                    threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, target, is_reply):
        under_way = SimpleQueue()
        threading.Thread(target=self._deliver, args=(under_way, target), daemon=True).start()
        with suppress(OSError):
            while data := source.recv(2**20):
                if is_reply and self.lose_reply_with and self.lose_reply_with in data:
                    self.lose_reply_with = None
                    break
                if source not in self._silent:
                    under_way.put((time.monotonic() + self._delay, data))
        under_way.put(None)

    def _deliver(self, under_way, target):
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for due, data in iter(under_way.get, None):
                time.sleep(max(due - time.monotonic(), 0))
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)
