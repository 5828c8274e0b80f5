"""Token ids equal to transformers'."""

from typing import NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from fewstep.bundle import Bundle
from fewstep.manifest.model import TextEncoder


class Tokens(NamedTuple):
    ids: NDArray[np.int32]
    cut: str  # the end of the text, which did not fit


class Tokenizer:
    def __init__(self, bundle: Bundle, encoder: TextEncoder) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_file(str(bundle.path(encoder.tokenizer)))
        self._pad_id = encoder.pad_id

    def __call__(self, text: str, length: int) -> Tokens:
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        room = length - self._tokenizer.num_special_tokens_to_add(False)
        cut = text[encoding.offsets[room][0] :].strip() if len(encoding) > room else ""
        encoding.truncate(room)
        ids = self._tokenizer.post_process(encoding).ids
        return Tokens(np.array([ids + [self._pad_id] * (length - len(ids))], np.int32), cut)
