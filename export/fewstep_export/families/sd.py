"""Stable Diffusion 1.5 and XL, and the latent consistency models distilled from them."""

import re
from typing import NamedTuple

import msgspec

from fewstep.manifest.model import Defaults, Editing, Guidance
from fewstep_export.checkpoint import INDEX
from fewstep_export.controlnets.unet import unet_controlnet
from fewstep_export.families.parts import Encoder, ExportJob, Parts, clip_length, require_fit
from fewstep_export.networks import step
from fewstep_export.networks.unet import SIDES, SIZE_NUMBERS, Text, unet
from fewstep_export.networks.unet_config import UNetConfig
from fewstep_export.schedulers import DISTILLED_SAMPLERS, read_diffusion_scheduler


class _Pipeline(NamedTuple):
    """What one of diffusers' pipelines does by default."""

    family: str
    guidance_scale: float
    editing: Editing
    # SD 1.5's pipelines overrule these in its scheduler's config.
    overrules: tuple[tuple[str, object], ...] = ()
    normalizes: bool = False  # whether it reads a VAE's mean and deviation for each channel


_SD = _Pipeline("sd15", 7.5, Editing(0.8, 1.0), (("steps_offset", 1), ("clip_sample", False)))
_LCM = _Pipeline("sd15", 8.5, Editing(0.8, 1.0, keeps_steps=True))
_SDXL = _Pipeline("sdxl", 5.0, Editing(0.3, 0.9999), normalizes=True)
# Only the inpainting pipelines run a network of nine channels, so it takes their defaults.
_INPAINTING = {
    "sd15": _SD._replace(overrules=(("steps_offset", 1), ("skip_prk_steps", True))),
    "sdxl": _SDXL._replace(guidance_scale=7.5),
}


def sd15(job: ExportJob, pipeline: _Pipeline = _SD) -> Parts:
    config, clip = job.checkpoint.config("unet", UNetConfig), job.clip_config(0)
    require_fit("unet", config, cross_attention_dim=clip.hidden_size, addition_embed_type=None)
    # Before 0.9, diffusers saved a size of 32 for models of 512 pixels. Its pipeline corrects that.
    if re.match(r"0\.[0-8]\.", str(job.checkpoint.json("unet/config.json").get("_diffusers_version"))):
        config = msgspec.structs.replace(config, sample_size=max(config.sample_size, 64))
    encoders = [job.clip("clip_l", 0, clip, "final", None)]
    return _model(job, pipeline, config, encoders, Text({"clip_l": clip}, clip_length(encoders), False))


def lcm_sd15(job: ExportJob) -> Parts:
    return sd15(job, _LCM)


def sdxl(job: ExportJob) -> Parts:
    checkpoint = job.checkpoint
    config = checkpoint.config("unet", UNetConfig)
    clip_l, clip_g = job.clip_config(0), job.clip_config(1)
    size_features = SIZE_NUMBERS * (config.addition_time_embed_dim or 0)
    require_fit(
        "unet",
        config,
        cross_attention_dim=clip_l.hidden_size + clip_g.hidden_size,
        addition_embed_type="text_time",
        projection_class_embeddings_input_dim=clip_g.projection_dim + size_features,
    )
    encoders = [
        job.clip("clip_l", 0, clip_l, "penultimate", None),
        job.clip("clip_g", 1, clip_g, "penultimate", "projected"),
    ]
    zeros = bool(checkpoint.json(INDEX).get("force_zeros_for_empty_prompt", True))
    text = Text({"clip_l": clip_l, "clip_g": clip_g}, clip_length(encoders), zeros)
    return _model(job, _SDXL, config, encoders, text)


def _model(job: ExportJob, pipeline: _Pipeline, config: UNetConfig, encoders: list[Encoder], text: Text) -> Parts:
    pipeline = _INPAINTING[pipeline.family] if config.inpaints else pipeline
    vae, distilled = job.autoencoder(normalizes=pipeline.normalizes), config.time_cond_proj_dim is not None
    require_fit("unet", config, out_channels=vae.latent_channels)
    # An LCM UNet that was given as a component comes with the base model's scheduler, which does not suit it.
    named = job.sampler or ("lcm" if distilled else None)
    schedule, sampler, spacing, clips = read_diffusion_scheduler(job.checkpoint, dict(pipeline.overrules), named)
    denoisers = unet(
        config, text, job.weights("unet"), job.dtype, controlled=bool(job.controlnets), ip_adapter=job.ip_adapter
    )
    controlnets = {
        name: unet_controlnet(each, config, text, vae.scale, job.dtype) for name, each in job.controlnets.items()
    }
    latent, graphs = job.latent_space(vae, 1, SIDES, inpaints=config.inpaints)
    graphs += [step.clip(latent.channels, SIDES)] if clips else []
    graphs += [] if distilled else [step.rescale(latent.channels, SIDES)]

    # A merged LCM-LoRA has guidance distilled into it, and more of it ruins the picture.
    few_steps = sampler in DISTILLED_SAMPLERS
    scale = 1.0 if few_steps and not distilled else pipeline.guidance_scale
    side = config.sample_size * vae.scale
    defaults = Defaults(side, side, 4 if few_steps else 50, scale, sampler, text.length, spacing, None, clips)
    guidance: Guidance = "embedded" if distilled else "classifier_free"
    family = f"lcm-{pipeline.family}" if distilled else pipeline.family
    parts = Parts(family, encoders, denoisers + graphs, latent, schedule, guidance, pipeline.editing, defaults)
    return parts._replace(
        emphasis=tuple((name,) for name in text.clips), controlnets=controlnets, takes_ip_adapter=True
    )
