"""Exporting ControlNets and IP-Adapters: where they may come from, what is refused, and what they leave alone."""

import json
import shutil

import msgspec
import numpy as np
import onnx_ir as ir
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file, save_file

from benchmarks.models.random_adapters import write_random_controlnet
from benchmarks.models.random_weights import write_random_model
from fewstep.errors import BundleError, CheckpointError, RequestError
from fewstep.manifest.stored import check_manifest, read_manifest
from fewstep_cli.main import main
from fewstep_export.export import export
from tests.adapters import CONTROLNETS, checkpoint, controlled_bundle, controlnet, ip_adapter
from tests.single_files import component, prefixed, renamed

WEIGHTS = "diffusion_pytorch_model.safetensors"


def digests(manifest, prefix=""):
    return {name.removeprefix(prefix): g.digest for name, g in manifest.graphs.items() if name.startswith(prefix)}


@pytest.mark.parametrize(("model", "name"), [("sdxl", "b"), ("sd35-medium", "large"), ("flux-dev", "xlabs")])
def test_a_lone_file_under_another_name_gives_the_same_graphs_and_the_same_denoiser(models, model, name, tmp_path):
    """So an engine that is found by its graph's digest serves both bundles, whichever ControlNets they have."""
    file = shutil.copy(controlnet(models, model, name) / WEIGHTS, tmp_path / "lone.safetensors")
    options = {"ip_adapter": ip_adapter(models, model, plus=True)} if model == "sdxl" else {}
    made = export(
        checkpoint(models, model), tmp_path / "b", precision="fp32", lora_rank=4, controlnets={"z": file}, **options
    )
    all_of_them = read_manifest(controlled_bundle(models, model))
    assert len(all_of_them.controlnets) == len(CONTROLNETS[model]) > 1
    assert digests(made.manifest, "z/") == digests(all_of_them, f"{name}/")
    assert made.manifest.controlnets["z"] == all_of_them.controlnets[name]
    assert made.manifest.graphs["denoiser"] == all_of_them.graphs["denoiser"]


def original_name(key):
    """As in the ControlNet repository's cldm.py, for a UNet with two resnets to a block."""
    rules = {
        r"time_embedding\.linear_(\d)": lambda m: f"time_embed.{2 * int(m[1]) - 2}",
        r"add_embedding\.linear_(\d)": lambda m: f"label_emb.0.{2 * int(m[1]) - 2}",
        r"^conv_in": "input_blocks.0.0",
        r"controlnet_cond_embedding\.conv_in": "input_hint_block.0",
        r"controlnet_cond_embedding\.blocks\.(\d)": lambda m: f"input_hint_block.{2 * int(m[1]) + 2}",
        r"controlnet_cond_embedding\.conv_out": "input_hint_block.14",
        r"controlnet_down_blocks\.(\d+)": r"zero_convs.\1.0",
        r"controlnet_mid_block": "middle_block_out.0",
        r"(resnets\.\d)\.norm1": r"\1.in_layers.0",
        r"(resnets\.\d)\.conv1": r"\1.in_layers.2",
        r"(resnets\.\d)\.norm2": r"\1.out_layers.0",
        r"(resnets\.\d)\.conv2": r"\1.out_layers.3",
        "time_emb_proj": "emb_layers.1",
        "conv_shortcut": "skip_connection",
        r"down_blocks\.(\d)\.downsamplers\.0\.conv": lambda m: f"input_blocks.{3 * int(m[1]) + 3}.0.op",
        r"down_blocks\.(\d)\.(\w+)\.(\d)": lambda m: (
            f"input_blocks.{3 * int(m[1]) + int(m[3]) + 1}.{int(m[2] != 'resnets')}"
        ),
        r"mid_block\.resnets\.(\d)": lambda m: f"middle_block.{2 * int(m[1])}",
        r"mid_block\.attentions\.0": "middle_block.1",
    }
    return renamed(key, rules)


@pytest.mark.parametrize(("model", "prefix"), [("sd15", "control_model."), ("sdxl", "")])
def test_the_original_layout(model, prefix, tmp_path):
    base = write_random_model(model, tmp_path / "base", tiny=True, changes={"unet": {"layers_per_block": 2}})
    folder = write_random_controlnet(base, tmp_path / "folder")
    tensors = {original_name(key): array for key, array in component(tmp_path, "folder").items()}
    save_file(prefixed(prefix, tensors), file := tmp_path / "control.safetensors")
    manifest = export(base, tmp_path / "bundle", controlnets={"folder": folder, "file": file}).manifest
    assert digests(manifest, "file/") == digests(manifest, "folder/")


