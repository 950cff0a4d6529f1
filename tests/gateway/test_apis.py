"""The three APIs, through their own clients where they have one."""

import json

import cohere
import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.rig import until
from bucketline import Client
from bucketline.wire import RESULT_PREFIX
from tests.conftest import status
from tests.support.jobs import ANSWER, OTHERS, QUERY, classify, draw, expected_draw, filler

pytestmark = pytest.mark.xdist_group("gateway")
TEXTS = [OTHERS[0], ANSWER, OTHERS[1]]
ASK = {"query": QUERY, "documents": TEXTS}


@pytest.fixture(scope="module")
def ranking(served):
    """Each index with its score, straight from the queue."""
    with Client(served.redis.url) as client:
        results = client.rerank(QUERY, TEXTS).results
    assert results[0].index == 1
    return [(each.index, pytest.approx(each.relevance_score, rel=1e-3)) for each in results]


@pytest.fixture(scope="module")
def post(served):
    """Posts, and holds the response to the gateway's OpenAPI document."""
    document = served.http.get("/openapi.json").json()

    def post(path, body, model=None):
        sent_to = path.format(model=model)
        response = served.http.post(sent_to, content=json.dumps(body))
        responses = document["paths"][path]["post"]["responses"]
        described = responses.get(str(response.status_code), responses["default"])
        schema = described["content"]["application/json"]["schema"]
        validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
        validator.validate(response.json())
        return response.status_code, response.json()

    return post


def pairs(response):
    return [(each.index, each.relevance_score) for each in response.results]


def test_coheres_sdk_works_by_url_alone(served, ranking):
    first, second = (
        kind("first", base_url=served.url) for kind in (cohere.Client, cohere.ClientV2)
    )
    assert pairs(first.rerank(**ASK)) == ranking
    assert pairs(second.rerank(model="rerank-v3.5", **ASK)) == ranking
    best = second.rerank(model="default", top_n=1, max_tokens_per_doc=4096, priority=999, **ASK)
    assert pairs(best) == ranking[:1]
    assert best.id and best.meta.tokens.input_tokens > 30


def test_coheres_objects_come_back_whole(served):
    client = cohere.Client("first", base_url=served.url)
    documents = [{"text": OTHERS[0], "title": ANSWER}, {"text": ANSWER, "title": OTHERS[1]}]
    for fields, best in (({}, 1), ({"rank_fields": ["title", "absent"]}, 0)):
        found = client.rerank(query=QUERY, documents=documents, return_documents=True, **fields)
        assert found.results[0].document.dict() == documents[best]


def test_coheres_sdk_raises_its_own_errors(served):
    with pytest.raises(cohere.UnauthorizedError):
        cohere.ClientV2("third", base_url=served.url).rerank(model="default", **ASK)
    with pytest.raises(cohere.BadRequestError) as refusal:
        cohere.ClientV2("first", base_url=served.url).rerank(model="rerank-v9", **ASK)
    assert "no reranker named 'rerank-v9'" in refusal.value.body["message"]
    assert status(served.redis.url)["dead_letters"] == 0


def test_langchains_reranker_works_by_url_alone(served, ranking):
    from langchain_cohere import CohereRerank
    from langchain_core.documents import Document

    reranker = CohereRerank(model="default", cohere_api_key="first", base_url=served.url, top_n=2)
    kept = reranker.compress_documents([Document(text) for text in TEXTS], QUERY)
    found = [(TEXTS.index(each.page_content), each.metadata["relevance_score"]) for each in kept]
    assert found == ranking[:2]


def test_coheres_limits_on_a_document_leave_its_end_unread(post):
    def answer(text, **limit):
        _, found = post("/v1/rerank", {"query": QUERY, "documents": [text]} | limit)
        return found["results"][0]["relevance_score"], "warnings" in found["meta"]

    whole = f"{OTHERS[1]}\n{ANSWER}"
    assert answer(whole, max_tokens_per_doc=6) == answer(OTHERS[1]) != answer(whole)
    assert answer(whole, max_tokens_per_doc=16) == answer(whole)
    assert [answer(filler(600), max_chunks_per_doc=most)[1] for most in (1, 9)] == [True, False]


def test_teis_rerank(post, ranking):
    ask = {"query": QUERY, "texts": TEXTS}
    assert post("/rerank", ask) == (200, [{"index": n, "score": score} for n, score in ranking])
    more = {"return_text": True, "raw_scores": True, "truncate": True, "a_later_field": 1}
    _, [best, _, worst] = post("/models/{model}/rerank", ask | more, "rerank-v3.5")
    assert (best["text"], best["score"] > 1, worst["score"] < 0) == (ANSWER, True, True)


