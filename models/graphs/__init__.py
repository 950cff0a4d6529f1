"""Each encoder's forward pass, written once over the operations in `ops`."""

from pathlib import Path

from models.cache import key
from models.checkpoint import Checkpoint
from models.graphs.bert import CrossEncoder
from models.graphs.deberta import Gliner2
from models.graphs.ops import Graph


def load_graph(checkpoint: Checkpoint) -> Graph:
    return Gliner2(checkpoint) if checkpoint.family == "classifier" else CrossEncoder(checkpoint)


def code_digest() -> str:
    """Part of every build's cache key, so that no release loads what another built differently."""
    root = Path(__file__).parent.parent
    files = [*root.glob("graphs/*.py"), *root.glob("runtimes/**/*.py"), root / "probes.py"]
    return key(*(file.read_bytes() for file in sorted(files)))
