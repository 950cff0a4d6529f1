"""On a node's PYTHONPATH, this makes its models lay out each batch and at once answer noise."""

import sys

if "models.host" in " ".join(sys.orig_argv):
    import numpy as np

    from config.names import MOST_TOKENS
    from models.graphs.inputs import Layout
    from models.rows import smallest_batch
    from models.runtimes.serving import Serving

    real, noise = Serving.run, np.random.default_rng(0).normal(size=2**20).astype(np.float32)
    outputs = []

    def run(serving, stream, batch):
        if not outputs:  # logits for each marker
            outputs.append(len(real(serving, stream, smallest_batch(batch.bucket))))
        layout = Layout(batch, MOST_TOKENS, all_markers=False)
        return layout.read(noise[: layout.inputs["markers"].size * outputs[0]])

    Serving.run = run
