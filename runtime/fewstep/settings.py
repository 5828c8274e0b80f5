"""What a caller may ask for, and the checked settings of each picture."""

import math
import numbers
import reprlib
import secrets
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any, TypedDict

import msgspec

from fewstep.errors import RequestError
from fewstep.manifest import Manifest
from fewstep.manifest.graphs import Ranges
from fewstep.manifest.model import Defaults, Latent
from fewstep.sampling.samplers import SAMPLERS
from fewstep.sampling.schedules import SCHEDULES, default_shift

MAX_PICTURES = 1024
MAX_PROMPT_CHARACTERS = 20_000
MAX_STEPS = 1000
MAX_SEQUENCE_LENGTH = 512
MAX_GUIDANCE = 100
MAX_SEED = 2**64 - 1

Texts = str | Sequence[str]


class Options(TypedDict, total=False):
    """The keywords of `Pipeline.generate`. One that is left out, or None, takes the bundle's default."""

    prompt_2: Texts | None
    prompt_3: Texts | None
    negative_prompt: Texts | None
    negative_prompt_2: Texts | None
    negative_prompt_3: Texts | None
    width: int | None
    height: int | None
    num_inference_steps: int | None
    guidance_scale: float | None
    num_images_per_prompt: int | None
    seed: int | None
    sampler: str | None
    schedule: str | None
    shift: float | None
    sigmas: Sequence[float] | None
    plan: str | None
    clip_skip: int | None
    max_sequence_length: int | None


class Settings(msgspec.Struct, frozen=True):
    """All that decides one picture. As keywords of `Pipeline.generate`, these fields make it again."""

    prompt: str
    prompt_2: str | None
    prompt_3: str | None
    negative_prompt: str
    negative_prompt_2: str | None
    negative_prompt_3: str | None
    width: int
    height: int
    num_inference_steps: int
    guidance_scale: float
    seed: int
    sampler: str
    schedule: str
    shift: float
    sigmas: tuple[float, ...] | None
    plan: str | None
    clip_skip: int | None
    max_sequence_length: int

    @property
    def prompts(self) -> tuple[str, str, str]:
        """The text for each encoder. As in diffusers, an empty one means the first."""
        return self.prompt, self.prompt_2 or self.prompt, self.prompt_3 or self.prompt

    @property
    def negative_prompts(self) -> tuple[str, str, str]:
        first = self.negative_prompt
        return first, self.negative_prompt_2 or first, self.negative_prompt_3 or first


