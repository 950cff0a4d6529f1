import random
from itertools import islice
from operator import mul
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from bucketline.layout import Layout
from models.batcher import Batcher, batches
from models.rows import TOKEN_BYTES, Batch, Bucket, Row
from models.runtimes.openvino.buckets import buckets_for
from tests.support.oracles import usual_cost
from worker.node.stations.pace import Pace
from worker.queue.keys import Keys


def cpu_buckets(width, precision, most_scores, score_terms=3):
    shape = SimpleNamespace(length=512, backbone_config={"hidden_size": width})
    shape.architecture = SimpleNamespace(most_scores=most_scores, score_terms=score_terms)
    return buckets_for(shape, is_fp32=precision == "fp32")


def batcher_for(buckets):
    return Batcher({bucket: usual_cost(bucket) for bucket in buckets})


lines = Keys(Layout()).lines
LINE, _, _, BULK = lines("jobs")
OTHER_QUEUE = lines("other")[0]
BUCKETS = cpu_buckets(128, "fp32", 4 * 512**2)
FEW_MARKERS = [Bucket(64, 1, 4), Bucket(128, 8, 8), Bucket(512, 2, 32)]
ONE_ROW_A_LANE = [
    Bucket(n, 4, markers, fixed=False) for n, markers in ((128, 4), (128, 32), (512, 32))
]


def row(length, markers=1):
    return Row(bytes(length * TOKEN_BYTES), tuple(range(min(markers, length))), length)


def drain(batcher):
    while batcher.tokens:
        yield batcher.take()


any_row = st.builds(row, st.integers(1, 512), st.integers(1, 12))


@given(
    st.lists(st.builds(mul, st.lists(any_row, max_size=30), st.sampled_from([1, 1, 2, 25]))),
    st.sampled_from(
        [BUCKETS, cpu_buckets(128, "fp32", 8 * 512**2, score_terms=1), FEW_MARKERS, ONE_ROW_A_LANE]
    ),
)
def test_every_row_runs_once_in_a_lane_that_holds_it(jobs, buckets):
    batcher, seen = batcher_for(buckets), []
    for number, rows in enumerate(jobs):
        batcher.add(number, rows)
    for batch, entries in drain(batcher):
        assert [entry.row for entry in entries] == [each for lane in batch.lanes for each in lane]
        assert 1 <= len(batch.lanes) <= batch.bucket.lanes
        for lane in batch.lanes:
            assert sum(each.length for each in lane) <= batch.bucket.length
            assert sum(len(each.markers) for each in lane) <= batch.bucket.markers
            assert batch.bucket.fixed or len(lane) == 1
        seen += [(entry.owner, entry.index) for entry in entries]
    assert sorted(seen) == [(n, i) for n, rows in enumerate(jobs) for i in range(len(rows))]


def test_a_lone_row_gets_one_lane_of_the_smallest_length_that_fits():
    for length in range(1, 513):
        [(batch, _)] = batches([row(length)], BUCKETS)
        assert batch.slots == min(each.slots for each in BUCKETS if each.length >= length)


def test_the_oldest_row_is_always_in_the_next_batch():
    chance, batcher = random.Random(0), batcher_for(BUCKETS)
    waiting = set(range(400))
    for number in waiting:
        batcher.add(number, [row(chance.randint(5, 400))])
    for _, entries in drain(batcher):
        owners = {entry.owner for entry in entries}
        assert min(waiting) in owners
        waiting -= owners


def test_a_small_job_goes_before_any_more_of_a_huge_one():
    chance, batcher = random.Random(0), batcher_for(BUCKETS)
    batcher.add("huge", [row(chance.randint(20, 200)) for _ in range(1000)])
    for _ in range(5):
        batcher.take()
    batcher.add("small", [row(length) for length in range(20, 70, 5)])
    owners = [entry.owner for _ in range(3) for entry in batcher.take()[1]]
    assert owners[:10] == ["small"] * 10


@given(st.lists(st.tuples(st.sampled_from([1, 30, 100, 600, 5000]), st.integers(0, 40))))
def test_a_small_job_runs_within_three_batches_whatever_ran_before(history):
    batcher = batcher_for(BUCKETS)
    for rows, turns in history:
        batcher.add("earlier", [row(64)] * rows)
        list(islice(drain(batcher), turns))
    batcher.add("huge", [row(64)] * 5000)
    batcher.drop(lambda owner: owner == "earlier")
    batcher.add("small", [row(64)])
    assert "small" in [entries[0].owner for _, entries in islice(drain(batcher), 3)]


def test_a_huge_job_that_arrives_under_load_only_takes_turns():
    batcher = batcher_for(BUCKETS)
    for _ in range(1000):
        batcher.add("small", [row(64)] * 32)
    list(islice(drain(batcher), 900))
    batcher.add("huge", [row(64)] * 5000)
    owners = [entries[0].owner for _, entries in islice(drain(batcher), 20)]
    assert 9 <= owners.count("small") <= 11


