"""What a family is given, and what it makes of it."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from fewstep.manifest.model import Defaults, Latent
from fewstep.manifest.schedules import Schedule
from fewstep_export.checkpoint import Checkpoint
from fewstep_export.graph import GraphBuilder
from fewstep_export.tokenizer import Tokenizer
from fewstep_export.weights import Weights


@dataclass
class Source:
    checkpoint: Checkpoint
    dtype: np.dtype[Any]
    use_t5: bool
    opened: list[Weights] = field(default_factory=list)

    def weights(self, component: str) -> Weights:
        self.opened.append(self.checkpoint.weights(component))
        return self.opened[-1]


class Encoder(NamedTuple):
    graph: GraphBuilder
    prompt: Literal[0, 1, 2]
    tokenizer: Tokenizer
    length: int | None
    layers: int


class Model(NamedTuple):
    family: str
    encoders: list[Encoder]
    graphs: list[GraphBuilder]
    latent: Latent
    schedule: Schedule
    defaults: Defaults
