"""The request that every front end takes: OpenAI's fields, and the extras that other diffusion servers use."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple, Self, cast

from msgspec import Meta

from fewstep import checks
from fewstep.checks import Rule
from fewstep.errors import brief
from fewstep.request.keywords import Options
from fewstep.request.options import Ignored
from fewstep.request.settings import OPTIONS
from fewstep.server.errors import invalid

MAX_N = 10
MAX_PARTIAL_IMAGES = 8
# Each value of a JSON list can take 20 times its length in memory, and no other thread runs while it is parsed.
_MAX_COMMAS = 100_000
# These steer OpenAI's own models and accounts. Clients send them, so they are taken and have no effect.
_OPENAI_ONLY = {"model", "quality", "style", "complexity", "input_fidelity", "moderation", "user", "safety_identifier"}

_SIZE = Annotated[str, Meta(pattern=r"^(auto|\d{1,6}x\d{1,6})\Z")]
# OpenAI's fields, and then the library's options. The pipeline checks what depends on the model.
RULES = {
    "n": checks.whole(1, MAX_N),
    "size": Rule(_SIZE, "auto or WIDTHxHEIGHT, as in 1024x768", "str"),
    "output_format": Rule(Literal["png", "jpeg", "webp"], "png, jpeg or webp", "str"),
    "output_compression": checks.whole(0, 100),
    "response_format": Rule(Literal["b64_json"], "b64_json, since the server keeps no pictures", "str"),
    "background": Rule(Literal["auto", "opaque"], "auto or opaque", "str"),
    "stream": checks.FLAG,
    "partial_images": checks.whole(0, MAX_PARTIAL_IMAGES),
} | {name: option.rule for name, option in OPTIONS.items() if option.served}


class ImageRequest(NamedTuple):
    options: Options  # the keywords for `Pipeline.prepare`
    prompt: str | None = None
    n: int = 1
    size: str = "auto"
    output_format: str = "png"
    output_compression: int = 100
    response_format: str = "b64_json"
    background: str = "auto"
    stream: bool = False
    partial_images: int = 0

    @property
    def ignored(self) -> list[Ignored]:
        unused = []
        if self.partial_images and not self.stream:
            unused.append(Ignored("partial_images", "previews are sent only with stream"))
        if self.output_compression != 100 and self.output_format == "png":
            unused.append(Ignored("output_compression", "it is for jpeg and webp"))
        return unused

    @classmethod
    def of(cls, fields: Mapping[str, object]) -> Self:
        """Check fields, whose values may be text, as in a form. A null one takes its default."""
        given = {
            name: _checked(name, value)
            for name, value in fields.items()
            if value is not None and name not in _OPENAI_ONLY
        }
        own = {name: given.pop(name) for name in cls._fields if name in given}
        if own.get("size", "auto") != "auto":
            given["width"], given["height"] = map(int, own["size"].split("x"))
        return cls(cast(Options, given | {"num_images_per_prompt": own.get("n")}), **own)


def json_fields(body: bytes) -> dict[str, Any]:
    advice = 'Send an object, as in {"prompt": "a fox"}.'
    if body.count(b",") > _MAX_COMMAS:
        raise invalid(None, f"The body has over {_MAX_COMMAS:,} commas, far more than any request needs. {advice}")
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise invalid(None, f"The body is not JSON ({error}). {advice}") from None
    if not isinstance(fields, dict):
        raise invalid(None, f"The body is {brief(fields)}. {advice}")
    return fields


def _checked(name: str, value: object) -> Any:
    if name not in RULES:
        # Ignoring a misspelt setting would return the wrong picture.
        raise invalid(None, f"{brief(name)} is not a field of this request; they are {', '.join(RULES)}.")
    if isinstance(value, str) and RULES[name].annotation.startswith(("Mapping", "Sequence")):
        with suppress(ValueError, RecursionError):  # a form holds a list or an object as JSON
            value = json.loads(value)
    return RULES[name].check(name, value, from_text=True)
