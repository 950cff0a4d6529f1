"""GLiNER2's words: URLs, email addresses, handles, hyphenated words and single symbols."""

import re
import sys
import unicodedata
from collections.abc import Callable, Iterator
from functools import cache

from config.names import WordSplitter

_URL = r"(?:https?://|www\.)\S+"
_URL_AT = re.compile(_URL, re.IGNORECASE)
_MAILBOX = re.compile(r"[a-z0-9._%+-]+", re.IGNORECASE)
_CHARACTER = re.compile(r"[A-Za-z0-9@._+-]+|\S")
_DOMAIN = re.compile(r"@[a-z0-9.-]+\.[a-z]{2,}", re.IGNORECASE)


@cache
def _word_pattern(ascii_only: bool) -> re.Pattern[str]:
    """Everything but email addresses. Listing the combining marks is slow, so it is put off."""
    characters = map(chr, range(0 if ascii_only else sys.maxunicode + 1))
    marks = "".join(each for each in characters if unicodedata.category(each)[0] == "M")
    letter = rf"[\w{marks}\u200c\u200d]"
    return re.compile(rf"{_URL}|@[a-z0-9_]+|{letter}+(?:-{letter}+)*|\S", re.IGNORECASE)


def split_words(run: str) -> list[str]:
    """The lower-cased words of a run of text that has no white space."""
    if run.isalnum():
        return [run.lower()]
    pattern = _word_pattern(run.isascii())
    return [
        word.lower()
        for word in (_with_emails(run, pattern) if "@" in run else pattern.findall(run))
    ]


def _with_emails(run: str, pattern: re.Pattern[str]) -> Iterator[str]:
    """As one pattern this takes quadratic time: every word would rescan the same mailbox."""
    start = no_email_before = 0
    while word := pattern.match(run, start):
        end = word.end()
        if start >= no_email_before and not _URL_AT.match(run, start):
            mailbox = _MAILBOX.match(run, start)
            if mailbox and (domain := _DOMAIN.match(run, mailbox.end())):
                end = domain.end()
            elif mailbox:
                no_email_before = mailbox.end()
        yield run[start:end]
        start = end


def split_characters(run: str) -> list[str]:
    """For text without spaces: each character is a word, but for runs of ASCII ones."""
    return [word.lower() for word in _CHARACTER.findall(run)]


SPLITTERS: dict[WordSplitter, Callable[[str], list[str]]] = {
    "whitespace": split_words,
    "char": split_characters,
}
