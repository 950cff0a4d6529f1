"""A cross-encoder's rows: a query and a document, in the template of the model's tokenizer."""

from collections.abc import Sequence
from pathlib import Path

from bucketline.jobs import Limits, Overflow
from models.encoding.vocabulary import Vocabulary
from models.encoding.windows import (
    count,
    first,
    read,
    too_long,
    window_count,
    windows,
    worth_reading,
)
from models.rows import FIRST_TOKEN, TOKEN_BYTES, Row, Tokens, row_of
from models.rules import refusal
from models.saved import Saved

# Cross-encoders miss an answer that stands late in a long row, so chunks are short.
CHUNK_LENGTH = 96
CHUNK_OVERLAP = 32
_READ_AT_ONCE = 20_000  # characters; of a larger job, only as much is read as could matter


class PairEncoder:
    def __init__(self, folder: Path, length: int) -> None:
        saved = Saved.read(folder, "reranker")
        vocabulary = Vocabulary(folder, saved.lowercase)
        if any(token in saved.prompt for token in vocabulary.control_ids):
            file = "config_sentence_transformers.json"
            raise refusal("prompts", saved.prompt, file, "it holds a control token")
        self.length, self.tokens, self._prompt = length, vocabulary.tokens, saved.prompt
        self._vocabulary = vocabulary
        (self._start, self._middle, self._end), turn = vocabulary.template(2)
        self._second = length if turn is None else count(self._start) + turn  # past the query's
        self._control_tokens = count(self._start + self._middle + self._end)

    def _rows(self, query: Tokens, documents: Sequence[Tokens]) -> list[Row]:
        start, end, second = self._start + query + self._middle, self._end, count(query)
        second += self._second
        return [row_of((start + each + end, FIRST_TOKEN, second)) for each in documents]

    def read_ahead(self, jobs: Sequence[tuple[str, list[str]]]) -> None:
        """Takes the query and the documents of each job that is about to be encoded."""
        texts: list[str] = []
        for query, documents in jobs:
            if len(query) + sum(map(len, documents)) < _READ_AT_ONCE:
                texts += self._prompt + query, *documents
        self._vocabulary.read_ahead(texts)

    def encode(
        self, query_text: str, texts: list[str], overflow: Overflow, limits: Limits
    ) -> tuple[list[list[Row]], bool]:
        """Each document's rows, and whether anything was left unread."""
        limits.require("max_rows", len(texts), "model rows")
        query_text, room = self._prompt + query_text, self.length - self._control_tokens
        query = read(self.tokens, query_text, worth_reading("error", self.length, limits))
        fits, most = room * TOKEN_BYTES - len(query), worth_reading(overflow, self.length, limits)
        documents: list[Tokens] = []
        long_tokens, is_small = 0, sum(map(len, texts)) < _READ_AT_ONCE
        in_turn = (read(self.tokens, text, most) for text in texts)
        for document in self._vocabulary.tokens_of_each(texts) if is_small else in_turn:
            documents.append(document)
            if len(document) > fits:
                if overflow == "error":
                    needed = count(query + document) + self._control_tokens
                    what = f"the query with documents[{len(documents) - 1}]"
                    raise too_long(what, needed, self.length)
                long_tokens += count(document) or 1
                if overflow == "chunk":
                    limits.require("max_rows", long_tokens // room, "model rows, at least")
        if long_tokens and overflow == "chunk":
            return self._chunked(query, documents, limits)
        rows = [[row] for row in self._rows(query, documents)]
        if long_tokens:
            for at, document in enumerate(documents):
                if len(document) > fits:
                    rows[at] = self._truncated(query_text, query, texts[at], document)
        return rows, bool(long_tokens)

    def _chunked(
        self, query: Tokens, documents: list[Tokens], limits: Limits
    ) -> tuple[list[list[Row]], bool]:
        """Every document in windows of one size: a whole one would lose to a rival's best part."""
        kept = first(query, self.length // 2 - 2)
        shortest = min(max(CHUNK_LENGTH, 2 * (count(kept) + 2)), self.length)
        # Longer windows find less, but are better than refusing a job for its number of rows.
        for length in (*range(shortest, self.length, 32), self.length):
            size = length - self._control_tokens - count(kept)
            overlap = min(size // 2, CHUNK_OVERLAP)
            needed = sum(window_count(count(document), size, overlap) for document in documents)
            if needed <= limits.max_rows:
                break
        limits.require("max_rows", needed, "model rows")
        rows = [self._rows(kept, windows(document, size, overlap)) for document in documents]
        return rows, kept != query

    def _truncated(self, query_text: str, query: Tokens, text: str, document: Tokens) -> list[Row]:
        """Cut as `tokenizers` does: the shorter keeps up to half, the longer takes the rest."""
        room, most = self.length - self._control_tokens, self.length
        while room % 2 and min(count(query), count(document)) > most:  # which gets the odd token?
            most *= 4
            query, document = read(self.tokens, query_text, most), read(self.tokens, text, most)
        shorter = min(count(query), count(document), room // 2)
        if count(query) > count(document):
            return self._rows(first(query, room - shorter), [first(document, shorter)])
        return self._rows(first(query, shorter), [first(document, room - shorter)])
