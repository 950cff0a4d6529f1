"""Judging a model's candidates afresh, for `bucketline check`."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from bucketline.errors import ModelUnavailable
from models.runtimes import builds
from models.runtimes.base import Build, Function, Loaded, PassedOver, Request
from models.runtimes.judge import Ruling, Stopped, Tell, Timing, apart, describe, judge
from models.runtimes.ladder import Choice, climb
from models.runtimes.record import Record

type Finding = dict[str, Any]


class Survey:
    """It stores its verdicts, so that nodes on this machine follow them."""

    def __init__(self, request: Request, on_finding: Callable[[Finding], None]) -> None:
        self._request, self._on_finding = request, on_finding
        self._records: dict[str, Record] = {}

    def choose(self) -> Choice:
        """What a node would serve once it has tuned every function."""
        choice = climb(self._request, self._record)
        _try_all(choice)
        return choice

    def try_the_rest(self) -> None:
        """The builds further down the ladder, which a node would not need."""
        with suppress(ModelUnavailable):
            for build in builds(self._request):
                if not isinstance(build, PassedOver) and build.name not in self._records:
                    if (record := self._record(build)).secure():
                        _try_all(Choice(record, []))
                    build.discard()

    def _record(self, build: Build, afresh: bool = True) -> Record:
        timed = replace(build, estimates={})
        record = self._records[build.name] = Record(timed, afresh, self._judge)
        return record

    def _judge(
        self, build: Build, device: str, functions: Sequence[Function]
    ) -> Generator[Ruling | Timing]:
        with closing(judge(build, device, functions)) as news:
            for each in news:
                if isinstance(each, Ruling):
                    self._on_finding(self._finding(build, device, each))
                yield each

    def _finding(self, build: Build, device: str, ruling: Ruling) -> Finding:
        function, verdict = ruling.function, ruling.verdict
        timed = zip(function.buckets if function else (), verdict.seconds, strict=False)
        rate = max((round(bucket.slots / seconds) for bucket, seconds in timed), default=None)
        return {
            "build": build.name,
            "runtime": build.runtime,
            "precision": build.precision,
            "device": device if function else None,
            "function": function and function.name,
            "verdict": self._records[build.name].objection(verdict) or "ok",
            "error": verdict.error,
            "tokens_per_second": rate,
        }


def _try_all(choice: Choice) -> None:
    for _ in choice.tune([function.name for function in choice.record.build.functions]):
        pass


def plan(choice: Choice, loaded: Loaded) -> list[dict[str, Any]]:
    """Where each function runs. Its operations are None where the runtime does not say."""
    build = choice.record.build
    by_name = {function.name: function for function in build.functions}
    return [
        {"function": each.name, "device": each.device, "megabytes": round(each.megabytes)}
        | _operations(build, by_name[each.name], each.device)
        for each in loaded.functions
        if each.device
    ]


def _operations(build: Build, function: Function, device: str) -> dict[str, Any]:
    if not build.has_placement(function):
        return {"operations": None}
    try:
        [found] = apart(partial(_place, build, function, device), build.request.patience)
    except Stopped as stop:
        found = str(stop)
    if isinstance(found, str):  # which says nothing about the model
        return {"operations": None, "plan_error": found}
    return {"operations": found}


def _place(build: Build, function: Function, device: str, tell: Tell) -> None:
    try:
        tell(build.placement(function, device))
    except Exception as error:
        tell(describe(error))
