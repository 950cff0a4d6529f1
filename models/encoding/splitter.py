"""GLiNER2's words: URLs, email addresses, handles, hyphenated words and single symbols."""

import re
import unicodedata
from collections.abc import Callable, Iterator

from config.names import WordSplitter

_URL = r"(?:https?://|www\.)\S+"
_URL_AT = re.compile(_URL, re.IGNORECASE)
_MAILBOX = re.compile(r"[a-z0-9._%+-]+", re.IGNORECASE)
_CHARACTER = re.compile(r"[A-Za-z0-9@._+-]+|\S")
_DOMAIN = re.compile(r"@[a-z0-9.-]+\.[a-z]{2,}", re.IGNORECASE)
_LETTER = r"[\w\u200c\u200d]"
_WORD = re.compile(rf"{_URL}|@[a-z0-9_]+|{_LETTER}+(?:-{_LETTER}+)*|\S", re.IGNORECASE)


def split_words(run: str) -> list[str]:
    """The lower-cased words of a run of text that has no white space."""
    if run.isalnum():
        return [run.lower()]
    # Combining marks count as letters, but `re` has no class for them and a list is slow to make.
    marks = () if run.isascii() else (c for c in set(run) if unicodedata.category(c)[0] == "M")
    spans = _spans(run.translate(dict.fromkeys(map(ord, marks), "\u200d")))
    return [run[start:end].lower() for start, end in spans]


def _spans(run: str) -> Iterator[tuple[int, int]]:
    """With email addresses, one pattern takes quadratic time: each word would rescan a mailbox."""
    start, no_email_before = 0, 0 if "@" in run else len(run)
    while word := _WORD.match(run, start):
        end = word.end()
        if start >= no_email_before and not _URL_AT.match(run, start):
            mailbox = _MAILBOX.match(run, start)
            if mailbox and (domain := _DOMAIN.match(run, mailbox.end())):
                end = domain.end()
            elif mailbox:
                no_email_before = mailbox.end()
        yield start, end
        start = end


def split_characters(run: str) -> list[str]:
    """For text without spaces: each character is a word, but for runs of ASCII ones."""
    return [word.lower() for word in _CHARACTER.findall(run)]


SPLITTERS: dict[WordSplitter, Callable[[str], list[str]]] = {
    "whitespace": split_words,
    "char": split_characters,
}
