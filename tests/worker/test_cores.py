from dataclasses import dataclass

from worker.node.cores import Cores, streams_and_threads


@dataclass(eq=False)
class Model:
    batches: int
    quick: bool = False
    in_flight: int = 0

    def has_rows(self):
        return self.batches > 0

    def can_queue_ahead(self):
        return self.quick

    def send_batch(self):
        self.batches -= 1
        self.in_flight += 1


def in_flight(*models):
    cores = Cores("openvino", 4)
    cores.models = list(models)
    cores.dispatch()
    return [model.in_flight for model in models]


def test_busy_models_share_the_streams():
    assert in_flight(Model(9), Model(0)) == [4, 0]
    assert in_flight(Model(9), Model(9, quick=True)) == [2, 2]


def test_only_a_quick_model_with_the_node_to_itself_queues_ahead():
    assert in_flight(Model(20, quick=True), Model(0)) == [8, 0]


def test_an_idle_model_does_not_wait_for_a_slow_one():
    assert in_flight(Model(9, in_flight=4), Model(9)) == [4, 1]


def test_streams_follow_the_cores():
    assert [streams_and_threads("openvino", n)[0] for n in (1, 2, 8, 12, 64)] == [1, 2, 8, 6, 8]
    assert streams_and_threads("coreml", 10)[0] == 1
