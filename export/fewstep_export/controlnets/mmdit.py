"""Stable Diffusion 3's ControlNets: its first few blocks, each followed by a linear layer."""

import logging
from typing import Any, Literal

import numpy as np
from msgspec.structs import replace

from fewstep.manifest.adapters import ControlNet
from fewstep.manifest.graphs import Positive
from fewstep_export.configs import Config
from fewstep_export.controlnets.source import ControlNetSource, ExportedControlNet, Json
from fewstep_export.graph import FLOAT32
from fewstep_export.layers import Module
from fewstep_export.modulation import Modulations
from fewstep_export.networks import EMA_OPTIONS, mmdit
from fewstep_export.networks.autoencoder import AutoencoderConfig
from fewstep_export.networks.joint import BLOCK
from fewstep_export.networks.mmdit import MMDiTConfig, Text
from fewstep_export.networks.residuals import output_residuals
from fewstep_export.weights import Weights

_SHARED = ("patch_size", "in_channels", "attention_head_dim", "num_attention_heads", "pooled_projection_dim")


class SD3ControlNetConfig(Config, frozen=True):
    ignored = EMA_OPTIONS | {"sample_size", "out_channels", "caption_projection_dim"}

    patch_size: Positive = 2
    in_channels: Positive = 16
    num_layers: Positive = 18
    attention_head_dim: Positive = 64
    num_attention_heads: Positive = 18
    joint_attention_dim: Positive | None = 4096  # None in SD 3.5 Large's, which see no words
    pooled_projection_dim: Positive = 2048
    pos_embed_max_size: Positive | None = 96
    pos_embed_type: Literal["sincos", None] = "sincos"
    use_pos_embed: bool = True  # or else it borrows the model's embedding of patches and their positions
    extra_conditioning_channels: int = 0
    dual_attention_layers: tuple[int, ...] = ()
    qk_norm: Literal["rms_norm", None] = None
    force_zeros_for_pooled_projection: bool = True  # diffusers then also leaves the control latents unshifted


def mmdit_controlnet(
    source: ControlNetSource,
    base: MMDiTConfig,
    base_weights: Weights,
    text: Text,
    vae: AutoencoderConfig,
    dtype: np.dtype[Any],
) -> ExportedControlNet:
    own = source.config("SD3ControlNetModel", SD3ControlNetConfig, lambda: _from_weights(source, base))
    joint, zero_pooled = own.joint_attention_dim is not None, own.force_zeros_for_pooled_projection
    source.require_fit(
        own, base, *_SHARED, *["joint_attention_dim"] * joint, *["pos_embed_max_size"] * own.use_pos_embed
    )
    if own.extra_conditioning_channels:
        raise source.refuse("an inpainting ControlNet")
    if own.num_layers > base.num_layers:
        raise source.refuse("deeper than the model")
    config = replace(
        base,
        num_layers=own.num_layers,
        dual_attention_layers=own.dual_attention_layers,
        qk_norm=own.qk_norm if joint else None,
        time_cond_proj_dim=None,
    )
    names = [f"transformer_blocks.{index}" for index in range(config.num_layers)]
    layout = mmdit.block_layout(config) if joint else {f"{name}.norm1": BLOCK for name in names}
    modulations, words = Modulations(layout, config.width), text if joint else None

    network = mmdit.Transformer("controlnet", config, words, modulations, source.weights, dtype)
    root, graph = network.root, network.graph
    hint = graph.input("hint", network.shape, FLOAT32)
    if zero_pooled and vae.shift_factor:
        hint += vae.shift_factor * vae.scaling_factor
    x = network.embed(Module(graph, source.weights if own.use_pos_embed else base_weights))
    x, residuals = x + network.patches(root["pos_embed_input.proj"], hint), []
    for index, name in enumerate(names):
        x = network.block(root[name], x, last=name == names[-1])
        residuals.append(network.blocks.residual(root["controlnet_blocks"][index], x))
    output_residuals(residuals, config.width // config.patch_size**2, network.latents)

    conditioning = mmdit.conditioning(
        config, text, modulations, source.weights, dtype, words=joint, pooled=not zero_pooled
    )
    # The division is rounded as in diffusers, which adds nothing after the last block.
    picks = [int(site / (base.num_layers / config.num_layers)) for site in range(base.num_layers - 1)]
    return ExportedControlNet([conditioning, graph], ControlNet("mean", (*picks, None)))


def _from_weights(source: ControlNetSource, base: MMDiTConfig) -> Json:
    layers, count = source.weights.layers, source.count("transformer_blocks")
    joint = "context_embedder" in layers
    if joint:
        logging.getLogger(__name__).warning(
            "%s has no config.json, so it is taken to ignore the pooled prompt, as InstantX's do. "
            "If its config sets force_zeros_for_pooled_projection to false, name its folder instead.",
            source.name,
        )
    return {name: getattr(base, name) for name in (*_SHARED, "pos_embed_max_size")} | {
        "num_layers": count,
        "joint_attention_dim": base.joint_attention_dim if joint else None,
        "use_pos_embed": "pos_embed.proj" in layers,
        "extra_conditioning_channels": layers["pos_embed_input.proj"][1] - base.in_channels,
        "dual_attention_layers": [at for at in range(count) if f"transformer_blocks.{at}.attn2.to_q" in layers],
        "qk_norm": "rms_norm" if "transformer_blocks.0.attn.norm_q" in layers else None,
        "force_zeros_for_pooled_projection": joint,
    }
