"""Core ML: the published Decide packages, and packages that we build."""

from collections.abc import Callable, Generator
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from bucketline.errors import ModelUnavailable
from config.names import DECIDE
from models.runtimes.base import Build, PassedOver, Request
from models.runtimes.coreml.manifest import MANIFEST, Manifest
from models.sources import local_folder

if TYPE_CHECKING:
    from models.checkpoint import Checkpoint


def builds(
    request: Request, checkpoint: Callable[[], Checkpoint]
) -> Generator[Build | PassedOver, None, bool]:
    """Returns whether the model or its settings rule out any other runtime."""
    if not find_spec("coremltools"):
        yield PassedOver("coreml", "coremltools is not installed; install the `coreml` extra")
        return False
    from models.runtimes.coreml import built, published

    folder = local_folder(request.source)
    if request.family == "classifier" and folder and published.discover(folder):
        yield published.open_packages(request, folder)
        return True
    # The published packages are fp16, so asking for fp32 asks for a build.
    is_wanted = request.coreml_packages != "build" and request.precision != "fp32"
    if (request.family, request.source) == ("classifier", DECIDE) and is_wanted:
        try:
            yield published.open_packages(request, published.download(request.cache_dir))
        except ModelUnavailable as error:
            yield PassedOver(published.NAME, str(error))
        if request.coreml_packages == "published":
            return True
    precisions = {"auto": ["fp16", "fp32"], "half": ["fp16"], "fp32": ["fp32"]}[request.precision]
    if folder := _build_folder(request):
        manifest = Manifest.load(folder)
        if manifest.family != request.family:
            raise ModelUnavailable(f"it is a {manifest.family}, not a {request.family}")
        if (request.max_tokens or 0) > manifest.length:
            raise ModelUnavailable(
                f"max_tokens is {request.max_tokens}, but it was built for {manifest.length}"
            )
        if manifest.precision == "fp32":
            precisions = ["fp32"]
        if manifest.precision in precisions and (lost := manifest.damaged(folder)):
            yield PassedOver(str(folder), f"{lost[0]} is damaged")
        elif manifest.precision in precisions:
            precisions.remove(manifest.precision)
            yield built.of_folder(request, folder, manifest)
    for precision in precisions:
        yield built.of_checkpoint(request, checkpoint(), precision)
    return False


def origin(request: Request) -> Checkpoint:
    """The model's checkpoint. For a build's folder, the one that it was made from."""
    from models.checkpoint import Checkpoint

    if not (folder := _build_folder(request)):
        return request.checkpoint()
    manifest = Manifest.load(folder)
    try:
        found = Checkpoint.open(manifest.source, request.family, request.cache_dir, manifest.length)
        if not manifest.is_from(found):
            raise ModelUnavailable("it has changed since")
    except (ModelUnavailable, OSError) as error:
        raise ModelUnavailable(
            f"it cannot be built again here from {manifest.source} ({error}); copy that here, or "
            "a sound folder from `bucketline build`, with `--precision fp32` if fp16 will not do"
        ) from None
    return found


def _build_folder(request: Request) -> Path | None:
    folder = local_folder(request.source)
    return folder if folder and (folder / MANIFEST).exists() else None
