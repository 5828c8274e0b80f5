"""Token ids: transformers' for a plain prompt, and the WebUI's chunks and weights for a weighted one."""

import functools
from collections.abc import Sequence
from itertools import count, groupby, takewhile
from typing import NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from fewstep.bundle import Bundle
from fewstep.errors import BundleError, RequestError
from fewstep.manifest.model import TextEncoder
from fewstep.request.embeddings import clip_lengths
from fewstep.request.emphasis import Sections, Span, parse
from fewstep.request.text import MAX_CHUNKS, TOKEN_BLOCK, Text

# A full chunk ends at its last comma, if that is among this many last tokens.
COMMA_REACH = 20


class Tokens(NamedTuple):
    """Each array has a row for each chunk."""

    ids: NDArray[np.int32]
    weights: NDArray[np.float32]
    truncated: str  # the end of the text, which did not fit
    used: int = 0  # how many of the last chunk's are not padding


class _Token(NamedTuple):
    id: int
    weight: float
    start: int  # in the text without its syntax


# Tokens that stay in one chunk: a single one, or the vectors of a textual inversion.
_Word = list[_Token]


class Tokenizers:
    """Those of all of a bundle's text encoders. Threads may share them."""

    def __init__(self, bundle: Bundle) -> None:
        self._manifest = bundle.manifest
        self._tokenizers = {encoder: Tokenizer(bundle, encoder) for encoder in bundle.manifest.encoders}

    def __call__(self, text: Text) -> dict[str, Tokens]:
        tokens, chunked = {}, {}
        for encoder, tokenizer in self._tokenizers.items():
            words, length = text.for_encoder(encoder.prompt), encoder.length or text.max_sequence_length
            if not text.weighted:
                tokens[encoder.name] = tokenizer(words, length)
                continue
            sections = parse(param := text.param(encoder.prompt), words)
            if encoder.length is None:
                tokens[encoder.name] = tokenizer.weighted(sections, length)
            elif "hidden" in self._manifest.graphs[encoder.name].outputs:
                chunked[encoder] = tokenizer.chunked(sections, length)
                self._require_few_enough(param, len(chunked[encoder].ids), length)
            else:  # only the first chunk's summary is read
                tokens[encoder.name] = tokenizer.chunked(sections, length, most=1)
        # The denoiser reads these side by side, so one that has a shorter prompt gets empty chunks.
        most = max((len(each.ids) for each in chunked.values()), default=0)
        for encoder, (ids, weights, *_) in chunked.items():
            empty, missing = self._tokenizers[encoder]("", ids.shape[1]), most - len(ids)
            ids, weights = np.vstack([ids, *[empty.ids] * missing]), np.vstack([weights, *[empty.weights] * missing])
            tokens[encoder.name] = Tokens(ids, weights, "")
        return tokens

    def _require_few_enough(self, param: str, chunks: int, length: int) -> None:
        if chunks > (most := clip_lengths(self._manifest)[1] // length):
            way_out = "Shorten it, or use fewer BREAKs"
            if most < chunks <= MAX_CHUNKS:
                way_out = f"It is from fewstep 0.2.0: export it again for up to {MAX_CHUNKS}, or shorten the prompt"
            message = f"{param} makes {chunks} chunks of {length - 2} tokens, and this bundle takes {most}. {way_out}."
            raise RequestError(message, param=param)


class Tokenizer:
    def __init__(self, bundle: Bundle, encoder: TextEncoder) -> None:
        path = bundle.path(encoder.tokenizer)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise BundleError(f"{path} cannot be read: {error}. Upgrade tokenizers, or export again.") from error
        self._encoder = encoder
        # CLIP puts a start and an end token around a text, T5 an end token, and Qwen3 neither.
        marks = self._tokenizer.encode("").ids
        self._start, self._end = marks[:-1], marks[-1:]
        self._added = self._tokenizer.get_added_tokens_decoder()
        added = {token.content: at for at, token in self._added.items()}
        # A textual inversion of several vectors has the tokens <name>, <name>_1 and so on. The first stands for all.
        self._series = {
            at: [at, *(added[name] for name in takewhile(added.__contains__, (f"{word}_{n}" for n in count(1))))]
            for word, at in added.items()
            if f"{word}_1" in added
        }

    def __call__(self, text: str, length: int) -> Tokens:
        before, after = self._encoder.template
        text = before + text + after  # as in diffusers, a prompt that is too long loses the template's end first
        tokens = self._truncated(text, self._words(self._tokenizer, [[Span(text, 1.0)]])[0], length)
        return tokens._replace(truncated=tokens.truncated.removesuffix(after.rstrip()) or tokens.truncated)

    def weighted(self, sections: Sections, length: int) -> Tokens:
        """Tokenize for an encoder that reads a prompt in one piece, in which BREAK means nothing."""
        words = [word for section in self._words(self._literal, sections) for word in section]
        return self._truncated(_text_of(sections), words, length)

    def chunked(self, sections: Sections, length: int, most: int | None = None) -> Tokens:
        """Tokenize for an encoder that reads a prompt in chunks of `length`, of which `most` are kept."""
        *broken, last = self._words(self._literal, sections)
        slots, comma = length - len(self._start + self._end), self._tokenizer.token_to_id(",</w>")
        filled = [*broken, last] if last or not broken else broken  # a BREAK at the end starts no chunk
        chunks = [chunk for words in filled for chunk in _wrapped(words, slots, comma)]
        dropped = next((chunk for chunk in chunks[most:] if chunk), []) if most else []
        return self._padded(_text_of(sections), chunks[:most], length, dropped)

    @functools.cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        """To transformers "!" is CLIP-G's padding token. To the WebUI it is text, so both CLIPs chunk alike."""
        tokenizer = tokenizers.Tokenizer.from_str(self._tokenizer.to_str())
        tokenizer.encode_special_tokens = True
        return tokenizer

    def _words(self, tokenizer: tokenizers.Tokenizer, sections: Sections) -> list[list[_Word]]:
        found: list[list[_Word]] = []
        offset = 0
        for spans in sections:
            found.append([])
            for text, weight in spans:
                encoding = tokenizer.encode(text, add_special_tokens=False)
                pairs = zip(encoding.ids, encoding.offsets, strict=True)
                # The tokens of an embedding that came with a LoRA all lie at the place of its name.
                for (added, (start, _)), run in groupby(pairs, lambda pair: (pair[0] in self._added, pair[1])):
                    word = [
                        _Token(each, weight, offset + start) for at, _ in run for each in self._series.get(at, [at])
                    ]
                    found[-1] += [word] if added else [[token] for token in word]
                offset += len(text)
        return found

    def _truncated(self, text: str, words: Sequence[_Word], length: int) -> Tokens:
        tokens, slots = [token for word in words for token in word], length - len(self._start + self._end)
        length = length if self._encoder.padded else whole_blocks(min(len(tokens), slots))
        return self._padded(text, [tokens[:slots]], length, tokens[slots:])

    def _padded(self, text: str, chunks: Sequence[list[_Token]], length: int, dropped: list[_Token]) -> Tokens:
        ids, weights = (
            np.full((len(chunks), length), self._encoder.pad_id, np.int32),
            np.ones((len(chunks), length), "f"),
        )
        for row, chunk in enumerate(chunks):
            marked = [*self._start, *(token.id for token in chunk), *self._end]
            ids[row, : len(marked)] = marked
            weights[row, len(self._start) :][: len(chunk)] = [token.weight for token in chunk]
        return Tokens(ids, weights, text[dropped[0].start :].strip() if dropped else "", len(marked))


def whole_blocks(tokens: int) -> int:
    return tokens + -tokens % TOKEN_BLOCK


def _text_of(sections: Sections) -> str:
    return "".join(span.text for spans in sections for span in spans)


def _wrapped(words: Sequence[_Word], slots: int, comma: int | None) -> list[list[_Token]]:
    """Fill chunks of `slots` tokens. A phrase that begins near a chunk's end and would be split moves to the next."""
    chunks: list[list[_Token]] = [[]]
    for word in words:
        if len(full := chunks[-1]) == slots:
            ends = [at + 1 for at in range(max(0, slots - COMMA_REACH), slots) if full[at].id == comma]
            end = ends[-1] if ends and word[0].id != comma else slots
            chunks[-1:] = full[:end], full[end:]
        if chunks[-1] and len(chunks[-1]) + len(word) > slots:
            chunks.append([])
        for token in word:
            if len(chunks[-1]) == slots:  # an embedding of more vectors than a chunk holds
                chunks.append([])
            chunks[-1].append(token)
    return chunks
