"""A checkpoint's weights by name."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors import SafetensorError, safe_open

from bucketline.errors import ModelUnavailable
from models.graphs.ops import Array, Ops
from models.rules import Config


@dataclass(frozen=True)
class Linear:
    weight: Array
    bias: Array

    def __call__[T](self, ops: Ops[T], x: T) -> T:
        return ops.linear(x, self.weight, self.bias)

    def scaled(self, factor: float) -> Linear:
        return Linear(self.weight * np.float32(factor), self.bias * np.float32(factor))

    def parts(self, count: int) -> list[Linear]:
        """Layers whose outputs, end to end, are this one's."""
        weights, biases = np.array_split(self.weight, count), np.array_split(self.bias, count)
        return list(map(Linear, weights, biases, strict=True))


@dataclass(frozen=True)
class Norm:
    scale: Array
    bias: Array
    epsilon: float

    def __call__[T](self, ops: Ops[T], x: T) -> T:
        return ops.layer_norm(x, self.scale, self.bias, self.epsilon)


@dataclass(frozen=True)
class Weights:
    files: dict[str, Any]  # the open file that holds each weight
    prefix: str = ""

    @classmethod
    def open(cls, paths: Iterable[Path]) -> Self:
        # It teaches NumPy bfloat16, in which some checkpoints are saved, and is slow to import.
        import ml_dtypes  # noqa: F401

        files: dict[str, Any] = {}
        for path in paths:
            try:
                file: Any = safe_open(path, "np")
            except SafetensorError as error:
                raise ModelUnavailable(
                    f"{path.name} is cut short, or is a Git LFS pointer; copy it again ({error})"
                ) from None
            files |= dict.fromkeys(file.keys(), file)
        return cls(files)

    def under(self, name: str) -> Weights:
        return Weights(self.files, f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.files

    def __getitem__(self, name: str) -> Array:
        whole = self.prefix + name
        if name not in self:
            raise ModelUnavailable(f"its weights have no {whole}")
        return np.asarray(self.files[whole].get_tensor(whole), np.float32)

    def linear(self, name: str, biased: bool = True) -> Linear:
        weight = self[f"{name}.weight"]
        return Linear(weight, self[f"{name}.bias"] if biased else np.zeros(len(weight), np.float32))

    def norm(self, name: str, config: Config) -> Norm:
        epsilon = config["layer_norm_eps"]
        if f"{name}.gamma" in self:  # as in the first BERT checkpoints
            return Norm(self[f"{name}.gamma"], self[f"{name}.beta"], epsilon)
        scale = self[f"{name}.weight"]
        biased = config.get("norm_bias", True)
        return Norm(scale, self[f"{name}.bias"] if biased else np.zeros_like(scale), epsilon)
