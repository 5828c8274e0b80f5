"""The job that a family's function is given, and the parts of a bundle that it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from fewstep.errors import CheckpointError
from fewstep.manifest.model import Defaults, Editing, Guidance, Latent
from fewstep.manifest.schedules import Schedule
from fewstep_export.checkpoint import Checkpoint
from fewstep_export.configs import Config, parse_config
from fewstep_export.controlnets.source import ControlNetSource, ExportedControlNet
from fewstep_export.graph import FLOAT32, GraphBuilder
from fewstep_export.networks.autoencoder import AutoencoderConfig, NoAutoencoder, decoder, image_encoder
from fewstep_export.networks.clip import ClipConfig, Hidden, Pooled, clip
from fewstep_export.networks.ip_adapter import IpAdapterNetwork
from fewstep_export.networks.qwen3 import Qwen3Config, qwen3
from fewstep_export.networks.spatial_attention import rename_old_attention
from fewstep_export.networks.step import blend, step
from fewstep_export.networks.t5 import T5Config, t5
from fewstep_export.networks.taesd import TaesdConfig
from fewstep_export.networks.vae import VaeConfig
from fewstep_export.tokenizer import Tokenizer, read_tokenizer
from fewstep_export.weights import Weights

# Which of the prompts an encoder reads, which is also its place among the checkpoint's.
PromptIndex = Literal[0, 1, 2]
_SUFFIXES = ("", "_2", "_3")


class Encoder(NamedTuple):
    graph: GraphBuilder
    prompt: PromptIndex
    tokenizer: Tokenizer
    length: int | None
    layers: int
    component: str
    padded: bool = True


class Parts(NamedTuple):
    family: str
    encoders: list[Encoder]
    graphs: list[GraphBuilder]
    latent: Latent
    schedule: Schedule
    guidance: Guidance
    editing: Editing
    defaults: Defaults
    classes: int | None = None
    guidance_offset: int = 0
    emphasis: tuple[tuple[str, ...], ...] = ()
    # Where a family leaves these as they are, export refuses such adapters.
    controlnets: Mapping[str, ExportedControlNet] = {}
    takes_ip_adapter: bool = False


@dataclass
class ExportJob:
    """A checkpoint and the user's choices, with the parts that all families make in the same way."""

    checkpoint: Checkpoint
    dtype: np.dtype[Any]
    use_t5: bool
    sampler: str | None = None  # in place of the one that the checkpoint names
    controlnets: Mapping[str, ControlNetSource] = field(default_factory=dict)
    ip_adapter: IpAdapterNetwork | None = None
    opened: list[Weights] = field(default_factory=list)

    def weights(self, component: str) -> Weights:
        self.opened.append(self.checkpoint.weights(component))
        return self.opened[-1]

    def clip_config(self, prompt: PromptIndex) -> ClipConfig:
        source = f"text_encoder{_SUFFIXES[prompt]}/config.json"
        values = self.checkpoint.json(source)
        # A CLIP that was published with its image encoder has a config for each half.
        text = values.get("text_config")
        return parse_config(source, text if isinstance(text, dict) else values, ClipConfig)

    def clip(self, name: str, prompt: PromptIndex, config: ClipConfig, hidden: Hidden, pooled: Pooled) -> Encoder:
        tokenizer = read_tokenizer(self.checkpoint, f"tokenizer{_SUFFIXES[prompt]}", "CLIPTokenizer", config.vocab_size)
        length = min(tokenizer.length, config.max_position_embeddings)
        weights = self.weights(f"text_encoder{_SUFFIXES[prompt]}")
        graph = clip(name, config, weights, self.dtype, length, hidden, pooled)
        return Encoder(graph, prompt, tokenizer, length, config.num_hidden_layers, weights.component)

    def t5(self, prompt: PromptIndex, config: T5Config) -> Encoder:
        tokenizer = read_tokenizer(self.checkpoint, f"tokenizer{_SUFFIXES[prompt]}", "T5Tokenizer", config.vocab_size)
        weights = self.weights(f"text_encoder{_SUFFIXES[prompt]}")
        return Encoder(
            t5("t5", config, weights, self.dtype), prompt, tokenizer, None, config.num_layers, weights.component
        )

    def qwen3(self, config: Qwen3Config, layers: Sequence[int], *, padded: bool, thinking: bool) -> Encoder:
        chat = {"enable_thinking": thinking}
        tokenizer = read_tokenizer(self.checkpoint, "tokenizer", "Qwen2Tokenizer", config.vocab_size, chat)
        weights = self.weights("text_encoder")
        graph = qwen3("qwen3", config, weights, self.dtype, layers, padded=padded)
        return Encoder(graph, 0, tokenizer, None, max(layers), weights.component, padded)

    def autoencoder(self, *, normalizes: bool = False) -> AutoencoderConfig:
        if self.checkpoint.json("vae/config.json").get("_class_name") == "AutoencoderTiny":
            return self.checkpoint.config("vae", TaesdConfig)
        config = self.checkpoint.config("vae", VaeConfig)
        if config.latents_mean and not normalizes:
            raise CheckpointError("vae/config.json sets latents_mean, which only SDXL reads. Use this model's own VAE.")
        return config

    def latent_space(
        self,
        vae: AutoencoderConfig,
        patch: int,
        sides: tuple[int, int],
        *,
        packed: bool = False,
        inpaints: bool = False,
    ) -> tuple[Latent, list[GraphBuilder]]:
        """Describe the latents, and return the graphs that take them to and from pixels and from step to step."""
        in_pixels, channels = isinstance(vae, NoAutoencoder), vae.latent_channels
        weights, dtype = (Weights("vae"), FLOAT32) if in_pixels else (self.weights("vae"), self.dtype)
        rename_old_attention(weights)
        any_tile = (1, sides[1])
        coders = [decoder(vae, weights, dtype, any_tile), image_encoder(vae, weights, dtype, any_tile, erases=inpaints)]
        latent = Latent(
            channels, vae.scale, patch, max(4, vae.sample_size // vae.scale), isinstance(vae, VaeConfig), packed
        )
        return latent, [step(channels, sides), *([] if inpaints else [blend(channels, sides)]), *coders]


def clip_length(encoders: list[Encoder]) -> int:
    lengths = {encoder.length for encoder in encoders if encoder.length}
    if len(lengths) > 1:
        raise CheckpointError(f"The CLIP tokenizers pad to {sorted(lengths)} tokens; they must have one length.")
    return lengths.pop()


def require_fit(component: str, config: Config, **given: object) -> None:
    """Check a denoiser's config against what the other components give it."""
    for name, value in given.items():
        if getattr(config, name) != value:
            raise CheckpointError(
                f"The {component}'s {name} is {getattr(config, name)}, and the other components give it {value}. "
                "Use components that belong to one model."
            )
