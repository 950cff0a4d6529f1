"""Prompt banks, and the draw: a pure function of its arguments and the bank.

Training runs depend on these exact draws. Nothing about the key or the arithmetic may change.
"""

import hashlib
import json
import re
from dataclasses import dataclass
from json.encoder import encode_basestring_ascii
from pathlib import Path
from typing import Any, Self

from bucketline.errors import InvalidJob, ModelUnavailable, quoted
from bucketline.jobs import SamplePrompt
from config.names import TOY
from models.sources import TOY_BANK

CANONICAL_PROBABILITY = 0.2
SPLIT_SIZES = {"train": 32, "unseen": 8}
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Bank:
    digest: str
    rows: dict[tuple[str, str], tuple[str, dict[str, Any]]]  # (task, canonical) -> id, row

    @classmethod
    def load(cls, source: str) -> Self:
        """Read a bank file, or raise `ModelUnavailable` naming the row and the rule it breaks."""
        try:
            content = (TOY_BANK if source == TOY else Path(source).expanduser()).read_bytes()
            rows = _checked_rows(json.loads(content, object_pairs_hook=_without_repeats))
        except json.JSONDecodeError as error:
            raise ModelUnavailable(f"it is not JSON: {error}") from None
        except (OSError, ValueError, RecursionError) as error:
            raise ModelUnavailable(str(error)) from None
        return cls(hashlib.sha256(content).hexdigest(), rows)

    def draw(self, job: SamplePrompt, default_seed: int) -> dict[str, Any]:
        if job.bank_digest and not self.digest.startswith(job.bank_digest.lower()):
            raise InvalidJob(
                f"bank_digest: this node's bank is {self.digest}, not {job.bank_digest}"
            )
        found = self.rows.get((job.task, job.canonical))
        if found is None:
            raise InvalidJob(
                f"the bank has no prompt with task {quoted(job.task)} "
                f"and canonical {quoted(job.canonical)}"
            )
        prompt_id, row = found
        seed = default_seed if job.seed is None else job.seed
        key = (
            f'["v16-language-v1",{seed},{job.epoch},{encode_basestring_ascii(job.episode_uid)},'
            f'{job.frame_index},{job.draw_index},"{job.split}"]'
        )
        digest = hashlib.sha256(key.encode()).digest()
        if job.split == "canonical" or (
            job.split == "train" and int.from_bytes(digest[:8]) / 2**64 < CANONICAL_PROBABILITY
        ):
            text, variant = row["canonical"], "canonical"
        else:
            index = int.from_bytes(digest[8:16]) % len(row[job.split])
            text, variant = row[job.split][index], f"{job.split}:{index}"
        return {
            "prompt": text,
            "task": text,
            "prompt_id": prompt_id,
            "prompt_variant": variant,
            "language_seed": seed,
            "language_epoch": job.epoch,
        }


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` keeps the last of two equal keys, which would silently drop a row."""
    merged: dict[str, Any] = {}
    for key, value in pairs:
        if key in merged:
            raise ValueError(f"the key {quoted(key)} stands twice in one object")
        merged[key] = value
    return merged


def _checked_rows(bank: Any) -> dict[tuple[str, str], tuple[str, dict[str, Any]]]:
    sampling = bank.get("sampling") if isinstance(bank, dict) else None
    if not isinstance(sampling, dict) or (
        sampling.get("canonical_probability") != CANONICAL_PROBABILITY
    ):
        raise ValueError(f"sampling.canonical_probability must be {CANONICAL_PROBABILITY}")
    if not isinstance(bank.get("prompts"), dict):
        raise ValueError("prompts must be an object of id to row")
    rows: dict[tuple[str, str], tuple[str, dict[str, Any]]] = {}
    for prompt_id, row in bank["prompts"].items():
        if broken := _broken_rule(row):
            raise ValueError(f"row {quoted(prompt_id)}: {broken}")
        first, _ = rows.setdefault((row["task"], row["canonical"]), (prompt_id, row))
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
