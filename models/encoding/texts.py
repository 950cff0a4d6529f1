"""A fixed-label classifier's rows: the text alone, in the template of the model's tokenizer."""

from pathlib import Path

from bucketline.jobs import Limits, Overflow
from models.encoding.vocabulary import Vocabulary
from models.encoding.windows import count, pieces, read, worth_reading
from models.rows import FIRST_TOKEN, Row
from models.saved import Saved


class TextEncoder:
    def __init__(self, folder: Path, length: int) -> None:
        vocabulary = Vocabulary(folder)
        self.saved = Saved.read(folder, "classifier")
        self.length, self._tokens = length, vocabulary.tokens
        self._start, self._end = vocabulary.template(1).parts

    def encode(self, text: str, overflow: Overflow, limits: Limits) -> tuple[list[Row], bool]:
        """The job's rows, and whether anything was left unread."""
        tokens = read(self._tokens, text, worth_reading(overflow, self.length, limits))
        room = self.length - count(self._start + self._end)
        rows = [
            Row(self._start + piece + self._end, FIRST_TOKEN, self.length)
            for piece in pieces("text", tokens, room, self.length, overflow, limits)
        ]
        return rows, overflow == "truncate" and count(tokens) > room
