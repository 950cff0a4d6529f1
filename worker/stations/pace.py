"""How fast a model has lately been, and so how much work to hold for it."""

HELD_SECONDS = 4
_FEWEST_HELD, _FIRST_HELD, _MOST_HELD = 1024, 4096, 65_536  # tokens
_QUICK_SECONDS = 0.03
_MEMORY = 0.95


class Pace:
    def __init__(self, streams: int) -> None:
        self.most_held = _FIRST_HELD
        self.is_quick = False  # a stream would spend a real part of its time waiting to be fed
        self._streams = streams
        self._tokens = self._slots = self._seconds = 0.0

    def record(self, tokens: int, slots: int, seconds: float) -> None:
        self._tokens = self._tokens * _MEMORY + tokens
        self._slots = self._slots * _MEMORY + slots
        self._seconds = self._seconds * _MEMORY + seconds
        rate = self._streams * self._tokens / self._seconds
        self.most_held = int(min(max(rate * HELD_SECONDS, _FEWEST_HELD), _MOST_HELD))
        self.is_quick = self._seconds / self._tokens * 1024 < _QUICK_SECONDS

    @property
    def fill(self) -> float | None:
        """The share of computed slots that held real tokens."""
        return round(self._tokens / self._slots, 3) if self._slots else None
