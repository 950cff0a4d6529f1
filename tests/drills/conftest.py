from array import array
from types import SimpleNamespace

import pytest

from benchmarks.rig import until
from models.checkpoint import Checkpoint
from models.encoding.pairs import PairEncoder
from tests.conftest import hooked
from tests.support.jobs import TINYBERT

WORDS = {"crash": "volcano", "hang": "glacier", "nan": "phantom", "gate": "barrier"}


@pytest.fixture
def faults(tmp_path):
    """A rerank job whose query is one of `WORDS` does that to a node started with `env`.

    At the gate, a model call lasts until `open` is called.
    """
    encoder = PairEncoder(Checkpoint.open(TINYBERT).folder, 512)
    tokens = {fault: array("i", encoder.tokens(word))[0] for fault, word in WORDS.items()}
    entered = tmp_path / "entered"
    entered.touch()
    return SimpleNamespace(
        **WORDS,
        env=hooked(tokens=tokens | {"folder": str(tmp_path)}),
        entries=lambda: len(entered.read_text()),
        reached=lambda: until(entered.read_text),
        open=(tmp_path / "open").touch,
    )
