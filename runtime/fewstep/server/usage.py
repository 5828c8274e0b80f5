"""OpenAI's `usage`, which gateways read to meter their clients."""

from typing import NamedTuple

from tokenizers import Tokenizer

from fewstep.bundle import Bundle
from fewstep.request.settings import Settings


class Usage(NamedTuple):
    """The tokens of a request's inputs, and of one of its pictures."""

    text_tokens: int
    image_tokens: int
    picture_tokens: int

    def body(self, pictures: int) -> dict[str, object]:
        read, made = self.text_tokens + self.image_tokens, pictures * self.picture_tokens
        details = {"text_tokens": self.text_tokens, "image_tokens": self.image_tokens}
        return {
            "input_tokens": read,
            "input_tokens_details": details,
            "output_tokens": made,
            "total_tokens": read + made,
        }


class Meter:
    """Counts text in the first text encoder's tokens, and pictures in the denoiser's patches."""

    def __init__(self, bundle: Bundle) -> None:
        first, latent = bundle.manifest.encoders[:1], bundle.manifest.latent
        self._tokenizers = [Tokenizer.from_file(str(bundle.path(encoder.tokenizer))) for encoder in first]
        self._patch_pixels = latent.multiple**2

    def usage(self, picture: Settings, *, edit: bool) -> Usage:
        texts = [text for text in (picture.prompt, picture.negative_prompt) if text]
        tokens = sum(len(each.encode(text, add_special_tokens=False)) for each in self._tokenizers for text in texts)
        patches = picture.width * picture.height // self._patch_pixels
        referenced = sum(each.array[..., 0].size for each in picture.reference_images) // self._patch_pixels
        return Usage(tokens, referenced or patches * edit, patches)
