import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bucketline.errors import InvalidJob, ModelUnavailable
from bucketline.jobs import parse_line
from models.sampler import Bank
from models.sources import TOY_BANK
from tests.support.jobs import draw, expected_draw

BANK = Bank.load("toy")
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
    assert BANK.draw(parse_line(job), 0) == expected_draw(job["kwargs"])


def test_the_draws_that_training_runs_rely_on_do_not_move():
    variants = [BANK.draw(parse_line(draw(frame)), 0)["prompt_variant"] for frame in range(6)]
    assert variants == ["train:17", "train:6", "train:3", "train:31", "train:29", "train:1"]


def test_the_nodes_seed_applies_unless_the_job_has_one():
    assert BANK.draw(parse_line(draw()), 5) == expected_draw(draw(seed=5)["kwargs"])
    assert BANK.draw(parse_line(draw(seed=0)), 5) == expected_draw(draw()["kwargs"])


def test_another_banks_digest_is_refused():
    assert BANK.draw(parse_line(draw(bank_digest=BANK.digest[:8].upper())), 0)
    with pytest.raises(InvalidJob, match=f"bank_digest: this node's bank is {BANK.digest}"):
        BANK.draw(parse_line(draw(bank_digest=BANK.digest[1:9])), 0)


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
        Bank.load(changed(tmp_path, change))


def test_the_rules_hold_without_assertions(tmp_path):
    code = "import sys; from models.sampler import Bank; Bank.load(sys.argv[1])"
    path = changed(tmp_path, lambda bank, row: row["train"].pop())
    ended = subprocess.run([sys.executable, "-O", "-c", code, path], capture_output=True, text=True)
    assert "train must be 32 distinct" in ended.stderr


def test_a_bank_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "bank.json").write_bytes(
        b"\xef\xbb\xbf" + TOY_BANK.read_bytes().replace(b"\n", b"\r\n")
    )
    assert Bank.load(str(tmp_path / "bank.json")).rows == BANK.rows


def test_a_bank_cut_short_is_said_not_to_be_json(tmp_path):
    (tmp_path / "bank.json").write_text('{"prompts":\n')
    with pytest.raises(ModelUnavailable, match=r"^it is not JSON: .* line 2 column 1"):
        Bank.load(str(tmp_path / "bank.json"))


def test_a_repeated_row_id_is_refused(tmp_path):
    (tmp_path / "bank.json").write_text(
        TOY_BANK.read_text().replace("water_plant/0", "fold_towel/0")
    )
    with pytest.raises(ModelUnavailable, match="'fold_towel/0' stands twice"):
        Bank.load(str(tmp_path / "bank.json"))
