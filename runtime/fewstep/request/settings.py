"""From a caller's keywords to the checked settings of each picture."""

import secrets
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from fewstep import checks
from fewstep.errors import IgnoredSettingWarning, RequestError, invalid
from fewstep.io.images import Pixels
from fewstep.manifest import Manifest
from fewstep.manifest.model import Defaults
from fewstep.request.adapters import Adapters
from fewstep.request.canvas import Canvas
from fewstep.request.edit import Edit
from fewstep.request.options import Ignored, Option, Values
from fewstep.request.prompt import Prompt
from fewstep.request.references import Referencing, image_as_references
from fewstep.request.sampling import Sampling

MAX_PICTURES = 1024
MAX_SEED = 2**64 - 1

# Each may read what those before it have worked out: an image gives the size, and the size the shift.
RECORDS = (Prompt, Edit, Referencing, Adapters, Canvas, Sampling)


@dataclass(frozen=True, kw_only=True)
class Settings(Adapters, Referencing, Edit, Sampling, Canvas, Prompt):
    """All that decides one picture.

    As keywords of `Pipeline.generate`, these fields make it again. On a pipeline that has a plan, give a `plan`
    of None as "".
    """

    @property
    def size(self) -> tuple[int, ...]:
        """The width and height of the result. An edited image keeps its own, which `width` and `height` round up."""
        return self.image.array.shape[1::-1] if isinstance(self.image, Pixels) else (self.width, self.height)

    def at_size_of(self, pixels: Pixels) -> "Settings":
        """The settings with which the VAE reads a reference picture."""
        return replace(self, width=pixels.array.shape[1], height=pixels.array.shape[0])

    @property
    def batch_key(self) -> Hashable:
        return tuple(option.batch(getattr(self, name)) for name, option in self.options().items())


OPTIONS = Settings.options() | {
    "num_images_per_prompt": Option(checks.whole(1, MAX_PICTURES), "Pictures for each prompt.", 1, served=False)
}


def resolve(
    manifest: Manifest, prompt: object, options: Mapping[str, object], plan: str | None = None
) -> list[Settings]:
    """Check a request and return the settings of each picture.

    What it leaves out comes from the plan that it names, or else from `plan`, or else from the bundle.
    """
    given = {name: _checked(name, value) for name, value in {"prompt": prompt, **options}.items() if value is not None}
    copies, seed = given.pop("num_images_per_prompt", None), given.pop("seed", secrets.randbits(31))
    given["plan"] = plan = given.get("plan", plan) or None
    stored = manifest.plans[checks.choice("plan", plan, manifest.plans)].defaults if plan else manifest.defaults
    rows = _rows(given := image_as_references(manifest, given))
    copies = copies or (len(seed) if isinstance(seed, list) and len(rows) == 1 else 1)
    if len(rows) * copies > MAX_PICTURES:
        rule = f"with {len(rows)} prompts, that is over {MAX_PICTURES} pictures. Make several calls"
        raise invalid("num_images_per_prompt", copies, rule)
    seeds = _seeds(seed, len(rows) * copies)

    defaults: dict[str, Any] = {
        name: None if value is None else _checked(name, value) for name, value in msgspec.structs.asdict(stored).items()
    }
    for record in RECORDS:  # each is resolved once if it can be, so that a list of prompts reads a picture only once
        names = *record.options(), *record.also_reads
        varies = any(row.get(name) is not rows[0].get(name) for row in rows[1:] for name in names)
        shared = {} if varies else record.resolve(manifest, rows[0], defaults)
        rows = [{**row, **(record.resolve(manifest, row, defaults) if varies else shared)} for row in rows]
    pictures = [Settings(**defaults | rows[at // copies], seed=seed) for at, seed in enumerate(seeds)]
    _require_alike(pictures[::copies], options)
    if classes := manifest.classes:
        pictures = [replace(p, class_labels=p.seed % classes) if p.class_labels is None else p for p in pictures]
    for name, reason in dict.fromkeys(each for picture in pictures[::copies] for each in ignored(manifest, picture)):
        warnings.warn(IgnoredSettingWarning(f"{name} has no effect: {reason}.", param=name), stacklevel=4)
    return pictures


def ignored(manifest: Manifest, picture: Settings) -> list[Ignored]:
    """Return the settings of a picture that have no effect on it."""
    guided = manifest.is_guided(picture.guidance_scale)
    return [each for record in RECORDS for each in record.ignored(picture, manifest, guided)]


def resolve_defaults(manifest: Manifest, options: Values) -> Defaults:
    """Return the bundle's defaults with some replaced. The shift stays open unless given, as it may follow the size."""
    (picture,) = resolve(manifest, "", options)
    shift = manifest.defaults.shift if options.get("shift") is None else picture.shift
    return msgspec.structs.replace(msgspec.convert(picture, Defaults, from_attributes=True), shift=shift)


def _checked(name: str, value: object) -> Any:
    if (option := OPTIONS.get(name)) is None:
        raise RequestError(f"{name} is not a keyword of a request; they are {', '.join(OPTIONS)}.", param=name)
    if option.split and isinstance(value := option.split(value), list | range):
        if not 0 < len(value) <= MAX_PICTURES:
            raise RequestError(f"{name} has {len(value):,} values; give from 1 to {MAX_PICTURES:,}.", param=name)
        return [option.rule.check(name, item) for item in value]
    return option.rule.check(name, value)


def _require_alike(pictures: Sequence[Settings], options: Values) -> None:
    """Refuse a list whose values cannot share a batch, by the keyword that the caller gave it as."""

    def keyword(*names: str) -> str:
        return next((name for name in names if options.get(name) is not None), names[0])

    if len(sizes := {picture.size for picture in pictures}) > 1:
        param = keyword("image", "reference_images", "control_image")
        message = f"{param} has pictures of {len(sizes)} sizes; give them one size, or make a call for each."
        raise RequestError(message, param=param)
    for name, option in Settings.options().items():
        if len({option.batch(getattr(picture, name)) for picture in pictures}) > 1:
            param = keyword(name, "prompt_embeds" if name == "max_sequence_length" else "image")
            message = f"{param} differs in number, size or kind from one prompt to the next. Make a call for each."
            raise RequestError(message, param=param)


def _seeds(seed: int | list[int], count: int) -> list[int]:
    seeds = seed if isinstance(seed, list) else [seed + at for at in range(count)]
    if len(seeds) != count:
        raise RequestError(
            f"seed has {len(seeds)} values for {count} pictures; give one, or one for each.", param="seed"
        )
    if max(seeds) > MAX_SEED:
        raise invalid("seed", seed, f"it must be a whole number from 0, and no picture's may pass {MAX_SEED}")
    return seeds


def _rows(given: Values) -> list[dict[str, Any]]:
    """Return a row of values for each prompt. One that is not in a list holds for all."""
    lists = {name: value for name, value in given.items() if isinstance(value, list)}
    count = next(map(len, lists.values()), 1)
    for name, values in lists.items():
        if len(values) != count:
            message = f"{name} has {len(values)} values and {next(iter(lists))} has {count}; give one, or one for each."
            raise RequestError(message, param=name)
    return [{**given, **{name: values[at] for name, values in lists.items()}} for at in range(count)]
