"""Word of slow steps, such as a first download or build, for whoever waits."""

from collections.abc import Callable

_listeners: list[Callable[[str], object]] = []


def listen(listener: Callable[[str], object]) -> None:
    _listeners.append(listener)


def tell(step: str) -> None:
    for listener in _listeners:
        listener(step)
