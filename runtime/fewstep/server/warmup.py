"""Paying for compilation and first allocations before a client does."""

from contextlib import suppress

from PIL import Image

from fewstep.errors import Cancelled, RequestError
from fewstep.pipeline import Pipeline
from fewstep.result import Step
from fewstep.settings import Options, Settings


def warm_up(pipeline: Pipeline, max_pixels: int) -> None:
    """Make a default picture. A CPU could take an hour over that, so it only runs each network once."""
    on_cpu = pipeline.networks.backend.device == "cpu"

    def after(step: Step) -> None:
        if step.index == 0:
            step.preview()
            if on_cpu:
                step.cancel()

    Image.init()  # imports the encoders
    with suppress(Cancelled):
        pipeline.render(_pictures(pipeline, 0 if on_cpu else max_pixels), callback_on_step_end=after)


def _pictures(pipeline: Pipeline, max_pixels: int) -> list[Settings]:
    defaults, networks = pipeline.bundle.manifest.defaults, pipeline.networks
    ranges, scale = networks.backend.shape_ranges(networks.graphs["denoiser"])[0], pipeline.bundle.manifest.latent.scale
    smallest = Options(width=ranges["latent_width"][0] * scale, height=ranges["latent_height"][0] * scale)
    first, second = (Options(), smallest) if defaults.width * defaults.height <= max_pixels else (smallest, Options())
    try:
        return pipeline.prepare("", **first)
    except RequestError:  # engines and fitted plans cover only some sizes
        return pipeline.prepare("", **second)
