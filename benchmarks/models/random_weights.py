"""Checkpoints with a published model's shapes and random weights. They show speed and parity, not quality."""

import json
import string
from pathlib import Path
from typing import Any

import diffusers
import tokenizers
import torch
import transformers
from accelerate import init_empty_weights
from safetensors.torch import save_file

from benchmarks.models.shapes import MODELS, Component

SHARD_BYTES = 2 * 1024**3
_NO_CHECKER = {"safety_checker": [None, None], "feature_extractor": [None, None], "requires_safety_checker": False}
# What a pipeline's index has besides its components.
INDEX_OPTIONS: dict[str, dict[str, Any]] = {
    "StableDiffusionPipeline": _NO_CHECKER,
    "LatentConsistencyModelPipeline": _NO_CHECKER,
    "Flux2KleinPipeline": {"is_distilled": True},
}
# Qwen3's format, for one message from a user.
CHAT_TEMPLATE = (
    "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n"
    "{{ '' if enable_thinking else '<think>\n\n</think>\n\n' }}"
)
TIED = ("encoder.embed_tokens.weight", "lm_head.weight")  # to the table of tokens


def write_random_model(
    name: str,
    folder: Path,
    *,
    tiny: bool = False,
    sparse: bool = False,
    dtype: torch.dtype = torch.float16,
    changes: dict[str, dict[str, Any] | None] | None = None,
) -> Path:
    """Write a diffusers folder. `changes` alters the configs of components, or with None leaves one out."""
    pipeline, components = MODELS[name]
    generator = torch.Generator("cuda" if torch.cuda.is_available() and not tiny else "cpu").manual_seed(0)
    index: dict[str, Any] = {"_class_name": pipeline} | INDEX_OPTIONS.get(pipeline, {})
    for part, component in components.items():
        change = (changes or {}).get(part, {})
        if change is None:
            index[part] = [None, None]
            continue
        index[part] = [component.library, component.class_name]
        config = component.config | (component.tiny if tiny else {}) | change
        if part.startswith("tokenizer"):
            _tokenizer(component.class_name, config).save_pretrained(folder / part)
        elif part == "scheduler":
            getattr(diffusers, component.class_name)(**config).save_pretrained(folder / part)
        else:
            write_network(folder / part, component, config, dtype, None if sparse else generator)
    (folder / "model_index.json").write_text(json.dumps(index, indent=2))
    return folder


def _tokenizer(class_name: str, config: dict[str, Any]) -> Any:
    """A real tokenizer with a vocabulary of single characters."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    if class_name == "Qwen2Tokenizer":
        vocabulary = {piece: at for at, piece in enumerate([*alphabet, "<|endoftext|>"])}
        tokenizer = transformers.Qwen2Tokenizer(vocabulary, [], chat_template=CHAT_TEMPLATE, **config)
        tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<think>", "</think>"])
        return tokenizer
    if class_name == "CLIPTokenizer":
        pieces = [*alphabet, *(f"{piece}</w>" for piece in alphabet), "<|startoftext|>", "<|endoftext|>"]
        return transformers.CLIPTokenizer({piece: at for at, piece in enumerate(pieces)}, [], **config)
    pieces = ["<pad>", "</s>", "<unk>", "\u2581", *string.ascii_letters, *string.digits, *string.punctuation]
    return transformers.T5Tokenizer([(piece, -1.0) for piece in pieces], extra_ids=0, **config)


def write_network(
    folder: Path, component: Component, config: dict[str, Any], dtype: torch.dtype, generator: torch.Generator | None
) -> None:
    with init_empty_weights():
        if component.library == "diffusers":
            network, stem = getattr(diffusers, component.class_name)(**config), "diffusion_pytorch_model"
            network.save_config(folder)
        else:
            kind = getattr(transformers, component.class_name)
            network, stem = kind(kind.config_class(**config)), "model"
            network.config.save_pretrained(folder)
    shards: list[dict[str, torch.Tensor]] = [{}]
    for name, tensor in network.state_dict().items():
        if name not in TIED:
            if sum(held.numel() for held in shards[-1].values()) * dtype.itemsize > SHARD_BYTES:
                shards.append({})
            shards[-1][name] = tensor
    files = [f"{stem}-{at + 1:05}-of-{len(shards):05}.safetensors" for at in range(len(shards))]
    for shard, file in zip(shards, files if len(shards) > 1 else [f"{stem}.safetensors"], strict=True):
        if generator is None:
            _write_zeros(folder / file, shard)
            continue
        drawn = {name: draw(name, tensor, generator).to(dtype).cpu().contiguous() for name, tensor in shard.items()}
        save_file(drawn, folder / file, metadata={"format": "pt"})
    if len(shards) > 1:
        weight_map = {name: file for shard, file in zip(shards, files, strict=True) for name in shard}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def _write_zeros(path: Path, tensors: dict[str, torch.Tensor]) -> None:
    """Write a safetensors file of bf16 zeros as a header and a hole, which takes no disk space."""
    header, end = {}, 0
    for name, tensor in tensors.items():
        start, end = end, end + 2 * tensor.numel()
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        stream.truncate(stream.tell() + end)


def draw(name: str, tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Keep activations near 1, and leave no parameter at a value that would hide its being dropped."""
    if not tensor.is_meta and not name.startswith("bn.running_"):
        return tensor
    noise = torch.randn(tensor.shape, generator=generator, device=generator.device)
    if tensor.ndim == 1:
        return 0.05 * noise + name.endswith(("weight", "running_var"))
    if name.endswith(("_embedding.weight", "shared.weight", "embed_tokens.weight", "relative_attention_bias.weight")):
        return noise
    # T5 does not scale its attention scores, so its queries are drawn smaller.
    return noise.mul_(tensor[0].numel() ** -0.5 / (8 if name.endswith("SelfAttention.q.weight") else 1))
