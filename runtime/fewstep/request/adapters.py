"""The options that add to the model for one request: LoRAs, ControlNets and an IP-Adapter."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from fewstep import checks
from fewstep.errors import RequestError, brief, invalid
from fewstep.io.images import Pixels
from fewstep.lora.strengths import STRENGTHS
from fewstep.manifest import Manifest
from fewstep.manifest.adapters import MAX_CONTROLS
from fewstep.request.adapter_pictures import control_pictures, ip_picture
from fewstep.request.options import OptionRecord, Values, any_value, as_list, option, same_presence

MAX_SCALE = 10
# The default of each option that has a value for each ControlNet.
_PER_CONTROLNET = {"controlnet_conditioning_scale": 1.0, "control_guidance_start": 0.0, "control_guidance_end": 1.0}


def _by_name(low: float, high: float) -> checks.Rule:
    one = checks.real(low, high)
    words = f'{one.words}, or one for each ControlNet by its name, as in {{"depth": 0.5}}'
    return checks.Rule(one.type | dict[str, one.type], words, "Mapping[str, float] | float")  # type: ignore[name-defined]


def _same_items(values: Mapping[str, float]) -> Hashable:
    return frozenset(values.items())


@dataclass(frozen=True, kw_only=True)
class Adapters(OptionRecord):
    loras: dict[str, float] = option(STRENGTHS, "Strengths, by the names given to `load`.", {}, batch=_same_items)
    # At the size of the result.
    control_image: dict[str, Pixels] = option(
        checks.Rule(Any, "pictures", "Mapping[str, ImageSource] | ImageSource"),
        "An edge, depth or other map for each ControlNet to use, by its name.",
        {},
        batch=tuple,
        split=as_list,
        served=False,
    )
    controlnet_conditioning_scale: dict[str, float] = option(
        _by_name(-MAX_SCALE, MAX_SCALE),
        "How strongly all ControlNets act, or each by name. By default 1.",
        {},
        None,
        any_value,
    )
    control_guidance_start: dict[str, float] = option(
        _by_name(0, 1), "The share of the steps after which they start. By default 0.", {}, batch=_same_items
    )
    control_guidance_end: dict[str, float] = option(
        _by_name(0, 1), "The share of the steps by which they end. By default 1.", {}, batch=_same_items
    )
    # Cropped and scaled for its encoder.
    ip_adapter_image: Pixels | None = option(
        checks.Rule(Any, "a picture", "ImageSource"),
        "A picture for the IP-Adapter to read as a prompt.",
        None,
        batch=same_presence,
        split=as_list,
        served=False,
    )
    ip_adapter_scale: float | None = option(
        checks.real(-MAX_SCALE, MAX_SCALE), "How strongly it acts. By default 1.", None, batch=any_value
    )

    def controlled_steps(self, controlnet: str, steps: int) -> list[int]:
        """Return the steps that lie wholly within a ControlNet's range, by diffusers' arithmetic."""
        start, end = self.control_guidance_start[controlnet], self.control_guidance_end[controlnet]
        within = [step for step in range(steps) if step / steps >= start and (step + 1) / steps <= end]
        if not within:
            param, value = ("control_guidance_start", start) if start else ("control_guidance_end", end)
            rule = f"none of the {steps} steps lies wholly between {start:g} and {end:g}, so {controlnet} would not run"
            raise invalid(param, value, f"{rule}. Widen that range")
        return within

    @classmethod
    def resolve(cls, manifest: Manifest, given: Values, defaults: Values) -> Values:
        require_adapters(manifest, given)
        return {**_controls(manifest, given), **_image_prompt(manifest, given)}


# The options of ControlNets and the IP-Adapter.
STEERING_OPTIONS = Adapters.options().keys() - {"loras"}


def require_adapters(manifest: Manifest, given: Values) -> None:
    """Refuse pictures for which the bundle has no network, without reading them."""
    pictures, names = given.get("control_image", {}), ", ".join(manifest.controlnets)
    named = isinstance(pictures, Mapping)
    if "ip_adapter_image" in given and manifest.ip_adapter is None:
        message = "ip_adapter_image is given, and this bundle has no IP-Adapter. Export it with --ip-adapter FILE."
        raise RequestError(message, param="ip_adapter_image")
    if not manifest.controlnets and (not named or pictures):
        message = "control_image is given, and this bundle has no ControlNet. Export it with --controlnet NAME=MODEL."
        raise RequestError(message, param="control_image")
    if not named and len(manifest.controlnets) > 1:
        message = f"control_image must give each picture by the name of its ControlNet, from {names}."
        raise RequestError(message, param="control_image")
    if named and (unknown := [name for name in pictures if name not in manifest.controlnets]):
        raise invalid("control_image", list(pictures), f"this bundle has no {brief(unknown[0])}. Choose from {names}")
    if named and len(pictures) > MAX_CONTROLS:
        raise invalid("control_image", list(pictures), f"a picture may use at most {MAX_CONTROLS} ControlNets")


def _controls(manifest: Manifest, given: Values) -> Values:
    if not isinstance(sources := given.get("control_image", {}), Mapping):
        sources = dict.fromkeys(manifest.controlnets, sources)  # a bundle's only one need not be named
    resolved: dict[str, Any] = {}
    for param, default in _PER_CONTROLNET.items():
        value = given.get(param, {})
        by_name = value if isinstance(value, dict) else dict.fromkeys(sources or ["a ControlNet"], value)
        for name in by_name.keys() - sources.keys():
            raise invalid(param, value, f"control_image has no picture for {name:.40}. Give one, or leave this out")
        resolved[param] = dict.fromkeys(sources, default) | by_name
    return {**resolved, **(control_pictures(manifest, given, sources) if sources else {"control_image": {}})}


def _image_prompt(manifest: Manifest, given: Values) -> Values:
    if "ip_adapter_image" not in given:
        if "ip_adapter_scale" in given:
            rule = "there is no ip_adapter_image. Give one, or leave this out"
            raise invalid("ip_adapter_scale", given["ip_adapter_scale"], rule)
        return {}
    side = int(manifest.graphs["ip_encoder"].inputs["image"].shape[-1])
    picture = ip_picture(given["ip_adapter_image"], side)
    return {"ip_adapter_image": picture, "ip_adapter_scale": given.get("ip_adapter_scale", 1.0)}
