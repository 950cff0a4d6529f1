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
from models.encoding.splitter import SPLITTERS
from models.encoding.windows import window_count, windows
from models.sources import TOY_CLASSIFIER
from tests.support import oracles
from tests.support.jobs import TINYBERT, filler
from tests.support.texts import PIECES, texts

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
    optional["label_descriptions"] = st.dictionaries(st.sampled_from([*labels, "absent"]), texts)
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
    [row], *_ = classify_rows(text, tasks, length=10_000)
    assert (ids(row), list(row.markers)) == oracles.collated(TOY_CLASSIFIER, text, tasks)


@pytest.mark.parametrize("name", SPLITTERS)
@settings(max_examples=1500)
@given(st.lists(st.sampled_from([*PIECES, "@", "a", ".", "co", "+"]), max_size=12).map("".join))
def test_words_equal_gliner2s(name, text):
    from gliner2.processing.word_splitter import WORD_SPLITTERS

    expected = [word for word, _, _ in WORD_SPLITTERS[name]()(text)]
    assert [word for run in text.split() for word in SPLITTERS[name](run)] == expected


def test_a_long_run_of_mailbox_characters_is_split_in_one_pass():
    assert (
        len(SPLITTERS["whitespace"]("a." * 200_000 + "@")) == 400_001
    )  # hours, if each word rescanned it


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
        [row], *_ = classify_rows(f"{word} x{word}", {word: head})
        return [token for token in ids(row) if token in control]

    assert controls(typed) == controls("plain")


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
    [short], *_ = classify_rows("", tasks)
    rows, truncated, _ = classify_rows(filler(900), tasks)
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


def test_one_long_document_puts_all_in_windows_of_one_size():
    def lengths(*documents):
        found, _ = pairs().encode("a query", list(documents), "chunk", Limits())
        return [{row.length for row in rows} for rows in found]

    assert lengths("stone", "stone " * 300) == [{6}, {305}]
    assert lengths("stone", "stone " * 300, "stone " * 600) == [{6}, {96}, {96}]


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(1, 200), st.integers(0, 40)), min_size=1, max_size=4),
    st.sampled_from([1, 200, 700]),
)
def test_a_large_schema_is_spread_over_rows_that_gliner2_could_have_made(sizes, words):
    tasks = {
        f"head {number}": {f"label {at}": "my " * described for at in range(labels)}
        for number, (labels, described) in enumerate(sizes)
    }
    text = "card " * words
    rows, truncated, order = classify_rows(text, tasks)
    wanted = [(name, label) for name, labels in order for label in labels]
    assert sorted(wanted) == sorted((name, each) for name in tasks for each in tasks[name])
    pieces, rest = divmod(sum(len(row.markers) for row in rows), len(wanted))
    assert (rest, truncated, pieces > 1) == (0, False, words == 700)
    assert max(row.length for row in rows) <= 512
    assert max(row.markers[-1] for row in rows) < 256 + 16 or len(rows) == 1
    for row in rows[:3] if pieces == 1 else ():
        own, wanted = wanted[: len(row.markers)], wanted[len(row.markers) :]
        part = {
            name: {each: tasks[name][each] for at, each in own if at == name} for name, _ in own
        }
        assert (ids(row), list(row.markers)) == oracles.collated(TOY_CLASSIFIER, text, part)
