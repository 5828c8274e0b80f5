"""Saving a checkpoint's tokenizer as the one file that the runtime needs."""

import os
import re
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import normalizers

from fewstep.errors import CheckpointError
from fewstep_export.checkpoint import Checkpoint

# Where Unicode's private characters start. No vocabulary has them, and no normalizer changes them.
_PRIVATE = 0xF0000


class Tokenizer(NamedTuple):
    json: str
    pad_id: int
    length: int
    template: tuple[str, str] = ("", "")


def read_tokenizer(
    checkpoint: Checkpoint, component: str, class_name: str, vocabulary: int, chat: Mapping[str, Any] | None = None
) -> Tokenizer:
    """Let transformers assemble the tokenizer, since its configs add tokens that the vocabulary files lack.

    With `chat`, the prompt is a user's message, and these are the options of the chat template.
    """
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # else it warns that PyTorch is missing
    import transformers

    folder: Path = checkpoint.tokenizer_folder(component)
    try:
        source = getattr(transformers, class_name).from_pretrained(folder, local_files_only=True)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise CheckpointError(f"{folder} cannot be read as a {class_name}: {error}. Download it again.") from error
    tokenizer = tokenizers.Tokenizer.from_str(source.backend_tokenizer.to_str())
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if (largest := max(tokenizer.get_vocab().values())) >= vocabulary:
        raise CheckpointError(
            f"{component} has token id {largest}, and its encoder has {vocabulary} embeddings. "
            "Use the tokenizer that was published with the encoder."
        )
    if not isinstance(length := source.model_max_length, int) or length < 2:
        raise CheckpointError(f"{component} sets model_max_length to {length!r}; it must be 2 or more. Correct it.")
    if words := checkpoint.added_words(component.replace("tokenizer", "text_encoder")):
        _add_words(tokenizer, {word: len(vectors) for word, vectors in words.items()}, vocabulary)
    template = ("", "") if chat is None else _rendered_template(source, component, chat)
    return Tokenizer(tokenizer.to_str(), source.pad_token_id, length, template)


def _rendered_template(source: Any, component: str, options: Mapping[str, Any]) -> tuple[str, str]:
    """Return the text before and after a user's message, so that the runtime needs no template engine."""
    way_out = f"Use the tokenizer that was published with the model, with --component {component}=FOLDER."

    def render(content: str) -> str:
        messages = [{"role": "user", "content": content}]
        return source.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)

    try:
        before, _, after = render(chr(_PRIVATE)).partition(chr(_PRIVATE))
        wraps = all(render(probe) == before + probe + after for probe in ("", " A <b> 'c' {d}\n"))
    except Exception as error:  # transformers' and jinja's share no narrower base
        raise CheckpointError(f"{component} has no chat template that can be rendered ({error}). {way_out}") from error
    if not wraps or source.pad_token_id is None or {source.padding_side, source.truncation_side} != {"right"}:
        raise CheckpointError(f"{component} must leave a prompt as it is, and pad and truncate its end. {way_out}")
    return before, after


def _add_words(tokenizer: tokenizers.Tokenizer, counts: Mapping[str, int], first_id: int) -> None:
    """Make each word stand for its count of new ids, in order from `first_id`.

    A word may be in the vocabulary already, or part of another. So the new tokens are private characters, which the
    normalizer puts where the word stands alone.
    """
    tokenizer.add_tokens([chr(_PRIVATE)])
    spare = first_id - tokenizer.get_vocab()[chr(_PRIVATE)]  # rows that the encoder has and the tokenizer never uses
    tokens = [chr(_PRIVATE + at) for at in range(spare + sum(counts.values()))]
    normalizer, unused, rules = tokenizer.normalizer or normalizers.Sequence([]), iter(tokens[spare:]), {}
    for word, count in counts.items():
        pattern = rf"(?<!\w){re.escape(normalizer.normalize_str(word).strip())}(?!\w)"
        if pattern in rules:
            raise CheckpointError(f"The tokenizer reads {word} and another embedding's name as one. Merge only one.")
        rules[pattern] = " ".join(islice(unused, count))
    longest_first = sorted(rules, key=len, reverse=True)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizer, *(normalizers.Replace(tokenizers.Regex(pattern), rules[pattern]) for pattern in longest_first)]
    )
    tokenizer.add_tokens(tokens)
