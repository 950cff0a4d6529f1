"""A GLiNER2 classifier's rows: the heads with a marker before each label, then the text.

( [P] head ( [L] label [L] label ) ) [SEP_STRUCT] ( [P] head ( [L] label ) ) [SEP_TEXT] text
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from bucketline.errors import JobTooLarge
from bucketline.jobs import Head, Limits, Overflow
from config.names import WordSplitter
from models.encoding.splitter import SPLITTERS
from models.encoding.vocabulary import Vocabulary
from models.encoding.windows import Tokenize, amount, count, pieces, read, worth_reading
from models.encoding.words import Words
from models.rows import TOKEN_BYTES, Row, Tokens, row_of

_CONTROL = ("P", "L", "SEP_STRUCT", "SEP_TEXT", "DESCRIPTION", "EXAMPLE", "OUTPUT")
_LONGEST_PHRASE = 400  # characters of a label, prompt or description whose tokens are kept
MOST_UNSPREAD = 128  # labels that stay in one row, as in gliner2, if they leave room for the text
LABELS_PER_ROW = 12  # of a schema that is spread: accuracy falls fast as a row gets more


type Order = list[tuple[str, Collection[str]]]  # some labels of a head, with its name


@dataclass(slots=True)
class Schema:
    """Heads or parts of heads, each with the control token that ends it."""

    tokens: Tokens
    markers: tuple[int, ...]
    labels: Order  # of the markers


class Note(NamedTuple):
    """What a head's prompt says about one of its labels."""

    label: str
    control: str
    text: str


def _notes(head: Head) -> list[Note]:
    described, examples = head.descriptions(), head.examples or ()
    if not described and not examples:
        return []
    notes = [Note(label, "DESCRIPTION", f"{label}: {text}") for label, text in described.items()]
    for example, label in examples:
        notes += [Note(label, "EXAMPLE", example), Note(label, "OUTPUT", label)]
    labels = set(head.labels)
    return [note for note in notes if note.label in labels]


