"""What a verdict depends on in this machine. Never its name, which changes with the network."""

import ctypes
import os
import platform
import sys
from pathlib import Path

import psutil

from models.cache import key

_CPU_FIELDS = ("model name", "flags", "Features", "CPU implementer", "CPU part")


def system() -> str:
    if macos := platform.mac_ver()[0]:
        return f"macOS {macos} ({platform.release()})"
    return " ".join((platform.system(), *platform.libc_ver())).strip()


def identity() -> str:
    """Equal on machines that run a build alike, so that they can share a cache."""
    return key(system(), platform.machine(), _chip())


def has_vnni() -> bool:
    return "vnni" in _chip().get("flags", "")


def describe() -> dict[str, object]:
    return {
        "chip": _chip().get("model name", platform.machine()),
        "model": _chip().get("model"),
        "cores": os.cpu_count(),
        "memory_mb": psutil.virtual_memory().total >> 20,
        "os": system(),
        "python": platform.python_version(),
    }


def _chip() -> dict[str, str]:
    if sys.platform == "darwin":
        return {"model name": _sysctl("machdep.cpu.brand_string"), "model": _sysctl("hw.model")}
    first_core = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    fields = (line.partition(":") for line in first_core.splitlines())
    return {name.strip(): value.strip() for name, _, value in fields if name.strip() in _CPU_FIELDS}


def _sysctl(name: str) -> str:
    value = ctypes.create_string_buffer(256)
    size, nothing = ctypes.c_size_t(len(value)), ctypes.c_size_t(0)
    ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, nothing)
    return value.value.decode()
