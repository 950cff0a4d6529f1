"""A checkpoint's tokenizer, changed so that no text can become a control token."""

import json
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from bucketline.errors import ModelUnavailable
from models.encoding.pipeline import Pipeline, read_pipeline
from models.encoding.words import LONGEST_KEPT, MOST_KEPT, Words, WordTable
from models.rows import Tokens

_SECTION, _LONGEST_SECTION = 8192, 65_536  # characters
_BETWEEN_WORDS = re.compile(r"(?<=[^\W_]) (?=[^\W_])")
_NEXT_TEXT, _NO_TOKEN = "\xff", b"\xff" * 4  # UTF-8 has no such byte, and no id ends in one
# The commonest symbols, each with spaces on the sides where words touch it.
_SET_APART = [(each.strip(), each) for each in (b" ,", b" .", b"( ", b" )", b' " ', b" - ", b" ' ")]
_ASCII_PIECES = re.compile("[A-Za-z0-9]+|.")


class Template(NamedTuple):
    """The control tokens before, between and after a row's texts."""

    parts: list[Tokens]
    # How many tokens after the first text the type ids turn to 1. None if they never do.
    turn: int | None


class Vocabulary:
    def __init__(self, folder: Path, lowercase: bool = False) -> None:
        pipeline = read_pipeline(folder, lowercase)
        self._has_types, added = pipeline.pop("has_types"), pipeline["added_tokens"]
        self.control_ids = {token["content"]: token["id"] for token in added if token["special"]}
        words = {token["content"]: token["id"] for token in added if not token["special"]}
        self._tokenizer = _load(pipeline, self.control_ids)
        for word, number in words.items():
            if self._tokenizer.token_to_id(word) != number:
                raise ModelUnavailable(f"its tokenizer's ids leave a gap before {word!r}")
        self._ahead: dict[str, Tokens] = {}
        self._read: Callable[[Sequence[str]], Iterable[Tokens]] = partial(map, self.encode)
        stages = [
            (pipeline.get(name) or {}).get("type") for name in ("normalizer", "pre_tokenizer")
        ]
        if stages == ["BertNormalizer", "BertPreTokenizer"] and not words:
            by_word = _WordByWord(self, self._tokenizer.model, pipeline["normalizer"])
            self._read = by_word.tokens_of_each

    def read_ahead(self, texts: Sequence[str]) -> None:
        """Many texts take less time together. Their tokens are kept until the next call."""
        self._ahead = dict(zip(texts, self._read(texts), strict=True))

    def tokens_of_each(self, texts: Sequence[str]) -> Iterable[Tokens]:
        try:
            return list(map(self._ahead.__getitem__, texts))
        except KeyError:
            return self._read(texts)

    def tokens(self, text: str) -> Tokens:
        [tokens] = self.tokens_of_each([text])
        return tokens

    def control(self, token: str) -> Tokens:
        if token not in self.control_ids:
            raise ModelUnavailable(f"its tokenizer has no {token} token")
        if self.control_ids[token] in array("i", self.encode(token)):
            raise ModelUnavailable(f"its tokenizer reads {token} out of plain text")
        return _pack([self.control_ids[token]])

    def encode(self, text: str) -> Tokens:
        if len(text) <= LONGEST_KEPT:
            return _pack(self._tokenizer.encode(text, add_special_tokens=False).ids)
        encode = self._tokenizer.encode_batch_fast  # it skips offsets, and lets other threads run
        return b"".join(
            _pack(encode([section], add_special_tokens=False)[0].ids) for section in _sections(text)
        )

    def template(self, texts: int) -> Template:
        """Read off a sample, whichever kind of post-processor the tokenizer has."""
        sample = self._tokenizer.encode(*["a"] * texts)
        parts: list[list[int]] = [[]]
        for number, text in zip(sample.ids, sample.sequence_ids, strict=True):
            if text is None:
                parts[-1].append(number)
            elif text == len(parts) - 1:
                parts.append([])
        types = sample.type_ids if self._has_types else []
        turns = set(types) - {0}
        if len(parts) != texts + 1 or not parts[0] or types != sorted(types) or turns - {1}:
            raise ModelUnavailable("its tokenizer's post_processor is not implemented")
        for token, number in self.control_ids.items():
            if any(number in part for part in parts):
                self.control(token)
        first_ends = sample.sequence_ids.count(0) + len(parts[0])
        return Template(list(map(_pack, parts)), types.index(1) - first_ends if turns else None)


def _sections(text: str) -> Iterator[str]:
    """Long text, cut before a space where there is one: the tokens then stay the same.

    `tokenizers` takes a hundred bytes a character, and quadratic time where it finds added words.
    """
    start = 0
    while start < len(text):
        space = _BETWEEN_WORDS.search(text, start + _SECTION, start + _LONGEST_SECTION)
        yield text[start : (start := space.start() if space else start + _LONGEST_SECTION)]


def _load(pipeline: Pipeline, control: dict[str, int]) -> Any:
    if "unk_id" in pipeline["model"]:
        # Unigram also holds control tokens as ordinary pieces. No pre-token has a space in it.
        for piece in pipeline["model"]["vocab"]:
            if piece[0] in control:
                piece[0] = f" {piece[0]} "
        for token in pipeline["added_tokens"]:
            if token["special"]:
                token["content"] = f" {token['content']} "
    try:
        tokenizer = Tokenizer.from_str(json.dumps(pipeline | {"truncation": None, "padding": None}))
    except Exception as error:
        raise ModelUnavailable(f"its tokenizer cannot be read: {error}") from None
    tokenizer.encode_special_tokens = True  # that is, as the text that spells them
    return tokenizer


def _pack(ids: list[int]) -> Tokens:
    return array("i", ids).tobytes()


class _WordByWord:
    """Exact for BERT's pipeline, which never looks across a space. The others do."""

    def __init__(self, vocabulary: Vocabulary, model: Any, normalizer: dict[str, Any]) -> None:
        self._encode, self._model, self._lowers = vocabulary.encode, model, normalizer["lowercase"]
        self._words = Words(self._new_word)
        self._table = WordTable(self._words)
        # A vocabulary's whole words stand roughly by frequency, and are most of any text.
        for number in range(MOST_KEPT // 3):
            word = model.id_to_token(number) or ""
            if word.isascii() and word.isalnum() and word.islower() and len(word) <= LONGEST_KEPT:
                self._words[word] = _pack([number])

    def tokens_of_each(self, texts: Sequence[str]) -> list[Tokens]:
        """The pipeline does the same to case and symbols. Doing it first leaves fewer new words.

        Words are looked up as UTF-8, a character for each byte.
        """
        joined = b" \xff ".join(map(str.encode, texts))
        if self._lowers:
            joined = joined.lower()
        for symbol, apart in _SET_APART:
            joined = joined.replace(symbol, apart)
        return self._table.join(joined).split(_NO_TOKEN) if texts else []

    def _new_word(self, word: str) -> Tokens:
        if word == _NEXT_TEXT:
            return _NO_TOKEN
        if not (word.isascii() and word.isprintable()):
            return self._encode(word.encode("latin-1").decode())
        # On these characters, all that is left for the pipeline is to set each symbol apart.
        if word.isalnum() or len(word) == 1:
            return _pack([each.id for each in self._model.tokenize(word)])
        return self._words.join(_ASCII_PIECES.findall(word))
