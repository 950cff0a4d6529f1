"""A GLiNER2 classifier's rows: the heads with a marker before each label, then the text.

( [P] head ( [L] label [L] label ) ) [SEP_STRUCT] ( [P] head ( [L] label ) ) [SEP_TEXT] text
"""

from collections.abc import Iterator, Mapping
from pathlib import Path

from bucketline.errors import JobTooLarge, ModelUnavailable
from bucketline.jobs import Head, Limits, Overflow
from models.encoding.splitter import split_words
from models.encoding.vocabulary import Vocabulary, Words
from models.encoding.windows import count, first, too_long, window_count, windows
from models.rows import Row, Tokens

_CONTROL = ("P", "L", "SEP_STRUCT", "SEP_TEXT", "DESCRIPTION", "EXAMPLE", "OUTPUT")


class SchemaEncoder:
    def __init__(self, folder: Path, length: int) -> None:
        vocabulary = Vocabulary(folder)
        self.length = length
        self._control = {name: vocabulary.control(f"[{name}]") for name in _CONTROL}
        self.padding = vocabulary.control("[PAD]")
        self._phrases = Words(vocabulary.encode)
        self._runs = Words(lambda run: self._phrases.join(split_words(run)))
        for name, token in self._control.items():
            if vocabulary.encode(f"[{name}]").endswith(token):
                raise ModelUnavailable(
                    f"tokenizer.json: its model reads [{name}] out of plain text"
                )

    def encode(
        self, text: str, heads: Mapping[str, Head], overflow: Overflow, limits: Limits
    ) -> tuple[list[Row], bool]:
        """The job's rows, and whether anything was left unread."""
        schema, markers = self._schema(heads)
        room = self.length - count(schema)
        if room < 1:
            raise JobTooLarge(
                f"tasks needs {count(schema)} subwords, and a row holds {self.length}: no room is "
                "left for text; use fewer or shorter labels, descriptions and examples"
            )
        ended = text if text.endswith((".", "!", "?")) else text + "."
        tokens = self._runs.join(ended.split())
        if count(tokens) <= room:
            pieces = [tokens]
        elif overflow == "error":
            raise too_long("text with tasks", count(schema) + count(tokens), self.length)
        elif overflow == "truncate":
            pieces = [first(tokens, room)]
        else:
            overlap = min(room // 4, 64)
            limits.require("max_rows", window_count(count(tokens), room, overlap), "model rows")
            pieces = windows(tokens, room, overlap)
        rows = [Row(schema + piece, markers, self.length) for piece in pieces]
        return rows, overflow == "truncate" and count(tokens) > room

    def _schema(self, heads: Mapping[str, Head]) -> tuple[Tokens, tuple[int, ...]]:
        control, phrases = self._control, self._phrases
        opening, closing, marker = phrases["("], phrases[")"], control["L"]
        tokens, markers = bytearray(), []
        for name, head in heads.items():
            if tokens:
                tokens += control["SEP_STRUCT"]
            tokens += b"".join((opening, control["P"], *self._prompt(name, head), opening))
            for label in head.labels:
                markers.append(len(tokens) // len(marker))
                tokens += marker + phrases[label]
            tokens += closing + closing
        return bytes(tokens + control["SEP_TEXT"]), tuple(markers)

    def _prompt(self, name: str, head: Head) -> Iterator[Tokens]:
        """gliner2 joins these with spaces and tokenizes between the control tokens."""
        parts: list[tuple[str, str]] = []
        if isinstance(head.labels, dict):
            parts += [("DESCRIPTION", f"{label}: {text}") for label, text in head.labels.items()]
        for example, label in head.examples or ():
            if label in head.labels:
                parts += [("EXAMPLE", example), ("OUTPUT", label)]
        text = f"{name}: {head.prompt}" if head.prompt else name
        for control, following in parts:
            yield self._phrases[text + " "] + self._control[control]
            text = " " + following
        yield self._phrases[text]
