"""The inputs and the output that the per-step graphs of all diffusion transformers have."""

from typing import Any

import numpy as np

from fewstep_export.graph import FLOAT32, GraphBuilder, Value
from fewstep_export.layers import Module
from fewstep_export.modulation import Modulations
from fewstep_export.networks import ROWS
from fewstep_export.weights import Weights


class TransformerGraph:
    """`sides` is the range of the latents' height and width, and `lengths` are those of the prompt's dimensions."""

    def __init__(
        self,
        name: str,
        modulations: Modulations,
        weights: Weights,
        dtype: np.dtype[Any],
        channels: int,
        sides: tuple[int, int],
        **lengths: tuple[int, int],
    ) -> None:
        self.graph = GraphBuilder(name, dtype, rows=ROWS, latent_height=sides, latent_width=sides, **lengths)
        self.root, self.channels, self.width = Module(self.graph, weights), channels, modulations.width
        self.shape: list[int | str] = ["rows", channels, "latent_height", "latent_width"]
        self.latents = self.graph.input("latents", self.shape, FLOAT32)
        self.parts = modulations.split(self.graph.take("conditioning", "modulation", ["rows", modulations.size]))

    def take_context(self, length: str = "context_tokens") -> Value:
        return self.graph.take("conditioning", "context", ["rows", length, self.width])

    def predict(self, cells: Value) -> GraphBuilder:
        """End the graph with `cells`, which are in the latents' order and may have any shape."""
        self.graph.output("prediction", cells.reshape(self.latents.dims(0, 4)).cast(FLOAT32), self.shape)
        return self.graph
