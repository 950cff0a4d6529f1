"""A request's story, from its key to its response."""

import asyncio
import json
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import redis
import structlog
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from bucketline import AsyncClient, errors
from bucketline.options import Options
from config.settings import Settings
from worker.gateway import cohere, native, openapi, tei
from worker.gateway.api import Api, Endpoint, Foreign, HttpError
from worker.gateway.door import Door
from worker.gateway.runner import Runner
from worker.queue.fleet import Fleet
from worker.queue.outages import cause_of

APIS = (cohere.API, tei.API, native.API)
_STATUSES: dict[type[errors.BucketlineError], int] = {
    errors.JobTooLarge: 413,
    errors.InvalidJob: 422,
    errors.ModelUnavailable: 503,
    errors.JobRevoked: 504,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_encode = json.JSONEncoder(separators=(",", ":")).encode
log = structlog.get_logger()


class Gateway:
    def __init__(self, settings: Settings, queue: str, timeout: float, max_jobs: int) -> None:
        self._settings, self._queue, self._timeout = settings, queue, timeout
        keys = [key.get_secret_value() for key in settings.api_keys]
        self._door = Door(keys, settings, max_jobs)
        self._fleet = Fleet.of(settings)
        document = openapi.document(APIS, needs_key=bool(keys))
        routes = [
            Route(endpoint.path, partial(self._serve, api, endpoint), methods=["POST"])
            for api in APIS
            for endpoint in api.endpoints
        ]
        self._paths = ", ".join(document["paths"])
        self.app = Starlette(
            routes=[
                *routes,
                Route("/health", PlainTextResponse("ok\n"), methods=["GET"]),
                Route("/ready", self._ready),
                Route("/openapi.json", _json(document), methods=["GET"]),
            ],
            exception_handlers={HTTPException: self._unrouted},
            lifespan=self._connected,
        )

    async def _serve(self, api: Api, endpoint: Endpoint, request: Request) -> Response:
        try:
            self._door.require_key(request)
            return _json(await self._answer(endpoint, request))
        except ClientDisconnect:
            return Response(status_code=499)  # which nobody reads
        except errors.BucketlineError as error:
            status = (
                error.status if isinstance(error, HttpError) else _STATUSES.get(type(error), 500)
            )
            status = api.statuses.get(status, status)
            return _json(api.error(status, error), status)

    async def _answer(self, endpoint: Endpoint, request: Request) -> Any:
        late = HttpError(408, f"the body did not arrive in {self._timeout:g} s")
        try:
            with self._door.place() as take:
                async with asyncio.timeout(self._timeout):
                    fields = await self._door.read(request, take)
                    body = endpoint.body.parse((), fields | request.path_params)
                    late = HttpError(504, f"no node answered in {self._timeout:g} s (--timeout)")
                    options = self._options(request)
                    if not isinstance(body, Foreign):
                        [end] = await _unless_left(request, self._runner.run([body], options))
                        return end.json
                    jobs = body.jobs(self._settings)
                    take(len(jobs) - 1)
                    options["priority"] = body.urgency()
                    return body.response(
                        await _unless_left(request, self._runner.run(jobs, options))
                    )
        except TimeoutError:
            raise late from None
        except redis.RedisError as error:
            raise _without_redis(error) from None

    def _options(self, request: Request) -> Options:
        return {
            "expires": self._timeout,  # in case this process dies before it can cancel
            "dead_letter": False,  # the caller gets the error, and would not get a replay's result
            "traceparent": request.headers.get("traceparent"),
            "tracestate": ",".join(request.headers.getlist("tracestate")) or None,
        }

    def _ready(self, request: Request) -> Response:
        try:
            if self._fleet.listening(self._queue):
                return PlainTextResponse("ok\n")
            fault = f"no node listens on {self._queue}"
        except redis.RedisError as error:
            fault = str(_without_redis(error))
        return PlainTextResponse(fault + "\n", 503)

    async def _unrouted(self, request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        hint = HttpError(error.status_code, f"{error.detail}: POST to one of {self._paths}")
        response = _json(native.API.error(hint.status, hint), hint.status)
        response.headers.update(error.headers or {})
        return response

    @asynccontextmanager
    async def _connected(self, app: Starlette) -> AsyncIterator[None]:
        settings = self._settings
        client = AsyncClient(
            **settings.client_arguments(), queue=self._queue, timeout=None, limits=settings
        )
        self._runner = Runner(client)
        yield
        await self._runner.close()


async def _unless_left[T](request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Once the body is read, all that the server can receive is the caller's leaving."""
    working, leaving = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


def _without_redis(error: redis.RedisError) -> HttpError:
    """Where Redis is, and why it refuses, are for the operator."""
    log.warning("redis.unavailable", cause=cause_of(error))
    return HttpError(503, "the gateway cannot use Redis; its log says why")


def _json(content: Any, status: int = 200) -> Response:
    return Response(_encode(content), status, _HEADERS.get(status), "application/json")
