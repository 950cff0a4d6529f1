import random

import prometheus_client
import pytest

from worker.node import tallies


def test_a_histogram_shows_what_prometheus_clients_own_would(monkeypatch):
    monkeypatch.setattr(tallies, "REGISTRY", prometheus_client.CollectorRegistry())
    chance, bounds = random.Random(0), (0.5, 1, 4)
    ours = tallies.Histogram("wait", "Seconds", ("queue",), bounds)
    theirs = prometheus_client.Histogram(
        "wait", "Seconds", ["queue"], buckets=bounds, registry=None
    )
    for _ in range(200):
        queue, value = chance.choice("ab"), chance.randrange(12) / 2
        ours.observe((queue,), value)
        theirs.labels(queue).observe(value)

    def shown(histogram):
        [family] = histogram.collect()
        samples = (each for each in family.samples if each.name != "wait_created")
        return {(each.name, *sorted(each.labels.items())): each.value for each in samples}

    assert shown(ours) == pytest.approx(shown(theirs))
