"""diffusers' converters, run on stand-ins so that no weight is in memory.

A stand-in's values say which tensor and row they belong to. What a converter makes of the stand-ins
is therefore a description of how to read each of diffusers' weights from the file.
"""

import re
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from diffusers.loaders import single_file_utils as converters
from numpy.typing import NDArray

from fewstep.errors import CheckpointError
from fewstep.io.tensor_files import Stored

_ROW_BITS = 32
# The FLUX converter splits a single block's first layer at the published width.
_FLUX_LINEAR1_ROWS = 7 * 3072
_FLUX2_KEY = "single_stream_modulation.lin.weight"
# diffusers takes any FLUX.2 for dev. These are by the width of the text that they read.
_KLEINS = {7680: "black-forest-labs/FLUX.2-klein-4B", 12288: "black-forest-labs/FLUX.2-klein-9B"}
# Where diffusers takes a shape for a model that predicts v, the model of that shape which predicts epsilon.
_EPSILON_TWINS = {"v2": "stabilityai/stable-diffusion-2-1-base"}


def base_model(
    tensors: Mapping[str, Stored], denoiser: Mapping[str, Stored], predicts_epsilon: Callable[[], bool]
) -> str | None:
    """Return the Hub id of the published model whose shape a checkpoint has."""
    try:
        kind = converters.infer_diffusers_model_type({**tensors, **_prefixed(_original_spelling(denoiser))})
    except (LookupError, UnboundLocalError):
        return None
    if kind == "v1" and "input_blocks.0.0.weight" not in denoiser:
        return None  # that is diffusers' answer for all that it does not know
    if kind == "v1" and "label_emb.0.0.weight" in denoiser:
        kind = "xl_base"  # diffusers knows SDXL by a text encoder, which a file may lack
    if kind == "flux-2-dev" and "txt_in.weight" in denoiser:
        return _KLEINS.get(denoiser["txt_in.weight"].shape[-1])
    if kind in _EPSILON_TWINS and predicts_epsilon():
        return _EPSILON_TWINS[kind]
    return converters.DIFFUSERS_DEFAULT_PIPELINE_PATHS[kind]["pretrained_model_name_or_path"]


def convert(source: str, tensors: Mapping[str, Stored], config: Mapping[str, Any]) -> dict[str, Stored]:
    """Rename one component's tensors. Those that the converter drops keep their names, to be reported as unused."""
    keys = list(tensors := _original_spelling(tensors))
    splits = _FLUX2_KEY not in tensors
    stand_ins = {
        key: _stand_in(number, tensors[key].shape, splits and _is_linear1(key)) for number, key in enumerate(keys)
    }
    try:
        converted = _run_converter(stand_ins, config)
    except (KeyError, IndexError, RuntimeError, ValueError) as error:
        raise CheckpointError(
            f"{source} does not fit its config ({type(error).__name__}: {error}). Name the right one with --config."
        ) from error
    result, unused = {}, dict(tensors)
    for name, marks in converted.items():
        key = keys[int(marks.flatten()[0]) >> _ROW_BITS]
        result[name] = _described(tensors[key], marks.numpy() % 2**_ROW_BITS)
        unused.pop(key, None)
    return unused | result


def _original_spelling(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """ComfyUI saves the `scale` of FLUX's norms as their `weight`."""
    return {re.sub(r"(\.(query|key)_norm)\.weight$", r"\1.scale", key): tensor for key, tensor in tensors.items()}


def _run_converter(stand_ins: dict[str, torch.Tensor], config: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    if "zero_convs.0.0.weight" in stand_ins:
        names = converters.DIFFUSERS_TO_LDM_MAPPING["controlnet"]["addition_embed_type"]  # its converter skips SDXL's
        sizes = {name: stand_ins[key] for name, key in names.items() if key in stand_ins}
        return converters.convert_controlnet_checkpoint(stand_ins, config) | sizes
    if "input_blocks.0.0.weight" in stand_ins:
        return converters.convert_ldm_unet_checkpoint(_prefixed(stand_ins), config)
    if "x_embedder.proj.weight" in stand_ins:
        return converters.convert_sd3_transformer_checkpoint_to_diffusers(stand_ins)
    if _FLUX2_KEY in stand_ins:
        return converters.convert_flux2_transformer_checkpoint_to_diffusers(stand_ins)
    if "cap_embedder.1.weight" in stand_ins:
        return converters.convert_z_image_transformer_checkpoint_to_diffusers(stand_ins)
    if "img_in.weight" in stand_ins:
        return converters.convert_flux_transformer_checkpoint_to_diffusers(stand_ins)
    if "decoder.conv_in.weight" in stand_ins:
        return converters.convert_ldm_vae_checkpoint(stand_ins, config)
    return converters.convert_open_clip_checkpoint(SimpleNamespace(config=SimpleNamespace(**config)), stand_ins, "")


def _prefixed(tensors: Mapping[str, Any]) -> dict[str, Any]:
    return {converters.LDM_UNET_KEY + key: tensor for key, tensor in tensors.items()}


def _is_linear1(key: str) -> bool:
    return key.startswith("single_blocks.") and ".linear1." in key


def _stand_in(number: int, shape: tuple[int, ...], is_split: bool) -> torch.Tensor:
    rows = shape[0] if shape else 1
    length = _FLUX_LINEAR1_ROWS if is_split else rows
    marks = (number << _ROW_BITS) + torch.arange(length) * rows // length
    return marks.reshape(length, *[1] * (len(shape) - 1))


def _described(tensor: Stored, rows: NDArray[np.int64]) -> Stored:
    """Return a weight that reads `tensor` in the order that a converter left its stand-in's `rows` in."""
    if rows.ndim == 2 and rows.shape[1] > 1:  # it was transposed
        return Stored(tensor.shape[::-1], tensor.dtype, lambda: np.ascontiguousarray(tensor.read().T))
    distinct = rows.reshape(-1)[np.diff(rows.reshape(-1), prepend=-1) != 0]
    # A converter drops trailing axes where a 1x1 convolution becomes a linear layer.
    shape = (len(distinct), *tensor.shape[1 : rows.ndim])
    return Stored(shape, tensor.dtype, partial(_read_rows, tensor, distinct, shape))


def _read_rows(tensor: Stored, rows: NDArray[np.int64], shape: tuple[int, ...]) -> NDArray[Any]:
    """Read only the rows that are wanted, so that a layer which is split in four is not widened four times."""
    span = range(rows.min(), rows.max() + 1)
    array = tensor.rows(span)
    return (array if np.array_equal(rows, span) else array[rows - span.start]).reshape(shape)
