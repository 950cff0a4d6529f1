import json
from array import array
from functools import cache
from itertools import pairwise

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from bucketline.errors import JobTooLarge
from bucketline.jobs import Classify, Limits
from models.checkpoint import Checkpoint
from models.encoding.pairs import PairEncoder
from models.encoding.schemas import SchemaEncoder
from models.encoding.splitter import split_words
from models.encoding.windows import window_count, windows
from models.sources import TOY_CLASSIFIER
from tests.support import oracles
from tests.support.jobs import TINYBERT, filler

PIECES = [
    *" \t\n\r\xa0\u2003\u200d\u0301\x1c\x85\x00\ufffd\u2581.!?-_@:()",
    *(
        "  ",
        "refund",
        "Log-In",
        "a.b@c.org",
        "www.x.y/z",
        "HTTP://a",
        "@me",
        "İ",
        "ß",
        "Σ",
        "ſ",
        "K",
    ),
    *("é", "e\u0301", "返金", "नमस्ते", "🙂", "[", "]", "##"),
]
texts = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=14).map("".join)
names = texts.filter(str.strip)


@st.composite
def heads(draw):
    labels = draw(st.lists(names, min_size=1, max_size=4, unique=True))
    if draw(st.booleans()):
        labels = {label: draw(texts) for label in labels}
    if draw(st.booleans()):
        return labels
    examples = st.lists(
        st.tuples(texts, st.sampled_from([*labels, "absent"])).map(list), max_size=2
    )
    optional = {"prompt": texts, "examples": examples, "multi_label": st.booleans()}
    return draw(st.fixed_dictionaries({"labels": st.just(labels)}, optional=optional))


@cache
def schemas(length=512):
    return SchemaEncoder(TOY_CLASSIFIER, length)


@cache
def pairs():
    return PairEncoder(Checkpoint.open(TINYBERT).folder, 512)


def ids(row):
    return array("i", row.tokens).tolist()


def classify_rows(text, tasks, overflow="chunk", length=512):
    job = Classify.parse((text, tasks), {})
    return schemas(length).encode(job.text, job.tasks, overflow, Limits())


@settings(max_examples=400)
@given(texts, st.dictionaries(names, heads(), min_size=1, max_size=3))
def test_ids_and_markers_equal_the_collators(text, tasks):
    assume(not any(f"[{name}]" in json.dumps([text, tasks]) for name in "PCERL"))
    [row], _ = classify_rows(text, tasks, length=10_000)
    assert (ids(row), list(row.markers)) == oracles.collated(TOY_CLASSIFIER, text, tasks)


@settings(max_examples=1500)
@given(st.lists(st.sampled_from([*PIECES, "@", "a", ".", "co", "+"]), max_size=12).map("".join))
def test_words_equal_gliner2s(text):
    from gliner2.processing.word_splitter import WhitespaceTokenSplitter

    expected = [word for word, _, _ in WhitespaceTokenSplitter()(text)]
    assert [word for run in text.split() for word in split_words(run)] == expected


def test_a_long_run_of_mailbox_characters_is_split_in_one_pass():
    assert len(split_words("a." * 200_000 + "@")) == 400_001  # hours, if each word rescanned it


@settings(max_examples=400)
@given(texts, texts)
def test_pairs_equal_the_tokenizers(query, document):
    expected = oracles.cross_encoder(TINYBERT).tokenizer([query], [document])
    [[row]], _ = pairs().encode(query, [document], "error", Limits())
    assert ids(row) == expected["input_ids"][0]
    assert [int(at >= row.second) for at in range(row.length)] == expected["token_type_ids"][0]


def test_every_ascii_character_in_a_word_equals_the_tokenizers():
    text = " ".join(f"Re{chr(code)}Fund{chr(code)}" for code in range(128)) + " " + "x" * 101
    expected = oracles.cross_encoder(TINYBERT).tokenizer(text, add_special_tokens=False)
    assert array("i", pairs().tokens(text)).tolist() == expected["input_ids"]


SIZES = st.sampled_from([1, 100, 253, 254, 255, 256, 400, 508, 509, 510, 511, 512, 513, 600, 700])


@settings(max_examples=225)
@given(SIZES, SIZES)
def test_truncation_equals_the_tokenizers(query_words, document_words):
    query, document = "river " * query_words, "stone " * document_words
    expected = oracles.cross_encoder(TINYBERT).tokenizer(query, document, truncation=True)
    [[row]], truncated = pairs().encode(query, [document], "truncate", Limits())
    assert ids(row) == expected["input_ids"]
    assert truncated == (query_words + document_words > 509)


@pytest.mark.parametrize(
    "typed", ["[L]", "[SEP_TEXT]", "[SEP_STRUCT]", "[P]", "[SEP]", "[PAD]", "[OUTPUT]"]
)
def test_control_tokens_typed_into_a_schema_stay_text(typed):
    added = json.loads((TOY_CLASSIFIER / "tokenizer.json").read_bytes())["added_tokens"]
    control = {token["id"] for token in added}

    def controls(word):
        head = {
            "labels": {word: word, f"a{word}": f"b {word}"},
            "prompt": word,
            "examples": [[word, word]],
        }
        [row], _ = classify_rows(f"{word} x{word}", {word: head})
        return [token for token in ids(row) if token in control]

    assert controls(typed) == controls("plain")


def test_control_tokens_typed_into_a_pair_stay_text():
    [[row]], _ = pairs().encode("a [SEP] b [CLS]", ["[SEP][PAD] [MASK]"], "error", Limits())
    assert [token for token in ids(row) if token <= 103] == [101, 102, 102]


@given(st.integers(0, 3000), st.integers(1, 500), st.floats(0, 0.5))
def test_windows_cover_the_text_and_overlap(length, size, share):
    overlap = int(size * share)
    cut = [array("i", each) for each in windows(array("i", range(length)).tobytes(), size, overlap)]
    assert len(cut) == window_count(length, size, overlap)
    assert {token for window in cut for token in window} == set(range(length))
    assert {len(window) for window in cut} == {min(size, length)}
    assert all(left[-1] + 1 - right[0] >= overlap for left, right in pairwise(cut))


def test_every_chunk_has_the_whole_schema():
    tasks = {"topic": ["billing", "login"]}
    [short], _ = classify_rows("", tasks)
    rows, truncated = classify_rows(filler(900), tasks)
    assert len(rows) > 2
    assert not truncated
    assert all(
        ids(row)[: short.markers[-1] + 3] == ids(short)[: short.markers[-1] + 3] for row in rows
    )
    assert {row.markers for row in rows} == {short.markers}


def test_a_long_query_keeps_at_most_half_of_each_window():
    [rows], truncated = pairs().encode("river " * 700, ["stone " * 700], "chunk", Limits())
    assert truncated
    assert {(row.second, row.length) for row in rows} == {(256, 512)}


def test_windows_grow_before_a_job_is_refused_for_its_rows():
    def encode(most):
        return pairs().encode("q", ["stone " * 2000], "chunk", Limits(max_rows=most))[0][0]

    assert len(encode(1000)) > 10 >= len(encode(10))
    with pytest.raises(JobTooLarge, match="BUCKETLINE_MAX_ROWS"):
        encode(4)
