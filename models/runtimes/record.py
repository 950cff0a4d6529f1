"""A build's verdicts on this machine, and where they say each of its functions should run."""

from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from models import machine
from models.cache import key, locked_if_writable, recall, store
from models.runtimes.base import Build, Function, Verdict
from models.runtimes.judge import Ruling, Timing, judge

type Judge = Callable[[Build, str, Sequence[Function]], Generator[Ruling | Timing]]
type Place = tuple[Function | None, str]  # a function on a device
_WHOLE_BUILD: Place = None, ""


class Record:
    """`afresh` forgets what this machine found before."""

    def __init__(self, build: Build, afresh: bool = False, judge: Judge = judge) -> None:
        self.build, self._afresh, self._judge = build, afresh, judge
        self.verdicts: dict[Place, Verdict] = {}
        self.recalled_faults = self.has_judged = False
        self._machine = machine.identity()
        reach = max(function.reach for function in build.functions)
        self.essential = [function for function in build.functions if function.reach == reach]
        self._recall()

    def label(self, function: Function, device: str) -> str:
        return f"{self.build.name} on {device}: {function.name}"

    def device(self, function: Function) -> str | None:
        """The fastest on which it is sound."""
        found = [
            (bool(verdict.stray), sum(verdict.seconds), device)
            for device in self.build.devices
            if (verdict := self.verdicts.get((function, device))) and not self.objection(verdict)
        ]
        return min(found)[2] if found else None

    def objection(self, verdict: Verdict) -> str | None:
        return verdict.fault or (None if self.build.request.precision == "half" else verdict.stray)

    def is_dropped(self, function: Function) -> bool:
        tried = all((function, device) in self.verdicts for device in self.build.devices)
        return tried and not self.device(function)

    @property
    def serves(self) -> bool:
        """Whether some function takes any row."""
        return any(map(self.device, self.essential))

    def secure(self) -> bool:
        """Judge no more than it takes to serve."""
        for device in self.build.devices:
            if self.serves:
                break
            with closing(self.judge(device, self.essential, self.build.folder / "judging")) as news:
                any(self.serves for _ in news)
        return self.serves

    def judge(
        self, device: str, functions: Collection[Function], lock: Path
    ) -> Generator[Ruling | Timing]:
        """Those that have no verdict there. Whoever holds the lock may be finding them."""

        def untried() -> list[Function]:
            if _WHOLE_BUILD in self.verdicts:
                return []
            return [each for each in functions if (each, device) not in self.verdicts]

        if not untried():
            return
        with locked_if_writable(lock):
            self._recall()
            yield Timing(begins=False)  # so that the caller sees what another process found
            with closing(self._judge(self.build, device, untried())) as news:
                for each in news:
                    if isinstance(each, Ruling):
                        self._note(each, device)
                    yield each

    def untimed(self) -> list[tuple[Function, str]]:
        """The functions that serve by their build's estimates, each with its device."""
        placed = ((each, device) for each in self.build.functions if (device := self.device(each)))
        return [place for place in placed if not self.verdicts[place].seconds]

    def note_seconds(self, function: Function, device: str, seconds: Sequence[float]) -> None:
        verdict = self.verdicts[function, device]._replace(seconds=seconds)
        self._note(Ruling(function, verdict), device)

    def passed_over(self) -> Iterator[str]:
        """A line for each reason on each device."""
        names = defaultdict(list)
        for (function, device), verdict in self.verdicts.items():
            if reason := self.objection(verdict):
                names[device, reason].append(function.name if function else "")
        for (device, reason), functions in names.items():
            which = f" ({', '.join(functions)})" if len(self.build.functions) > 1 else ""
            yield f"{self.build.name}{device and f' on {device}{which}'} {reason}"

    def _note(self, ruling: Ruling, device: str) -> None:
        self.has_judged = True
        place = (ruling.function, device) if ruling.function else _WHOLE_BUILD
        self.verdicts = self.verdicts | {place: ruling.verdict}  # other threads read the old one
        with suppress(OSError):
            if ruling.function:
                self._path(*_WHOLE_BUILD).unlink(missing_ok=True)
            if ruling.lasting:
                store(self._path(*place), [ruling.verdict, ruling.waited])

    def _recall(self) -> None:
        request, found = self.build.request, dict(self.verdicts)
        limits = *request.patience, request.patience.load
        places = [(each, device) for device in self.build.devices for each in self.build.functions]
        for place in (_WHOLE_BUILD, *places):
            label = place[0] and self.label(place[0], place[1])
            setbacks = [reason for what, reason in request.setbacks if what == label]
            if len(setbacks) > 1:
                found[place] = Verdict(f"passes alone, but not while serving: {setbacks[-1]}")
            elif not (setbacks or self._afresh or place in found) and (
                stored := recall(self._path(*place))
            ):
                verdict, waited = Verdict(*stored[0]), stored[1]
                if not waited or waited in limits:  # under other timeouts, it may not hang
                    found[place] = verdict
                    self.recalled_faults |= bool(verdict.fault)
        self.verdicts = found

    def _path(self, function: Function | None, device: str) -> Path:
        name = key(self._machine, self.build.name, function, device)
        return self.build.folder / f"verdict-{name}.json"
