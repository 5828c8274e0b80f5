"""Written by `make reference` from the declared options, so that editors show and check each."""

from collections.abc import Mapping, Sequence
from typing import TypedDict

from numpy.typing import ArrayLike

from fewstep.io.images import ImageSource


class Options(TypedDict, total=False):
    """The keywords of `Pipeline.generate`. One that is left out, or None, takes the bundle's default."""

    prompt_2: str | Sequence[str] | None
    """Another prompt for the second text encoder."""
    prompt_3: str | Sequence[str] | None
    """Another prompt for the third text encoder."""
    negative_prompt: str | Sequence[str] | None
    """What to steer away from."""
    negative_prompt_2: str | Sequence[str] | None
    """Another negative prompt for the second text encoder."""
    negative_prompt_3: str | Sequence[str] | None
    """Another negative prompt for the third text encoder."""
    prompt_syntax: str | None
    """plain, or weighted for the WebUI's (word:1.3), BREAK and prompts past 77 tokens. By default plain."""
    prompt_embeds: ArrayLike | Sequence[ArrayLike] | None
    """In place of a prompt, from diffusers' `encode_prompt`."""
    pooled_prompt_embeds: ArrayLike | Sequence[ArrayLike] | None
    """With `prompt_embeds`, in SDXL, SD3 and FLUX.1."""
    negative_prompt_embeds: ArrayLike | Sequence[ArrayLike] | None
    """In place of a negative prompt."""
    negative_pooled_prompt_embeds: ArrayLike | Sequence[ArrayLike] | None
    """With `negative_prompt_embeds`."""
    class_labels: int | Sequence[int] | None
    """The class to draw, for a model that has classes. By default the seed picks one."""
    clip_skip: int | None
    """Read CLIP this many layers earlier."""
    max_sequence_length: int | None
    """The number of T5 or Qwen3 tokens. From 1 to 512."""
    width: int | None
    """In pixels. A size that does not fit is refused, never rounded."""
    height: int | None
    """In pixels."""
    seed: int | Sequence[int] | None
    """Picture i uses seed + i. By default it is random."""
    vae_tiling: bool | None
    """Run the VAE on tiles, which needs less memory."""
    num_inference_steps: int | None
    """Sampler steps. From 1 to 1000."""
    guidance_scale: float | None
    """The guidance scale; 1 or less turns it off. From 0 to 100."""
    sampler: str | None
    """One of euler, lcm, heun, dpmpp_2m, dpmpp_2m_sde, dpmpp_3m, dpmpp_3m_sde, unipc, deis, euler_ancestral, ddim,
    ddpm, pndm, tcd, consistency."""
    schedule: str | None
    """The spacing of steps: diffusers, even, karras, exponential or beta."""
    shift: float | None
    """How far steps crowd toward noise, in flow models. From 0.01 to 100."""
    timesteps: Sequence[float] | None
    """The timestep of each step, in place of a number of steps."""
    sigmas: Sequence[float] | None
    """Noise levels, in place of a number of steps: before the shift, or for a UNet with the final one."""
    eta: float | None
    """How much fresh noise ddim and tcd add. From 0 to 1."""
    guidance_rescale: float | None
    """How far a UNet's guided output is scaled back. From 0 to 1."""
    clip_sample: bool | None
    """Clip each estimate of the picture to the range of pixels, in pixel space."""
    plan: str | None
    """A plan made by `fewstep tune`, or an empty name for none."""
    skip_guidance_layers: Sequence[int] | None
    """The layers for SD3.5's skip-layer guidance."""
    skip_layer_guidance_scale: float | None
    """The scale of that guidance. From 0 to 100. By default 2.8."""
    skip_layer_guidance_start: float | None
    """Where it starts, as a share of the steps. From 0 to 1. By default 0.01."""
    skip_layer_guidance_stop: float | None
    """Where it stops. From 0 to 1. By default 0.2."""
    image: ImageSource | Sequence[ImageSource] | None
    """A picture to edit. In Python, also latents."""
    mask_image: ImageSource | Sequence[ImageSource] | None
    """White where the image is repainted. The rest stays as it is."""
    mask_area: str | None
    """Which part of a mask that has transparency is repainted: white or transparent."""
    strength: float | None
    """How much of the image is replaced by noise. From 0 to 1."""
    reference_images: Sequence[ImageSource] | Sequence[Sequence[ImageSource]] | None
    """Pictures for FLUX.2-klein or Kontext to read. By default, the image."""
    loras: Mapping[str, float] | None
    """Strengths, by the names given to `load`."""
    control_image: Mapping[str, ImageSource] | ImageSource | Sequence[Mapping[str, ImageSource] | ImageSource] | None
    """An edge, depth or other map for each ControlNet to use, by its name."""
    controlnet_conditioning_scale: Mapping[str, float] | float | None
    """How strongly all ControlNets act, or each by name. By default 1."""
    control_guidance_start: Mapping[str, float] | float | None
    """The share of the steps after which they start. By default 0."""
    control_guidance_end: Mapping[str, float] | float | None
    """The share of the steps by which they end. By default 1."""
    ip_adapter_image: ImageSource | Sequence[ImageSource] | None
    """A picture for the IP-Adapter to read as a prompt."""
    ip_adapter_scale: float | None
    """How strongly it acts. By default 1. From -10 to 10."""
    num_images_per_prompt: int | None
    """Pictures for each prompt. From 1 to 1024. By default 1."""
