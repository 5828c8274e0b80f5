"""diffusers in fp32, as the reference for pictures."""

import functools

import diffusers
import numpy as np
import torch

SCHEDULERS = {
    "euler": lambda config: diffusers.FlowMatchEulerDiscreteScheduler.from_config(config),
    "lcm": lambda config: diffusers.FlowMatchLCMScheduler.from_config(config),
    "heun": lambda config: diffusers.FlowMatchHeunDiscreteScheduler.from_config(config),
    "dpmpp_2m": lambda config: diffusers.DPMSolverMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=config["shift"]
    ),
}


@functools.cache
def reference_pipeline(checkpoint, *, t5=True):
    dropped = {} if t5 else {"text_encoder_3": None, "tokenizer_3": None}
    pipeline = diffusers.DiffusionPipeline.from_pretrained(checkpoint, dtype=torch.float32, **dropped)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def reference_picture(checkpoint, prompt, *, seed, sampler="euler", shift=None, t5=True, **options):
    pipeline, generator = reference_pipeline(checkpoint, t5=t5), torch.Generator().manual_seed(seed)
    original = pipeline.scheduler
    pipeline.scheduler = SCHEDULERS[sampler](dict(original.config) | ({} if shift is None else {"shift": shift}))
    # The pipeline does not hand its generator on, so LCM's step noise would be unseeded.
    pipeline.scheduler.step = functools.partial(pipeline.scheduler.step, generator=generator)
    try:
        return np.asarray(pipeline(prompt, generator=generator, **options).images[0])
    finally:
        pipeline.scheduler = original
