import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bucketline.errors import InvalidJob, JobTooLarge
from bucketline.jobs import JOBS, Limits, Rerank, parse_line
from tests.support.jobs import classify, draw, rerank

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["labels", "text", "a", "\ud800"]), inner, max_size=3)
    ),
    max_leaves=6,
)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (rerank(documents="one string"), "^documents: .*list"),
        (rerank(documents=["a", 3]), r"^documents\[1\]: must be a string, or an object"),
        (rerank(documents=[{"body": "a"}]), r"^documents\[0\]: .*'text'"),
        (rerank(documents=[{"text": "a", "note": "\ud83d"}]), r"^documents\[0\]: .*surrogate"),
        (rerank(top_k=3), "^top_k: unknown argument"),
        (rerank(retrun_documents=True), "did you mean return_documents"),
        (rerank(top_n=0), "^top_n: "),
        (rerank(top_n=True), "^top_n: "),
        (rerank(overflow="wrap"), "^overflow: .*'chunk', 'truncate' or 'error'"),
        (classify(tasks={"t": ["\udc00"]}), r"^tasks\.t\.labels\[0\]: .*surrogate"),
        (classify(7), "^text: .*string"),
        (classify(tasks={}), "^tasks: "),
        (classify(tasks={"t": []}), r"^tasks\.t\.labels: "),
        (classify(tasks={"t": "billing"}), r"^tasks\.t\.labels: must be a list"),
        (classify(tasks={"t": ["a", "b", "a"]}), "the label 'a' is repeated"),
        (classify(tasks={"t": ["a", " "]}), r"labels\[1\]: must not be blank"),
        (classify(tasks={"t": {"labels": ["a"], "multilabel": True}}), "did you mean multi_label"),
        (
            classify(tasks={"t": {"labels": ["a"], "cls_threshold": 2}}),
            r"^tasks\.t\.cls_threshold: ",
        ),
        (draw(7.5), "^frame_index: "),
        (draw(True), "^frame_index: "),
        (draw(episode_uid=None), "^episode_uid: "),
        (draw(split="test"), "^split: "),
        (draw(bank_digest=""), "^bank_digest: "),
        (
            {"task": "tasks.sample_prompts", "kwargs": {"draws": [draw()["kwargs"], {}]}},
            r"^draws\[1\]\.task: ",
        ),
        ({"task": "tasks.embed", "kwargs": {}}, "'tasks.embed' is not one of"),
    ],
)
def test_a_wrong_argument_is_named(job, message):
    with pytest.raises(InvalidJob, match=message):
        parse_line(job)


@pytest.mark.parametrize(
    ("sent", "read"),
    [("a\ud83d", "a\ufffd"), ("\ude42é\ud83db", "\ufffdé\ufffdb"), ("\ud83d\ude42", "🙂")],
)
def test_half_of_a_surrogate_pair_in_text_for_a_model_is_replaced(sent, read):
    def jobs(text):
        head = {"labels": {"a": text}, "prompt": text, "examples": [[text, "a"]]}
        return classify(text, {"t": head}), rerank(text, [text, {"text": text, "id": 1}])

    assert list(map(parse_line, jobs(sent))) == list(map(parse_line, jobs(read)))


def test_arguments_go_by_position_or_keyword_but_not_both():
    assert Rerank.parse(["q", ["d"], 1], {"raw_scores": True}) == Rerank(
        query="q", documents=["d"], top_n=1, raw_scores=True
    )
    with pytest.raises(InvalidJob, match="query: given both"):
        Rerank.parse(["q"], {"query": "q", "documents": []})
    with pytest.raises(InvalidJob, match="takes 7 arguments, not 8"):
        Rerank.parse([None] * 8, {})


@pytest.mark.parametrize(
    ("make", "setting"),
    [
        (lambda n: classify("a" * n), "max_text_chars"),
        (lambda n: rerank("a" * n), "max_text_chars"),
        (lambda n: rerank(documents=["a", {"text": "a" * n}]), "max_text_chars"),
        (lambda n: rerank(documents=["a"] * n), "max_documents"),
        (lambda n: classify(tasks={str(i): ["a"] for i in range(n)}), "max_heads"),
        (lambda n: classify(tasks={"a": ["a"], "b": list(map(str, range(n - 1)))}), "max_labels"),
        (
            lambda n: {"task": "tasks.sample_prompts", "kwargs": {"draws": [draw()["kwargs"]] * n}},
            "max_draws",
        ),
    ],
)
def test_each_limit_admits_its_value_and_no_more(make, setting):
    limit = getattr(Limits(), setting)
    parse_line(make(limit)).check(Limits())
    with pytest.raises(
        JobTooLarge, match=rf"{limit + 1}, but the limit is {limit} \(BUCKETLINE_{setting.upper()}"
    ):
        parse_line(make(limit + 1)).check(Limits())


@given(st.sampled_from([classify(), rerank(), draw()]), st.data())
def test_any_value_is_accepted_whole_or_refused_in_printable_words(job, data):
    field = data.draw(st.sampled_from([*JOBS[job["task"]].model_fields, "\x1b[2J", "\ud800"]))
    job = job | {"kwargs": job["kwargs"] | {field: data.draw(values)}}
    try:
        parsed = parse_line(job)
    except InvalidJob as error:
        assert str(error).isprintable()
    else:
        sent = parsed.model_dump_json(exclude_defaults=True)
        assert (
            parse_line(job | {"kwargs": json.loads(sent)}).model_dump_json(exclude_defaults=True)
            == sent
        )
