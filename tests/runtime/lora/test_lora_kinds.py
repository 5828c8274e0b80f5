"""DoRA, the LyCORIS kinds, differences and bundled embeddings, against the libraries that train them."""

import logging

import peft
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import fewstep
from fewstep.errors import CheckpointError
from fewstep.io.tensor_files import Stored
from fewstep.metrics import psnr
from fewstep_export.checkpoint import Checkpoint
from fewstep_export.export import export
from fewstep_export.lora.embeddings import bundled_embeddings
from fewstep_export.lora.merge import merge_loras, read_loras
from fewstep_export.tokenizer import read_tokenizer
from fewstep_export.weights import Weights
from tests import single_files
from tests.loras import FAMILIES, OPTIONS, PROMPT, fresh_pipeline, with_room


def small_network():
    torch.manual_seed(0)
    layers = [nn.Conv2d(32, 64, 3), nn.GroupNorm(4, 64), nn.Conv2d(64, 32, 1), nn.Flatten(), nn.Linear(128, 48)]
    return nn.Sequential(*layers, nn.LayerNorm(48), nn.Linear(48, 48, bias=False)).requires_grad_(False)


def perturb(parameters, spread=0.1):
    """Stand in for training."""
    for parameter in parameters:
        parameter.data += spread * torch.randn_like(parameter)


def train_with_lycoris(network, path, strength=1.0, spread=0.1, **options):
    """Leave the LyCORIS applied to the network."""
    import lycoris

    logging.getLogger("LyCORIS").setLevel(logging.ERROR)
    adapter = lycoris.create_lycoris(
        network, strength, linear_dim=8 if options["algo"] == "boft" else 2, linear_alpha=1.5, **options
    )
    adapter.apply_to()
    perturb(adapter.parameters(), spread)
    save(adapter.state_dict(), path)


def save(tensors, path):
    save_file({key: tensor.detach().clone().contiguous() for key, tensor in tensors.items()}, path)
    return path


def merged(tensors, strengths):
    """Return a denoiser's tensors with LoRAs merged, as export reads them."""
    stored = {key: Stored(tuple(tensor.shape), "F32", tensor.float().numpy) for key, tensor in tensors.items()}
    merge_loras(read_loras(strengths), [weights := Weights("unet", tensors=stored)])
    return {key: torch.from_numpy(weights.claim(key, tensor.shape)()) for key, tensor in tensors.items()}


def assert_merging_gives(adapted, path, strength=1.0):
    network, x = small_network(), torch.randn(2, 32, 4, 4)
    plain = network(x)
    network.load_state_dict(merged(network.state_dict(), {path: strength}))
    assert (network(x) - plain).abs().max() > 0.01
    torch.testing.assert_close(network(x), adapted(x), atol=2e-5, rtol=1e-4)


def picture(bundle, prompt=PROMPT, **options):
    with fewstep.load(bundle, device="cpu", **options) as pipeline:
        strengths = dict.fromkeys(options.get("loras", ()), 1.0)
        return pipeline.generate(prompt, seed=0, loras=strengths, **OPTIONS).images[0]


def drawn(pipeline, prompt=PROMPT):
    return pipeline(prompt, generator=torch.Generator().manual_seed(0), **OPTIONS).images[0]


@pytest.mark.parametrize(
    "options",
    [
        "algo=locon strength=0.7",
        "algo=locon use_tucker=1 train_norm=1",
        "algo=locon dora_wd=1",
        "algo=locon dora_wd=1 wd_on_output=false use_tucker=1",
        "algo=loha strength=-0.5",
        "algo=loha use_tucker=1 dora_wd=1",
        "algo=lokr strength=2",
        "algo=lokr use_tucker=1",
        "algo=lokr decompose_both=1 dora_wd=1",
        "algo=lokr full_matrix=1 factor=4",
        "algo=glora",
        "algo=ia3 strength=0.5",
        "algo=diag-oft",
        "algo=diag-oft constraint=0.001 rescaled=1",
        "algo=boft rescaled=1",
        "algo=full",
    ],
)
def test_lycoris(tmp_path, options):
    options = dict(option.split("=") for option in options.split())
    network, strength = small_network(), float(options.pop("strength", 1))
    train_with_lycoris(network, tmp_path / "a.safetensors", strength, **options)
    assert_merging_gives(network, tmp_path / "a.safetensors", strength)


TARGETS = {"target_modules": ["0", "2", "4", "6"], "r": 2, "rank_pattern": {"4": 3}, "alpha_pattern": {"2": 1}}


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(**TARGETS, lora_alpha=3, use_dora=True),
        peft.LoraConfig(**TARGETS | {"target_modules": ["0", "2", "4"]}, lora_alpha=3, lora_bias=True),
        peft.LoHaConfig(**TARGETS, alpha=3, use_effective_conv2d=True),
        peft.LoKrConfig(**TARGETS, alpha=3, use_effective_conv2d=True, decompose_both=True),
        peft.LoKrConfig(**TARGETS | {"r": 32}, alpha=8),
    ],
    ids=["dora", "bias", "loha", "lokr", "whole-lokr"],
)
def test_peft(tmp_path, config):
    adapted = peft.get_peft_model(small_network(), config)
    perturb(parameter for parameter in adapted.parameters() if parameter.requires_grad)
    adapted.save_pretrained(tmp_path)
    assert_merging_gives(adapted, tmp_path)


