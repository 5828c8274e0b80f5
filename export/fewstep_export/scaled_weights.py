"""8-bit weights that are stored with scales. Each is widened and multiplied by its scale as it is read."""

import math
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from fewstep.errors import CheckpointError
from fewstep.io.tensor_files import FLOATS, Stored

# After a layer's name, the key of a scale and that of the weight which it multiplies.
_SCALES = {
    ".scale_weight": ".weight",  # ComfyUI, at first
    ".weight_scale": ".weight",  # ComfyUI, Black Forest Labs, Model Optimizer, compressed-tensors
    ".weight_scale_inv": ".weight",  # transformers' fp8 in blocks; despite the name, it multiplies
    ".weight._scale": ".weight._data",  # Quanto
}
# Flags, and the scales with which those tools round activations. A bundle's activations are not rounded.
_UNNEEDED = re.compile(r"(.*\.)?(scaled_fp8|comfy_quant|scale_input|input_scale|output_scale)")
# The formats that ComfyUI declares for a layer, and the methods that a config declares, which are such weights.
_COMFY_FORMATS = ("float8_e4m3fn", "float8_e5m2", "int8_tensorwise")
_METHODS = ("fp8", "fbgemm_fp8", "modelopt", "quanto", "compressed-tensors")
# The keys that other quantizations are known by.
_OTHERS = {
    r"bitsandbytes__nf4$": "bitsandbytes NF4",
    r"bitsandbytes__fp4$": "bitsandbytes FP4",
    r"\.SCB$": "bitsandbytes int8",
    r"\.weight_(scale_2|global_scale)$": "NVFP4",
    r"\.(wscales|smooth_factor)$": "SVDQuant (Nunchaku)",
    r"\.(qweight|weight_packed|weight\._data\._data)$": "packed 4-bit integers",
    r"\.pre_quant_scale$": "AWQ or SmoothQuant",
    r"\.weight_zero_point$": "integers with zero points",
}


class _ComfyLayer(msgspec.Struct):
    format: str = _COMFY_FORMATS[0]
    convrot: bool = False  # the weight is stored rotated
    params: dict[str, Any] = {}


class _ComfyHeader(msgspec.Struct):
    layers: dict[str, _ComfyLayer | str] = {}


def is_scale(key: str) -> bool:
    return key.endswith(tuple(_SCALES))


def require_readable_method(source: str, config: Mapping[str, Any]) -> None:
    """Check the quantization that a component's config declares."""
    declared = config.get("quantization_config")
    if isinstance(declared, dict) and (method := declared.get("quant_method", _METHODS[0])) not in _METHODS:
        raise _refusal(source, method)


def apply_scales(
    source: str, tensors: Mapping[str, Stored], metadata: Mapping[str, str], prefix: str = ""
) -> dict[str, Stored]:
    """Return one component's tensors with their scales applied. In its file, their keys have `prefix`."""
    for pattern, name in _OTHERS.items():
        if any(re.search(pattern, key) for key in tensors):
            raise _refusal(source, name)
    for layer, declared in _comfy_layers(source, tensors, metadata):
        if f"{layer.removeprefix(prefix)}.weight" in tensors:
            if declared.convrot or declared.params.get("convrot"):
                raise _refusal(source, f"{declared.format} with ConvRot")
            if declared.format not in _COMFY_FORMATS:
                raise _refusal(source, declared.format)

    result = {key: tensor for key, tensor in tensors.items() if not _UNNEEDED.fullmatch(key)}
    for scale_suffix, weight_suffix in _SCALES.items():
        for layer in [key.removesuffix(scale_suffix) for key in result if key.endswith(scale_suffix)]:
            if layer + weight_suffix in result:
                weight, scale = result.pop(layer + weight_suffix), result.pop(layer + scale_suffix)
                result[f"{layer}.weight"] = _scaled(source, layer, weight, scale)
    return result


def _comfy_layers(
    source: str, tensors: Mapping[str, Stored], metadata: Mapping[str, str]
) -> Iterator[tuple[str, _ComfyLayer]]:
    """A layer's format is JSON: in the file's metadata, or in a tensor of bytes beside the weight."""
    try:
        header = msgspec.json.decode(metadata.get("_quantization_metadata", "{}"), type=_ComfyHeader)
        for layer, declared in header.layers.items():
            yield layer, _ComfyLayer(declared) if isinstance(declared, str) else declared
        for key, tensor in tensors.items():
            if key.endswith(".comfy_quant") and tensor.dtype == "U8":
                yield key.removesuffix(".comfy_quant"), msgspec.json.decode(tensor.read().tobytes(), type=_ComfyLayer)
    except msgspec.DecodeError as error:
        raise CheckpointError(
            f"{source} is quantized in a way that cannot be read: {error}. Download it again."
        ) from error


def _scaled(source: str, layer: str, weight: Stored, scale: Stored) -> Stored:
    if weight.dtype not in (*FLOATS, "I8") or scale.dtype not in FLOATS:
        raise _refusal(source, f"{weight.dtype} weights and {scale.dtype} scales")
    # How many scales lie along each axis: one in all, one for each row, or one for each block.
    axes = len(weight.shape)
    counts = (*scale.shape, *[1] * axes)[:axes]
    blocks = [_block_size(size, count) for size, count in zip(weight.shape, counts, strict=True)]
    if 0 in blocks or math.prod(counts) != math.prod(scale.shape):
        raise _refusal(source, f"{list(scale.shape)} scales for the {list(weight.shape)} weights of {layer}")
    return Stored.by_rows(weight.shape, "F32", partial(_read_scaled, weight, scale, counts, blocks))


def _block_size(size: int, count: int) -> int:
    """Return how many weights share a scale, or 0 if none fits. It is a power of two; the last block may be short."""
    block = 1 << (math.ceil(size / max(count, 1)) - 1).bit_length()
    return block if math.ceil(size / block) == count else 0


def _read_scaled(
    weight: Stored, scale: Stored, counts: tuple[int, ...], blocks: list[int], rows: range
) -> NDArray[np.float32]:
    scales = scale.read().astype(np.float32).reshape(counts)
    for axis, indices in enumerate([rows, *map(range, weight.shape[1:])][: len(counts)]):
        if counts[axis] > 1:
            scales = scales.take(np.array(indices) // blocks[axis], axis)
    return np.multiply(weight.rows(rows), scales, dtype=np.float32)


def _refusal(source: str, quantization: str) -> CheckpointError:
    return CheckpointError(
        f"{source} is quantized with {quantization}, which is not implemented. "
        "Use the model in 16 bits, in plain or scaled fp8, or as GGUF."
    )
