"""Prompt banks, and the draw: a pure function of its arguments and the bank.

Training runs depend on these exact draws. Nothing about the key or the arithmetic may change.
"""

import json
import os
import re
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from json.encoder import encode_basestring_ascii
from numbers import Integral
from operator import index
from pathlib import Path
from typing import Any, get_args

from bucketline.errors import InvalidJob, ModelUnavailable, quoted
from bucketline.jobs import SamplePrompt, Split

CANONICAL_PROBABILITY = 0.2
SPLIT_SIZES = {"train": 32, "unseen": 8}
_SPLITS = get_args(Split)
_VARIANTS = [f"{split}:{n}" for split, size in SPLIT_SIZES.items() for n in range(size)]
_STARTS = {split: _VARIANTS.index(f"{split}:0") for split in SPLIT_SIZES}
_SURROGATE = re.compile("[\ud800-\udfff]")
# The least A for which A / 2**64, rounded to a float, is not below that probability.
LEAST_PARAPHRASED = (int(CANONICAL_PROBABILITY * 2**64) - 256).to_bytes(8, "big")
# By task and canonical, a text for each of `_VARIANTS` and then the id. In a large bank, each
# further object on the way to a text is a cache miss.
Rows = dict[tuple[str, str], tuple[str, ...]]


class PromptSampler:
    """Draws from a bank file in this process, exactly as a node with that bank and seed does.

    The file is read once, and `digest` is its SHA-256. A pickle holds the bank, so a data loader's
    processes draw from the same one. Raises `ModelUnavailable` for a bank that breaks a rule.
    """

    def __init__(self, bank_path: str | os.PathLike[str], seed: Any = 0) -> None:
        self.seed = SamplePrompt.parse(("", "", "", 0), {"seed": seed}).seed or 0
        self.digest, self.rows = _read_bank(Path(bank_path).expanduser())

    def sample(
        self,
        task: str,
        canonical: str,
        episode_uid: Any,
        frame_index: Any,
        *,
        epoch: Any = 0,
        draw_index: Any = 0,
        split: Split = "train",
    ) -> dict[str, Any]:
        """The result of `tasks.sample_prompt`, which takes and refuses the same values."""
        # Validation costs more than the draw, so what is plainly valid goes without it.
        if type(frame_index) is not int:
            frame_index = _plain(frame_index)
        if type(epoch) is not int or type(draw_index) is not int:
            epoch, draw_index = _plain(epoch), _plain(draw_index)
        if type(episode_uid) is not str and _is_integer(type(episode_uid)):
            episode_uid = str(index(episode_uid))
        if (
            type(frame_index) is type(epoch) is type(draw_index) is int
            and type(task) is type(canonical) is type(episode_uid) is type(split) is str
            and episode_uid.isprintable()
            and split in _SPLITS
        ):
            return self._draw(
                task, canonical, episode_uid, frame_index, epoch, draw_index, split, self.seed
            )
        arguments = task, canonical, episode_uid, frame_index, epoch, draw_index, split
        return self.answer(SamplePrompt.parse(arguments, {}))

    def answer(self, job: SamplePrompt) -> dict[str, Any]:
        """A job's result, whichever bank it names. Its own `seed` and `bank_digest` apply."""
        if job.bank_digest and not self.digest.startswith(job.bank_digest.lower()):
            raise InvalidJob(
                f"bank_digest: this node's bank is {self.digest}, not {job.bank_digest}"
            )
        return self._draw(
            job.task,
            job.canonical,
            job.episode_uid,
            job.frame_index,
            job.epoch,
            job.draw_index,
            job.split,
            self.seed if job.seed is None else job.seed,
        )

    def _draw(
        self,
        task: str,
        canonical: str,
        episode_uid: str,
        frame_index: int,
        epoch: int,
        draw_index: int,
        split: str,
        seed: int,
    ) -> dict[str, Any]:
        try:
            row = self.rows[task, canonical]
        except KeyError:
            raise InvalidJob(
                f"the bank has no prompt with task {quoted(task)} and canonical {quoted(canonical)}"
            ) from None
        key = (
            f'["v16-language-v1",{seed},{epoch},{encode_basestring_ascii(episode_uid)},'
            f'{frame_index},{draw_index},"{split}"]'
        )
        digest = sha256(key.encode()).digest()
        if split == "canonical" or (split == "train" and digest < LEAST_PARAPHRASED):
            text, variant = canonical, "canonical"
        else:
            # B's last byte decides, since each size divides 256.
            entry = _STARTS[split] + digest[15] % SPLIT_SIZES[split]
            text, variant = row[entry], _VARIANTS[entry]
        return {
            "prompt": text,
            "task": text,
            "prompt_id": row[-1],
            "prompt_variant": variant,
            "language_seed": seed,
            "language_epoch": epoch,
        }


# Cached, because asking an abstract class is slow.
_is_integer: Callable[[type], bool] = cache(
    lambda kind: kind is not bool and issubclass(kind, Integral)
)


def _plain(number: Any) -> Any:
    """A NumPy integer as Python's."""
    return index(number) if _is_integer(type(number)) else number


def _read_bank(path: Path) -> tuple[str, Rows]:
    try:
        content = path.read_bytes()
        rows = _checked_rows(json.loads(content, object_pairs_hook=_without_repeats))
    except OSError as error:
        raise ModelUnavailable(str(error)) from None
    except json.JSONDecodeError as error:
        raise ModelUnavailable(f"{path.name} is not JSON: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ModelUnavailable(f"{path.name}: {error}") from None
    return sha256(content).hexdigest(), rows


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` keeps the last of two equal keys, which would silently drop a row."""
    merged: dict[str, Any] = {}
    for key, value in pairs:
        if key in merged:
            raise ValueError(f"the key {quoted(key)} stands twice in one object")
        merged[key] = value
    return merged


def _checked_rows(bank: Any) -> Rows:
    sampling = bank.get("sampling") if isinstance(bank, dict) else None
    if not isinstance(sampling, dict) or (
        sampling.get("canonical_probability") != CANONICAL_PROBABILITY
    ):
        raise ValueError(f"sampling.canonical_probability must be {CANONICAL_PROBABILITY}")
    if not isinstance(bank.get("prompts"), dict):
        raise ValueError("prompts must be an object of id to row")
    rows: Rows = {}
    for prompt_id, row in bank["prompts"].items():
        if broken := _broken_rule(row):
            raise ValueError(f"row {quoted(prompt_id)}: {broken}")
        texts = (text for split in SPLIT_SIZES for text in row[split])
        first = rows.setdefault((row["task"], row["canonical"]), (*texts, prompt_id))[-1]
        if first != prompt_id:
            raise ValueError(
                f"row {quoted(prompt_id)}: has the same task and canonical as row {quoted(first)}"
            )
    return rows


def _broken_rule(row: Any) -> str | None:
    if not isinstance(row, dict) or row.get("status") != "generated":
        return 'status must be "generated"'
    for field in ("task", "canonical"):
        if not _is_text(row.get(field)):
            return f"{field} must be text that is not blank"
    for split, size in SPLIT_SIZES.items():
        texts = row.get(split)
        if not isinstance(texts, list) or not all(map(_is_text, texts)):
            return f"{split} must be a list of texts, none of them blank"
        if len(texts) != size or len(set(texts)) != size:
            return f"{split} must be {size} distinct texts, not {len(set(texts))} in {len(texts)}"
    if set(row["train"]) & set(row["unseen"]):
        return "no text may be in both train and unseen"
    return None


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip()) and not _SURROGATE.search(value)
