"""The options that say what to draw."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from fewstep import checks
from fewstep.errors import RequestError, invalid
from fewstep.io.arrays import Array
from fewstep.manifest import Manifest
from fewstep.request.embeddings import as_arrays, clip_lengths, encoder_outputs
from fewstep.request.emphasis import parse
from fewstep.request.options import Ignored, OptionRecord, Values, any_value, as_list, option
from fewstep.request.text import MAX_SEQUENCE_LENGTH, PROMPTS, Text

MAX_PROMPT_CHARACTERS = 20_000
SYNTAXES = ("plain", "weighted")

_NEGATIVES = tuple(f"negative_{name}" for name in PROMPTS)


def _text(help: str, flag: str | None, default: str | None = None) -> Any:
    return option(checks.TEXT, help, default, flag, any_value, split=as_list, any_plan=True)


def _embeds(name: str, axes: int, help: str) -> Any:
    rule, split = checks.Rule(Any, "an array", "ArrayLike"), partial(as_arrays, name, axes)
    return option(rule, help, None, None, any_value, split, any_plan=True, served=False)


@dataclass(frozen=True, kw_only=True)
class Prompt(OptionRecord):
    prompt: str = _text(f"What to draw, in up to {MAX_PROMPT_CHARACTERS:,} characters.", None, "")
    prompt_2: str | None = _text("Another prompt for the second text encoder.", "--prompt-2")
    prompt_3: str | None = _text("Another prompt for the third text encoder.", "--prompt-3")
    negative_prompt: str | None = _text("What to steer away from.", "--negative")  # SDXL tells None from ""
    negative_prompt_2: str | None = _text("Another negative prompt for the second text encoder.", "--negative-2")
    negative_prompt_3: str | None = _text("Another negative prompt for the third text encoder.", "--negative-3")
    prompt_syntax: str = option(
        checks.TEXT,
        "plain, or weighted for the WebUI's (word:1.3), BREAK and prompts past 77 tokens.",
        "plain",
        "--prompt-syntax",
        any_value,
        any_plan=True,
    )
    prompt_embeds: Array | None = _embeds("prompt_embeds", 2, "In place of a prompt, from diffusers' `encode_prompt`.")
    pooled_prompt_embeds: Array | None = _embeds(
        "pooled_prompt_embeds", 1, "With `prompt_embeds`, in SDXL, SD3 and FLUX.1."
    )
    negative_prompt_embeds: Array | None = _embeds("negative_prompt_embeds", 2, "In place of a negative prompt.")
    negative_pooled_prompt_embeds: Array | None = _embeds(
        "negative_pooled_prompt_embeds", 1, "With `negative_prompt_embeds`."
    )
    class_labels: int | None = option(
        checks.whole(0),
        "The class to draw, for a model that has classes. By default the seed picks one.",
        None,
        "--class-label",
        any_value,
        split=as_list,
        any_plan=True,
    )
    clip_skip: int | None = option(
        checks.whole(0), "Read CLIP this many layers earlier.", None, "--clip-skip", any_value, any_plan=True
    )
    max_sequence_length: int = option(
        checks.whole(1, MAX_SEQUENCE_LENGTH), "The number of T5 or Qwen3 tokens.", flag="--max-sequence-length"
    )

    @property
    def texts(self) -> tuple[Text, Text]:
        """The prompt and the negative prompt."""
        return _texts(vars(self))

    @classmethod
    def resolve(cls, manifest: Manifest, given: Values, defaults: Values) -> Values:
        if "class_labels" in given:
            if manifest.classes is None:
                raise invalid("class_labels", given["class_labels"], "this model has no classes. Leave it out")
            checks.integer("class_labels", given["class_labels"], 0, manifest.classes - 1)
        if not manifest.encoders and given.get("prompt"):
            raise invalid("prompt", given["prompt"], "this model reads no text. Leave it out")
        if manifest.encoders and not given.keys() & {"prompt", "prompt_embeds"}:
            raise RequestError("prompt is missing; give the text to make a picture of.", param="prompt")
        for name in given.keys() & {*PROMPTS, *_NEGATIVES}:
            _check_text(name, given[name])
        if "clip_skip" in given:
            layers = [one.layers for one in manifest.encoders if "clip_skip" in manifest.graphs[one.name].inputs]
            if not layers:
                raise invalid("clip_skip", given["clip_skip"], "this model reads none of CLIP's layers. Leave it out")
            checks.integer("clip_skip", given["clip_skip"], 0, min(layers) - 1)
        syntax = checks.choice("prompt_syntax", given.get("prompt_syntax", "plain"), SYNTAXES)
        if syntax == "weighted" and not manifest.emphasis:
            raise invalid("prompt_syntax", syntax, "this model has no text encoder that takes weights. Leave it out")
        tokens = given.get("max_sequence_length") or _embedded_tokens(manifest, given)
        resolved = {"max_sequence_length": tokens or defaults["max_sequence_length"]}
        for text in _texts({**given, **resolved}):
            _check_embeds(manifest, text)
            if text.weighted:
                _check_weights(manifest, text)
        return resolved

    def ignored(self, manifest: Manifest, guided: bool) -> Iterator[Ignored]:
        read = {encoder.prompt for encoder in manifest.encoders}
        for index, name in [*enumerate(PROMPTS), *enumerate(_NEGATIVES)]:
            if getattr(self, name) and index not in read:
                yield Ignored(name, "this bundle has no such text encoder")
            elif getattr(self, name) and name in _NEGATIVES and not guided:
                unguided = manifest.guidance != "classifier_free"
                yield Ignored(
                    name,
                    "this model does not read one"
                    if unguided
                    else f"the guidance is {1 - manifest.guidance_offset} or less",
                )
        if self.negative_prompt_embeds and not guided:
            yield Ignored("negative_prompt_embeds", "there is no unconditional pass")
        if self.prompt_embeds and self.clip_skip:
            yield Ignored("clip_skip", "the prompt is already encoded")
        if self.prompt_syntax == "weighted" and all(text.embeds for text in self.texts[: 1 + guided]):
            yield Ignored("prompt_syntax", "the prompt is already encoded")
        fixed_length = "tokens" not in manifest.graphs["conditioning"].ranges
        if fixed_length and self.max_sequence_length != manifest.defaults.max_sequence_length:
            yield Ignored("max_sequence_length", "this model has no T5")


def _texts(values: Values) -> tuple[Text, Text]:
    def text(prefix: str, clip_skip: int) -> Text:
        prompts = tuple(values.get(prefix + name) for name in PROMPTS)
        embeds, pooled = values.get(f"{prefix}prompt_embeds"), values.get(f"{prefix}pooled_prompt_embeds")
        weighted = values.get("prompt_syntax") == "weighted"
        return Text(prefix, prompts, embeds, pooled, weighted, clip_skip, values["max_sequence_length"])

    # As in diffusers, clip_skip does not apply to negative prompts.
    return text("", values.get("clip_skip") or 0), text("negative_", 0)


def _embedded_tokens(manifest: Manifest, given: Values) -> int | None:
    """Return the number of T5 tokens that embeddings have, if CLIP's are one chunk."""
    embeds = given.get("prompt_embeds") or given.get("negative_prompt_embeds")
    if not (embeds and "tokens" in manifest.graphs["conditioning"].ranges and all(e.padded for e in manifest.encoders)):
        return None
    return min(max(len(embeds.array) - clip_lengths(manifest)[0], 1), MAX_SEQUENCE_LENGTH)


