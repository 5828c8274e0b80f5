import json
import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from fewstep.bundle import Bundle
from fewstep.errors import CheckpointError, FewstepError, IgnoredSettingWarning, RequestError
from fewstep_export.configs import parse_config
from fewstep_export.export import export
from fewstep_export.graph import largest_magnitude
from fewstep_export.schedulers import FlowMatchConfig

TRANSFORMER = "transformer/diffusion_pytorch_model.safetensors"


@pytest.fixture
def checkpoint(models, tmp_path):
    return shutil.copytree(models.checkpoint("tiny"), tmp_path / "checkpoint")


@pytest.fixture(scope="module")
def sharded(models, tmp_path_factory):
    """The same weights as diffusers itself saves them: in shards, as an fp16 variant."""
    import diffusers

    folder = tmp_path_factory.mktemp("sharded")
    pipeline = diffusers.DiffusionPipeline.from_pretrained(models.checkpoint("tiny"), dtype=torch.float16)
    pipeline.save_pretrained(folder, variant="fp16", max_shard_size="100KB")
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(path, edit):
    weights = load_file(path)
    edit(weights)
    save_file(weights, path)


def weight_digests(bundle):
    return {name: graph.weights and graph.weights.digest for name, graph in bundle.graphs().items()}


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp32"])
def test_graphs_are_valid_standard_onnx(models, precision):
    bundle = Bundle(models.bundle("tiny", precision))
    for graph in bundle.graphs().values():
        onnx.checker.check_model(bundle.graph_path(graph), full_check=True)
        assert {node.domain for node in onnx.load(bundle.graph_path(graph), load_external_data=False).graph.node} == {
            ""
        }


def test_shards_and_variants_give_the_same_weights(models, sharded, tmp_path):
    assert len(list(sharded.glob("transformer/*.safetensors"))) > 1
    assert weight_digests(export(sharded, tmp_path / "bundle")) == weight_digests(Bundle(models.bundle("tiny", "fp16")))


def test_only_the_needed_files_are_downloaded(models, sharded, tmp_path, hub):
    """The Hub is a test double here: a listing of a folder, with the other files that such repositories hold."""
    served = {path.relative_to(sharded).as_posix(): path.read_bytes() for path in sharded.rglob("*") if path.is_file()}
    others = dict.fromkeys([TRANSFORMER, "sd3_medium.safetensors", "vae/diffusion_pytorch_model.bin"], b"unread")
    hub.push("owner/model", served | others)
    bundle = export("owner/model", tmp_path / "bundle", t5=False)
    assert [encoder.name for encoder in bundle.manifest.encoders] == ["clip_l", "clip_g"]
    assert {served[name] for name in hub.downloaded} == {data for name, data in served.items() if "_3/" not in name}


@pytest.mark.hub
def test_the_real_hub_is_asked_for_an_id(tmp_path):
    with pytest.raises(CheckpointError, match=r"google/flan-t5-small has no model_index\.json"):
        export("google/flan-t5-small", tmp_path / "bundle")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda c: edit_json(c / "transformer/config.json", qk_norm="layer_norm"),
            "'layer_norm'; fewstep implements 'rms_norm'",
        ),
        (lambda c: edit_json(c / "transformer/config.json", novelty=1), "novelty, which is not implemented"),
        (lambda c: edit_json(c / "transformer/config.json", num_layers=-1), "num_layers to -1"),
        (lambda c: edit_json(c / "transformer/config.json", num_layers=4), "transformer_blocks"),
        (lambda c: edit_json(c / "text_encoder/config.json", projection_dim=8), "pooled_projection_dim"),
        (lambda c: edit_json(c / "text_encoder_3/config.json", feed_forward_proj="relu"), "gated-gelu"),
        (lambda c: edit_json(c / "scheduler/scheduler_config.json", invert_sigmas=True), "invert_sigmas"),
        (lambda c: edit_json(c / "model_index.json", scheduler=["diffusers", "Unknown"]), "FlowMatchLCMScheduler"),
        (lambda c: edit_json(c / "model_index.json", _class_name="Unknown"), "StableDiffusion3Pipeline"),
        (lambda c: edit_weights(c / TRANSFORMER, lambda w: w.update(extra=torch.ones(1))), "such as extra"),
        (lambda c: edit_weights(c / TRANSFORMER, lambda w: w.pop("proj_out.bias")), "no weight proj_out.bias"),
        (
            lambda c: edit_weights(c / TRANSFORMER, lambda w: w.update({"proj_out.bias": torch.full((64,), 1e6)})),
            "bf16",
        ),
        (lambda c: (c / TRANSFORMER).write_bytes((c / TRANSFORMER).read_bytes()[:-9]), "cannot be read"),
        (lambda c: (c / TRANSFORMER).rename((c / TRANSFORMER).with_suffix(".bin")), "Pickles are never opened"),
        (
            lambda c: (c / f"{TRANSFORMER}.index.json").write_text('{"weight_map": {"a": "../../x"}}'),
            r"has no .*\.\./x",
        ),
        (lambda c: (c / f"{TRANSFORMER}.index.json").write_text('{"weight_map": []}'), "no weight_map"),
        (lambda c: (c / TRANSFORMER).write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (lambda c: edit_json(c / "vae/config.json", shift_factor=float("nan")), "shift_factor to nan"),
        (lambda c: edit_json(c / "scheduler/scheduler_config.json", shift=-1), "shift"),
        (lambda c: edit_json(c / "model_index.json", scheduler=[]), "scheduler is missing"),
        (lambda c: (c / "vae/config.json").write_text("[" * 100_000), "not valid JSON"),
        (lambda c: (c / "model_index.json").rename(c / "manifest.json"), "is a bundle"),
        (lambda c: (c / "vae/config.json").write_text("{"), "not valid JSON"),
        (lambda c: (c / "tokenizer/tokenizer.json").write_text("{"), "cannot be read as a CLIPTokenizer"),
    ],
)
def test_a_bad_checkpoint_is_explained_and_leaves_nothing(checkpoint, tmp_path, damage, message):
    damage(checkpoint)
    with pytest.raises(CheckpointError, match=message):
        export(checkpoint, tmp_path / "bundle")
    assert list(tmp_path.iterdir()) == [checkpoint]


