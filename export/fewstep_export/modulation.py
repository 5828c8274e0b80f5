"""Adaptive layer norm (Peebles and Xie 2023), computed once a request and applied at each step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fewstep_export.graph import Value, concat
from fewstep_export.layers import Module


@dataclass(frozen=True)
class Modulations:
    """Where each norm's shifts, scales and gates lie in the one vector that holds them all."""

    layout: Mapping[str, Sequence[str]]  # by module, the parts that its linear layer makes
    width: int

    @property
    def size(self) -> int:
        return self.width * sum(len(parts) for parts in self.layout.values())

    def compute(self, root: Module, embedding: Value) -> Value:
        """Run every modulation's linear layer. Scales come out with their 1 already added."""
        vectors = []
        for name, parts in self.layout.items():
            ones = np.repeat([part.endswith("scale") for part in parts], self.width).astype(np.float32)
            vectors.append(root[name]["linear"].dense(embedding, self.width, len(ones), on_bias=ones.__add__))
        return concat(vectors, 1)

    def split(self, vector: Value) -> dict[str, dict[str, Value]]:
        vector, starts = vector.unsqueeze(1), iter(range(0, self.size, self.width))
        return {
            name: {part: vector.slice(2, at, at + self.width) for part, at in zip(parts, starts, strict=False)}
            for name, parts in self.layout.items()
        }

    def without_gates(self, vector: Value, kept: Value, layers: Sequence[str]) -> Value:
        """Zero the gates of each layer whose column of `kept` is 0. Such a layer leaves the streams as they are."""
        # Not one table of indices, which would be a weight: low-memory mode unloads the denoiser for any weights.
        factors = []
        for name, parts in self.layout.items():
            at = next((at for at, layer in enumerate(layers) if name.startswith(f"{layer}.")), 0)
            is_gate = vector.graph.constant(["gate" in part for part in parts], kept.dtype)
            factors.append((kept.slice(1, at, at + 1) - 1.0) * is_gate + 1.0)
        gated = vector.reshape(0, -1, self.width) * concat(factors, 1).cast(vector.dtype).unsqueeze(2)
        return gated.reshape(0, self.size)
