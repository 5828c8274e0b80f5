"""One side of a picture's guidance, its prompt or its negative prompt, with all that decides its encoding."""

from typing import NamedTuple

from fewstep.io.arrays import Array

MAX_SEQUENCE_LENGTH = 512
# The most chunks of 77 CLIP tokens in a weighted prompt. Engines reserve memory for this many.
MAX_CHUNKS = 16
# An encoder with an attention mask reads a multiple of this many tokens, as Z-Image does, so XLA compiles few lengths.
TOKEN_BLOCK = 32
# In the order of the text encoders that read them.
PROMPTS = ("prompt", "prompt_2", "prompt_3")


class Text(NamedTuple):
    prefix: str  # of its keywords: "negative_", or empty
    prompts: tuple[str | None, ...]
    embeds: Array | None
    pooled: Array | None
    weighted: bool
    clip_skip: int
    max_sequence_length: int

    def for_encoder(self, index: int) -> str:
        """As in diffusers, an empty prompt for a later encoder means the first."""
        return self.prompts[index] or self.prompts[0] or ""

    def param(self, index: int = 0) -> str:
        """Return the keyword whose text an encoder reads."""
        return self.prefix + PROMPTS[index if self.prompts[index] else 0]
