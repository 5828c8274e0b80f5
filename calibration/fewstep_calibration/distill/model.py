"""A diffusers pipeline as teacher and student: one denoiser, with its LoRA off or on."""

import inspect
import logging
import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from fewstep.errors import CheckpointError, RequestError
from fewstep_calibration.diffusers_pipeline import load_pipeline
from fewstep_calibration.distill.autoencoders import Autoencoder
from fewstep_calibration.distill.families import PIXEL_SPACE, Condition, family_of
from fewstep_calibration.distill.guidance import GuidanceEmbedding
from fewstep_calibration.distill.process import Estimate, Level, Process
from fewstep_calibration.distill.recipe import Recipe
from fewstep_export.checkpoint import Checkpoint
from fewstep_export.lora.distilled import TIME_EMBEDDERS

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
TEACHER_STEPS = 28


class TorchModel:
    def __init__(self, checkpoint: Checkpoint, recipe: Recipe, device: torch.device) -> None:
        self.recipe, self.device, self.dtype = recipe, device, DTYPES[recipe.precision]
        self.family = family_of(checkpoint)
        if recipe.embed_guidance and not self.family.guided:
            raise RequestError(
                f"embed_guidance takes the place of a second pass for guidance, and {checkpoint.name} makes none. "
                "Leave it out.",
                param="embed_guidance",
            )
        self.pipeline = load_pipeline(checkpoint, self.dtype, t5=recipe.t5)
        self.pipeline.to(device)
        self.denoiser = getattr(self.pipeline, self.family.denoiser).requires_grad_(False)
        if self.denoiser.config.get("time_cond_proj_dim"):
            raise CheckpointError(f"{checkpoint.name} is a consistency model already. Distill its base model.")
        vae = self.pipeline.components.get("vae")
        self.autoencoder = Autoencoder(vae, device)

        scale, patch = getattr(self.pipeline, "vae_scale_factor", 1), self.family.patch
        self.size = width, height = self._checked_size(scale)
        self.latent_shape = 3 if vae is None else vae.config.latent_channels, height // scale, width // scale
        self.process = Process.of(self.pipeline.scheduler, width * height // (scale * patch) ** 2, recipe.shift, device)
        # A latent has no range to be clipped to, whatever the scheduler's config says.
        clips = vae is None and self.pipeline.scheduler.config.get("clip_sample")
        self._clip_range = self.pipeline.scheduler.config.get("clip_sample_range", 1.0) if clips else math.inf

        usual = inspect.signature(self.pipeline.__call__).parameters.get("guidance_scale")
        self.usual_guidance = usual.default if usual else 1.0
        low, high = sorted(recipe.guidance or [self.usual_guidance] * 2)
        self.guidance, self._negative = (low, high), self._encode_prompts([""])[1]
        self.embedding: GuidanceEmbedding | None = None
        if not self.family.guided and not self.denoiser.config.get("guidance_embeds") and recipe.guidance:
            logging.getLogger(__name__).warning("guidance has no effect: %s has no guidance.", checkpoint.name)
        if recipe.embed_guidance:
            embedder = self.denoiser.get_submodule(TIME_EMBEDDERS[type(self.denoiser).__name__][1])
            self.embedding = GuidanceEmbedding(embedder, self.guidance)

    def encode_prompts(self, prompts: Sequence[str]) -> Condition:
        return self._encode_prompts(prompts)[0]

    def drop_text_encoders(self) -> None:
        self.pipeline.register_modules(**{name: None for name in self.pipeline.components if "text_encoder" in name})

    def noise(self, rows: int, generator: torch.Generator) -> Tensor:
        return torch.randn(rows, *self.latent_shape, generator=generator).to(self.device)

    def draw_guidance(self, rows: int, generator: torch.Generator) -> Tensor:
        low, high = self.guidance
        return (low + (high - low) * torch.rand(rows, generator=generator)).to(self.device)

    def estimate(self, x: Tensor, level: Level, condition: Condition, guidance: Tensor) -> Estimate:
        """One pass of the denoiser. Only one that embeds the guidance scale reads it."""
        if self.embedding:
            self.embedding.set_scales(guidance)
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            output = self.family.call(self.pipeline, x, level.timestep, condition, guidance)
        return self.process.estimate(x, level, output.float())

    @torch.no_grad()
    def solver_step(self, x: Tensor, start: Level, end: Level, condition: Condition, guidance: Tensor) -> Tensor:
        """A guided DDIM step, which for flow matching is Euler's."""
        clean, noise = self.estimate(x, start, condition, guidance)
        reached = end.mix(clean.clamp(-self._clip_range, self._clip_range), noise)
        if not self.family.guided or max(self.guidance) == 1:
            return reached
        negative = {name: tensor.expand_as(condition[name]) for name, tensor in self._negative.items()}
        return end.mix(*self.estimate(x, start, negative, guidance)).lerp(reached, guidance.view(-1, 1, 1, 1))

    def solve(self, condition: Condition, generator: torch.Generator) -> Tensor:
        """Sample latents as the teacher does."""
        rows = len(next(iter(condition.values())))
        x, guidance = self.noise(rows, generator), self.draw_guidance(rows, generator)
        for start, end in pairwise(self.process.descent(self.process.last, TEACHER_STEPS, rows)):
            x = self.solver_step(x, start, end, condition, guidance)
        return x

    @torch.no_grad()
    def denoise(self, x: Tensor, level: Level, condition: Condition, guidance: Tensor) -> Tensor:
        """The student's clean estimate, as its sampler uses it."""
        return self.estimate(x, level, condition, guidance).clean.clamp(-self._clip_range, self._clip_range)

    def sample(self, condition: Condition, steps: int, generator: torch.Generator) -> Tensor:
        """Sample latents as the student does: denoise fully, then add fresh noise."""
        rows = len(next(iter(condition.values())))
        x, guidance = self.noise(rows, generator), self.draw_guidance(rows, generator)
        for start, end in pairwise(self.process.descent(self.process.student_start, steps, rows)):
            x = end.mix(self.denoise(x, start, condition, guidance), self.noise(rows, generator))
        return x

    def _checked_size(self, scale: int) -> tuple[int, int]:
        cells = self.denoiser.config.get("sample_size", getattr(self.pipeline, "default_sample_size", None))
        own = (scale * cells,) * 2 if isinstance(cells, int) else (scale * cells[1], scale * cells[0])
        (width, height), multiple = self.recipe.size or own, scale * self.family.patch
        largest = multiple * self.denoiser.config.get("pos_embed_max_size", max(width, height))
        if self.family is PIXEL_SPACE and (width, height) != own:
            rule = f"this model was trained at one size, {own[0]}x{own[1]}. Leave it out"
        elif width % multiple or height % multiple or max(width, height) > largest:
            rule = f"sides are multiples of {multiple}, up to {largest}"
        else:
            return width, height
        raise RequestError(f"size is {width}x{height}; {rule}.", param="size")

    @torch.no_grad()
    def _encode_prompts(self, prompts: Sequence[str]) -> tuple[Condition, Condition]:
        return self.family.encode(self.pipeline, list(prompts), self.recipe.max_sequence_length)
