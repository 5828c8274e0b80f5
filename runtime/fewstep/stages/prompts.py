"""The per-prompt stage: text to encoder outputs, cached on the device."""

import functools
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewstep.bundle import Bundle
from fewstep.errors import RequestError
from fewstep.lora.registry import Applied
from fewstep.request.embeddings import encoder_outputs
from fewstep.request.settings import Settings
from fewstep.request.text import Text
from fewstep.stages.executor import Executor, Tensors
from fewstep.stages.tokens import Tokenizers, Tokens, whole_blocks

# An SD3 prompt takes 2.4 MB across its three encoders, and one of FLUX.2-klein 16 MB.
CACHED_PROMPTS, CACHED_BYTES = 64, 300_000_000


class Encoding(NamedTuple):
    outputs: Tensors
    truncated: str  # the end of the text, which did not fit


# One prompt, as each encoder saw it.
Encoded = dict[str, Encoding]


class PromptEncoder:
    def __init__(self, bundle: Bundle, executor: Executor) -> None:
        self._manifest, self._executor = bundle.manifest, executor
        self._tokens = functools.lru_cache(CACHED_PROMPTS)(Tokenizers(bundle))
        self._cache: OrderedDict[Hashable, Tensors] = OrderedDict()
        self._cached_bytes = 0
        self.keeps_all = False  # for a tool that comes back to a fixed set of prompts

    def check(self, pictures: Sequence[Settings]) -> None:
        """Raise if a weighted prompt has too many chunks. It does not touch the device."""
        for text in (text for picture in pictures for text in picture.texts if text.weighted and not text.embeds):
            self._tokens(text)

    def encode(self, pictures: Sequence[Settings], loras: Applied, *, negative: bool) -> list[Encoded]:
        """Encode each picture's prompt and then, if asked, each one's negative prompt."""
        texts = [picture.texts[side] for side in range(1 + negative) for picture in pictures]
        tokens = {text: self._tokens(text) for text in texts if not text.embeds}
        chunks: dict[Text, dict[str, list[Tensors]]] = {text: {} for text in tokens}
        for encoder in self._manifest.encoders:  # outermost, so that low-memory mode loads each once
            for text, each in tokens.items():
                own = each[encoder.name]
                chunks[text][encoder.name] = [self._run(encoder.name, text, ids, own.used, loras) for ids in own.ids]
        encoded = {text: self._joined(text, tokens[text], chunks[text], loras) for text in tokens}
        return [encoded.get(text) or self._given(text) for text in texts]

    def clear(self) -> None:
        self._cache.clear()
        self._cached_bytes = 0

    def _given(self, text: Text) -> Encoded:
        outputs = encoder_outputs(self._manifest, text) if text.embeds else {}
        upload = self._executor.backend.upload
        return {name: Encoding({key: upload(x) for key, x in arrays.items()}, "") for name, arrays in outputs.items()}

    def _run(self, encoder: str, text: Text, ids: NDArray[np.int32], used: int, loras: Applied) -> Tensors:
        """Encode one chunk. It is cached by its ids, so a prompt whose weights change runs no encoder again."""
        mask = (np.arange(min(whole_blocks(used), len(ids))) < used).astype(np.int32)
        offered = {"ids": ids[None], "mask": mask[None], "clip_skip": np.array([text.clip_skip], np.int32)}
        arrays = {name: array for name, array in offered.items() if name in self._executor.graphs[encoder].inputs}

        def run() -> Tensors:
            inputs = {name: self._executor.backend.upload(array) for name, array in arrays.items()}
            return self._executor.run(encoder, inputs | loras.inputs.get(encoder, {}))

        return self._cached((encoder, loras.keys.get(encoder), *(array.tobytes() for array in arrays.values())), run)

    def _joined(
        self, text: Text, tokens: Mapping[str, Tokens], chunks: Mapping[str, list[Tensors]], loras: Applied
    ) -> Encoded:
        """Put each encoder's chunks end to end, and apply the weights. The first chunk gives the pooled summary."""
        backend, outputs = self._executor.backend, {name: dict(each[0]) for name, each in chunks.items()}
        for name, each in chunks.items():
            if len(each) > 1:
                states = backend.concat([chunk["hidden"] for chunk in each])
                outputs[name]["hidden"] = backend.reshape(states, [1, -1, states.shape[2]])
                outputs[name]["checksum"] = backend.concat([chunk["checksum"] for chunk in each])
        for group in self._manifest.emphasis:
            if any((tokens[name].weights != 1).any() for name in group):
                weigh = functools.partial(self._weighed, text, {name: (outputs[name], tokens[name]) for name in group})
                for name, states in self._cached((text, *map(loras.keys.get, group), group), weigh).items():
                    outputs[name]["hidden"] = states
        return {name: Encoding(each, tokens[name].truncated) for name, each in outputs.items()}

    def _weighed(self, text: Text, group: Mapping[str, tuple[Tensors, Tokens]]) -> Tensors:
        """Multiply each token's state by its weight, and scale each chunk back to the mean that it had.

        This is done on the host, once for a prompt, so it needs nothing of a graph or an engine.
        """
        backend, weighed, before, after = self._executor.backend, {}, np.zeros(1), np.zeros(1)
        self._executor.require_finite((name, outputs["checksum"]) for name, (outputs, _) in group.items())
        for name, (outputs, tokens) in group.items():
            states = backend.download(outputs["hidden"]).astype(np.float32).reshape(*tokens.ids.shape, -1)
            sums, weighed[name] = states.sum(2, np.float64), states * tokens.weights[..., None]
            before, after = before + sums.sum(1), after + (sums * tokens.weights).sum(1)
        with np.errstate(all="ignore"):
            gains = np.divide(before, after).astype(np.float32)[:, None, None]
            arrays = {name: (x * gains).astype(group[name][0]["hidden"].dtype) for name, x in weighed.items()}
        if not all(np.isfinite(array).all() for array in arrays.values()):
            message = f"{text.param()} has weights that take its embedding out of range. Bring them closer to 1."
            raise RequestError(message, param=text.param())
        return {name: backend.upload(array.reshape(1, -1, array.shape[2])) for name, array in arrays.items()}

    def _cached(self, key: Hashable, make: Callable[[], Tensors]) -> Tensors:
        if key in self._cache:
            self._cache.move_to_end(key)
            return self._cache[key]
        made = self._cache[key] = make()
        self._cached_bytes += _size(made)
        most = CACHED_PROMPTS * len(self._manifest.encoders)
        while not self.keeps_all and (len(self._cache) > most or self._cached_bytes > CACHED_BYTES):
            self._cached_bytes -= _size(self._cache.popitem(last=False)[1])
        return made


def _size(tensors: Tensors) -> int:
    return sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors.values())
