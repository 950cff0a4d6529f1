"""Serving the published Decide packages: one package a shape, one row a call."""

import re
import shutil
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bucketline.errors import ModelUnavailable
from bucketline.jobs import Head, Limits
from models.cache import content_digest, damaged, files_in, locked, seal
from models.encoding.schemas import SchemaEncoder
from models.graphs.ops import Array
from models.hub import hub_errors
from models.probes import run_rows
from models.rows import Batch, Bucket, Row
from models.runtimes.base import Inspection, Loaded, Request
from models.runtimes.coreml.apple import Function, within_budget
from models.runtimes.coreml.functions import FunctionRuntime
from models.sources import HubUnreachable

REPO = "FluidInference/gliner2-5-decide-coreml"
REVISION = "cd0d7b1ef32b10e1e3a5a73c9d9ac8411d819c5a"
_NAME = re.compile(r"gliner2_decide_classification_fp16_L(\d+)_H(\d+)_K(\d+)\.mlpackage")
_BATCH_TOKENS = 1024
# There is no fp32 answer to compare with, so a package must get these right, all but one.
_TOPICS = ["billing", "login", "shipping"]
_OBVIOUS = (
    ("I was charged twice on my invoice this month.", "billing"),
    ("I forgot my password and cannot log in.", "login"),
    ("My package has not been delivered yet.", "shipping"),
    ("The payment on my bill is wrong.", "billing"),
    ("I cannot sign in to my account.", "login"),
    ("The courier lost my parcel.", "shipping"),
)


class Package(NamedTuple):
    length: int
    heads: int
    labels: int
    name: str

    @property
    def slots(self) -> int:
        """A marker's logit does not depend on its slot, so any head may use any."""
        return self.heads * self.labels


def discover(names: Iterable[str]) -> list[Package]:
    found = filter(None, map(_NAME.fullmatch, set(names)))
    return sorted(Package(int(name[1]), int(name[2]), int(name[3]), name[0]) for name in found)


def download(cache_dir: Path) -> Path:
    """The tokenizer, and for each length the fp16 package with the most marker slots."""
    folder = cache_dir / "coreml" / f"decide-{REVISION}"
    if not damaged(folder):
        return folder
    with locked(folder):
        if (folder / "complete").exists():  # how release 0.1.0 marked a whole download
            (folder / "complete").unlink()
            _seal(folder)
        if lost := damaged(folder):
            for name in lost:
                (folder / name).unlink(missing_ok=True)
            _fetch(folder)
            _seal(folder)
    return folder


def _fetch(folder: Path) -> None:
    from huggingface_hub import list_repo_files, snapshot_download

    with hub_errors(REPO):
        files = list_repo_files(REPO, revision=REVISION)
        packages = sorted(discover(file.split("/")[0] for file in files), key=lambda p: p.slots)
        widest = {package.length: package.name for package in packages}
        kept = {"tokenizer.json", *widest.values()}
        wanted = [file for file in files if file.split("/")[0] in kept]
        # `local_dir` gives real files. The Hub cache's symlinks do not compile.
        snapshot_download(REPO, revision=REVISION, allow_patterns=wanted, local_dir=folder)
    # When the Hub stops answering, that call takes a partly filled folder for a whole one.
    if missing := [name for name in wanted if not (folder / name).exists()]:
        raise HubUnreachable(f"the Hub did not serve {missing[0]} of {REPO}")


def _seal(folder: Path) -> None:
    shutil.rmtree(folder / ".cache", ignore_errors=True)  # the library's notes, which it rewrites
    seal(folder)


class PublishedRuntime(FunctionRuntime):
    def __init__(self, request: Request, folder: Path) -> None:
        super().__init__(request)
        self._folder = folder
        packages = discover(path.name for path in folder.iterdir())
        if not packages or not (folder / "tokenizer.json").exists():
            raise ModelUnavailable(f"{folder} needs tokenizer.json and {_NAME.pattern}")
        if request.precision == "fp32":
            raise ModelUnavailable("its packages are fp16, but BUCKETLINE_PRECISION is fp32")
        widest = max(packages, key=lambda package: (package.length, package.slots))
        self._packages = {
            # The widest takes any row: it runs once for each `slots` of the row's markers.
            Bucket(
                package.length,
                max(1, _BATCH_TOKENS // package.length),
                max(package.length, package.slots) if package == widest else package.slots,
                fixed=False,
            ): package
            for package in (widest, *sorted(packages, key=lambda p: (p.length, -p.slots)))
        }
        self._encoder = SchemaEncoder(folder, widest.length)
        wanted = [(bucket, folder / package.name) for bucket, package in self._packages.items()]
        digest = content_digest([*files_in(folder / widest.name), folder / "tokenizer.json"])
        self.loaded = Loaded(
            "coreml",
            "fp16",
            digest,
            folder,
            within_budget(request, wanted),
            max_tokens=request.max_tokens,
        )

    def _require_sound(self, function: Function, bucket: Bucket) -> None:
        if fault := self._fault(function, bucket):
            raise ModelUnavailable(f"{self._packages[bucket].name} {fault}")

    def _inspect(self, function: Function, bucket: Bucket) -> Inspection:
        return Inspection(None, self._fault(function, bucket), function.placement())

    def _load(self, bucket: Bucket) -> Function:
        return Function(self._request, self._folder / self._packages[bucket].name)

    def _fault(self, function: Function, bucket: Bucket) -> str | None:
        heads = {"topic": Head(labels=_TOPICS)}
        rows = [self._encoder.encode(text, heads, "error", Limits())[0][0] for text, _ in _OBVIOUS]
        answers = run_rows(partial(self._run, function), rows, [bucket])
        if not np.isfinite(answers).all():
            return "gives NaN or infinity"
        chosen = [_TOPICS[logits.argmax()] for logits in answers]
        wrong = sum(got != label for got, (_, label) in zip(chosen, _OBVIOUS, strict=True))
        return f"gets {wrong} of {len(_OBVIOUS)} obvious questions wrong" if wrong > 1 else None

    def _run(self, function: Function, batch: Batch) -> Array:
        package = self._packages[batch.bucket]
        parts = [
            (row, row.markers[start : start + package.slots])
            for [row] in batch.lanes
            for start in range(0, len(row.markers), package.slots)
        ]
        outputs = function.predict([self._inputs(package, *part) for part in parts])
        used = (logits.ravel()[: len(at)] for logits, (_, at) in zip(outputs, parts, strict=True))
        return np.concatenate(list(used), dtype=np.float32)

    def _inputs(self, package: Package, row: Row, markers: tuple[int, ...]) -> dict[str, Any]:
        padded = row.tokens + self._encoder.padding * (package.length - row.length)
        indices = np.zeros(package.slots, np.int32)
        indices[: len(markers)] = markers
        grid = (1, package.heads, package.labels)
        return {
            "input_ids": np.frombuffer(padded, np.int32)[None],
            "attention_mask": (np.arange(package.length) < row.length).astype(np.int32)[None],
            "marker_indices": indices.reshape(grid),
            "marker_mask": (np.arange(package.slots) < len(markers))
            .astype(np.float32)
            .reshape(grid),
        }
