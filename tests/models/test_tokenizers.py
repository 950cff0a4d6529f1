"""Token ids against transformers, for every kind of tokenizer and what it may have saved."""

import random
import shutil
from array import array
from itertools import product

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from bucketline.errors import JobTooLarge
from bucketline.jobs import Classify, Limits
from models.checkpoint import Checkpoint
from models.encoding.pairs import PairEncoder
from models.encoding.schemas import SchemaEncoder
from models.encoding.texts import TextEncoder
from models.encoding.vocabulary import Vocabulary
from models.encoding.windows import first, read
from models.sources import TOY_CLASSIFIER, open_files
from tests.support import checkpoints
from tests.support.jobs import MMARCO, MXBAI, SST2, TINYBERT, TOPICS, filler
from tests.support.texts import PIECES, texts

pytestmark = pytest.mark.xdist_group("tokenizers")
ROBERTA, MODERNBERT = (checkpoints.TOKENIZERS[name] for name in ("roberta", "modernbert"))
ADDED = ["refund policy", "Log-In", "返金", "é"]
# A Hub id, changes to its tokenizer_config.json, and words to add.
KINDS = {
    "bert": (TINYBERT, {}, []),
    "bert, cased": (TINYBERT, {"do_lower_case": False, "tokenize_chinese_chars": False}, []),
    "bert, accents kept": (TINYBERT, {"strip_accents": False}, []),
    "bert, generic class": (TINYBERT, {"tokenizer_class": "PreTrainedTokenizerFast"}, []),
    "bert, added words": (TINYBERT, {}, ADDED),
    "vocab.txt": (SST2, {}, []),
    "roberta": (ROBERTA, {}, []),
    "roberta, prefixed": (ROBERTA, {"add_prefix_space": True}, ADDED),
    "xlm-roberta": (MMARCO, {}, []),
    "deberta": (MXBAI, {}, []),
    "deberta, changed": (MXBAI, {"do_lower_case": True, "split_by_punct": True}, ADDED),
    "modernbert": (MODERNBERT, {}, []),
}


@pytest.fixture(scope="module", params=KINDS)
def both(request, tmp_path_factory, cache_dir):
    """Our encoders for one text and for two, and transformers' tokenizer."""
    from transformers import AutoTokenizer

    source, changes, added = KINDS[request.param]
    files, folder = open_files(source, cache_dir), tmp_path_factory.mktemp("tokenizer")
    words = "tokenizer.json" if files.has("tokenizer.json") else "vocab.txt"
    files.fetch(names := ["config.json", "tokenizer_config.json", words])
    for name in names:
        shutil.copyfile(files.folder / name, folder / name)
    if added:
        grown = AutoTokenizer.from_pretrained(folder)
        grown.add_tokens(added)
        grown.save_pretrained(folder)
    checkpoints.edit(folder / "tokenizer_config.json", **changes)
    return TextEncoder(folder, 512), PairEncoder(folder, 512), AutoTokenizer.from_pretrained(folder)


def ids(tokens):
    return array("i", tokens).tolist()


@settings(max_examples=150)
@given(texts | st.text(), texts.map(" refund policy".__add__) | texts)
def test_ids_and_type_ids_equal_the_tokenizers(both, query, document):
    single, pairs, reference = both
    assume(not any(token in query + document for token in reference.all_special_tokens))
    expected = reference([query], [document])
    [[row]], _ = pairs.encode(query, [document], "error", Limits())
    assert ids(row.tokens) == expected["input_ids"][0]
    types = expected.get("token_type_ids", [[0] * row.length])[0]
    assert [int(at >= row.second) for at in range(row.length)] == types
    assert (
        ids(single.encode(query, "error", Limits())[0][0].tokens) == reference(query)["input_ids"]
    )


