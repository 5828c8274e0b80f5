"""Scaled fp8 and GGUF files give the bundle of the weights that they stand for."""

import json
import shutil

import diffusers
import gguf
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

import fewstep
from fewstep.errors import CheckpointError
from fewstep.io.tensor_files import Stored
from fewstep.lora.files import read_lora
from fewstep.metrics import psnr
from fewstep_calibration.diffusers_pipeline import load_pipeline
from fewstep_export.checkpoint import Checkpoint
from fewstep_export.export import export
from fewstep_export.gguf_files import open_gguf
from fewstep_export.scaled_weights import apply_scales
from tests import single_files
from tests.loras import OPTIONS, PROMPT, fresh_pipeline

KINDS = gguf.GGMLQuantizationType
E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def as_bytes(**declared):
    return np.frombuffer(json.dumps(declared).encode(), np.uint8)


def in_memory(arrays):
    names = {np.dtype(E4M3): "F8_E4M3", np.dtype("uint8"): "U8", np.dtype("int8"): "I8"}
    return {key: Stored(a.shape, names.get(a.dtype, "F32"), lambda a=a: a) for key, a in arrays.items()}


def digests(bundle):
    return {name: graph.weights and graph.weights.digest for name, graph in bundle.graphs().items()}


def scaled(tensors, weight_key, scale_key, dtype=E4M3, axis=None, beside=None):
    """Return the tensors with each matrix quantized, and those that they then stand for."""
    stored, meant = {}, dict(tensors)
    for key, array in tensors.items():
        if array.ndim != 2 or not key.endswith(".weight"):
            stored[key] = array
            continue
        layer, array = key.removesuffix("weight"), array.astype(np.float32)
        scale = np.asarray(np.abs(array).max(axis, keepdims=axis is not None) / 100)
        stored |= {layer + weight_key: (array / scale).astype(dtype), layer + scale_key: scale}
        stored |= {layer + name: value for name, value in (beside or {}).items()}
        meant[key] = stored[layer + weight_key].astype(np.float32) * scale
    return stored, meant


