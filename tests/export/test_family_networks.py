"""The UNet, FLUX and autoencoder graphs against their references, and their room in fp16."""

import copy
import json
import shutil
from pathlib import Path

import diffusers
import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch
import transformers
from diffusers.training_utils import EMAModel
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file, save_file

import fewstep
from fewstep.bundle import Bundle
from fewstep.errors import CheckpointError, RequestError
from fewstep.metrics import psnr, relative_error
from fewstep_export.export import export
from fewstep_export.graph import FLOAT16, GraphBuilder
from fewstep_export.layers import attention
from tests.reference import reference_picture, reference_pipeline

TOLERANCE = 2e-5
FP16_MAX = 65504
PROMPT, SMALL = "a red circle", {"width": 64, "height": 64, "seed": 1, "num_inference_steps": 2}
TIMESTEPS = np.array([875.0, 250.0], np.float32)


def cases(*names):
    return pytest.mark.parametrize("name", [f"{kind}:{name}" for kind in ("tiny", "published") for name in names])


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def run(root, name, *, every_value=False, **inputs):
    """Run a graph on those of the inputs that it has."""
    bundle = Bundle(root)
    graph = bundle.manifest.graphs[name]
    return run_model(ir.external_data.load_to_model(ir.load(bundle.graph_path(graph))), inputs, every_value)


def run_model(model, inputs, every_value):
    if every_value:
        model.graph.outputs.extend(node.outputs[0] for node in model.graph if not node.outputs[0].is_graph_output())
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    results = session.run(
        None, {x.name: np.asarray(inputs[x.name]).astype(x.dtype.numpy()) for x in model.graph.inputs}
    )
    return {output.name: result for output, result in zip(session.get_outputs(), results, strict=True)}


def last_prediction(root, latents, *, every_value=False, **inputs):
    """Run the conditioning graph at `TIMESTEPS`, and the denoiser at the last of them."""
    conditioning = run(root, "conditioning", timesteps=TIMESTEPS, **inputs)
    feeds = {key: value[-len(latents) :] for key, value in conditioning.items()}
    return run(root, "denoiser", every_value=every_value, latents=latents, **feeds)


@cases("sd15", "sdxl", "flux-dev")
def test_clip(models, name):
    reference = reference_pipeline(models.checkpoint(name))
    ids = reference.tokenizer(["", "Wow! a fox"], padding="max_length", return_tensors="pt").input_ids
    outputs = reference.text_encoder(ids, output_hidden_states=True)
    key, expected = {
        "sd15": ("hidden", outputs.last_hidden_state),
        "sdxl": ("hidden", outputs.hidden_states[-2]),
        "flux-dev": ("pooled", outputs.pooler_output),
    }[name.partition(":")[2]]
    assert relative_error(run(models.bundle(name), "clip_l", ids=ids, clip_skip=[0])[key], expected) < TOLERANCE


@cases("sd15", "lcm-sd15", "sdxl", "lcm-sdxl")
def test_unet(models, name):
    reference = reference_pipeline(models.checkpoint(name))
    config, width = reference.unet.config, reference.text_encoder.config.hidden_size
    latents, states, pooled = normal(2, 4, 9, 14), normal(2, 77, config.cross_attention_dim), normal(2, width)
    scales, size = torch.tensor([1.5, 8.0]), [72, 112]
    expected = reference.unet(
        latents,
        torch.tensor(TIMESTEPS[-1]),
        states,
        timestep_cond=config.time_cond_proj_dim and reference.get_guidance_scale_embedding(scales - 1, 256),
        added_cond_kwargs={"text_embeds": pooled, "time_ids": torch.tensor([[*size, 0, 0, *size]] * 2)},
    ).sample
    text = {"clip_l_hidden": states[..., :width], "clip_g_hidden": states[..., width:], "clip_g_pooled": pooled}
    outputs = last_prediction(models.bundle(name), latents, guidance=scales, size=size, prompted=[1, 1], **text)
    assert relative_error(outputs["prediction"], expected) < TOLERANCE


