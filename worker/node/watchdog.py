"""Noticing a part of the node that has work and gets nowhere with it."""

from collections.abc import Mapping

_STUCK_LOOP_SECONDS = 30


class Watchdog:
    def __init__(self, patience: float, now: float) -> None:
        self._patience, self._looked = patience, now
        self._changed: dict[str, tuple[int, float]] = {}

    def look(self, progress: Mapping[str, int | None], now: float) -> None:
        """Each part gives a number that must keep changing, or None if it has no work."""
        before, self._looked = self._changed, now
        self._changed = {
            part: before[part] if part in before and before[part][0] == number else (number, now)
            for part, number in progress.items()
            if number is not None
        }

    def fault(self, now: float) -> str | None:
        if now - self._looked > _STUCK_LOOP_SECONDS:
            return "the event loop is stuck"
        long_ago = self._looked - self._patience
        stalled = [part for part, (_, since) in self._changed.items() if since < long_ago]
        return f"no progress: {', '.join(stalled)}" if stalled else None
