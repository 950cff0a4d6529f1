"""The runtimes. Each is imported only by the processes that use it."""

import platform
import sys
from collections.abc import Callable, Iterator
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

from bucketline.errors import ModelUnavailable
from models.runtimes.base import Build, PassedOver, Request

if TYPE_CHECKING:
    from models.checkpoint import Checkpoint

OLDEST_MACOS = 15  # for functions that share weights
NEWEST_COREML_PYTHON = (3, 14)  # coremltools has no later wheels


def first_runtime(setting: str) -> str:
    """The one that models try first, or `ModelUnavailable` if the setting cannot be obeyed."""
    obstacle = _coreml_obstacle()
    if setting == "coreml" and obstacle:
        raise ModelUnavailable(f"{obstacle}; set BUCKETLINE_RUNTIME=openvino to run on the CPU")
    return "openvino" if setting == "openvino" or obstacle else "coreml"


def builds(request: Request) -> Iterator[Build | PassedOver]:
    """The ladder: every build that the settings allow, the likeliest to be fastest first.

    Nothing is downloaded for a build until it is reached.
    """
    checkpoint: Callable[[], Checkpoint] = cache(request.checkpoint)
    if request.runtime == "coreml" or (request.runtime == "auto" and platform.mac_ver()[0]):
        is_required = request.runtime == "coreml" or request.compute_units != "auto"
        if first_runtime("coreml" if is_required else "auto") == "coreml":
            from models.runtimes import coreml

            checkpoint = cache(lambda: coreml.origin(request))
            is_required |= yield from coreml.builds(request, checkpoint)
        else:
            yield PassedOver("coreml", str(_coreml_obstacle()))
        if is_required:
            return
    original = checkpoint()
    if not find_spec("openvino"):
        raise ModelUnavailable("OpenVINO is not installed")
    from models.runtimes import openvino

    yield from openvino.builds(request, original)


def _coreml_obstacle() -> str | None:
    macos = platform.mac_ver()[0]
    if not macos:
        found = platform.system()
    elif int(macos.split(".")[0]) < OLDEST_MACOS:
        found = f"macOS {macos}"
    elif sys.version_info[:2] > NEWEST_COREML_PYTHON:
        found = f"Python {platform.python_version()}"
    else:
        return None
    return f"Core ML needs macOS {OLDEST_MACOS} or later and Python 3.14, but this is {found}"
