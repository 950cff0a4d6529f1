"""Trying a candidate's functions in a process of their own, which may crash or hang."""

import os
import signal
import traceback
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from bucketline.errors import ModelUnavailable
from models import progress
from models.child import Child, attach
from models.protocol import Progress
from models.rows import Batch
from models.runtimes.base import Build, Examiner, Function, Patience, Stream, Verdict
from models.runtimes.timing import measure
from models.sources import HubUnreachable

type Tell = Callable[[object], None]


class Step(NamedTuple):
    """What the judge does next, and how long that may take."""

    doing: str
    seconds: float


class Ruling(NamedTuple):
    function: Function | None  # None if the build could not be made
    verdict: Verdict
    lasting: bool = True  # False after passing trouble, such as a full disk
    waited: float = 0  # before it counted as a hang


class Timing(NamedTuple):
    """Other calls would now spoil the judge's timings, or would do so no longer."""

    begins: bool


class Stopped(Exception):
    """The judge's process crashed or hung."""

    def __init__(self, reason: str, lasting: bool = True, waited: float = 0) -> None:
        super().__init__(reason)
        self.lasting, self.waited = lasting, waited


def judge(build: Build, device: str, functions: Sequence[Function]) -> Generator[Ruling | Timing]:
    """A ruling on each function in turn, or a single one on a build that cannot be made."""
    left = list(functions)
    while left:
        is_made = False
        try:
            work = partial(try_functions, build, device, tuple(left))
            with closing(apart(work, build.request.patience)) as news:
                for each in news:
                    if each is None:
                        is_made = True
                        continue
                    yield each
                    if isinstance(each, Ruling):
                        if each.function is None:
                            return
                        left.pop(0)
        except Stopped as stop:
            verdict = Verdict(fault=str(stop))
            yield Ruling(left.pop(0) if is_made else None, verdict, stop.lasting, stop.waited)
            if not is_made:
                return


def try_functions(build: Build, device: str, functions: Sequence[Function], tell: Tell) -> None:
    """The judge's work. It tells None once the build is made."""
    patience, threads = build.request.patience, build.request.threads // build.request.streams
    build = replace(build, request=replace(build.request, streams=1, threads=threads))
    try:
        tell(Step("building", patience.build))
        build.make()
        examine = build.examiner()
    except ModelUnavailable, HubUnreachable:  # the checkpoint's own fault, in any build
        raise
    except Exception as error:
        tell(_failure(None, "cannot be built", error))
        return
    tell(None)
    for function in functions:
        progress.tell(f"trying {build.name} on {device}: {function.name}")
        tell(_try(build, device, function, examine, tell))


def _try(build: Build, device: str, function: Function, examine: Examiner, tell: Tell) -> Ruling:
    patience = build.request.patience
    tell(Step("loading", patience.load))
    try:
        stream = partial(_watched, build.load(function, device)[0], patience, tell)
    except Exception as error:
        return _failure(function, "does not load", error)
    try:
        verdict = examine(function, stream)
        if not verdict.fault and not build.estimates:
            tell(Timing(begins=True))
            verdict = verdict._replace(seconds=measure(stream, function.buckets))
    except Exception as error:
        return _failure(function, "does not run", error)
    return Ruling(function, verdict)


def _watched(stream: Stream, patience: Patience, tell: Tell, batch: Batch) -> Any:
    tell(Step("running", patience.call))
    return stream(batch)


def _failure(function: Function | None, what: str, error: Exception) -> Ruling:
    fault = f"{what}: {describe(error)}"
    return Ruling(function, Verdict(fault), not isinstance(error, OSError | MemoryError))


def describe(error: BaseException) -> str:
    """On one line."""
    return " ".join(" ".join(traceback.format_exception_only(error)).split())[:400]


def apart(work: Callable[[Tell], None], patience: Patience) -> Generator[Any]:
    """Run `work` in a new process, and yield what it tells. Raises its errors, or `Stopped`."""
    child, step = Child(__name__, 1), Step("starting", patience.load)
    [connection] = child.connections
    try:
        connection.send(work)
        while connection.poll(step.seconds):
            match news := connection.recv():
                case Step():
                    step = news
                case Progress(text):
                    progress.tell(text)
                case StopIteration():
                    return
                case Exception():
                    raise news
                case _:
                    yield news
        raise Stopped(f"hung while {step.doing}, for {step.seconds:g} s", waited=step.seconds)
    except EOFError, ConnectionError:
        status = child.exit_status(5) or 0
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        # SIGKILL comes from outside, as when memory is short.
        raise Stopped(f"crashed while {step.doing} ({how})", status != -signal.SIGKILL) from None
    finally:
        child.kill()


def main() -> None:
    [connection] = attach()
    progress.listen(lambda step: connection.send(Progress(step)))
    try:
        connection.recv()(connection.send)
        connection.send(StopIteration())
    except (ModelUnavailable, HubUnreachable) as error:
        connection.send(error)
    os._exit(0)
