"""A ControlNet to export, from a diffusers folder, a Hub id or a single file."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from fewstep.errors import CheckpointError, invalid
from fewstep.io.repository import Repository
from fewstep.manifest.adapters import CONTROLNET_NAME, ControlNet
from fewstep_export.checkpoint import Folder, Location, weight_files, weight_variants
from fewstep_export.configs import Config, parse_config
from fewstep_export.graph import GraphBuilder
from fewstep_export.single_file import SingleFile
from fewstep_export.weights import Weights

Json = dict[str, Any]

_CONFIG = "config.json"
# All that diffusers' converter asks of a config. Every published model has this depth.
_ORIGINAL_LAYOUT = {"layers_per_block": 2}
# Kinds that are not implemented, each by a key that only it has.
_OTHER_KINDS = {
    "task_embedding": "a Union ControlNet",
    "controlnet_mode_embedder.weight": "a Union ControlNet",
    "lora_controlnet": "a Control-LoRA",
    "difference": "a ControlNet's difference from its base model",
    "body.0.block1.weight": "a T2I-Adapter",
    "adapter.conv_in.weight": "a T2I-Adapter",
    "double_blocks.0.img_attn.qkv.weight": "a FLUX ControlNet in XLabs' layout, not in diffusers'",
    "transformer_blocks.0.attn.qkv.weight": "an SD 3.5 ControlNet in Stability's layout, not in diffusers'",
}
# A weight that a ControlNet of each class has.
_MARKS = {
    "ControlNetModel": "controlnet_mid_block.weight",
    "SD3ControlNetModel": "pos_embed_input.proj.weight",
    "FluxControlNetModel": "controlnet_x_embedder.weight",
}


class ExportedControlNet(NamedTuple):
    graphs: list[GraphBuilder]  # named by their roles, so that their digests do not depend on the ControlNet's name
    record: ControlNet


class ControlNetSource:
    def __init__(self, name: str, location: Location, *, prefer_fp16: bool) -> None:
        if not (isinstance(name, str) and re.fullmatch(CONTROLNET_NAME, name)):
            rule = "a name has up to 32 small letters, digits, hyphens and underscores, as in depth"
            raise invalid("controlnets", name, rule)
        repository = Repository(location)
        self.name, self._config = f"ControlNet {name} ({repository.name})", None
        file, folder = repository.file, Folder(repository, "")
        # In a folder of many models, a config belongs only to weights of the usual name.
        if folder.has(_CONFIG) and (file is None or file.startswith("diffusion_pytorch_model.")):
            self._config = folder.json(_CONFIG)
        if file:
            self._refuse_other_kinds((single := SingleFile(folder.fetch(file))).__contains__)
            self.weights = single.weights("controlnet", _ORIGINAL_LAYOUT, alone=True)
        elif self._config is None:
            raise CheckpointError(f"{self.name} has no {_CONFIG}. Name a ControlNet's own folder, or its file.")
        else:
            files = weight_files(folder, "a ControlNet", weight_variants(prefer_fp16), "Name a .safetensors file.")
            self.weights = Weights("controlnet", files, source=self.name)
            self._refuse_other_kinds(self.weights.__contains__)
        self.weights.way_out = "Use a ControlNet that was made for this model, from its diffusers folder if it has one."

    def config[C: Config](self, class_name: str, kind: type[C], from_weights: Callable[[], Json]) -> C:
        """Return its config. `from_weights` works out that of a single file."""
        found = next((name for name, mark in _MARKS.items() if mark in self.weights), "no ControlNet of a known kind")
        if (found := (self._config or {}).get("_class_name", found)) != class_name:
            raise CheckpointError(f"{self.name} is {found}, and this model takes a {class_name}. Use one made for it.")
        return parse_config(self.name, from_weights() if self._config is None else self._config, kind)

    def count(self, pattern: str) -> int:
        """Return how many numbered modules it has, such as "transformer_blocks"."""
        return len({match[1] for name in self.weights.layers if (match := re.match(rf"{pattern}\.(\d+)\b", name))})

    def require_fit(self, config: Config, base: Config, *names: str) -> None:
        for name in names:
            self.require_equal(name, getattr(config, name), getattr(base, name))

    def require_equal(self, what: str, own: object, models: object) -> None:
        if own != models:
            raise CheckpointError(f"{self.name} has {own} as its {what}, and this model {models}. Use one made for it.")

    def refuse(self, what: str) -> CheckpointError:
        return CheckpointError(f"{self.name} is {what}, which is not implemented. Use another.")

    def _refuse_other_kinds(self, has: Callable[[str], bool]) -> None:
        for key in filter(has, _OTHER_KINDS):
            raise self.refuse(_OTHER_KINDS[key])
