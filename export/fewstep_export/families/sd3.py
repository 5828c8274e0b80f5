"""Stable Diffusion 3 and 3.5."""

from typing import Literal

from fewstep.errors import CheckpointError
from fewstep.manifest.model import Defaults, Latent
from fewstep_export.families.model import Encoder, Model, Source
from fewstep_export.networks.clip import ClipConfig, clip
from fewstep_export.networks.mmdit import MMDiTConfig, Text, mmdit
from fewstep_export.networks.step import step
from fewstep_export.networks.t5 import T5Config, t5
from fewstep_export.networks.vae import VaeConfig, decoder
from fewstep_export.schedulers import read_flow_scheduler
from fewstep_export.tokenizer import read_tokenizer

_CLIPS: dict[str, tuple[Literal[0, 1], str]] = {"clip_l": (0, ""), "clip_g": (1, "_2")}


def sd3(source: Source) -> Model:
    checkpoint, dtype = source.checkpoint, source.dtype
    schedule, sampler = read_flow_scheduler(checkpoint)
    transformer, vae = checkpoint.config("transformer", MMDiTConfig), checkpoint.config("vae", VaeConfig)
    clips = {name: checkpoint.config(f"text_encoder{suffix}", ClipConfig) for name, (_, suffix) in _CLIPS.items()}
    text = checkpoint.config("text_encoder_3", T5Config) if source.use_t5 and checkpoint.has("text_encoder_3") else None
    _require_fit(transformer, vae, list(clips.values()), text)

    encoders: list[Encoder] = []
    for name, (prompt, suffix) in _CLIPS.items():
        tokenizer = read_tokenizer(checkpoint, f"tokenizer{suffix}", "CLIPTokenizer", clips[name].vocab_size)
        # diffusers pads for both CLIPs to the first tokenizer's length.
        length = min((encoders[0].tokenizer if encoders else tokenizer).length, clips[name].max_position_embeddings)
        graph = clip(name, clips[name], source.weights(f"text_encoder{suffix}"), dtype, length)
        encoders.append(Encoder(graph, prompt, tokenizer, length, clips[name].num_hidden_layers))
    if text:
        tokenizer = read_tokenizer(checkpoint, "tokenizer_3", "T5Tokenizer", text.vocab_size)
        encoders.append(
            Encoder(t5("t5", text, source.weights("text_encoder_3"), dtype), 2, tokenizer, None, text.num_layers)
        )

    graphs = [
        *mmdit(transformer, Text(clips, length, has_t5=text is not None), source.weights("transformer"), dtype),
        step(vae.latent_channels, transformer.latent_sides),
        decoder(vae, source.weights("vae"), dtype, transformer.latent_sides),
    ]
    side = transformer.sample_size * vae.scale
    defaults = Defaults(
        side, side, num_inference_steps=28, guidance_scale=7.0, sampler=sampler, max_sequence_length=256
    )
    return Model(
        "sd3", encoders, graphs, Latent(vae.latent_channels, vae.scale, transformer.patch_size), schedule, defaults
    )


def _require_fit(transformer: MMDiTConfig, vae: VaeConfig, clips: list[ClipConfig], text: T5Config | None) -> None:
    joint = transformer.joint_attention_dim
    given = {
        "in_channels": vae.latent_channels,
        "pooled_projection_dim": sum(config.projection_dim for config in clips),
        "joint_attention_dim": max(sum(config.hidden_size for config in clips), text.d_model if text else joint),
    }
    for name, value in given.items():
        if getattr(transformer, name) != value:
            raise CheckpointError(
                f"The transformer's {name} is {getattr(transformer, name)}, and the other components give it {value}. "
                "Use components that belong to one model."
            )