def test_teis_predict(post):
    path = "/models/{model}/predict"
    _, single = post(path, {"inputs": "I love it."}, "sentiment")
    assert [each["label"] for each in single] == ["POSITIVE", "NEGATIVE"]
    assert sum(each["score"] for each in single) == pytest.approx(1)
    _, batch = post("/predict", {"inputs": [["Awful."], ["Superb."]], "model": "sentiment"})
    assert [each[0]["label"] for each in batch] == ["NEGATIVE", "POSITIVE"]
    assert post(path, {"inputs": ["Superb."]}, "sentiment")[1][0]["label"] == "POSITIVE"


def test_our_own_jobs(post):
    _, classified = post("/classify", classify()["kwargs"])
    assert classified["results"]["topic"]["label"] == "login"
    draws = [draw(n, seed=2**62 + 1)["kwargs"] for n in range(3)]
    assert post("/sample_prompts", {"draws": draws}) == (200, list(map(expected_draw, draws)))


@pytest.mark.parametrize(
    ("path", "body", "code", "message"),
    [
        ("/v2/rerank", {"query": "a"}, 400, "documents: Field required"),
        ("/v2/rerank", ASK | {"top_n": 0}, 400, "top_n: "),
        ("/v1/rerank", ASK | {"documents": ["a", 7]}, 400, "documents[1]: must be a string"),
        ("/v1/rerank", ASK | {"documents": [{"a": "b"}]}, 400, "documents[0]: has no 'text'"),
        ("/v1/rerank", ASK | {"documents": ["a"] * 1001}, 413, "BUCKETLINE_MAX_DOCUMENTS"),
        ("/v1/rerank", ASK | {"top_n": float("nan")}, 400, "the body is not JSON"),
        ("/rerank", {"query": "a", "texts": [None]}, 422, "texts[0]: "),
        ("/rerank", {"query": "a", "texts": [filler(600)], "truncate": False}, 413, "documents[0]"),
        ("/predict", {"inputs": "a", "truncation_direction": "Left"}, 422, "only right"),
        ("/predict", {"inputs": ["a", "b"]}, 422, "two strings are a pair"),
        ("/predict", {"inputs": []}, 422, "inputs: must be"),
        ("/predict", {"inputs": "a", "raw_scores": True}, 422, "raw_scores: "),
        ("/predict", {"inputs": "a"}, 422, "no labels of its own"),
        ("/classify", {"txet": "a"}, 422, "did you mean text?"),
        ("/classify", [], 400, "must be a JSON object"),
        ("/sample_prompts", {"draws": [draw(task="fly")["kwargs"]]}, 422, "draws[0]: the bank has"),
    ],
)
def test_bad_input_gets_a_4xx_with_the_jobs_message(post, path, body, code, message):
    found, error = post(path, body)
    assert (found, message in error.get("message", error.get("error"))) == (code, True), error


VALID = {
    "/v1/rerank": ASK | {"return_documents": True},
    "/rerank": {"query": QUERY, "texts": TEXTS, "return_text": True},
    "/predict": {"inputs": "a"},
    "/classify": classify()["kwargs"],
    "/sample_prompts": {"draws": [draw()["kwargs"]]},
}
FIELDS = sorted({name for body in VALID.values() for name in body})
FIELDS += ["model", "top_n", "rank_fields", "max_tokens_per_doc", "priority", "truncate"]
texts = st.sampled_from(["", " ", "text", "a b", "\ud83d", "\x00"])
values = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2**70) | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=200)
@given(st.sampled_from(sorted(VALID)), st.sampled_from(FIELDS), values)
def test_no_body_is_the_servers_fault(post, path, field, value):
    assert post(path, VALID[path] | {field: value})[0] in (200, 400, 422)


def test_a_result_that_was_delivered_leaves_redis(served, post):
    _, found = post("/v2/rerank", ASK)
    assert until(lambda: not served.redis.client.exists(RESULT_PREFIX + found["id"]), 10)


def test_the_document_describes_what_is_taken(served):
    document = served.http.get("/openapi.json").json()
    assert document["security"] == [{"key": []}]
    for path, body in VALID.items():
        content = document["paths"][path]["post"]["requestBody"]["content"]
        schema = content["application/json"]["schema"] | {"components": document["components"]}
        validator = jsonschema.Draft202012Validator(schema)
        assert (validator.is_valid(body), validator.is_valid({})) == (True, False)
