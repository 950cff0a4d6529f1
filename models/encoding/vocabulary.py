"""A checkpoint's tokenizer, changed so that no text can become a control token."""

import json
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from bucketline.errors import ModelUnavailable
from models.rows import Tokens
from models.sources import read_json

_LONGEST_KEPT = 48
_MOST_KEPT = 100_000
_LONG_TEXT = 4096


class Vocabulary:
    def __init__(self, folder: Path) -> None:
        self.spec: dict[str, Any] = read_json(folder / "tokenizer.json")
        added = self.spec["added_tokens"]
        if plain := [token["content"] for token in added if not token["special"]]:
            raise ModelUnavailable(
                f"tokenizer.json: added words such as {plain[0]!r} are not implemented"
            )
        self._control = {token["content"]: token["id"] for token in added}
        model = self.spec.pop("model")
        if model["type"] == "Unigram":
            # Unigram also holds control tokens as ordinary pieces. No pre-token has a space in it.
            for piece in model["vocab"]:
                if piece[0] in self._control:
                    piece[0] = f" {piece[0]} "
        unset: dict[str, Any] = {
            "added_tokens": [],
            "truncation": None,
            "padding": None,
            "post_processor": None,
        }
        self._tokenizer = Tokenizer.from_str(json.dumps(self.spec | unset | {"model": model}))
        self._model = self._tokenizer.model

    def control(self, token: str) -> Tokens:
        if token not in self._control:
            raise ModelUnavailable(f"tokenizer.json has no {token} token")
        return array("i", [self._control[token]]).tobytes()

    def encode(self, text: str) -> Tokens:
        if len(text) > _LONG_TEXT:  # the batch form lets other threads run meanwhile
            return array("i", self._tokenizer.encode_batch_fast([text])[0].ids).tobytes()
        return array("i", self._tokenizer.encode(text).ids).tobytes()

    def encode_piece(self, piece: str) -> Tokens:
        """WordPiece alone, for text that is normalized and split already."""
        whole = self._model.token_to_id(piece)
        ids = [whole] if whole is not None else [each.id for each in self._model.tokenize(piece)]
        return array("i", ids).tobytes()


class Words(dict[str, Tokens]):
    """The tokens of words met before. Most words repeat, and a lookup is far cheaper."""

    def __init__(self, encode: Callable[[str], Tokens]) -> None:
        self._encode = encode

    def __missing__(self, word: str) -> Tokens:
        tokens = self._encode(word)
        if len(word) <= _LONGEST_KEPT:
            if len(self) >= _MOST_KEPT:
                self.clear()
            self[word] = tokens
        return tokens

    def join(self, words: list[str]) -> Tokens:
        return b"".join(map(self.__getitem__, words))
