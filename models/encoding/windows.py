"""Text that does not fit one row."""

from collections.abc import Callable

from bucketline.errors import JobTooLarge
from bucketline.jobs import Limits, Overflow
from models.rows import TOKEN_BYTES, Tokens

type Tokenize = Callable[[str], Tokens]
# Cutting a text changes the tokens of its last word, so this many more are read than are kept.
_MARGIN = 256
_CHARACTERS_PER_TOKEN = 6  # more than most text has, so that one try is enough
_COUNTED = 4  # an error counts the tokens of up to this many rows


def count(tokens: Tokens) -> int:
    return len(tokens) // TOKEN_BYTES


def first(tokens: Tokens, size: int) -> Tokens:
    return tokens[: size * TOKEN_BYTES]


def read(tokenize: Tokenize, text: str, most: int) -> Tokens:
    """The text's tokens, or only `most` + 1 of them. The rest is not tokenized."""
    characters = (most + _MARGIN) * _CHARACTERS_PER_TOKEN
    while characters < len(text):
        tokens = tokenize(text[:characters])
        if count(tokens) > most + _MARGIN:
            return first(tokens, most + 1)
        characters *= 4
    return tokenize(text)[: (most + 1) * TOKEN_BYTES]


def worth_reading(overflow: Overflow, length: int, limits: Limits) -> int:
    """A text with more tokens than this ends the same way, whatever the rest of it holds."""
    return length * (
        limits.max_rows if overflow == "chunk" else _COUNTED if overflow == "error" else 1
    )


def window_count(length: int, size: int, overlap: int) -> int:
    return max(1, -(-(length - overlap) // (size - overlap)))


def windows(tokens: Tokens, size: int, overlap: int) -> list[Tokens]:
    """Full, evenly spaced windows that cover `tokens`. Neighbours share `overlap` or more."""
    steps = window_count(count(tokens), size, overlap) - 1
    last = max(count(tokens) - size, 0)
    starts = (last * step // max(steps, 1) for step in range(steps + 1))
    return [tokens[start * TOKEN_BYTES : (start + size) * TOKEN_BYTES] for start in starts]


def pieces(
    what: str,
    tokens: Tokens,
    room: int,
    length: int,
    overflow: Overflow,
    limits: Limits,
    copies: int = 1,
) -> list[Tokens]:
    """A classifier's text in pieces of up to `room`. Each will stand in `copies` rows."""
    if count(tokens) > room and overflow == "error":
        raise too_long(what, length - room + count(tokens), length)
    if count(tokens) <= room or overflow == "truncate":
        limits.require("max_rows", copies, "model rows")
        return [first(tokens, room)]
    overlap = min(room // 4, 64)
    limits.require("max_rows", copies * window_count(count(tokens), room, overlap), "model rows")
    return windows(tokens, room, overlap)


def too_long(what: str, needed: int, fit: int) -> JobTooLarge:
    return JobTooLarge(
        f"{what} needs {amount(needed, fit)} subwords, and {fit} fit; "
        'shorten it, or set overflow to "chunk" or "truncate"'
    )


def amount(needed: int, length: int) -> str:
    return str(needed) if needed <= _COUNTED * length else f"more than {_COUNTED * length}"
