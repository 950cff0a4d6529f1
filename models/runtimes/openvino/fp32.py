"""Forms of the operations that pay in fp32, where arithmetic costs more than copying."""

from typing import Any

from models.runtimes.openvino.lookups import LookupOps
from models.runtimes.openvino.ops import op

_WIDE = 1024  # a narrower GELU is faster inside the product before it


class Fp32Ops(LookupOps):
    def gelu(self, x: Any) -> Any:
        """`maximum` changes no value, and keeps OpenVINO from fusing a wide GELU into a product.

        The fused kernel is slower, and holds another copy of the weights for large batches.
        """
        is_wide = x.get_output_partial_shape(0)[2].get_length() >= _WIDE
        return super().gelu(op.maximum(x, x) if is_wide else x)
