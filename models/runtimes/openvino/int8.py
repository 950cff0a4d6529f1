"""int8 products, for CPUs that have VNNI and no 16-bit arithmetic.

Weights have a scale for each 32 inputs, and OpenVINO finds one for each 32 of a slot's values as it
runs. Fewer scales are faster, and move logits too far.
"""

from typing import Any

import numpy as np

from models.graphs.ops import Array
from models.runtimes.openvino.ops import OpenVinoOps, ints, op

GROUP = 32


class Int8Ops(OpenVinoOps):
    _only_markers = False  # then so little work is left that all of it is fp32

    def pick(self, x: Any, markers: Any, axis: int) -> Any:
        self._only_markers = True
        return super().pick(x, markers, axis)

    def linear(self, x: Any, weight: Array, bias: Array) -> Any:
        if self._only_markers or weight.shape[1] % GROUP:
            return super().linear(x, weight, bias)
        groups = weight.reshape(len(weight), -1, GROUP)
        scales = (np.abs(groups).max(-1, keepdims=True) / 127 + 1e-30).astype(np.float32)
        whole = op.constant(np.round(groups / scales).astype(np.int8))
        scaled = op.multiply(op.convert(whole, "f32"), self.weight(scales))
        matrix = op.reshape(scaled, ints(*weight.shape), False)
        return op.add(op.matmul(x, matrix, False, True), self.weight(bias))
