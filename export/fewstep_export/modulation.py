"""Adaptive layer norm (Peebles and Xie 2023), computed once a request and applied at each step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fewstep_export.graph import Value, concat
from fewstep_export.layers import Module, plain_layer_norm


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


def modulate(x: Value, width: int, parts: Mapping[str, Value], prefix: str = "") -> Value:
    return plain_layer_norm(x, width) * parts[f"{prefix}scale"] + parts[f"{prefix}shift"]