@settings(max_examples=40)
@given(st.lists(texts, max_size=5))
def test_documents_read_together_have_the_tokens_that_each_has_alone(both, documents):
    def rows(documents):
        return both[1].encode("a query", documents, "error", Limits())[0]

    assert rows(documents) == [rows([each])[0] for each in documents]


def test_jobs_read_ahead_have_the_tokenizers_ids_whatever_was_read_before(both):
    _, pairs, reference = both
    chance = random.Random(0)
    pieces = [each for each in PIECES if not any(map(each.count, reference.all_special_tokens))]
    pieces += [" " + "telecommunications"[:size] for size in range(12, 19)]
    for _ in range(3):
        texts = ["".join(chance.choices([*pieces, " a "], k=20)) for _ in range(300)]
        jobs = [(texts[at], texts[at + 1 : at + 10]) for at in range(0, len(texts), 10)]
        pairs.read_ahead(jobs)
        for query, documents in jobs:
            rows, _ = pairs.encode(query, documents, "truncate", Limits())
            expected = reference([query] * 9, documents, truncation=True, max_length=512)
            assert [ids(row.tokens) for [row] in rows] == expected["input_ids"]


def test_control_tokens_stay_text(both):
    _, pairs, reference = both
    control = set(reference.all_special_ids) - {reference.unk_token_id}

    def controls(text):
        [[row]], _ = pairs.encode(text, [text], "error", Limits())
        return [token for token in ids(row.tokens) if token in control]

    typed = reference.all_special_tokens
    assert controls(" ".join(typed) + "".join(typed) + "a " + "  ".join(typed)) == controls("plain")


def test_truncation_equals_the_tokenizers(both):
    _, pairs, reference = both
    sizes = [1, 254, 255, 509, 600, 601]
    for lengths in [*product(sizes, sizes), (2100, 2101), (2101, 2100), (3000, 600)]:
        query, document = ("cat " * length for length in lengths)
        [[row]], _ = pairs.encode(query, [document], "truncate", Limits())
        expected = reference(query, document, truncation=True, max_length=512)
        assert ids(row.tokens) == expected["input_ids"], lengths


@settings(max_examples=6)
@given(
    st.lists(st.sampled_from([*PIECES, "退款需要五天", "คืนเงิน", "x" * 150]), min_size=5),
    st.randoms(use_true_random=True),
)
def test_reading_stops_early_with_the_same_tokens(both, pieces, chance):
    text, tokens = "".join(chance.choices([*pieces, " a "], k=4000)), both[1].tokens
    assert read(tokens, text, 99) == first(tokens(text), 100)


def test_long_text_has_the_same_tokens_in_sections(both):
    text = "".join(random.Random(0).choices([*PIECES, " a b ", "Cat "], k=12_000))
    assert len(text) > 3 * 8192
    assert ids(both[1].tokens(text)) == both[2](text, add_special_tokens=False)["input_ids"]


def test_what_is_not_read_is_not_tokenized(monkeypatch):
    seen, encode = [], Vocabulary.encode
    monkeypatch.setattr(Vocabulary, "encode", lambda *both: seen.append(both[1]) or encode(*both))
    folder, heads = Checkpoint.open(MXBAI).folder, Classify.parse(("", TOPICS), {}).tasks
    pairs, single = PairEncoder(folder, 512), TextEncoder(folder, 512)
    texts = "退款需要五天。" * 140_000, filler(150_000)
    for text, overflow in product(texts, ["truncate", "error"]):
        for encoder, arguments in (
            (pairs, ("a query", [text] * 4)),
            (single, (text,)),
            (SchemaEncoder(TOY_CLASSIFIER, 512), (text, heads)),
        ):
            seen.clear()
            if overflow == "error":
                with pytest.raises(JobTooLarge, match="needs more than 2048 subwords, and 512 fit"):
                    encoder.encode(*arguments, overflow, Limits())
            else:
                assert encoder.encode(*arguments, overflow, Limits())[1]
            assert 0 < sum(map(len, seen)) < 25_000
