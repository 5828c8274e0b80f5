"""diffusers, at its fastest: compiled, with fp8 linears or in bf16, and with a solver or a step cache."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import diffusers
import torch
from diffusers.hooks import TaylorSeerCacheConfig, apply_taylorseer_cache
from PIL import Image

from benchmarks.harness.race import Generate, Track
from benchmarks.harness.workloads import FRAMES_PROMPT, Workload
from benchmarks.subjects.shortcuts import Modes, Shortcut, peer_name
from fewstep_calibration.bench import prompt_for

FP8 = torch.float8_e4m3fn
# The linear layers of a numbered block, but for those that make its modulation from the timestep.
_TOKEN_LAYER = re.compile(r"\w+\.\d+\.(?!norm|adaLN)")


class Fp8Linear(torch.nn.Module):
    """One static scale for each tensor: the fastest fp8 product that PyTorch has, if not the most accurate."""

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.weight_scale = linear.weight.abs().max().float() / torch.finfo(FP8).max
        self.input_scale = torch.ones_like(self.weight_scale)
        self.weight, self.bias = (linear.weight / self.weight_scale).to(FP8), linear.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.flatten(0, -2).clamp(torch.finfo(FP8).min, torch.finfo(FP8).max).to(FP8)
        scales = self.input_scale, self.weight_scale
        product = torch._scaled_mm(rows, self.weight.T, *scales, self.bias, out_dtype=x.dtype, use_fast_accum=True)
        return product.unflatten(0, x.shape[:-1])


class _FlowSolver(diffusers.DPMSolverMultistepScheduler):
    def set_timesteps(self, num_inference_steps: int, device: Any = None, mu: float | None = None) -> None:
        super().set_timesteps(num_inference_steps, device, mu if self.config.use_dynamic_shifting else None)
        self.timesteps: torch.Tensor = self.timesteps.float()  # as Euler's are, or the network would compile again


class Diffusers:
    """A pipeline in one mode at a time: "eager", "bf16", "compiled" or "compiled fp8"."""

    def __init__(self, checkpoint: Path, device: str, precision: str) -> None:
        dtype = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[precision]
        self.pipeline = _quiet(diffusers.DiffusionPipeline.from_pretrained(checkpoint, dtype=dtype).to(device))
        # As with the fp16-safe SDXL VAE that those who want speed use.
        self.pipeline.vae.register_to_config(force_upcast=False)
        self._part = "unet" if hasattr(self.pipeline, "unet") else "transformer"
        self._checkpoint, self.dtype, self.device = checkpoint, dtype, device
        if device == "cpu":  # where the compiled modes are only rehearsed or scored, and compiling takes minutes
            torch.compiler.set_stance("force_eager")

    @property
    def network(self) -> Any:
        return getattr(self.pipeline, self._part)

    def set_mode(self, mode: str) -> None:
        if mode == "eager":
            return
        vae = self.pipeline.vae.to(memory_format=torch.channels_last)
        if mode == "bf16":
            self.network.to(memory_format=torch.channels_last)
            return
        kind = type(self.network.to("meta"))  # each mode changes the network, so it starts from a new one
        network = kind.from_pretrained(self._checkpoint / self._part, dtype=self.dtype).to(self.device)
        setattr(self.pipeline, self._part, network.to(memory_format=torch.channels_last))
        if mode == "compiled fp8":
            for name, module in list(network.named_modules()):
                if isinstance(module, torch.nn.Linear) and _TOKEN_LAYER.match(name):
                    network.set_submodule(name, Fp8Linear(module))
        if isinstance(network, diffusers.ZImageTransformer2DModel):  # the code around its blocks cannot be traced
            network.compile_repeated_blocks(fullgraph=True, dynamic=False)
        else:  # only `forward`, so that a step cache can go around it
            network.forward = torch.compile(network.forward, mode="reduce-overhead", fullgraph=True, dynamic=False)
        if isinstance(vae, diffusers.AutoencoderTiny):  # small enough for its launches to count
            for half in vae.encoder, vae.decoder:
                half.compile(mode="reduce-overhead", fullgraph=True, dynamic=False)
        else:
            vae.decoder.compile(fullgraph=True, dynamic=False)

    @contextmanager
    def taking(self, shortcut: Shortcut | None, steps: int) -> Iterator[int]:
        """Apply a shortcut for one call of the pipeline. Yield the number of steps to ask for in place of `steps`."""
        if shortcut is None:
            yield steps
        elif shortcut.interval:
            # As in its lite mode, the output is extrapolated. Here a skipped step costs nothing at all.
            cached, forward = torch.nn.Module(), self.network.forward
            cached.forward = lambda *values, **inputs: forward(*values, **inputs)[0]
            whole = {"cache_identifiers": [""], "taylor_factors_dtype": torch.float32}
            apply_taylorseer_cache(cached, TaylorSeerCacheConfig(shortcut.interval, shortcut.steps, **whole))
            with mock.patch.object(self.network, "forward", lambda *values, **inputs: (cached(*values, **inputs),)):
                yield steps
        else:
            with mock.patch.object(self.pipeline, "scheduler", _solver(self.pipeline.scheduler.config)):
                yield shortcut.steps

    def pictures(self, workload: Workload, shortcut: Shortcut | None) -> Generate:
        pipeline, settings = self.pipeline, _settings(workload)
        if workload.controlnet:
            kind = getattr(diffusers, diffusers.ControlNetModel.load_config(workload.controlnet)["_class_name"])
            controlnet = kind.from_pretrained(workload.controlnet, dtype=self.dtype).to(self.device)
            pipeline = diffusers.AutoPipelineForText2Image.from_pipe(pipeline, controlnet=controlnet, dtype=self.dtype)
            _quiet(pipeline)
        generator, latents = torch.Generator(), self.noise(workload.side, 0)

        def generate(prompt: str) -> tuple[Image.Image, dict[str, float]]:
            noise = {"generator": generator.manual_seed(0)} if self.dtype == torch.float32 else {"latents": latents}
            control = workload.control(prompt, "image" if self._part == "unet" else "control_image")
            with self.taking(shortcut, workload.steps) as steps:
                made = pipeline(prompt=prompt, **settings | noise | control | {"num_inference_steps": steps})
            return made.images[0], {}

        return generate

    def frames(self, workload: Workload) -> Generate:
        kind = diffusers.LatentConsistencyModelImg2ImgPipeline
        pipeline = _quiet(kind(**self.pipeline.components, requires_safety_checker=False))
        embeddings, _ = pipeline.encode_prompt(FRAMES_PROMPT, self.device, 1, False)
        frame = torch.from_numpy(workload.noise(FRAMES_PROMPT)[None]).to(self.device)
        settings = _settings(workload) | {"prompt_embeds": embeddings, "output_type": "pt"}

        def generate(prompt: str) -> tuple[Image.Image, dict[str, float]]:
            for _ in range(workload.frames):
                drawn = pipeline(image=frame.permute(0, 3, 1, 2).to(self.dtype) / 255, **settings).images
                pixels = (drawn * 255).round().to(torch.uint8).permute(0, 2, 3, 1)
            return Image.fromarray(pixels[0].cpu().numpy()), {}

        return generate

    def noise(self, side: int, seed: int) -> torch.Tensor:
        """fewstep's first latents. A generator would draw others, in the network's precision."""
        pipeline, cells = self.pipeline, side // self.pipeline.vae_scale_factor
        shape = 1, pipeline.vae.config.latent_channels, cells, cells
        latents = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        if isinstance(pipeline, diffusers.Flux2KleinPipeline):  # it takes them with each patch in the channels
            latents = latents.reshape(1, -1, cells // 2, cells // 2)
        elif isinstance(pipeline, diffusers.FluxPipeline):
            latents = pipeline._pack_latents(latents, *shape)
        return latents.to(self.device, self.dtype)


@torch.inference_mode()
def time_diffusers(track: Track, checkpoint: Path, device: str, precision: str, modes: Modes) -> None:
    torch.backends.cudnn.benchmark = True
    peer = Diffusers(checkpoint, device, precision)
    own_scheduler = peer.pipeline.scheduler
    for mode, cases in modes.items():
        peer.set_mode(mode)
        for workload, shortcut in cases:
            lcm = workload.sampler == "lcm" and not isinstance(own_scheduler, diffusers.LCMScheduler)
            peer.pipeline.scheduler = (
                diffusers.FlowMatchLCMScheduler.from_config(own_scheduler.config) if lcm else own_scheduler
            )
            generate = peer.frames(workload) if workload.frames else peer.pictures(workload, shortcut)
            if device == "cuda":
                generate(prompt_for(0))  # compiling and cuDNN's trials take more memory than later runs do
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
            device_bytes = torch.cuda.max_memory_allocated if device == "cuda" else lambda: None
            track.time(workload, peer_name(mode, shortcut), generate, device_bytes)


def _solver(config: Any) -> Any:
    if "shift" in config:
        shift = {"flow_shift": config["shift"], "use_dynamic_shifting": config["use_dynamic_shifting"]}
        return _FlowSolver(prediction_type="flow_prediction", use_flow_sigmas=True, **shift)
    return diffusers.DPMSolverMultistepScheduler.from_config(config)


def _settings(workload: Workload) -> dict[str, Any]:
    return {name: value for name, value in workload.settings.items() if name != "sampler"}


def _quiet(pipeline: Any) -> Any:
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
