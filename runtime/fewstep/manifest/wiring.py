"""What each graph is for, and where its inputs come from."""

from typing import Literal

import msgspec

from fewstep.manifest.graphs import Record

# A graph has its role's name, except text encoders, of which there may be several, and a ControlNet's graphs.
Role = Literal[
    "text_encoder",
    "conditioning",
    "denoiser",
    "step",
    "clip",
    "rescale",
    "blend",
    "skip_layers",
    "decoder",
    "image_encoder",
    "controlnet",
    "control_embedder",
    "ip_encoder",
]
# What a graph may ask to know of a request. `stages/conditioning.py` and `stages/references.py` compute them.
RequestValue = Literal[
    "blank_tokens",
    "class_labels",
    "guidance",
    "ip_adapter_scale",
    "prompted",
    "reference_positions",
    "references",
    "size",
]


class FromGraph(Record, frozen=True, tag_field="from", tag="graph"):
    graph: str
    output: str


class FromRequest(Record, frozen=True, tag_field="from", tag="request"):
    value: RequestValue


class FromEdit(Record, frozen=True, tag_field="from", tag="edit"):
    """What an inpainting network is shown: the cells to repaint, or the latents of the image with those erased."""

    value: Literal["mask", "masked_latents"]


class FromLoras(Record, frozen=True, tag_field="from", tag="loras"):
    """Factors or scales of the run-time LoRAs."""


class FromControlNets(Record, frozen=True, tag_field="from", tag="controlnets"):
    """The residuals of the ControlNets that run at a step, which of them each site takes, or how much of each."""

    part: Literal["residuals", "picks", "scales"]


Origin = FromGraph | FromRequest | FromEdit | FromLoras | FromControlNets


class Wiring(Record, frozen=True):
    """Inputs that are not listed belong to the role, as a denoiser's latents do, and its stage supplies them."""

    role: Role
    inputs: dict[str, Origin] = msgspec.field(default_factory=dict)

    def inputs_from[T: Origin](self, kind: type[T]) -> dict[str, T]:
        return {name: origin for name, origin in self.inputs.items() if isinstance(origin, kind)}