def test_configs_saved_by_a_windows_editor_are_read(models, checkpoint, tmp_path):
    for path in [checkpoint / "model_index.json", *checkpoint.glob("*/config.json"), *checkpoint.glob("scheduler/*")]:
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    made, clean = export(checkpoint, tmp_path / "bundle").manifest, Bundle(models.bundle("tiny", "fp16")).manifest
    assert replace(made, provenance=clean.provenance) == clean


def test_a_safety_checker_is_not_dropped_in_silence(checkpoint, tmp_path, caplog):
    export(checkpoint, tmp_path / "without")
    assert not caplog.text
    edit_json(checkpoint / "model_index.json", safety_checker=["stable_diffusion", "StableDiffusionSafetyChecker"])
    export(checkpoint, tmp_path / "with")
    assert "has a safety checker, which is not exported" in caplog.text


@given(st.lists(st.floats(width=16, allow_nan=False), min_size=1), st.sampled_from([np.float16, np.float32]))
def test_the_largest_magnitude(values, dtype):
    assert largest_magnitude(np.array(values, dtype)) == max(map(abs, values))


def test_a_whole_number_may_be_written_with_a_point():
    assert parse_config("config", {"num_train_timesteps": 500.0}, FlowMatchConfig).num_train_timesteps == 500


def test_disk_space_is_checked_first(models, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(FewstepError, match=r"has 0\.0 MB free"):
        export(models.checkpoint("tiny"), tmp_path / "bundle")
    assert not list(tmp_path.iterdir())


def test_a_bundle_keeps_its_own_defaults(checkpoint, tmp_path):
    edit_json(checkpoint / "model_index.json", scheduler=["diffusers", "FlowMatchLCMScheduler"])
    defaults = export(checkpoint, tmp_path / "bundle", defaults={"guidance_scale": 0, "shift": 1}).manifest.defaults
    assert (defaults.sampler, defaults.guidance_scale, defaults.shift) == ("lcm", 0, 1)
    with pytest.raises(RequestError, match="width is 65"):
        export(checkpoint, tmp_path / "other", defaults={"width": 65})


@pytest.mark.parametrize("model", ["sd15", "z-image-turbo"])
def test_leaving_out_a_t5_that_is_not_there_is_reported(models, tmp_path, model):
    with pytest.warns(IgnoredSettingWarning, match="has no T5"):
        export(models.checkpoint(f"tiny:{model}"), tmp_path, t5=False)


@pytest.mark.parametrize("option", ["loras", "components"])
def test_a_list_in_place_of_a_mapping_is_refused(models, tmp_path, option):
    with pytest.raises(RequestError, match=f"^{option} is .*as in"):
        export(models.checkpoint("tiny"), tmp_path / "bundle", **{option: ["a.safetensors"]})


def test_a_lora_that_embeds_guidance_is_refused_at_strength_zero(models, tmp_path):
    key = "transformer.time_text_embed.timestep_embedder.cond_proj.diff"
    save_file({key: torch.ones(256, 8)}, lora := tmp_path / "student.safetensors")
    with pytest.raises(CheckpointError, match="at strength 0"):
        export(models.checkpoint("tiny"), tmp_path / "bundle", loras={lora: 0})
    assert export(models.checkpoint("tiny"), tmp_path / "bundle", loras={lora: 1}).manifest.guidance == "embedded"


@pytest.mark.parametrize("source", [{"controlnets": {"a": None}}, {"components": {"vae": 3}}, {"ip_adapter": ["a"]}])
def test_a_source_that_is_no_path_is_refused(models, tmp_path, source):
    with pytest.raises(CheckpointError, match="is not a path or a Hub id"):
        export(models.checkpoint("tiny"), tmp_path / "bundle", **source)
    assert not list(tmp_path.iterdir())
