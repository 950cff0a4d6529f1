"""A loopback TCP relay whose open connections can be made to swallow what passes."""

import socket
import threading
from contextlib import suppress


class Proxy:
    def __init__(self, port):
        self._port, self._listener = port, socket.create_server(("127.0.0.1", 0))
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
                    socket.create_connection(("127.0.0.1", self._port)),
                )
                self._open += [near, far]
                for ends in ((near, far, False), (far, near, True)):
                    threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, target, is_reply):
        with suppress(OSError):
            while data := source.recv(65536):
                if is_reply and self.lose_reply_with and self.lose_reply_with in data:
                    self.lose_reply_with = None
                    break
                if source not in self._silent:
                    target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
