"""Metrics, health and readiness, on one port."""

import socket
import threading
from collections.abc import Iterable
from socketserver import TCPServer
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler

from prometheus_client import REGISTRY, make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer

from config.settings import Settings, SettingsError
from worker.monitoring.gauges import NodeGauges, QueueGauges
from worker.node.engine import Engine


class _Quiet(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes are not worth a line in the log."""


class _Server(ThreadingWSGIServer):
    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Quiet)

    def server_bind(self) -> None:
        """`HTTPServer` would look up the address's name, and a dead resolver stalls that."""
        TCPServer.server_bind(self)
        self.server_name, self.server_port = self.socket.getsockname()[:2]
        self.setup_environ()


def serve(settings: Settings, engine: Engine) -> None:
    host, port = settings.metrics_host, settings.metrics_port
    checks = {"/health": engine.unhealthy, "/ready": engine.unready}
    exposition = make_wsgi_app()

    def application(environ: Any, respond: Any) -> Iterable[bytes]:
        path = environ["PATH_INFO"]
        if path in ("/", "/metrics"):
            return exposition(environ, respond)  # type: ignore[no-any-return]
        if path not in checks:
            status, text = "404 Not Found", f"try /metrics, {', '.join(checks)}"
        elif fault := checks[path]():
            status, text = "503 Service Unavailable", fault
        else:
            status, text = "200 OK", "ok"
        respond(status, [("Content-Type", "text/plain; charset=utf-8")])
        return [text.encode() + b"\n"]

    try:
        server = _Server(host, port)
    except OSError as error:
        raise SettingsError(
            f"BUCKETLINE_METRICS_PORT: cannot listen on {host}:{port}: {error}"
        ) from None
    REGISTRY.register(NodeGauges(engine))
    REGISTRY.register(QueueGauges(settings))
    server.set_app(application)
    threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()