def flux_case(reference):
    config, scales = reference.transformer.config, torch.tensor([1.5, 3.5])
    latents, states = normal(2, 16, 6, 10), normal(2, 7, config.joint_attention_dim)
    pooled = normal(2, config.pooled_projection_dim)
    packed = reference.transformer(
        reference._pack_latents(latents, *latents.shape),
        states,
        pooled,
        torch.full([2], TIMESTEPS[-1] / 1000),
        img_ids=reference._prepare_latent_image_ids(2, 3, 5, "cpu", torch.float32),
        txt_ids=torch.zeros(7, 3),
        guidance=scales if config.guidance_embeds else None,
    ).sample
    inputs = {"latents": latents, "t5_hidden": states, "clip_l_pooled": pooled, "guidance": scales}
    return inputs, reference._unpack_latents(packed, 48, 80, 8)


@cases("flux-schnell", "flux-dev")
def test_flux(models, name):
    inputs, expected = flux_case(reference_pipeline(models.checkpoint(name)))
    assert relative_error(last_prediction(models.bundle(name), **inputs)["prediction"], expected) < TOLERANCE


def autoencoder_errors(root, vae, *, every_value=False):
    """Return the relative errors of the decoder and the encoder, and all that the two graphs gave."""
    scale, shift = vae.config.scaling_factor, vae.config.shift_factor or 0
    latents = normal(2, vae.config.latent_channels, 3, 5)
    pixels = np.random.default_rng(0).integers(0, 256, (2, 24, 40, 3), np.uint8)
    encoded = vae.encode(torch.tensor(pixels).permute(0, 3, 1, 2) / 127.5 - 1)
    if "latent_dist" in encoded:
        mean, deviation = encoded.latent_dist.mean, encoded.latent_dist.std
        moments = torch.cat([(mean - shift) * scale, 2 * (deviation * scale).log()], 1)
    else:
        moments = (encoded.latents - shift) * scale
    outputs = run(root, "decoder", every_value=every_value, latents=latents)
    decoding = relative_error(outputs["image"], vae.decode(latents / scale + shift).sample)
    more = run(root, "image_encoder", every_value=every_value, cells=pixels.reshape(2, 3, 8, 5, 24), noise=latents)
    return (decoding, relative_error(more["moments"], moments)), [*outputs.values(), *more.values()]


@cases("sd15", "flux-dev")
def test_vae(models, name):
    errors, _ = autoencoder_errors(models.bundle(name), reference_pipeline(models.checkpoint(name)).vae)
    assert max(errors) < TOLERANCE


