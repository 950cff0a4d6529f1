"""Going down the ladder of candidates, to the first that serves, and tuning that one."""

import shutil
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from bucketline.errors import ModelUnavailable
from models.runtimes import builds
from models.runtimes.base import Build, Function, Loaded, PassedOver, Planned, Request
from models.runtimes.judge import Ruling, Timing
from models.runtimes.record import Record

_SPARE_COPIES = 4  # Core ML keeps a copy of the weights for each function on each device


@dataclass
class Choice:
    record: Record
    above: list[str]  # what was passed over on the way to it

    def loaded(self) -> Loaded:
        record, build = self.record, self.record.build
        first = next(filter(record.device, record.essential))
        rest = (each for each in build.functions if each != first and not record.is_dropped(each))
        return Loaded(
            build.runtime,
            build.precision,
            build.digest,
            build.tokenizer_folder,
            build.request.max_tokens or first.reach[0],
            build.outputs,
            list(map(self._planned, (first, *rest))),
            [*self.above, *record.passed_over()],
        )

    def _planned(self, function: Function) -> Planned:
        build, device = self.record.build, self.record.device(function)
        costs = dict(build.estimates)
        if device and (seconds := self.record.verdicts[function, device].seconds):
            costs = dict(zip(function.buckets, seconds, strict=True))
        return Planned(function.name, build.megabytes(function), device, costs)

    def tune(self, names: Collection[str]) -> Iterator[Ruling | Timing]:
        """Try these functions on every device. One model on a machine tunes at a time."""
        build = self.record.build
        functions = [function for function in build.functions if function.name in names]
        for device in build.devices:
            wanted = sum(map(build.megabytes, functions)) * 2**20
            # The first device only adds buckets. The others may add nothing, so they can wait.
            if device != build.devices[0] and _free_bytes(build) < _SPARE_COPIES * wanted:
                return
            yield from self.record.judge(device, functions, build.request.cache_dir / "tuning")


def _free_bytes(build: Build) -> int:
    return shutil.disk_usage(next(filter(lambda p: p.exists(), build.folder.parents))).free


def climb(request: Request, record_of: Callable[..., Record] = Record) -> Choice:
    """The first build that serves. Raises `ModelUnavailable` with all that was tried."""
    above: list[str] = []
    records: list[Record] = []
    try:
        for build in builds(request):
            if isinstance(build, PassedOver):
                above.append(f"{build.name}: {build.reason}")
                continue
            records.append(record := record_of(build))
            if record.secure():
                build.make()
                return Choice(record, above)
            if record.has_judged:
                build.discard()
            above += record.passed_over()
        ending = "no candidate that the settings allow can serve"
    except ModelUnavailable as error:
        ending = str(error)
    # The trouble that a verdict remembers may be over.
    for record in records:
        if record.recalled_faults and (again := record_of(record.build, afresh=True)).secure():
            return Choice(again, [line for line in above if not line.startswith(again.build.name)])
    raise ModelUnavailable(f"{ending}; passed over: {'; '.join(above)}" if above else ending)
