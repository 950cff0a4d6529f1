"""Names that settings and models agree on. A model process imports these without the settings."""

from typing import Literal

DEFAULT = "default"
TOY = "toy"
MULTILINGUAL = "multilingual"
DECIDE = "fastino/GLiNER2.5-Decide"
MMARCO = "cross-encoder/mmarco-mMiniLMv2-L12-H384-v1"

DEFAULT_TOKENS = 512  # in a row
MOST_TOKENS = 8192

WordSplitter = Literal["whitespace", "char"]
ModelFamily = Literal["classifier", "reranker"]
Family = Literal["classifier", "reranker", "bank"]
FAMILIES: tuple[Family, ...] = ("classifier", "reranker", "bank")


def or_default(name: str | None) -> str:
    return DEFAULT if name is None else name
