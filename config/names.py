"""Names that settings and models agree on. A model process imports these without the settings."""

from typing import Literal

DEFAULT = "default"
TOY = "toy"
DECIDE = "fastino/GLiNER2.5-Decide"

ModelFamily = Literal["classifier", "reranker"]
Family = Literal["classifier", "reranker", "bank"]
FAMILIES: tuple[Family, ...] = ("classifier", "reranker", "bank")
