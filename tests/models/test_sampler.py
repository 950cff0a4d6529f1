import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bucketline import InvalidJob, ModelUnavailable, PromptSampler
from bucketline.jobs import parse_line
from bucketline.sampler import LEAST_PARAPHRASED, SPLIT_SIZES
from models.sources import TOY_BANK
from tests.support.jobs import draw, expected_draw

SAMPLER = PromptSampler(TOY_BANK)
numbers = st.integers(-(2**70), 2**70) | st.integers(0, 99).map(float) | st.integers(0, 99).map(str)


@given(
    st.fixed_dictionaries(
        {"episode_uid": st.text() | st.integers(), "frame_index": numbers},
        optional={
            "epoch": numbers,
            "draw_index": numbers,
            "seed": numbers,
            "split": st.sampled_from(["train", "unseen", "canonical"]),
        },
    )
)
def test_a_draw_follows_the_rule(arguments):
    job = draw(**arguments)
    assert SAMPLER.answer(parse_line(job)) == expected_draw(job["kwargs"])
    in_process = dict(job["kwargs"])
    sampler = PromptSampler(TOY_BANK, in_process.pop("seed", 0))
    assert sampler.sample(**in_process) == expected_draw(job["kwargs"])


ODD = [7, True, 7.0, 7.5, "7", None, [7], b"7", "\ud800", "\n", "Train", 2**64, np.str_("train")]
ODD += [np.int64(2**62 + 1), np.uint8(7), np.float32(7), np.bool_(True), np.array(7)]


@pytest.mark.parametrize(
    "field", ["task", "canonical", "episode_uid", "frame_index", "epoch", "draw_index", "split"]
)
def test_a_value_means_in_process_what_it_means_in_a_job(field):
    def outcome(work):
        try:
            return json.dumps(work())
        except InvalidJob:
            return "refused"

    for value in ODD:
        job = draw(**{field: value})
        assert outcome(lambda job=job: SAMPLER.sample(**job["kwargs"])) == outcome(
            lambda job=job: SAMPLER.answer(parse_line(job))
        ), value


def test_a_seed_is_a_whole_number():
    assert PromptSampler(TOY_BANK, np.int64(2**62 + 1)).seed == 2**62 + 1
    with pytest.raises(InvalidJob, match=r"^seed: "):
        PromptSampler(TOY_BANK, 0.5)


def test_a_pickle_draws_from_the_bank_that_was_read(tmp_path):
    sampler = PromptSampler(path := shutil.copy(TOY_BANK, tmp_path), seed=5)
    pickled = pickle.dumps(sampler)
    Path(path).unlink()
    assert pickle.loads(pickled).sample(**draw()["kwargs"]) == expected_draw(draw(seed=5)["kwargs"])
    with pytest.raises(ModelUnavailable, match=r"No such file .*bank\.json"):
        PromptSampler(path)


def test_the_shortcuts_are_the_rules_arithmetic():
    least = int.from_bytes(LEAST_PARAPHRASED)
    assert (least - 1) / 2**64 < 0.2 <= least / 2**64
    assert [256 % size for size in SPLIT_SIZES.values()] == [0, 0]


def test_the_draws_that_training_runs_rely_on_do_not_move():
    variants = [SAMPLER.sample(**draw(frame)["kwargs"])["prompt_variant"] for frame in range(6)]
    assert variants == ["train:17", "train:6", "train:3", "train:31", "train:29", "train:1"]


def test_the_nodes_seed_applies_unless_the_job_has_one():
    sampler = PromptSampler(TOY_BANK, 5)
    assert sampler.answer(parse_line(draw())) == expected_draw(draw(seed=5)["kwargs"])
    assert sampler.answer(parse_line(draw(seed=0))) == expected_draw(draw()["kwargs"])


def test_another_banks_digest_is_refused():
    assert SAMPLER.answer(parse_line(draw(bank_digest=SAMPLER.digest[:8].upper())))
    with pytest.raises(InvalidJob, match=f"bank_digest: this node's bank is {SAMPLER.digest}"):
        SAMPLER.answer(parse_line(draw(bank_digest=SAMPLER.digest[1:9])))


def changed(tmp_path, change):
    bank = json.loads(TOY_BANK.read_bytes())
    change(bank, bank["prompts"]["water_plant/0"])
    (tmp_path / "bank.json").write_text(json.dumps(bank))
    return str(tmp_path / "bank.json")


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        (lambda bank, row: bank["sampling"].update(canonical_probability=0.3), "must be 0.2"),
        (lambda bank, row: bank.pop("prompts"), "prompts must be an object"),
        (lambda bank, row: row.update(status="draft"), "'water_plant/0': status"),
        (lambda bank, row: row.update(canonical=" "), "'water_plant/0': canonical"),
        (lambda bank, row: row["train"].pop(), "'water_plant/0': train must be 32 distinct"),
        (
            lambda bank, row: row.update(unseen=["a"] * 8),
            "'water_plant/0': unseen must be 8 distinct",
        ),
        (lambda bank, row: row["train"].__setitem__(3, "\n"), "'water_plant/0': train .* blank"),
        (lambda bank, row: row["train"].__setitem__(0, row["unseen"][0]), "both train and unseen"),
        (lambda bank, row: bank["prompts"].update(twin=row), "'twin': .* same .* 'water_plant/0'"),
    ],
)
def test_a_bank_that_breaks_a_rule_is_refused(change, rule, tmp_path):
    with pytest.raises(ModelUnavailable, match=rule):
        PromptSampler(changed(tmp_path, change))


def test_the_rules_hold_without_assertions(tmp_path):
    code = "import sys; from bucketline import PromptSampler; PromptSampler(sys.argv[1])"
    path = changed(tmp_path, lambda bank, row: row["train"].pop())
    ended = subprocess.run([sys.executable, "-O", "-c", code, path], capture_output=True, text=True)
    assert "train must be 32 distinct" in ended.stderr


def test_a_bank_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "bank.json").write_bytes(
        b"\xef\xbb\xbf" + TOY_BANK.read_bytes().replace(b"\n", b"\r\n")
    )
    assert PromptSampler(str(tmp_path / "bank.json")).rows == SAMPLER.rows


def test_a_bank_cut_short_is_said_not_to_be_json(tmp_path):
    (tmp_path / "bank.json").write_text('{"prompts":\n')
    with pytest.raises(ModelUnavailable, match=r"^bank\.json is not JSON: .* line 2 column 1"):
        PromptSampler(str(tmp_path / "bank.json"))


def test_a_repeated_row_id_is_refused(tmp_path):
    (tmp_path / "bank.json").write_text(
        TOY_BANK.read_text().replace("water_plant/0", "fold_towel/0")
    )
    with pytest.raises(ModelUnavailable, match="'fold_towel/0' stands twice"):
        PromptSampler(str(tmp_path / "bank.json"))
