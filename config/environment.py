"""Variables that other programs set: Kubernetes' for its Services, and Celery's own."""

import os
import re
from contextlib import suppress
from typing import Any

from bucketline.address import Address
from bucketline.layout import database_on

CELERY_BROKER, CELERY_BACKEND = "CELERY_BROKER_URL", "CELERY_RESULT_BACKEND"
_OF_A_SERVICE = re.compile(
    r"\w+_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?)"
)


def is_service_link(name: str, value: str | None) -> bool:
    """A Service named `bucketline-metrics` even sets BUCKETLINE_METRICS_PORT, to a URL."""
    if (name := name.upper()).endswith("_PORT") and re.match("(tcp|udp|sctp)://", value or ""):
        return True
    return bool(_OF_A_SERVICE.fullmatch(name))


def celery_urls(redis_url: str | None, default: str) -> dict[str, Any]:
    """What `--broker` and `--result-backend` give, as our settings, as far as it can be used.

    In a shell they may belong to an unrelated app, so only a starting node objects to the rest.
    """
    found = {}
    with suppress(ValueError):
        if broker := os.environ.get(CELERY_BROKER):
            if Address.parse(broker).server != Address.parse(redis_url or broker).server:
                return {}
            found["redis_url"] = broker
        if backend := os.environ.get(CELERY_BACKEND):
            database_on(Address.parse(redis_url or broker or default), backend)
            found["result_url"] = backend
    return found
