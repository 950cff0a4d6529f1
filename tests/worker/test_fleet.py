from worker.queue.fleet import differences


def node(name, queue="celery", seed=0, **model):
    return {
        "name": name,
        "queues": [queue],
        "seed": seed,
        "models": [{"family": "bank", "name": "default", "source": "a.json"} | model],
    }


def test_nodes_that_would_answer_differently_are_flagged():
    assert differences([node("a"), node("b", seed=1)]) == ["seed differs: 0 on a; 1 on b"]
    assert differences([node("a", digest="x"), node("b", digest="y")]) == [
        "bank default differs: x on a; y on b"
    ]
    assert differences([node("a"), node("b", source="b.json")]) == [
        "bank default differs: a.json on a; b.json on b"
    ]


def test_nodes_that_would_answer_alike_are_not():
    assert (
        differences([node("a", digest="x"), node("b", digest="x", source="elsewhere.json")]) == []
    )
    assert differences([node("a", digest="x"), node("b")]) == []
    assert differences([node("a"), node("b", queue="other", seed=1)]) == []
    assert (
        differences(
            [node("a", digest="x", runtime="coreml"), node("b", digest="y", runtime="openvino")]
        )
        == []
    )