def _check_embeds(manifest: Manifest, text: Text) -> None:
    name, pooled = f"{text.prefix}prompt_embeds", f"{text.prefix}pooled_prompt_embeds"
    if text.pooled and not text.embeds:
        raise RequestError(f"{pooled} goes with {name}; give both, or neither.", param=pooled)
    if text.embeds:
        if also := next((text.param(at) for at, prompt in enumerate(text.prompts) if prompt), None):
            raise RequestError(f"{name} takes the place of {also}; give only one of the two.", param=name)
        encoder_outputs(manifest, text)


def _check_weights(manifest: Manifest, text: Text) -> None:
    weighing = {name for group in manifest.emphasis for name in group}
    weighed = {text.param(encoder.prompt) for encoder in manifest.encoders if encoder.name in weighing}
    for param, words in {text.param(e.prompt): text.for_encoder(e.prompt) for e in manifest.encoders}.items():
        if any(span.weight != 1 for spans in parse(param, words) for span in spans) and param not in weighed:
            message = f"{param} has weights, and the text encoder that reads it takes none. Take them out."
            raise RequestError(message, param=param)


def _check_text(name: str, text: str) -> None:
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise RequestError(f"{name} has {len(text):,} characters; shorten it to {MAX_PROMPT_CHARACTERS:,}.", param=name)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        message = f"{name} has the broken character {text[error.start]!a} at position {error.start}; give valid UTF-8."
        raise RequestError(message, param=name) from error
