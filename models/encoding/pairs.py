"""A cross-encoder's rows: `[CLS] query [SEP]` with type id 0, then `document [SEP]` with 1."""

import re
from pathlib import Path

from bucketline.errors import ModelUnavailable
from bucketline.jobs import Limits, Overflow
from models.encoding.vocabulary import Vocabulary, Words
from models.encoding.windows import count, first, too_long, window_count, windows
from models.rows import TOKEN_BYTES, Row, Tokens

CONTROL_TOKENS = 3
# Cross-encoders miss an answer that stands late in a long row, so chunks are short.
CHUNK_LENGTH = 96
CHUNK_OVERLAP = 32
_ASCII_PIECES = re.compile("[A-Za-z0-9]+|.")
_CLS_MARKER = (0,)


class PairEncoder:
    def __init__(self, folder: Path, length: int) -> None:
        vocabulary = Vocabulary(folder)
        # Looking words up one by one is exact because this pipeline never looks across a space.
        for stage, implemented in (
            ("normalizer", "BertNormalizer"),
            ("pre_tokenizer", "BertPreTokenizer"),
        ):
            if (found := (vocabulary.spec[stage] or {}).get("type")) != implemented:
                raise ModelUnavailable(f"tokenizer.json: {stage} {found} is not implemented")
        self.length = length
        self._cls, self._sep = vocabulary.control("[CLS]"), vocabulary.control("[SEP]")
        self._vocabulary, self._lowers = vocabulary, vocabulary.spec["normalizer"]["lowercase"]
        self._words, self._pieces = Words(self._new_word), Words(vocabulary.encode_piece)

    def _new_word(self, word: str) -> Tokens:
        if not (word.isascii() and word.isprintable()):
            return self._vocabulary.encode(word)
        # On these characters, all the pipeline does is lower case and set each symbol apart.
        word = word.lower() if self._lowers else word
        return (
            self._pieces[word] if word.isalnum() else self._pieces.join(_ASCII_PIECES.findall(word))
        )

    def tokens(self, text: str) -> Tokens:
        return self._words.join(text.split(" "))

    def row(self, query: Tokens, document: Tokens) -> Row:
        tokens = b"".join((self._cls, query, self._sep, document, self._sep))
        return Row(tokens, _CLS_MARKER, count(query) + 2)

    def encode(
        self, query_text: str, texts: list[str], overflow: Overflow, limits: Limits
    ) -> tuple[list[list[Row]], bool]:
        """Each document's rows, and whether anything was left unread."""
        query, room = self.tokens(query_text), self.length - CONTROL_TOKENS
        documents = list(map(self.tokens, texts))
        fits = room * TOKEN_BYTES - len(query)
        long = [index for index, document in enumerate(documents) if len(document) > fits]
        if long and overflow == "error":
            needed = count(query) + count(documents[long[0]]) + CONTROL_TOKENS
            raise too_long(f"the query with documents[{long[0]}]", needed, self.length)
        if long and overflow == "chunk":
            return self._chunked(query, documents, set(long), limits)
        limits.require("max_rows", len(documents), "model rows")
        rows = [
            [
                self.row(query, document)
                if len(document) <= fits
                else self.row(*_longest_first(query, document, room))
            ]
            for document in documents
        ]
        return rows, bool(long)

    def _chunked(
        self, query: Tokens, documents: list[Tokens], long: set[int], limits: Limits
    ) -> tuple[list[list[Row]], bool]:
        kept = first(query, self.length // 2 - 2)
        shortest = min(max(CHUNK_LENGTH, 2 * (count(kept) + 2)), self.length)
        # Longer windows find less, but are better than refusing a job for its number of rows.
        for length in (*range(shortest, self.length, 32), self.length):
            size = length - CONTROL_TOKENS - count(kept)
            overlap = min(size // 2, CHUNK_OVERLAP)
            needed = len(documents) - len(long)
            needed += sum(window_count(count(documents[index]), size, overlap) for index in long)
            if needed <= limits.max_rows:
                break
        limits.require("max_rows", needed, "model rows")
        rows = [
            [self.row(kept, window) for window in windows(document, size, overlap)]
            if index in long
            else [self.row(query, document)]
            for index, document in enumerate(documents)
        ]
        return rows, kept != query


def _longest_first(query: Tokens, document: Tokens, room: int) -> tuple[Tokens, Tokens]:
    """Cut a pair as `tokenizers` does: the shorter keeps up to half, the longer takes the rest."""
    shorter = min(count(query), count(document), room // 2)
    if count(query) > count(document):
        return first(query, room - shorter), first(document, shorter)
    return first(query, shorter), first(document, room - shorter)