def altered(models, name, path, component, *, on_weights=None, **config):
    """Copy a checkpoint and change one of its components."""
    shutil.copytree(models.checkpoint(name), path)
    (file,) = (path / component).glob("*config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    if on_weights:
        file = path / component / "diffusion_pytorch_model.safetensors"
        save_file(dict(on_weights(key, value.float()) for key, value in load_file(file).items()), file)
    return path


def loud(*layers):
    return lambda key, value: (key, value * 1e5 if any(layer in key for layer in layers) else value)


def peak_during(network, work):
    """Return the largest magnitude that any layer of a torch network gives during `work`, and its result."""
    peaks = []

    def record(_, __, output):
        peaks.append(float(output.abs().max()) if torch.is_tensor(output) else 0)

    for module in network.modules():
        module.register_forward_hook(record)
    result = work()
    return max(peaks), result


def peak_of(values):
    return np.max([np.abs(value.astype(np.float32)).max() for value in values if value.dtype == np.float16])


@pytest.mark.parametrize("force_upcast", [True, False])
def test_a_vae_that_passes_the_range_of_fp16(models, tmp_path, force_upcast):
    """Every value is made an output, so that the CPU cannot hold it in fp32 on the way."""
    layers = loud("up_blocks.1.resnets.0.conv2", "down_blocks.1.resnets.0.conv1")
    source = altered(models, "tiny:sdxl", tmp_path / "loud", "vae", on_weights=layers, force_upcast=force_upcast)
    root, vae = export(source, tmp_path / "bundle").root, diffusers.AutoencoderKL.from_pretrained(source / "vae")
    true_peak, (errors, values) = peak_during(vae, lambda: autoencoder_errors(root, vae, every_value=True))
    assert true_peak > 2 * FP16_MAX
    if force_upcast:
        assert peak_of(values) < FP16_MAX / 4
        assert max(errors) < 1e-2
    else:  # the config promises a safe VAE, so nothing is scaled, and the test can see an overflow
        assert not np.isfinite(peak_of(values))


def test_attention_scores_that_pass_the_range_of_fp16():
    """A VAE's one head is too large for a fused kernel, which would keep the scores in fp32."""
    shape, graph = [1, 6, 1, 512], GraphBuilder("attention", FLOAT16)
    graph.output("mixed", attention(*(graph.input(name, shape) for name in "qkv"), 1, 512), [1, 6, 512])
    tokens = normal(6, 512).half().float()
    for loudness in (0.2, 100):
        inputs = {"q": (loudness * tokens).half().float(), "k": (loudness * tokens).half().float(), "v": tokens}
        values = run_model(graph.model(), {name: x.reshape(shape) for name, x in inputs.items()}, every_value=True)
        assert peak_of(values.values()) < FP16_MAX
        assert (
            relative_error(values["mixed"], torch.nn.functional.scaled_dot_product_attention(*inputs.values())) < 2e-3
        )
    assert (inputs["q"] @ inputs["k"].T).max() / 512**0.5 > 2 * FP16_MAX


@pytest.mark.hub
def test_sdxls_published_vae_in_fp16(models, tmp_path):
    name = "stabilityai/sdxl-vae"
    _, weights = (hf_hub_download(name, file) for file in ("config.json", "diffusion_pytorch_model.safetensors"))
    folder = Path(weights).parent
    root = export(models.checkpoint("tiny:sdxl"), tmp_path / "bundle", components={"vae": folder}).root
    vae = diffusers.AutoencoderKL.from_pretrained(folder)
    true_peak, (errors, values) = peak_during(vae, lambda: autoencoder_errors(root, vae, every_value=True))
    shutil.rmtree(root)
    assert true_peak > 2 * FP16_MAX
    assert peak_of(values) < FP16_MAX / 4
    assert max(errors) < 1e-2


def test_a_flux_that_passes_the_range_of_fp16(models, tmp_path):
    layers = loud("0.ff_context.net.2", "single_transformer_blocks.0.proj_out")
    source = altered(models, "tiny:flux-dev", tmp_path / "loud", "transformer", on_weights=layers)
    reference = reference_pipeline(source)
    true_peak, (inputs, expected) = peak_during(reference.transformer, lambda: flux_case(reference))
    values = last_prediction(export(source, tmp_path / "bundle").root, every_value=True, **inputs)
    assert true_peak > 2 * FP16_MAX
    assert peak_of(values.values()) < FP16_MAX / 2
    assert relative_error(values["prediction"], expected) < 1e-2


def test_a_vae_with_the_old_names_for_attention(models, tmp_path):
    def rename(key, value):
        for new, old in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
            key = key.replace(new, old)
        return key, value

    source = altered(models, "tiny:sd15", tmp_path / "old", "vae", on_weights=rename)
    root = export(source, tmp_path / "bundle", precision="fp32").root
    assert max(autoencoder_errors(root, reference_pipeline(models.checkpoint("tiny:sd15")).vae)[0]) < TOLERANCE


@pytest.mark.parametrize(("version", "side"), [("0.8.1", 512), ("0.9.0", 256), ("0.10.0.dev0", 256)])
@pytest.mark.filterwarnings("ignore:The configuration file of the unet")
def test_the_size_of_a_unet_that_an_early_diffusers_saved(models, tmp_path, version, side):
    source = altered(models, "tiny:sd15", tmp_path / "old", "unet", sample_size=32, _diffusers_version=version)
    loaded = reference_pipeline(models.checkpoint("tiny:sd15"))
    unet = diffusers.UNet2DConditionModel.from_config(json.loads((source / "unet/config.json").read_text()))
    reference = type(loaded)(**loaded.components | {"unet": unet}, requires_safety_checker=False)
    assert export(source, tmp_path / "bundle").manifest.defaults.width == reference.unet.config.sample_size * 8 == side


def test_a_unet_saved_as_an_average_of_its_weights(models, tmp_path):
    source = models.checkpoint("tiny:sd15")
    unet = reference_pipeline(source).unet
    EMAModel(unet.parameters(), model_cls=type(unet), model_config=unet.config).save_pretrained(tmp_path / "ema")
    graphs = export(source, tmp_path / "bundle", precision="fp32", components={"unet": tmp_path / "ema"}).graphs()
    assert graphs == Bundle(models.bundle("tiny:sd15")).graphs()


def test_a_clip_that_comes_with_its_image_encoder_and_names_its_end_token(models, tmp_path):
    source, folder = models.checkpoint("tiny:flux-dev"), tmp_path / "clip"
    text = reference_pipeline(source).text_encoder.config.to_dict() | {"eos_token_id": 9}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    torch.manual_seed(0)
    transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision)).save_pretrained(folder)
    root = export(source, tmp_path / "bundle", precision="fp32", components={"text_encoder": folder}).root
    ids = torch.arange(77)[None] % 20
    expected = transformers.CLIPTextModel.from_pretrained(folder)(ids).pooler_output
    assert relative_error(run(root, "clip_l", ids=ids)["pooled"], expected) < TOLERANCE


