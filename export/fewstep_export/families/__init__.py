"""The families of models that can be exported, by the pipeline class that a checkpoint names."""

from collections.abc import Callable

from fewstep_export.families.model import Model, Source
from fewstep_export.families.sd3 import sd3

FAMILIES: dict[str, Callable[[Source], Model]] = {
    "StableDiffusion3Pipeline": sd3,
    "StableDiffusion3Img2ImgPipeline": sd3,
    "StableDiffusion3InpaintPipeline": sd3,
}