def resolve(manifest: Manifest, prompt: Texts, options: Options) -> list[Settings]:
    """Check a request, fill in the bundle's defaults and return the settings of each picture."""
    for name in options:
        _choice("A keyword", name, Options.__annotations__)
    given = {name: value for name, value in options.items() if value is not None}
    sigmas = _sigmas(given["sigmas"], given.get("num_inference_steps")) if "sigmas" in given else None
    if sigmas:
        given["num_inference_steps"] = len(sigmas)
    overrides = {name: given[name] for name in Defaults.__struct_fields__ if name in given}
    chosen = msgspec.structs.replace(manifest.defaults, **overrides)
    chosen = checked_defaults(chosen, manifest.latent, manifest.graphs["denoiser"].ranges)

    prompts = _texts("prompt", prompt, len(prompt) if isinstance(prompt, list | tuple) else 1)
    copies = _integer("num_images_per_prompt", given.get("num_images_per_prompt", 1), 1, MAX_PICTURES)
    count = _integer("The number of pictures", len(prompts) * copies, 1, MAX_PICTURES)
    texts = {
        name: _texts(name, given.get(name, ""), len(prompts))
        for name in ("prompt_2", "prompt_3", "negative_prompt", "negative_prompt_2", "negative_prompt_3")
    }
    seed = _integer("seed", given.get("seed", secrets.randbits(31)), 0, MAX_SEED - count + 1)
    image_tokens = chosen.width * chosen.height // (manifest.latent.scale * manifest.latent.patch) ** 2
    layers = min(encoder.layers for encoder in manifest.encoders if "clip_skip" in manifest.graphs[encoder.name].inputs)

    shared: dict[str, Any] = msgspec.structs.asdict(chosen) | {
        "shift": default_shift(manifest.schedule, image_tokens) if chosen.shift is None else chosen.shift,
        "sigmas": sigmas,
        "plan": _choice("plan", given["plan"], manifest.plans) if "plan" in given else None,
        "clip_skip": _integer("clip_skip", given["clip_skip"], 0, layers - 1) if "clip_skip" in given else None,
    }
    return [
        Settings(
            prompt=prompts[at // copies],
            prompt_2=texts["prompt_2"][at // copies] or None,
            prompt_3=texts["prompt_3"][at // copies] or None,
            negative_prompt=texts["negative_prompt"][at // copies],
            negative_prompt_2=texts["negative_prompt_2"][at // copies] or None,
            negative_prompt_3=texts["negative_prompt_3"][at // copies] or None,
            seed=seed + at,
            **shared,
        )
        for at in range(count)
    ]


def checked_defaults(values: Defaults, latent: Latent, ranges: Ranges) -> Defaults:
    """Check the settings that a bundle has defaults for, given its denoiser's ranges."""
    return Defaults(
        width=_side("width", values.width, latent, ranges),
        height=_side("height", values.height, latent, ranges),
        num_inference_steps=_integer("num_inference_steps", values.num_inference_steps, 1, MAX_STEPS),
        guidance_scale=_number("guidance_scale", values.guidance_scale, 0, MAX_GUIDANCE),
        sampler=_choice("sampler", values.sampler, SAMPLERS),
        max_sequence_length=_integer("max_sequence_length", values.max_sequence_length, 1, MAX_SEQUENCE_LENGTH),
        schedule=_choice("schedule", values.schedule, SCHEDULES),
        shift=None if values.shift is None else _number("shift", values.shift, 0.01, 100),
    )


def _integer(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise RequestError(f"{name} is {reprlib.repr(value)}; it must be a whole number from {low} to {high}.")
    return int(value)


def _number(name: str, value: object, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not low <= value <= high:  # type: ignore[operator]
        raise RequestError(f"{name} is {reprlib.repr(value)}; it must be a number from {low} to {high}.")
    return float(value)


def _choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        known = f"it must be one of {', '.join(choices)}" if choices else "this bundle has none, so leave it out"
        raise RequestError(f"{name} is {reprlib.repr(value)}; {known}.")
    return value


def _side(name: str, value: object, latent: Latent, ranges: Ranges) -> int:
    low, high = (cells * latent.scale for cells in ranges[f"latent_{name}"])
    side, multiple = _integer(name, value, low, high), latent.scale * latent.patch
    if side % multiple:
        below = side - side % multiple
        raise RequestError(f"{name} is {side}; it must be a multiple of {multiple}. Try {below} or {below + multiple}.")
    return side


def _texts(name: str, value: object, count: int) -> list[str]:
    texts: list[Any] = list(value) if isinstance(value, list | tuple) else [value] * count
    if len(texts) != count:
        raise RequestError(f"{name} has {len(texts)} texts and prompt has {count}; give one string, or one for each.")
    for text in texts:
        if not isinstance(text, str):
            raise RequestError(f"{name} is {reprlib.repr(value)}; it must be a string or a list of strings.")
        if len(text) > MAX_PROMPT_CHARACTERS:
            raise RequestError(f"{name} has {len(text):,} characters; shorten it to {MAX_PROMPT_CHARACTERS:,}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"{name} has the broken character {text[error.start]!a} at position {error.start}; give valid UTF-8."
            ) from error
    return texts


def _sigmas(value: object, steps: object) -> tuple[float, ...]:
    if isinstance(value, str) or not isinstance(value, Collection) or not 0 < len(value) <= MAX_STEPS:
        raise RequestError(f"sigmas is {reprlib.repr(value)}; it must be a list of 1 to {MAX_STEPS} numbers.")
    sigmas = tuple(_number("A sigma", sigma, 0, 1) for sigma in value)
    if any(sigma <= lower + 1e-9 for sigma, lower in pairwise([math.inf, *sigmas, 0.0])):
        raise RequestError(f"sigmas is {reprlib.repr(sigmas)}; they must fall and stay above 0, which is added last.")
    if steps not in (None, len(sigmas)):
        raise RequestError(f"num_inference_steps is {steps!r} and there are {len(sigmas)} sigmas; give only one.")
    return sigmas