@pytest.mark.parametrize(
    ("model", "config", "keys", "message"),
    [
        ("sd15", {"global_pool_conditions": True}, {}, "guess mode"),
        ("sd15", {"conditioning_channels": 4}, {}, "conditioning_channels to 4"),
        ("sd15", {"layers_per_block": 2}, {}, "skip connections"),
        ("sd15", {"conditioning_embedding_out_channels": [16, 32]}, {}, "pixels to a latent cell"),
        ("sd15", {"_class_name": "T2IAdapter"}, {}, "is T2IAdapter, and this model takes a ControlNetModel"),
        ("sd15", {}, {"stray.weight"}, "1 weights .* stray.weight.* made for this model"),
        ("sdxl", {"_class_name": "ControlNetUnionModel"}, {"task_embedding"}, "Union"),
        ("sdxl", None, {"lora_controlnet"}, "Control-LoRA"),
        ("flux-dev", None, {"controlnet_mode_embedder.weight"}, "Union"),
        ("sd35-medium", {"extra_conditioning_channels": 1}, {}, "inpainting ControlNet"),
    ],
)
def test_controlnets_that_are_not_implemented_are_named(models, model, config, keys, message, tmp_path):
    source = controlnet(models, model, "a")
    save_file(load_file(source / WEIGHTS) | dict.fromkeys(keys, np.zeros(2, np.float32)), tmp_path / WEIGHTS)
    if config is not None:
        (tmp_path / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    with pytest.raises(CheckpointError, match=message):
        export(checkpoint(models, model), tmp_path / "bundle", controlnets={"a": tmp_path / WEIGHTS})
    assert not (tmp_path / "bundle").exists()


def test_adapters_for_another_model(models, tmp_path):
    own, adapter = controlnet(models, "sd15", "a"), ip_adapter(models, "sd15", plus=False)
    for model, options, message in [
        ("sdxl", {"controlnets": {"a": own}}, "block_out_channels.* Use one made for it"),
        ("sdxl", {"controlnets": {"a": shutil.copy(own / WEIGHTS, tmp_path / "a.safetensors")}}, "made for"),
        ("flux-dev", {"controlnets": {"a": own}}, "takes a FluxControlNetModel"),
        ("ddpm-cifar10", {"controlnets": {"a": own}}, "ControlNets are not implemented for ddpm"),
        ("sd15", {"controlnets": {"a": checkpoint(models, "sd15")}}, "has no config.json"),
        ("sdxl", {"ip_adapter": adapter}, "Use an IP-Adapter that was made for this model"),
        ("sd35-medium", {"ip_adapter": adapter}, "IP-Adapters are not implemented for sd3"),
        ("sd15", {"ip_adapter": own / WEIGHTS}, "another kind of file"),
        ("sd15", {"ip_adapter": adapter, "ip_encoder": adapter.parent}, "has no config.json.*--ip-encoder"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            export(checkpoint(models, model), tmp_path / "bundle", **options)
    for options in [{"controlnets": {"../a": own}}, {"controlnets": [own]}, {"ip_encoder": own}]:
        with pytest.raises(RequestError, match=f"^{next(iter(options))} is"):
            export(checkpoint(models, "sd15"), tmp_path / "bundle", **options)


def test_the_image_encoder_that_fits_is_found_as_in_the_published_repository(models, tmp_path):
    adapter, base = ip_adapter(models, "sdxl", plus=True), checkpoint(models, "sdxl")
    beside = shutil.copytree(adapter.parent, tmp_path / "sdxl_models") / "image_encoder" / "config.json"
    beside.write_text(json.dumps(json.loads(beside.read_text()) | {"hidden_size": 96}))
    with pytest.raises(CheckpointError, match=r"gives 64 features, .* gives 96\. .*--ip-encoder"):
        export(base, tmp_path / "bundle", ip_adapter=tmp_path / "sdxl_models" / adapter.name)
    shutil.copytree(adapter.parent / "image_encoder", tmp_path / "models" / "image_encoder")
    made = export(base, tmp_path / "bundle", precision="fp32", ip_adapter=tmp_path / "sdxl_models" / adapter.name)
    assert made.manifest.graphs["ip_encoder"] == read_manifest(controlled_bundle(models, "sdxl")).graphs["ip_encoder"]


def test_no_attentions_share_a_query(models):
    """TensorRT-RTX 1.7's builder ends the process on that, though not at every size."""
    graph = ir.load(controlled_bundle(models, "sdxl", "fp16") / "graphs" / "denoiser.onnx").graph
    queries = [node.inputs[0] for node in graph if node.op_type == "Attention"]
    assert len(set(queries)) == len(queries) > 0


def test_a_manifest_whose_adapters_were_edited_is_refused(models):
    manifest, replace = read_manifest(controlled_bundle(models, "sd15")), msgspec.structs.replace
    first, others = manifest.controlnets["a"], {"b": manifest.controlnets["b"]}
    for change, message in [
        ({"controlnets": others}, "no use for a/"),
        ({"controlnets": others | {"a": replace(first, picks=(1,))}}, "picks a residual"),
        ({"controlnets": others | {"a": replace(first, picks=(0, 0))}}, "does not give the residuals"),
        ({"controlnets": manifest.controlnets | {"c": first}}, "lists no graph c/"),
        ({"ip_adapter": None}, "IP-Adapter"),
    ]:
        with pytest.raises(BundleError, match=message):
            check_manifest(replace(manifest, **change))


def test_hub_ids(models, tmp_path, hub):
    """The Hub is a test double that serves local folders."""
    shutil.copytree(ip_adapter(models, "sd15", plus=False).parent, tmp_path / "ip" / "models")
    hub.push("owner/depth", controlnet(models, "sd15", "a"))
    hub.push("owner/ip", tmp_path / "ip")
    arguments = ["--controlnet=a=owner/depth", "--ip-adapter=owner/ip/models/ip.safetensors", "--precision=fp32"]
    result = CliRunner().invoke(main, ["export", str(checkpoint(models, "sd15")), str(tmp_path / "b"), *arguments])
    assert result.exit_code == 0, result.output
    made, local = read_manifest(tmp_path / "b"), read_manifest(controlled_bundle(models, "sd15"))
    assert (digests(made, "a/"), made.graphs["ip_encoder"]) == (digests(local, "a/"), local.graphs["ip_encoder"])