def test_a_checkpoint_with_a_textual_inversion_of_three_vectors(models, tmp_path):
    trained = copy.deepcopy(reference_pipeline(models.checkpoint("tiny:sd15")))
    trained.load_textual_inversion({"<cat>": normal(3, trained.text_encoder.config.hidden_size)})
    trained.save_pretrained(tmp_path / "trained")
    prompt = "a <cat> and a <cat>"
    expected = trained(prompt, num_inference_steps=1, generator=torch.Generator().manual_seed(0)).images[0]
    with fewstep.load(
        export(tmp_path / "trained", tmp_path / "bundle", precision="fp32").root, device="cpu"
    ) as pipeline:
        assert psnr(pipeline.generate(prompt, num_inference_steps=1, seed=0).images[0], expected) >= 70


@pytest.mark.parametrize(("model", "channels"), [("lcm-sdxl", 4), ("flux-schnell", 16)])
def test_taesd(models, tmp_path, model, channels):
    torch.manual_seed(0)
    widths = {f"{half}_block_out_channels": [16] * 4 for half in ("encoder", "decoder")}
    taesd = diffusers.AutoencoderTiny(latent_channels=channels, **widths)
    for parameter in taesd.parameters():
        parameter *= 1.5  # by default, little of the latent would reach the picture
    taesd.save_pretrained(tmp_path / "taesd")
    source = models.checkpoint(f"tiny:{model}")
    root = export(source, tmp_path / "bundle", precision="fp32", components={"vae": tmp_path / "taesd"}).root
    assert max(autoencoder_errors(root, taesd)[0]) < TOLERANCE

    loaded = reference_pipeline(source)
    type(loaded)(**loaded.components | {"vae": taesd}).save_pretrained(tmp_path / "whole")
    with fewstep.load(root, device="cpu") as pipeline:
        for edit in [{}, {"image": Image.radial_gradient("L").resize((64, 64)).convert("RGB"), "strength": 1.0}]:
            expected = reference_picture(tmp_path / "whole", PROMPT, **SMALL, **edit)
            assert psnr(pipeline.generate(PROMPT, **SMALL, **edit).images[0], expected) >= 70


def test_a_consistency_unet_in_a_base_model_brings_its_sampler(models, tmp_path):
    unet = models.checkpoint("tiny:lcm-sdxl") / "unet"
    manifest = export(models.checkpoint("tiny:sdxl"), tmp_path / "bundle", components={"unet": unet}).manifest
    assert (manifest.guidance, manifest.defaults.sampler, manifest.defaults.num_inference_steps) == (
        "embedded",
        "lcm",
        4,
    )


