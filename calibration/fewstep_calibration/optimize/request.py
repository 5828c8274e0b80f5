"""What `optimize` is asked for, with what it leaves out taken from an earlier bundle."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fewstep import BundleError, RequestError
from fewstep.bundle import Bundle
from fewstep.io.hub import HubId
from fewstep.io.repository import Repository
from fewstep.manifest.engines import SizeRange
from fewstep.manifest.presets import Recipe
from fewstep.manifest.provenance import Provenance, Source
from fewstep.request.keywords import Options

Location = str | os.PathLike[str]


class Request(NamedTuple):
    model: Location
    exporting: Mapping[str, Any]  # the keywords of `export` that were given
    prompts: Sequence[str] | None
    steering: Options  # control and IP-Adapter pictures, with their scales
    sizes: tuple[SizeRange, ...]
    guidance: tuple[float, float] | None
    steps: tuple[int, ...]
    gpu: int | None
    min_psnr: float | None


def like(request: Request, old: Bundle, gpu_here: int | None) -> Request:
    """Complete a request from the recipe of `old`. What its manifest does not hold must be given again."""
    manifest, recipe = old.manifest, old.manifest.recipe
    if manifest.provenance is None:
        raise BundleError(f"{old.root} is from {manifest.exported_by}, which recorded no recipe. Go without --like.")
    exporting, missing = _exporting(request, manifest.provenance)
    replaced = ("timesteps", "sigmas") if set(request.steps) - {manifest.defaults.num_inference_steps} else ()
    names = [name for name in manifest.provenance.defaults if name not in replaced]
    defaults = {name: getattr(manifest.defaults, name) for name in names}
    request = request._replace(exporting=exporting | {"defaults": defaults | exporting.get("defaults", {})})
    if recipe:
        missing += _missing_samples(request, recipe)
        request = request._replace(
            steering=_with_scales(request.steering, recipe),
            sizes=request.sizes or recipe.sizes,
            guidance=request.guidance or recipe.guidance,
            steps=request.steps or recipe.steps,
            gpu=request.gpu or recipe.gpu,
            min_psnr=recipe.min_psnr if request.min_psnr is None else request.min_psnr,
        )
    if missing:
        raise RequestError(
            f"A manifest holds no paths, prompts or pictures, so for {old.root} give {'; '.join(missing)}."
        )
    if recipe and not recipe.gpu and (request.gpu or gpu_here):
        return request  # the precision that suited a CPU does not suit a GPU
    return request._replace(exporting={"precision": manifest.precision, **request.exporting})


def _exporting(request: Request, made: Provenance) -> tuple[dict[str, Any], list[str]]:
    """Return the keywords of `export`, and the local sources that were not given again."""
    given, missing = request.exporting, []

    def location(source: Source, option: str) -> str:
        if source.on_hub and (hub_id := HubId.parse(source.name)):
            return str(hub_id._replace(revision=source.revision))
        missing.append(f"{option}, which was {source.name}")
        return ""

    found: dict[str, Any] = {"t5": made.t5, "prediction_type": made.prediction_type, "lora_rank": made.lora_rank}
    sources = {"ip_adapter": made.ip_adapter, "ip_encoder": made.ip_encoder}
    if Repository(request.model).file:  # a fine-tune may come in another form than its base
        sources["config"] = made.config
    else:
        found["variant"] = made.variant
    for keyword, source in sources.items():
        if source and keyword not in given:
            found[keyword] = location(source, f"--{keyword.replace('_', '-')}")
    if "loras" not in given:
        found["loras"] = {location(lora.source, f"--lora FILE:{lora.strength:g}"): lora.strength for lora in made.loras}
    found |= given
    for keyword, named in ("components", made.components), ("controlnets", made.controlnets):
        own = given.get(keyword, {})
        option = f"--{keyword.removesuffix('s')}"
        found[keyword] = {name: own.get(name) or location(each, f"{option} {name}=") for name, each in named.items()}
        found[keyword] |= own
    return found, missing


def _missing_samples(request: Request, recipe: Recipe) -> list[str]:
    wanted = {
        f"--prompts, which had {recipe.prompts}": recipe.prompts and request.prompts is None,
        f"--control for {', '.join(recipe.controlnets)}": recipe.controlnets
        and "control_image" not in request.steering,
        "--ip-image": recipe.ip_adapter_scale is not None and "ip_adapter_image" not in request.steering,
    }
    return [option for option, is_missing in wanted.items() if is_missing]


def _with_scales(steering: Options, recipe: Recipe) -> Options:
    scales: Options = {"ip_adapter_scale": recipe.ip_adapter_scale}
    given = steering.get("controlnet_conditioning_scale", {})
    if isinstance(given, Mapping):
        steering = steering | {"controlnet_conditioning_scale": {**recipe.controlnets, **given}}
    return scales | steering
