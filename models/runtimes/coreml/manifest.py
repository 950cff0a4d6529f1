"""What a build's folder says of itself."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from bucketline.errors import ModelUnavailable
from config.names import ModelFamily
from models.cache import content_digest, damaged
from models.checkpoint import Checkpoint
from models.rows import Bucket
from models.sources import read_json

FORMAT = 2  # 1 has no checksums, and of the checkpoint's small files only tokenizer.json
MANIFEST = "bucketline.json"
PACKAGE = "model.mlpackage"
PROBES = "probes.json"


@dataclass(frozen=True)
class Manifest:
    family: ModelFamily
    source: str
    digest: str  # of the checkpoint
    precision: str
    inputs: list[str]
    buckets: list[Bucket]
    outputs: int = 1  # logits for each marker
    format: int = FORMAT

    @classmethod
    def load(cls, folder: Path) -> Self:
        content = read_json(folder / MANIFEST)
        if (found := content.get("format")) not in (1, FORMAT):
            raise ModelUnavailable(f"{MANIFEST} has format {found}; this release reads 1 and 2")
        content["buckets"] = [Bucket(*shape) for shape in content["buckets"]]
        return cls(**content)

    def save(self, folder: Path) -> None:
        shapes = [(bucket.length, bucket.lanes, bucket.markers) for bucket in self.buckets]
        content = asdict(self) | {"buckets": shapes}
        (folder / MANIFEST).write_text(json.dumps(content))

    @property
    def length(self) -> int:
        return max(self.buckets).length

    def damaged(self, folder: Path) -> list[str]:
        return damaged(folder) if self.format > 1 else []

    def is_from(self, checkpoint: Checkpoint) -> bool:
        if self.format > 1:
            return checkpoint.digest == self.digest
        names = "config.json", "model.safetensors", "tokenizer.json", "encoder_config/config.json"
        files = (checkpoint.folder / name for name in names)
        return content_digest(filter(Path.exists, files)) == self.digest
