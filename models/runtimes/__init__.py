"""The runtimes. Each is imported only by the process that uses it."""

import platform
import sys

from bucketline.errors import ModelUnavailable
from models.runtimes.base import Request, Runtime

OLDEST_MACOS = 15  # for functions that share weights
NEWEST_COREML_PYTHON = (3, 13)  # coremltools has no later wheels


def choose_runtime(setting: str) -> str:
    """`coreml` or `openvino`, or `ModelUnavailable` if this machine cannot run it."""
    macos = platform.mac_ver()[0]
    if setting == "openvino" or (setting == "auto" and not macos):
        return "openvino"
    if not macos:
        found = platform.system()
    elif int(macos.split(".")[0]) < OLDEST_MACOS:
        found = f"macOS {macos}"
    elif sys.version_info[:2] > NEWEST_COREML_PYTHON:
        found = f"Python {platform.python_version()}"
    else:
        return "coreml"
    raise ModelUnavailable(
        f"Core ML needs macOS {OLDEST_MACOS} or later and Python 3.11 to 3.13, but this is "
        f"{found}; set BUCKETLINE_RUNTIME=openvino to run on the CPU"
    )


def load_runtime(request: Request) -> Runtime:
    if choose_runtime(request.runtime) == "coreml":
        from models.runtimes.coreml import load_coreml

        return load_coreml(request)
    from models.runtimes.openvino import OpenVinoRuntime

    return OpenVinoRuntime(request)