class SchemaEncoder:
    def __init__(self, folder: Path, length: int, splitter: WordSplitter = "whitespace") -> None:
        vocabulary, split = Vocabulary(folder), SPLITTERS[splitter]
        self.length = length
        self._control = {name: vocabulary.control(f"[{name}]") for name in _CONTROL}
        self.padding = vocabulary.control("[PAD]")
        self._most = worth_reading("error", length, Limits())
        self._phrases = Words(
            lambda phrase: read(vocabulary.encode, phrase, self._most), _LONGEST_PHRASE
        )
        opening, closing = self._phrases["("], self._phrases[")"]
        self._opening, self._start = opening, opening + self._control["P"]
        self._end = closing + closing + self._control["SEP_TEXT"]
        words = Words(vocabulary.encode)
        self._runs = Words(lambda run: words.join(split(run)))

    def encode(
        self, text: str, heads: Mapping[str, Head], overflow: Overflow, limits: Limits
    ) -> tuple[list[Row], bool, Order]:
        """The job's rows, whether anything was left unread, and the order of its labels.

        The markers of the rows, end to end, are the labels in that order for each piece of text.
        """
        ended = text if text.endswith((".", "!", "?")) else text + "."
        tokens = read(self._tokens, ended, worth_reading(overflow, self.length, limits))
        schemas = self._unspread(heads, count(tokens)) or self._spread(heads)
        room = self.length - max([count(schema.tokens) for schema in schemas])
        rows = [
            row_of((schema.tokens + piece, schema.markers, self.length))
            for piece in pieces(
                "text with tasks", tokens, room, self.length, overflow, limits, len(schemas)
            )
            for schema in schemas
        ]
        order = [each for schema in schemas for each in schema.labels]
        return rows, overflow == "truncate" and count(tokens) > room, order

    def _tokens(self, text: str) -> Tokens:
        return self._runs.join(text.split())

    def _unspread(self, heads: Mapping[str, Head], text_tokens: int) -> list[Schema]:
        """One schema, if it leaves room for the text or leaves half of the row."""
        if sum([len(head.labels) for head in heads.values()]) > MOST_UNSPREAD:
            return []
        phrase = self._phrases.__getitem__
        whole = self._join(
            [
                self._part(name, head, head.labels, _notes(head), phrase)
                for name, head in heads.items()
            ]
        )
        fits = count(whole.tokens) + min(text_tokens, self.length // 2) <= self.length
        return [whole] if fits else []

    def _spread(self, heads: Mapping[str, Head]) -> list[Schema]:
        """Each head in even parts. Small parts share a row, and leave half of it for text."""
        phrase = cache(self._phrases.__getitem__)  # long ones too: each part repeats its prompt
        rows: list[list[Schema]] = []
        tokens = labels = self.length  # in the last row
        for name, head in heads.items():
            for part in self._parts(name, head, phrase):
                tokens, labels = tokens + count(part.tokens), labels + len(part.markers)
                if tokens > self.length // 2 or labels > LABELS_PER_ROW:
                    rows.append([])
                    tokens, labels = count(part.tokens), len(part.markers)
                rows[-1].append(part)
        return list(map(self._join, rows))

    def _parts(self, name: str, head: Head, phrase: Tokenize) -> Iterator[Schema]:
        # Labels take at most half of what the head's name and prompt leave.
        most = (self.length + count(self._part(name, head, [], [], phrase).tokens)) // 2
        notes_of: dict[str, list[tuple[int, Note]]] = defaultdict(list)
        for position, note in enumerate(_notes(head)):
            notes_of[note.label].append((position, note))

        def halve(labels: list[str]) -> Iterator[Schema]:
            placed = sorted([each for label in labels for each in notes_of.get(label, ())])
            part = self._part(name, head, labels, [note for _, note in placed], phrase)
            needed = count(part.tokens)
            if needed < self.length and (needed <= most or len(labels) == 1):
                yield part
            elif len(labels) > 1:
                yield from halve(labels[: len(labels) // 2])
                yield from halve(labels[len(labels) // 2 :])
            else:
                raise JobTooLarge(
                    f"tasks needs {amount(needed, self.length)} subwords for one label, and a row "
                    f"holds {self.length}: no room is left for text; use a shorter label, "
                    "description or prompt, or fewer examples"
                )

        # Dealt like cards: similar labels are often listed together, and blur in one row.
        labels, parts = list(head.labels), -(-len(head.labels) // LABELS_PER_ROW)
        for part in range(parts):
            yield from halve(labels[part::parts])

    def _join(self, parts: list[Schema]) -> Schema:
        """The first part becomes the whole."""
        whole = parts[0]
        for part in parts[1:]:
            start = count(whole.tokens)
            whole.tokens = whole.tokens[:-TOKEN_BYTES] + self._control["SEP_STRUCT"] + part.tokens
            whole.markers += tuple([start + marker for marker in part.markers])
            whole.labels += part.labels
        return whole

    def _part(
        self, name: str, head: Head, labels: Collection[str], notes: list[Note], phrase: Tokenize
    ) -> Schema:
        """Some labels of a head. One that is far too long is left unfinished."""
        phrases = [self._start + self._prompt(name, head, notes, phrase) + self._opening]
        phrases += map(phrase, labels)
        at, markers = -1, []
        for each in phrases[:-1]:
            markers.append(at := at + 1 + len(each) // TOKEN_BYTES)
        return Schema(
            self._control["L"].join(phrases) + self._end, tuple(markers), [(name, labels)]
        )

    def _prompt(self, name: str, head: Head, notes: list[Note], phrase: Tokenize) -> Tokens:
        """gliner2 joins these with spaces and tokenizes between the control tokens."""
        tokens, text = b"", f"{name}: {head.prompt}" if head.prompt else name
        for _, control, following in notes:
            tokens += phrase(text + " ") + self._control[control]
            if count(tokens) > self._most:
                return tokens
            text = " " + following
        return tokens + phrase(text)
