"""The gateway's socket and its server."""

import ipaddress
import math
import socket

import structlog
import uvicorn

from config.settings import Settings, SettingsError
from worker.gateway.app import Gateway

log = structlog.get_logger()


def serve(gateway: Gateway, settings: Settings, host: str, port: int) -> None:
    config = uvicorn.Config(
        gateway.app,
        lifespan="on",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,  # past a load balancer's usual 60 s, so that it closes first
        timeout_graceful_shutdown=math.ceil(settings.drain_seconds),
    )
    with _listen(host, port, has_keys=bool(settings.api_keys)) as listener:
        host, port = listener.getsockname()[:2]
        log.info("gateway.ready", host=host, port=port, redis=str(settings.address))
        uvicorn.Server(config).run([listener])


def _listen(host: str, port: int, has_keys: bool) -> socket.socket:
    """What counts is the address that is bound, whatever its name."""
    try:
        found = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        family, _, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        if not has_keys and not ipaddress.ip_address(address[0]).is_loopback:
            raise SettingsError(
                f"--host: other machines could reach {address[0]}, so set BUCKETLINE_API_KEYS"
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"cannot listen on {host}:{port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener
