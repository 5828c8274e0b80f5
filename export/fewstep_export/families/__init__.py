"""The families of models that can be exported, by the pipeline class that a checkpoint names."""

from collections.abc import Callable

from fewstep_export.families.flux import flux, kontext
from fewstep_export.families.flux2 import flux2_klein
from fewstep_export.families.parts import ExportJob, Parts
from fewstep_export.families.pixel import consistency, ddim, ddpm
from fewstep_export.families.sd import lcm_sd15, sd15, sdxl
from fewstep_export.families.sd3 import sd3
from fewstep_export.families.z_image import z_image

_EDITS = ("Img2Img", "Inpaint")
# How the names of a family's pipelines start, its function, and the editing pipelines that diffusers has for it.
_ROWS: list[tuple[str, Callable[[ExportJob], Parts], tuple[str, ...]]] = [
    ("StableDiffusion", sd15, _EDITS),
    ("LatentConsistencyModel", lcm_sd15, ("Img2Img",)),
    ("StableDiffusionXL", sdxl, _EDITS),
    ("StableDiffusion3", sd3, _EDITS),
    ("Flux", flux, _EDITS),
    ("ZImage", z_image, _EDITS),
    ("FluxKontext", kontext, ("Inpaint",)),
    ("Flux2Klein", flux2_klein, ("Inpaint",)),
    ("DDPM", ddpm, ()),
    ("DDIM", ddim, ()),
    ("ConsistencyModel", consistency, ()),
]
FAMILIES = {f"{stem}{task}Pipeline": family for stem, family, edits in _ROWS for task in ("", *edits)}
