import random
from array import array
from concurrent.futures import ThreadPoolExecutor

import pytest

from models.encoding import words
from models.encoding.words import Words, WordTable


def made_up_tokens(word):
    """None for some words, and more than a place holds for others."""
    chance = random.Random(word)
    count = chance.randrange(7) if word else 0
    return array("i", chance.choices([0, 0xFDFDFD, 0xFEFEFE, 65_278, 7], k=count)).tobytes()


@pytest.mark.parametrize("bits", [2, 17], ids=["crowded", "roomy"])
def test_the_table_gives_each_word_its_own_tokens_on_any_thread(bits, monkeypatch):
    monkeypatch.setattr(words, "_PLACE_BITS", bits)
    plain = Words(made_up_tokens)
    table, chance = WordTable(plain), random.Random(0)
    stems = [bytes(chance.choices(b"ab\x00\xfe\xff!", k=20)) for _ in range(30)]
    known = [stem[:size] for stem in stems for size in range(21)]
    texts = [b" ".join(chance.choices(known, k=chance.randrange(3000))) for _ in range(60)]
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(table.join, texts))
    assert found == [plain.join(text.decode("latin-1").split(" ")) for text in texts]


def test_words_in_the_table_are_not_looked_up_again():
    plain = Words(lambda word: bytes(4) if word else b"")
    table, text = WordTable(plain), b"the cat sat " * 1000
    tokens = table.join(text)
    plain.clear()
    assert (table.join(text), plain) == (tokens, {})