def test_lcm_on_a_plain_unet_turns_guidance_off(models, tmp_path):
    defaults = export(
        models.checkpoint("tiny:sd15"), tmp_path / "bundle", defaults={"sampler": "lcm"}
    ).manifest.defaults
    assert (defaults.guidance_scale, defaults.num_inference_steps) == (1, 4)


def test_a_checkpoint_with_v_prediction_and_karras_sigmas(models, tmp_path):
    changes = {"prediction_type": "v_prediction", "use_karras_sigmas": True, "_use_default_values": []}
    source = altered(models, "tiny:sdxl", tmp_path / "v", "scheduler", **changes)
    with fewstep.load(export(source, tmp_path / "bundle", precision="fp32").root, device="cpu") as pipeline:
        for sampler in [None, "ddim"]:
            options = SMALL | {"sampler": sampler, "num_inference_steps": 4}
            assert (
                psnr(pipeline.generate(PROMPT, **options).images[0], reference_picture(source, PROMPT, **options)) >= 70
            )


@pytest.mark.parametrize(
    ("model", "component", "config", "message"),
    [
        ("sd15", "unet", {"in_channels": 8}, "in_channels to 8; fewstep implements 4, 9"),
        ("sd15", "unet", {"resnet_time_scale_shift": "scale_shift"}, "implements 'default'"),
        ("sd15", "unet", {"attention_head_dim": [1, 1]}, r"the list \[1, 1\] for 3 blocks"),
        ("sd15", "unet", {"cross_attention_dim": 48}, "belong to one model"),
        ("sd15", "text_encoder", {"use_attention_mask": True}, "use_attention_mask"),
        ("sd15", "text_encoder", {"num_attention_heads": 64}, "64 equal heads"),
        ("sd15", "text_encoder", {"layer_norm_eps": -1}, "layer_norm_eps"),
        ("sd15", "tokenizer", {"model_max_length": -1}, "model_max_length to -1"),
        ("sd15", "vae", {"block_out_channels": []}, "block_out_channels"),
        ("sd15", "vae", {"norm_num_groups": 7}, "7 equal groups"),
        ("flux-dev", "scheduler", {"max_image_seq_len": 256}, "two numbers of tokens, and both are"),
        ("sd15", "vae", {"scaling_factor": 0}, "scaling_factor"),
        ("flux-dev", "transformer", {"guidance_embeds": False}, "does not explain"),
        ("flux-dev", "transformer", {"out_channels": 32}, "out_channels"),
    ],
)
def test_configs_that_are_not_implemented(models, tmp_path, model, component, config, message):
    with pytest.raises(CheckpointError, match=message):
        export(altered(models, f"tiny:{model}", tmp_path / "source", component, **config), tmp_path / "bundle")


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("sd15", {"shift": 3.0}, "only flow models"),
        ("sd15", {"sampler": "ddim", "schedule": "karras"}, "one of diffusers, even"),
        ("sd15", {"skip_guidance_layers": [1]}, "only SD3 and SD3.5 can skip"),
        ("lcm-sd15", {"num_inference_steps": 51}, "50 timesteps"),
        ("flux-dev", {"sampler": "pndm"}, "one of euler, lcm, heun, dpmpp_2m"),
        ("flux-dev", {"clip_skip": 1}, "reads none of CLIP's layers"),
        ("sd35-medium", {"skip_guidance_layers": [3]}, "from 0 to 2"),
        ("sd35-medium", {"skip_guidance_layers": 1}, "must be a list"),
    ],
)
def test_settings_that_a_family_lacks(models, model, options, message):
    with (
        fewstep.load(models.bundle(f"tiny:{model}"), low_memory=True) as pipeline,
        pytest.raises(RequestError, match=message),
    ):
        pipeline.prepare(PROMPT, **options)
