"""diffusers' ways to make SD3's picture with less work: its solvers and its step caches."""

import contextlib
import copy
import io
import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import numpy as np
import torch
from diffusers import hooks

from fewstep_calibration.tune.recording import Pixels

_FLOW = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
SOLVERS = {
    "DPM-Solver++ 2M": partial(diffusers.DPMSolverMultistepScheduler, **_FLOW),
    "DPM-Solver++ 3M": partial(diffusers.DPMSolverMultistepScheduler, solver_order=3, **_FLOW),
    "UniPC": partial(diffusers.UniPCMultistepScheduler, **_FLOW),
    "DEIS": partial(diffusers.DEISMultistepScheduler, **_FLOW),
}


class Run(NamedTuple):
    pixels: list[Pixels]
    work: float  # the transformer's multiplications in linear layers, for one picture


class Peer:
    """Makes a picture of each prompt, picture i from seed i."""

    def __init__(self, checkpoint: Path, steps: int, **options: Any) -> None:
        self.pipeline = diffusers.DiffusionPipeline.from_pretrained(checkpoint, dtype=torch.float32)
        self.pipeline.set_progress_bar_config(disable=True)
        self._transformer, self._scheduler = self.pipeline.transformer, self.pipeline.scheduler
        self._steps, self._options = steps, options

    def run(
        self,
        prompts: Sequence[str],
        *,
        steps: int | None = None,
        scheduler: Any = None,
        cache: Callable[[Any], None] | None = None,
        batch: int = 16,
    ) -> Run:
        pixels, work = list[Pixels](), list[int]()
        for first in range(0, len(prompts), batch):
            self.pipeline.scheduler = scheduler or self._scheduler
            self.pipeline.transformer = transformer = copy.deepcopy(self._transformer)
            for layer in transformer.modules():
                if isinstance(layer, torch.nn.Linear):
                    layer.register_forward_hook(lambda own, _, output: work.append(own.in_features * output.numel()))
            if cache:
                _keep_last_context(transformer)
                cache(transformer)
                hooks.hooks._set_cache_context(transformer, hooks.hooks.CacheContext("both"))
            texts = list(prompts[first : first + batch])
            seeds = [torch.Generator().manual_seed(first + at) for at in range(len(texts))]
            made = self.pipeline(texts, num_inference_steps=steps or self._steps, generator=seeds, **self._options)
            pixels += map(np.asarray, made.images)
        return Run(pixels, sum(work) / len(prompts))

    def candidates(self, share: float) -> Iterator[tuple[str, list[dict[str, Any]]]]:
        """Yield each method with keywords of `run` to try, for a share of the full work. The costliest come first."""
        steps, shift = int(self._steps * share), self._scheduler.config.shift
        yield "Euler", [{"steps": steps}]
        heun = diffusers.FlowMatchHeunDiscreteScheduler(shift=shift)
        yield "Heun", [{"steps": (steps + 1) // 2, "scheduler": heun}]
        for name, solver in SOLVERS.items():
            yield name, [{"steps": steps, "scheduler": solver(flow_shift=shift)}]

        # It decides from the whole batch, so each picture goes alone.
        configs = [hooks.FirstBlockCacheConfig(threshold) for threshold in np.geomspace(0.02, 2, 64)]
        yield (
            "First-block cache",
            [{"cache": partial(hooks.apply_first_block_cache, config=c), "batch": 1} for c in configs],
        )
        ratios = self._magnitude_ratios()
        configs = [
            hooks.MagCacheConfig(threshold, 6, num_inference_steps=self._steps, mag_ratios=ratios)
            for threshold in np.geomspace(0.001, 4, 64)
        ]
        yield "MagCache", [{"cache": partial(hooks.apply_mag_cache, config=config)} for config in configs]
        layers = {"cache_identifiers": [r"transformer_blocks\.\d+\.(attn|ff|ff_context)"]}
        modes: dict[str, dict[str, Any]] = {"TaylorSeer": layers, "TaylorSeer lite": {"use_lite_mode": True}}
        for name, mode in modes.items():
            for interval in (3, 4, 6):
                configs = [
                    hooks.TaylorSeerCacheConfig(interval, warm_up, taylor_factors_dtype=torch.float32, **mode)
                    for warm_up in range(steps, 0, -1)
                ]
                caches = [{"cache": partial(hooks.apply_taylorseer_cache, config=config)} for config in configs]
                yield f"{name}, every {interval} steps", caches

    def _magnitude_ratios(self) -> list[float]:
        config = hooks.MagCacheConfig(num_inference_steps=self._steps, calibrate=True)
        with contextlib.redirect_stdout(io.StringIO()) as printed:  # its only way to give them
            self.run(["a red circle"] * 4, cache=partial(hooks.apply_mag_cache, config=config))
        return json.loads(printed.getvalue().split("):")[1])


def _keep_last_context(transformer: Any) -> None:
    """SD3's last block returns None for the text tokens, which the caches cannot subtract or store."""
    block = transformer.transformer_blocks[-1]
    forward = block.forward
    block.forward = lambda **inputs: (inputs["encoder_hidden_states"], forward(**inputs)[1])