def test_a_stream_of_small_jobs_leaves_a_huge_one_about_half_of_the_model():
    batcher, served = batcher_for(BUCKETS), {"huge": 0, "small": 0}
    batcher.add("huge", [row(64)] * 5000)
    for _ in range(100):
        batcher.add("small", [row(64)] * 32)
        for entry in batcher.take()[1]:
            served[entry.owner] += 1
    assert 0.8 < served["huge"] / served["small"] < 1.25


def test_nine_slots_in_ten_hold_tokens_under_load():
    chance = random.Random(0)
    for typical in (12, 25, 43, 70, 150, 280):
        rows = [
            row(min(max(4, round(chance.lognormvariate(0, 0.35) * typical)), 512))
            for _ in range(1500)
        ]
        slots = sum(batch.slots for batch, _ in batches(rows, BUCKETS))
        assert sum(each.length for each in rows) / slots > 0.9, typical


def test_idle_streams_share_a_job_that_one_batch_could_hold():
    batcher, pace = batcher_for(cpu_buckets(1024, "bf16", 512**2)), Pace(streams=2)
    batcher.add("job", [row(96)] * 7)
    rows = []
    for _ in range(2):
        batch, entries = batcher.take(pace.share(LINE, batcher.tokens, now=0))
        pace.start(batch, 96 * len(entries), now=0)
        rows.append(len(entries))
    assert sorted(rows) == [3, 4]


def test_a_stream_takes_more_while_the_other_has_more_left():
    pace, batch = Pace(streams=2), Batch(Bucket(100, 6, 1), [])
    pace.start(batch, 600, now=0)
    pace.record(batch, seconds=1)
    pace.start(batch, 600, now=10)
    assert [pace.share(LINE, 800, now) for now in (10, 10.5, 12)] == [700, 550, 400]
    pace.abandon()
    assert pace.share(LINE, 800, now=10) == 400


def test_a_very_slow_model_has_full_batches_waiting_while_its_streams_run():
    pace, batch = Pace(streams=2), Batch(Bucket(128, 5, 1), [])
    pace.start(batch, batch.slots, now=0)
    pace.record(batch, seconds=60)
    assert pace.most_held == 4 * batch.slots


def test_urgent_rows_go_first_and_queues_take_turns():
    batcher = batcher_for(BUCKETS)
    for line in (BULK, LINE, OTHER_QUEUE):
        for _ in range(20):
            batcher.add(line, [row(64)] * 24, line)
    turns = [entries[0].owner for _, entries in drain(batcher)]
    assert turns[40:] == [BULK] * 20
    assert 9 <= turns[:20].count(LINE) <= 11


def test_one_stream_keeps_to_short_batches_while_a_more_urgent_line_is_live():
    pace, short, full = Pace(streams=2), *(Batch(Bucket(100, n, 1), []) for n in (2, 10))
    pace.arrive(LINE, 400, was_idle=True, now=0)
    pace.start(full, 1000, now=0)
    assert (pace.share(BULK, 9000, now=0), pace.share(LINE, 9000, now=0)) == (200, 5000)
    assert pace.share(BULK, 9000, now=60) == 5000
    pace.abandon()
    pace.start(short, 200, now=0)
    assert pace.share(BULK, 9000, now=0) == 4600


def test_dropped_jobs_do_not_run():
    batcher = batcher_for(BUCKETS)
    batcher.add("kept", [row(30)] * 3)
    batcher.add("revoked", [row(30)] * 3)
    batcher.drop("revoked".__eq__)
    assert [entry.owner for _, entries in drain(batcher) for entry in entries] == ["kept"] * 3


def test_measured_costs_decide_between_buckets_and_may_change():
    short, long, wide = Bucket(64, 1, 64), Bucket(128, 1, 128), Bucket(128, 8, 128)
    batcher = Batcher({short: 1, long: 2, wide: 20})
    batcher.add("job", [row(60)] * 40)
    assert batcher.take()[0].bucket in (short, long)
    batcher.use({short: 1, long: 1.1, wide: 1.5})  # a GPU, where the call is most of the cost
    assert batcher.take()[0].bucket == wide
    batcher.use({long: 1})
    assert {batch.bucket for batch, _ in drain(batcher)} == {long}


def test_one_row_a_lane_goes_to_a_longer_bucket_that_was_timed_faster():
    short, long = (Bucket(length, 4, 8, fixed=False) for length in (128, 256))
    batcher = Batcher({short: 9, long: 1})
    batcher.add("job", [row(20)] * 4)
    assert [(batch.bucket, len(batch.lanes)) for batch, _ in drain(batcher)] == [(long, 4)]
