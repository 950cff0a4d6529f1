"""Each encoder's forward pass, written once over the operations in `ops`."""

from pathlib import Path

from models.cache import content_digest
from models.checkpoint import Checkpoint
from models.graphs.bert import CrossEncoder
from models.graphs.deberta import Gliner2
from models.graphs.ops import Graph


def load_graph(checkpoint: Checkpoint) -> Graph:
    return Gliner2(checkpoint) if checkpoint.family == "classifier" else CrossEncoder(checkpoint)


def code_digest(runtime: str) -> str:
    """Part of every build's cache key, so that no release loads what another built differently."""
    root = Path(__file__).parent.parent
    patterns = "graphs/*.py", "probes.py", f"runtimes/{runtime}/*.py"
    return content_digest(file for pattern in patterns for file in sorted(root.glob(pattern)))
