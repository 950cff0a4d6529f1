"""The node's memory for Core ML functions, shared between its models."""

from collections.abc import Sequence
from typing import Protocol

import psutil

from models.runtimes.base import Planned


def share(megabytes: float, models: Sequence[Sequence[Planned]]) -> list[frozenset[str]]:
    """Which functions each model may load: its first, then all models' second ones, and so on.

    Room is left for the one function that a judge may have loaded.
    """
    kept = [{functions[0].name} for functions in models]
    megabytes -= sum(functions[0].megabytes for functions in models)
    megabytes -= max((each.megabytes for functions in models for each in functions), default=0)
    wanted = (
        (rank, function.megabytes, number, function.name)
        for number, functions in enumerate(models)
        for rank, function in enumerate(functions[1:])
    )
    for _, size, number, name in sorted(wanted):
        if size <= megabytes:
            megabytes -= size
            kept[number].add(name)
    return list(map(frozenset, kept))


class Model(Protocol):
    def keep(self, functions: frozenset[str]) -> None: ...


class Budget:
    """Shares anew whenever a model comes, goes or changes: the first to load keeps no lead."""

    def __init__(self, setting: int | None) -> None:
        self._megabytes = setting or psutil.virtual_memory().total / 2**20 / 2
        self._wanted: dict[Model, Sequence[Planned]] = {}

    def ask(self, model: Model, functions: Sequence[Planned]) -> None:
        """With no functions, the model leaves."""
        self._wanted[model] = functions
        if not functions:
            del self._wanted[model]
        shares = share(self._megabytes, list(self._wanted.values()))
        for each, kept in zip(self._wanted, shares, strict=True):
            each.keep(kept)