def test_a_lycoris_for_a_whole_unet_gives_its_picture(models, tmp_path):
    checkpoint, path = models.checkpoint("tiny:sdxl"), tmp_path / "a.safetensors"
    pipeline = fresh_pipeline(checkpoint)
    train_with_lycoris(pipeline.unet, path, spread=0.03, algo="lokr", use_tucker=True, dora_wd=True, train_norm=True)
    export(checkpoint, tmp_path / "bundle", precision="fp32", loras={path: 1})
    assert psnr(picture(tmp_path / "bundle"), expected := drawn(pipeline)) >= 70
    assert psnr(picture(models.bundle("tiny:sdxl")), expected) < 40


def test_a_dora_that_diffusers_saved_gives_its_picture_at_any_strength(models, tmp_path):
    checkpoint = models.checkpoint("tiny")
    pipeline = fresh_pipeline(checkpoint)
    pipeline.transformer.add_adapter(peft.LoraConfig(r=2, lora_alpha=2, target_modules=["to_v", "to_q"], use_dora=True))
    perturb(tensor for name, tensor in pipeline.transformer.named_parameters() if "lora" in name)
    pipeline.save_lora_weights(tmp_path, transformer_lora_layers=peft.get_peft_model_state_dict(pipeline.transformer))
    pipeline = fresh_pipeline(checkpoint)
    pipeline.load_lora_weights(tmp_path, weight_name="pytorch_lora_weights.safetensors", adapter_name="a")
    pipeline.set_adapters("a", 0.6)
    export(checkpoint, tmp_path / "bundle", precision="fp32", loras={tmp_path: 0.6})
    assert psnr(picture(tmp_path / "bundle"), drawn(pipeline)) >= 70


def test_kohyas_dora_at_half_strength_goes_half_the_way_and_adds_to_others(tmp_path):
    plain, (dora, loha) = small_network().state_dict(), (tmp_path / "a.safetensors", tmp_path / "b.safetensors")
    train_with_lycoris(small_network(), dora, algo="locon", dora_wd=True)
    train_with_lycoris(small_network(), loha, algo="loha")
    first, second = merged(plain, {dora: 1}), merged(plain, {loha: 1})
    expected = {key: second[key] + (first[key] - plain[key]) / 2 for key in plain}
    torch.testing.assert_close(merged(plain, {loha: 1, dora: 0.5}), expected)


def test_a_lycoris_on_joined_queries_keys_and_values(tmp_path):
    """Magnitudes for each input are lengths over all three."""
    names, path = [f"transformer_blocks.0.attn.to_{letter}.weight" for letter in "qkv"], tmp_path / "a.safetensors"
    network = nn.ModuleDict({"joint_blocks_0_x_block_attn_qkv": (joined := nn.Linear(16, 48, bias=False))})
    apart = dict(zip(names, joined.weight.detach().clone().chunk(3), strict=True))
    train_with_lycoris(network, path, algo="loha", dora_wd=True, wd_on_output=False)
    torch.testing.assert_close(torch.cat(list(merged(apart, {path: 1}).values())), joined(torch.eye(16)).T)


@pytest.mark.parametrize("model", FAMILIES)
def test_differences_of_every_weight_and_bias_under_their_original_names(models, tmp_path, model):
    """As ComfyUI extracts them. A single file's test checks the names against diffusers' converters."""
    folder = models.checkpoint(model)
    name = "unet" if (folder / "unet").exists() else "transformer"
    plain = {key: torch.from_numpy(array).float() for key, array in single_files.component(folder, name).items()}
    endings = {".weight": ".diff", ".scale": ".scale.diff", ".bias": ".diff_b"}
    differences = {
        f"diffusion_model.{key.removesuffix(ending)}{new}": torch.from_numpy(array)
        for key, array in single_files.denoiser(folder).items()
        for ending, new in endings.items()
        if key.endswith(ending)
    }
    expected = {key: tensor * (1 if key.endswith("pos_embed") else 1.5) for key, tensor in plain.items()}
    torch.testing.assert_close(merged(plain, {save(differences, tmp_path / "a.safetensors"): 0.5}), expected)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"6.diff_b": torch.ones(48)}, "adds a bias to 6, which has none"),
        ({"6.diff": torch.ones(48, 24)}, "48 x 24, and this model's is 48 x 48"),
        ({"6.lokr_w1": torch.ones(4, 4)}, "has no lokr_w2_a weight"),
        ({"6.oft_blocks": torch.ones(5, 7, 7)}, r"oft_blocks \[5, 7, 7\], which make no OFT"),
        ({"6.diff": torch.full((48, 48), torch.nan)}, "NaN"),
    ],
)
def test_bad_layers(tmp_path, tensors, message):
    with pytest.raises(CheckpointError, match=message):
        merged(small_network().state_dict(), {save(tensors, tmp_path / "a.safetensors"): 1})


