"""The tokens of words met before. Most words repeat, and a lookup is far cheaper."""

import threading
from collections.abc import Callable
from itertools import chain, compress

import numpy as np
from numpy.typing import NDArray

from models.rows import TOKEN_BYTES, Tokens

type Numbers = NDArray[np.uint64]

LONGEST_KEPT = 48  # characters
MOST_KEPT = 100_000
_FEWEST_AT_ONCE = 3000  # bytes; with fewer, NumPy's calls cost more than they save
_PLACE_BITS = 17
_FIELD = 16  # bytes of a place for its word, and as many for the word's tokens
_FIRST_BYTES = (np.tri(_FIELD + 1, _FIELD, -1, np.uint8) * 255).view(np.uint64)  # masks, by length
_MIXER = np.uint64(0x9E3779B97F4A7C15)
# No token's bytes, and no four bytes across two tokens, are either of these.
_UNUSED, _MISSING = b"\xfd" * TOKEN_BYTES, b"\xfe" * TOKEN_BYTES


class Words(dict[str, Tokens]):
    def __init__(self, encode: Callable[[str], Tokens], longest: int = LONGEST_KEPT) -> None:
        self._encode, self._longest = encode, longest
        self._most = MOST_KEPT * LONGEST_KEPT // longest

    def __missing__(self, word: str) -> Tokens:
        tokens = self._encode(word)
        if len(word) <= self._longest:
            if len(self) >= self._most:
                self.clear()
            self[word] = tokens
        return tokens

    def join(self, words: list[str]) -> Tokens:
        return b"".join(map(self.__getitem__, words))


class WordTable:
    """A cache before `Words`, which NumPy reads for thousands of words at once.

    A word has one place, by its hash, and whichever came last holds it. Its key is its bytes with
    spaces after them, each XORed with a space.
    """

    def __init__(self, words: Words) -> None:
        self._words, self._lock = words, threading.Lock()
        self._places = np.tile(_numbers(bytes(_FIELD) + _field(b"")), (2**_PLACE_BITS, 1))

    def join(self, text: bytes) -> Tokens:
        """The tokens of the words between spaces. `Words` gets a character for each byte."""
        if len(text) < _FEWEST_AT_ONCE:
            return self._words.join(text.decode("latin-1").split(" "))
        starts, ends, keys = _keys(text)
        low, high = keys.T
        at = (((high * _MIXER + low) * _MIXER) >> 64 - _PLACE_BITS).view(np.int64)
        with self._lock:
            held = self._places.take(at, axis=0)
        missing = np.flatnonzero((held[:, 0] != low) | (held[:, 1] != high))
        spans = zip(starts[missing].tolist(), ends[missing].tolist(), strict=True)
        found = [self._words[text[start:end].decode("latin-1")] for start, end in spans]
        self._keep(at[missing], keys[missing], found)
        held[missing, 2:] = _numbers(_field(_MISSING))
        ids = held.view(f"V{_FIELD}")[:, 1].copy().view(np.uint32)
        known = ids.compress(ids != int.from_bytes(_UNUSED)).tobytes().split(_MISSING)
        return b"".join(chain.from_iterable(zip(known, [*found, b""], strict=True)))

    def _keep(self, at: NDArray[np.int64], keys: Numbers, found: list[Tokens]) -> None:
        """A word that fills its key may go on past it, so it is not kept."""
        fits = np.fromiter(map(len, found), int) <= _FIELD
        fits &= keys.view(np.uint8)[:, -1] == 0
        fields = _numbers(b"".join(map(_field, compress(found, fits.tolist()))))
        with self._lock:
            self._places[at[fits]] = np.hstack([keys[fits], fields.reshape(-1, 2)])


def _keys(text: bytes) -> tuple[NDArray[np.int64], NDArray[np.int64], Numbers]:
    """Where each word starts and ends, and its key as two numbers."""
    codes = np.frombuffer(text + b" " * _FIELD, np.uint8) ^ ord(" ")
    ends = np.flatnonzero(codes[: len(text) + 1] == 0)
    starts = np.concatenate([[0], ends[:-1] + 1])
    from_each_byte: NDArray[np.void] = np.ndarray(len(text) + 1, f"V{_FIELD}", codes, strides=(1,))
    keys = from_each_byte[starts].view(np.uint64).reshape(-1, 2)
    return starts, ends, keys & _FIRST_BYTES.take(ends - starts, axis=0, mode="clip")


def _field(tokens: Tokens) -> bytes:
    return tokens.ljust(_FIELD, _UNUSED[:1])


def _numbers(data: bytes) -> Numbers:
    return np.frombuffer(data, np.uint64)
