"""`bucketline build`."""

import tempfile
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from bucketline.errors import BucketlineError, ModelUnavailable
from config.names import DEFAULT, ModelFamily
from config.settings import Model, Settings, load_settings
from models import progress
from worker.cli.terminal import say


class Target(StrEnum):
    coreml = "coreml"


class Precision(StrEnum):
    half = "half"
    fp32 = "fp32"


def _configured(settings: Settings, name: str) -> tuple[ModelFamily | None, Model]:
    families: tuple[ModelFamily, ...] = ("reranker", "classifier")
    for family in families:
        if name != DEFAULT and (table := settings.models(family).get(name)):
            return family, table
    return None, Model.model_construct(source=name)


def build(
    model: Annotated[str, typer.Argument(help="A Hub id, a folder, or a name from the settings.")],
    out: Annotated[Path, typer.Option(help="A folder to create.")],
    runtime: Annotated[
        Target, typer.Option(help="Nodes make OpenVINO builds themselves.")
    ] = Target.coreml,
    precision: Annotated[
        Precision | None,
        typer.Option(help="Default: fp32 if the model's table says so, else half."),
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=32, help="The longest row. Default: as a node would choose.")
    ] = None,
) -> None:
    """Build a classifier or a reranker into a folder that Macs can serve."""
    from models.checkpoint import Checkpoint

    progress.listen(say)
    settings, started = load_settings(), time.monotonic()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise BucketlineError(f"{out} is not empty; a node may be reading it, so name a new folder")
    family, table = _configured(settings, model)
    source, is_fp32 = table.source, (precision or table.precision) == "fp32"
    out.parent.mkdir(parents=True, exist_ok=True)
    try:
        checkpoint = Checkpoint.open(
            source, family, settings.cache_dir, max_tokens or table.max_tokens
        )
        from models.runtimes.coreml.build import write_build  # slow, so after what may be refused

        with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
            folder = Path(scratch, "build")
            write_build(checkpoint, "fp32" if is_fp32 else "fp16", folder)
            folder.rename(out)
    except (ModelUnavailable, OSError) as error:
        raise BucketlineError(f"cannot build {source}: {error}") from None
    megabytes = sum(path.stat().st_size for path in out.rglob("*") if path.is_file()) / 1e6
    say(f"built {out} ({megabytes:.1f} MB) in {time.monotonic() - started:.0f} s")
    say(f"serve it with BUCKETLINE_{checkpoint.family.upper()}={out.absolute()}")