def test_a_whole_lokrs_alpha_does_not_count(tmp_path):
    """ai-toolkit stores ten billion, which in 16 bits is infinity."""
    tensors = {"a.lokr_w1": torch.ones(2, 2), "a.lokr_w2": torch.ones(2, 2), "a.alpha": torch.tensor(torch.inf)}
    found = merged({"a.weight": torch.zeros(4, 4)}, {save(tensors, tmp_path / "a.safetensors"): 1})
    assert found["a.weight"].equal(torch.ones(4, 4))


@pytest.mark.parametrize(
    ("model", "encoders"),
    [
        ("tiny:sd15", {"string_to_param.*": ""}),
        ("tiny:sdxl", {"clip_l": "", "clip_g": "_2"}),
        ("tiny:flux-dev", {"clip_l": "", "t5": "_2"}),
    ],
)
def test_bundled_embeddings_are_diffusers_textual_inversions(models, tmp_path, caplog, model, encoders):
    checkpoint, tensors = models.checkpoint(model), {}
    pipeline, prompt = fresh_pipeline(checkpoint), "a <fox> near qzx, red"
    torch.manual_seed(0)
    for name, suffix in encoders.items():
        encoder, tokenizer = (getattr(pipeline, part + suffix) for part in ("text_encoder", "tokenizer"))
        for word, count in ("<fox>", 2), ("qzx", 1):
            vectors = torch.randn(count, encoder.get_input_embeddings().embedding_dim)
            # diffusers cuts the table to the tokenizer's length, which in a small random model is shorter.
            encoder.resize_token_embeddings(len(tokenizer))
            pipeline.load_textual_inversion({word: vectors}, tokenizer=tokenizer, text_encoder=encoder)
            tensors[f"bundle_emb.{word}.{name}"] = vectors
    export(checkpoint, tmp_path / "bundle", precision="fp32", loras={save(tensors, tmp_path / "a.safetensors"): 0.5})
    assert "<fox>, qzx" in caplog.text
    assert psnr(picture(tmp_path / "bundle", prompt), expected := drawn(pipeline, prompt)) >= 70
    assert psnr(picture(models.bundle(model), prompt), expected) < 50


def test_an_embeddings_word_changes_no_other_word(models, tmp_path):
    import tokenizers

    def ids(text, **options):
        checkpoint = Checkpoint(str(models.checkpoint("tiny:sd15")), prefer_fp16=False, **options)
        tokenizer = tokenizers.Tokenizer.from_str(read_tokenizer(checkpoint, "tokenizer", "CLIPTokenizer", 600).json)
        return tokenizer.encode(text, add_special_tokens=False).ids

    tensors = {"bundle_emb.A.clip_l": torch.ones(2, 32), "bundle_emb.a-b.clip_l": torch.ones(32)}
    embeddings = bundled_embeddings(read_loras({save(tensors, tmp_path / "a.safetensors"): 1}))
    assert ids("a-b, a bad aura", embeddings=embeddings) == [602, *ids(","), 600, 601, *ids("bad aura")]


@pytest.mark.parametrize(
    ("model", "key", "message"),
    [
        ("tiny", "lora_te3_encoder_final_layer_norm.diff", "belongs to T5.*--no-t5"),
        ("tiny", "bundle_emb.fox.t5", "belongs to T5.*--no-t5"),
        ("tiny:sd15", "bundle_emb.fox.clip_g", "has no text_encoder_2"),
        ("tiny:sd15", "bundle_emb.fox.clip_l", "of width 96"),
    ],
)
def test_a_lora_for_a_part_that_is_not_there(models, tmp_path, model, key, message):
    path = save({key: torch.ones(96)}, tmp_path / "a.safetensors")
    with pytest.raises(CheckpointError, match=message) as refusal:
        export(models.checkpoint(model), tmp_path / "bundle", t5=model != "tiny", loras={path: 1})
    assert ("family" in str(refusal.value)) == (model != "tiny")


def test_only_low_rank_layers_run_as_branches(models, tmp_path):
    checkpoint, bundle, path = models.checkpoint("tiny"), with_room(models, "tiny"), tmp_path / "a.safetensors"
    pipeline = fresh_pipeline(checkpoint)
    train_with_lycoris(pipeline.transformer, path, algo="locon", use_tucker=True)
    assert psnr(picture(bundle, loras={"a": path}), drawn(pipeline)) >= 70

    plain = {"proj_out.lora_down.weight": torch.ones(1, 64), "proj_out.lora_up.weight": torch.ones(64, 1)}
    with fewstep.load(bundle, device="cpu") as loaded:
        for tensors, name in [
            (plain | {"proj_out.dora_scale": torch.ones(64)}, "LoRA with DoRA"),
            (plain | {"proj_out.diff_b": torch.ones(64)}, "LoRA with a bias"),
            (plain | {"bundle_emb.fox.clip_l": torch.ones(32)}, "an embedding"),
            ({"proj_out.lokr_w1": torch.ones(1)}, "LoKr"),
        ]:
            with pytest.raises(CheckpointError, match=f"holds {name}.*Merge it with `fewstep export --lora`"):
                loaded.loras.add("a", save(tensors, path))
