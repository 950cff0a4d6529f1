"""Serving the published Decide packages: one package a shape, one row a call."""

import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bucketline.errors import ModelUnavailable
from models.cache import content_digest, damaged, files_in, link_copies, locked, seal
from models.encoding.schemas import SchemaEncoder
from models.graphs.ops import Array
from models.hub import hub_errors, progress_bar
from models.rows import Batch, Bucket, Row, Tokens
from models.runtimes.base import Build, Examiner, Function, Request, Stream, code_digest
from models.runtimes.coreml.apple import WEIGHTS, Compiled, devices, loaded_megabytes, system_folder
from models.runtimes.coreml.obvious import Obvious
from models.sources import HubUnreachable

NAME = "coreml published"
REPO = "FluidInference/gliner2-5-decide-coreml"
REVISION = "cd0d7b1ef32b10e1e3a5a73c9d9ac8411d819c5a"
_PACKAGE_NAME = re.compile(r"gliner2_decide_classification_fp16_L(\d+)_H(\d+)_K(\d+)\.mlpackage")
_BATCH_TOKENS = 1024
# They have one function each, and are reported to be fastest under ALL.
_DEVICES = ("ALL", "CPU_AND_GPU", "CPU_AND_NE", "CPU_ONLY")


class Package(NamedTuple):
    length: int
    heads: int
    labels: int
    name: str

    @property
    def slots(self) -> int:
        """A marker's logit does not depend on its slot, so any head may use any."""
        return self.heads * self.labels

    @property
    def shape(self) -> str:
        return f"L{self.length}_H{self.heads}_K{self.labels}"


def discover(folder: Path) -> list[Package]:
    return _packages(path.name for path in folder.iterdir())


def _packages(names: Iterable[str]) -> list[Package]:
    found = filter(None, map(_PACKAGE_NAME.fullmatch, set(names)))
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
        packages = sorted(_packages(file.split("/")[0] for file in files), key=lambda p: p.slots)
        widest = {package.length: package.name for package in packages}
        kept = {"tokenizer.json", *widest.values()}
        wanted = [file for file in files if file.split("/")[0] in kept]
        # `local_dir` gives real files. The Hub cache's symlinks do not compile.
        snapshot_download(
            REPO,
            revision=REVISION,
            allow_patterns=wanted,
            local_dir=folder,
            tqdm_class=progress_bar(REPO),
        )
    # When the Hub stops answering, that call takes a partly filled folder for a whole one.
    if missing := [name for name in wanted if not (folder / name).exists()]:
        raise HubUnreachable(f"the Hub did not serve {missing[0]} of {REPO}")


def _seal(folder: Path) -> None:
    shutil.rmtree(folder / ".cache", ignore_errors=True)  # the library's notes, which it rewrites
    link_copies(folder, folder, WEIGHTS)  # packages of several lengths have the same
    seal(folder)


def open_packages(request: Request, folder: Path) -> Published:
    packages = discover(folder)
    if not packages or not (folder / "tokenizer.json").exists():
        raise ModelUnavailable(f"{folder} needs tokenizer.json and {_PACKAGE_NAME.pattern}")
    if request.precision == "fp32":
        raise ModelUnavailable("its packages are fp16, but BUCKETLINE_PRECISION is fp32")
    widest = max(packages, key=lambda package: (package.length, package.slots))
    if (request.max_tokens or 0) > widest.length:
        raise ModelUnavailable(
            f"max_tokens is {request.max_tokens}, but it was built for {widest.length}"
        )
    by_bucket = {
        # The widest takes any row: it runs once for each `slots` of the row's markers.
        Bucket(
            package.length,
            max(1, _BATCH_TOKENS // package.length),
            max(package.length, package.slots) if package == widest else package.slots,
            fixed=False,
        ): package
        for package in (widest, *sorted(packages, key=lambda each: (each.length, -each.slots)))
    }
    files = [file for package in packages for file in files_in(folder / package.name)]
    return Published(
        request,
        "coreml",
        NAME,
        "fp16",
        devices(request, _DEVICES),
        [Function(package.shape, (bucket,)) for bucket, package in by_bucket.items()],
        system_folder(request, NAME, content_digest(files), code_digest("coreml")),
        content_digest([*files_in(folder / widest.name), folder / "tokenizer.json"]),
        folder,
        packages={package.shape: package for package in by_bucket.values()},
    )


@dataclass(kw_only=True)
class Published(Build):
    """Its `tokenizer_folder` holds the packages."""

    packages: dict[str, Package]  # by their functions' names

    def make(self) -> None:
        """Each package is compiled when it is first loaded."""

    def load(self, function: Function, device: str) -> list[Stream]:
        package = self.packages[function.name]
        padding = SchemaEncoder(self.tokenizer_folder, package.length).padding
        predict = self._compiled(package).load(device)

        def run(batch: Batch) -> Array:
            parts = [
                (row, row.markers[start : start + package.slots])
                for [row] in batch.lanes
                for start in range(0, len(row.markers), package.slots)
            ]
            outputs = predict([_inputs(package, padding, *part) for part in parts])
            used = (each.ravel()[: len(at)] for each, (_, at) in zip(outputs, parts, strict=True))
            return np.concatenate(list(used), dtype=np.float32)

        return [run]

    def examiner(self) -> Examiner:
        lengths = [package.length for package in self.packages.values()]
        obvious = Obvious(self.tokenizer_folder, lengths, self.folder / "agreed.json")
        return lambda function, stream: obvious.examine(
            stream, function.buckets[0], self.packages[function.name].slots
        )

    def megabytes(self, function: Function) -> float:
        return loaded_megabytes(self.tokenizer_folder / self.packages[function.name].name)

    def has_placement(self, function: Function) -> bool:
        return True

    def placement(self, function: Function, device: str) -> dict[str, int]:
        return self._compiled(self.packages[function.name]).placement(device)

    def _compiled(self, package: Package) -> Compiled:
        source = self.tokenizer_folder / package.name
        return Compiled(source, self.folder / package.shape, self.request.cache_dir)


def _inputs(
    package: Package, padding: Tokens, row: Row, markers: tuple[int, ...]
) -> dict[str, Any]:
    padded = row.tokens + padding * (package.length - row.length)
    indices = np.zeros(package.slots, np.int32)
    indices[: len(markers)] = markers
    grid = (1, package.heads, package.labels)
    return {
        "input_ids": np.frombuffer(padded, np.int32)[None],
        "attention_mask": (np.arange(package.length) < row.length).astype(np.int32)[None],
        "marker_indices": indices.reshape(grid),
        "marker_mask": (np.arange(package.slots) < len(markers)).astype(np.float32).reshape(grid),
    }
