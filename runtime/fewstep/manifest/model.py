"""What the pipeline needs to know about a model, beyond its graphs."""

from typing import Literal

from fewstep.manifest.graphs import File, Positive, Record


class TextEncoder(Record, frozen=True):
    name: str  # also the name of its graph
    prompt: Literal[0, 1, 2]  # which of prompt, prompt_2 and prompt_3 it reads
    tokenizer: File
    pad_id: int
    length: Positive | None  # None: the request's max_sequence_length
    layers: Positive


class Latent(Record, frozen=True):
    channels: Positive
    scale: Positive  # pixels per latent cell, along a side
    patch: Positive  # the sides of a latent are multiples of this
    tile: Positive  # the side of a tile, in cells, when the VAE works in tiles
    variational: bool  # whether encoding a picture draws noise
    packed: bool = False  # whether diffusers holds latents patch by patch, and so draws each step's noise in that order


# How the guidance scale acts: through a second pass, as an input of the network, or not at all.
Guidance = Literal["classifier_free", "embedded", "none"]


class Editing(Record, frozen=True):
    """The defaults of image-to-image and inpainting."""

    strength: float
    masked_strength: float
    keeps_steps: bool = False  # in image-to-image, LCM takes all its steps, over a part of its grid


class Defaults(Record, frozen=True):
    width: int
    height: int
    num_inference_steps: int
    guidance_scale: float
    sampler: str
    max_sequence_length: int
    schedule: str = "diffusers"
    shift: float | None = None  # None: the scheduler's own