ONE = np.ones((), np.float32)
FORMS = {
    "comfy-old": ("weight", "scale_weight", E4M3, None, {"scale_input": ONE}),
    "comfy": ("weight", "weight_scale", E5M2, None, {"comfy_quant": as_bytes(format="float8_e5m2")}),
    "comfy-int8": ("weight", "weight_scale", np.int8, 1, {"comfy_quant": as_bytes(format="int8_tensorwise")}),
    "rows": ("weight", "weight_scale", E4M3, 1, {"input_scale": ONE}),
    "quanto": ("weight._data", "weight._scale", E4M3, 1, {"input_scale": ONE, "output_scale": ONE}),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_scaled_transformer_under_its_original_names(models, tmp_path, form):
    folder, bundles = models.checkpoint("tiny:flux-dev"), []
    stored, meant = scaled(single_files.denoiser(folder), *FORMS[form])
    for name, tensors in [("stored", stored | {"scaled_fp8": np.zeros(2, E4M3)}), ("meant", meant)]:
        save_file(single_files.prefixed("model.diffusion_model.", tensors), path := tmp_path / f"{name}.safetensors")
        bundles.append(export(folder, tmp_path / name, precision="fp32", components={"transformer": path}))
    assert digests(bundles[0]) == digests(bundles[1])


def test_a_scaled_component_in_a_folder(models, tmp_path):
    folder, bundles = shutil.copytree(models.checkpoint("tiny"), tmp_path / "model"), []
    (path,), config = folder.glob("transformer/*.safetensors"), folder / "transformer" / "config.json"
    plain = json.loads(config.read_text())
    for at, tensors in enumerate(scaled(single_files.component(folder, "transformer"), "weight", "weight_scale_inv")):
        save_file(tensors, path)
        config.write_text(json.dumps(plain | {"quantization_config": {"quant_method": "fp8"}}))
        bundles.append(export(folder, tmp_path / str(at)))
    assert digests(bundles[0]) == digests(bundles[1])
    config.write_text(json.dumps(plain | {"quantization_config": {"quant_method": "torchao"}}))
    with pytest.raises(CheckpointError, match="quantized with torchao"):
        export(folder, tmp_path / "refused")


@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from([1, 128, 512]), st.sampled_from([1, 128, 512]))
def test_scales_in_blocks_whose_last_may_be_cut(rows, columns, tall, wide):
    scales = np.random.default_rng(0).random((-(-rows // tall), -(-columns // wide)), np.float32)
    tensors = in_memory({"a.weight": np.ones((rows, columns), E4M3), "a.weight_scale_inv": scales})
    (weight,) = apply_scales("It", tensors, {}).values()
    expected = scales.repeat(tall, 0).repeat(wide, 1)[:rows, :columns]
    np.testing.assert_array_equal(weight.read(), expected)
    np.testing.assert_array_equal(weight.rows(range(rows // 2, rows)), expected[rows // 2 :])


@pytest.mark.parametrize(
    ("arrays", "header", "name"),
    [
        ({"a.weight.quant_state.bitsandbytes__nf4": ONE}, None, "bitsandbytes NF4"),
        ({"a.weight_scale_2": ONE}, None, "NVFP4"),
        ({"a.wscales": ONE, "a.qweight": ONE}, None, "SVDQuant"),
        ({"a.comfy_quant": as_bytes(format="int8_tensorwise", convrot=True)}, None, "ConvRot"),
        ({}, {"layers": {"model.a": {"format": "mxfp8"}}}, "mxfp8"),
        ({}, {"layers": []}, "cannot be read"),
        ({"a.weight_scale": np.ones(3, np.float32)}, None, r"\[3\] scales for the \[8, 8\] weights of a"),
        ({"a.weight_scale": np.ones(8, np.uint8)}, None, "U8 scales"),
    ],
)
def test_other_quantizations_are_refused_by_name(arrays, header, name):
    metadata = {"_quantization_metadata": json.dumps(header)} if header else {}
    with pytest.raises(CheckpointError, match=name):
        apply_scales("It", in_memory({"a.weight": np.ones((8, 8), E4M3)} | arrays), metadata, "model.")


def write_gguf(path, architecture, tensors, kinds, *, reshape=False):
    """Quantize the tensors that hold whole blocks, with each kind in turn. Return those that the file stands for."""
    writer, meant = gguf.GGUFWriter(path, architecture), {}
    for at, (key, array) in enumerate(tensors.items()):
        kind, data = kinds[at % len(kinds)], array.astype(np.float32)
        if reshape and array.ndim > 1 and array.size % 32 == 0:
            data = data.reshape(-1, 32)
            writer.add_array(f"comfy.gguf.orig_shape.{key}", array.shape)
        kind = kind if data.ndim > 1 and data.shape[-1] % 32 == 0 else KINDS.F32
        writer.add_tensor(key, blocks := gguf.quantize(data, kind), raw_dtype=kind)
        meant[key] = gguf.dequantize(blocks, kind).reshape(array.shape)
    save_gguf(writer)
    return meant


def save_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_gguf_files_give_diffusers_picture(models, tmp_path):
    folder = models.checkpoint("tiny")
    pipeline, kinds = fresh_pipeline(folder), [KINDS.Q8_0, KINDS.Q4_0, KINDS.Q5_1, KINDS.BF16, KINDS.F16]
    denoiser = single_files.denoiser(folder)
    write_gguf(tmp_path / "sd3.gguf", "sd3", denoiser | {"pos_embed": denoiser["pos_embed"][0]}, kinds)
    meant = write_gguf(tmp_path / "unused.gguf", "sd3", denoiser, kinds)
    pipeline.transformer = diffusers.SD3Transformer2DModel.from_single_file(
        {key: torch.tensor(array) for key, array in meant.items()}, config=str(folder), subfolder="transformer"
    )

    # The names come from llama.cpp's own table.
    t5, names = single_files.component(folder, "text_encoder_3"), gguf.TensorNameMap(gguf.MODEL_ARCH.T5ENCODER, 2)
    renamed = {new: key for key in t5 if (new := names.get_name(key, [".weight"]))}
    meant = write_gguf(tmp_path / "t5.gguf", "t5encoder", {new: t5[key] for new, key in renamed.items()}, kinds)
    for new, key in renamed.items():
        pipeline.text_encoder_3.get_parameter(key).data = torch.tensor(meant[new])

    components = dict.fromkeys(["vae", "text_encoder", "text_encoder_2"], folder)
    components["text_encoder_3"] = tmp_path / "t5.gguf"
    export(tmp_path / "sd3.gguf", tmp_path / "bundle", precision="fp32", config=folder, components=components)
    options = OPTIONS | {"max_sequence_length": 16}
    with fewstep.load(tmp_path / "bundle", device="cpu") as loaded:
        picture = loaded.generate(PROMPT, seed=0, **options).images[0]
    assert psnr(picture, pipeline(PROMPT, generator=torch.Generator().manual_seed(0), **options).images[0]) >= 70


def test_a_unet_whose_kernels_were_reshaped_into_blocks(models, tmp_path):
    folder = models.checkpoint("tiny:sdxl")
    meant = write_gguf(tmp_path / "a.gguf", "sdxl", single_files.denoiser(folder), [KINDS.Q8_0], reshape=True)
    save_file(meant, tmp_path / "a.safetensors")
    bundles = [
        export(folder, path.with_name(path.suffix[1:]), components={"unet": path})
        for path in list(tmp_path.glob("a.*"))
    ]
    assert digests(bundles[0]) == digests(bundles[1])


@pytest.mark.parametrize("name", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"])
def test_blocks_are_widened_as_diffusers_widens_them(tmp_path, name):
    from diffusers.quantizers.gguf.utils import GGUFParameter, dequantize_gguf_tensor

    kind, writer = KINDS[name], gguf.GGUFWriter(tmp_path / "a.gguf", "flux")
    blocks = np.random.default_rng(0).integers(16, 48, (3, 2 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    writer.add_tensor("a", blocks, raw_dtype=kind)
    save_gguf(writer)
    theirs = dequantize_gguf_tensor(GGUFParameter(torch.tensor(blocks), quant_type=kind)).float().numpy()
    # diffusers multiplies in 16 bits.
    np.testing.assert_allclose(open_gguf(tmp_path / "a.gguf").tensors["a"].read(), theirs, atol=abs(theirs).max() / 500)


def test_what_cannot_take_a_gguf_file_says_so(models, tmp_path):
    folder, path = models.checkpoint("tiny"), tmp_path / "a.gguf"
    write_gguf(path, "sd3", {"a": np.ones((32, 32))}, [KINDS.Q8_0])
    with pytest.raises(CheckpointError, match="GGUF weights, which only export reads"):
        load_pipeline(Checkpoint(str(path), prefer_fp16=False, config=folder), torch.float32, t5=True)
    with pytest.raises(CheckpointError, match="is a GGUF file"):
        read_lora(path)
    whole = path.read_bytes()
    for length in (4, 20, 60, len(whole) - 100):
        path.write_bytes(whole[:length])
        with pytest.raises(CheckpointError, match="cannot be read as GGUF"):
            export(path, tmp_path / "bundle", config=folder)
    path.write_bytes(whole)
    with pytest.raises(CheckpointError, match="--config is the file"):
        export(path, tmp_path / "bundle", config=folder / "model_index.json")
    path.write_text("<html>Sign in</html>")
    with pytest.raises(CheckpointError, match="is not a GGUF file"):
        export(path, tmp_path / "bundle", config=folder)
