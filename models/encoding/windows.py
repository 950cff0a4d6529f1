"""Text that does not fit one row."""

from bucketline.errors import JobTooLarge
from models.rows import TOKEN_BYTES, Tokens


def count(tokens: Tokens) -> int:
    return len(tokens) // TOKEN_BYTES


def first(tokens: Tokens, size: int) -> Tokens:
    return tokens[: size * TOKEN_BYTES]


def window_count(length: int, size: int, overlap: int) -> int:
    return max(1, -(-(length - overlap) // (size - overlap)))


def windows(tokens: Tokens, size: int, overlap: int) -> list[Tokens]:
    """Full, evenly spaced windows that cover `tokens`. Neighbours share `overlap` or more."""
    steps = window_count(count(tokens), size, overlap) - 1
    last = max(count(tokens) - size, 0)
    starts = (last * step // max(steps, 1) for step in range(steps + 1))
    return [tokens[start * TOKEN_BYTES : (start + size) * TOKEN_BYTES] for start in starts]


def too_long(what: str, needed: int, fit: int) -> JobTooLarge:
    return JobTooLarge(
        f"{what} needs {needed} subwords, and {fit} fit; "
        'shorten it, or set overflow to "chunk" or "truncate"'
    )
