"""Reading an IP-Adapter's file, and finding the image encoder that it was trained with."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePosixPath
from typing import NamedTuple

from fewstep.errors import CheckpointError
from fewstep.io.files import user_path
from fewstep.io.repository import Repository
from fewstep.io.tensor_files import open_tensors
from fewstep_export.checkpoint import Folder, Location, weight_files, weight_variants
from fewstep_export.configs import parse_config
from fewstep_export.networks.clip_vision import ClipVisionConfig
from fewstep_export.networks.ip_adapter import IpAdapterNetwork, is_plus
from fewstep_export.weights import Weights

_NAME_IT = "Name its folder, Hub id or file with --ip-encoder."
# Kinds that are not implemented, each by a key that the two others lack.
_OTHER_KINDS = {
    "image_proj.proj.3.weight": "a Full Face IP-Adapter",
    "image_proj.proj.2.weight": "a FaceID IP-Adapter",
}
# A file does not say how many heads it has, or which activation. These are OpenCLIP's ViT-H and bigG, by width.
_PUBLISHED = {
    1280: {"intermediate_size": 5120, "num_hidden_layers": 32, "projection_dim": 1024},
    1664: {"intermediate_size": 8192, "num_hidden_layers": 48, "projection_dim": 1280},
}


class IpAdapterSource(NamedTuple):
    network: IpAdapterNetwork
    encoder_weights: Weights


def read_ip_adapter(location: Location, encoder: Location | None, *, prefer_fp16: bool) -> IpAdapterSource:
    repository = Repository(location)
    name = f"The IP-Adapter {repository.name}"
    if repository.file is None:
        raise CheckpointError(f"{name} is a folder. Name one .safetensors file in it.")
    weights = Weights("ip_adapter", tensors=open_tensors(repository.fetch(repository.file)).tensors, source=name)
    weights.way_out = "Use an IP-Adapter that was made for this model."
    first = "image_proj.proj_in.weight" if is_plus(weights) else "image_proj.proj.weight"
    if first not in weights or "ip_adapter.1.to_k_ip.weight" not in weights:
        kind = next((kind for key, kind in _OTHER_KINDS.items() if key in weights), "another kind of file")
        raise CheckpointError(f"{name} is {kind}; fewstep implements the plain and Plus ones of SD 1.5 and SDXL.")

    width, tried = weights.shape(first)[-1], []
    for candidate in _beside(repository) if encoder is None else [Repository(encoder)]:
        config = _config(candidate)
        if (given := config.features(pooled=not is_plus(weights))[-1]) == width:
            return IpAdapterSource(IpAdapterNetwork(weights, config), _weights(candidate, prefer_fp16))
        tried.append(f"{candidate.name} gives {given}")
    found = ", and ".join(tried) or "there is no image_encoder folder beside it"
    raise CheckpointError(f"{name} needs an image encoder that gives {width} features, and {found}. {_NAME_IT}")


def _beside(adapter: Repository) -> Iterator[Repository]:
    """Yield the encoders where the adapters' authors keep them. Some of SDXL's use the one in SD 1.5's folder."""
    local = user_path(adapter.name)
    folder = local.absolute().parent if local.exists() else PurePosixPath(adapter.name).parent
    for parent in [folder, *([folder.with_name("models")] if folder.name == "sdxl_models" else [])]:
        with suppress(CheckpointError):
            yield Repository(parent / "image_encoder")


def _config(encoder: Repository) -> ClipVisionConfig:
    if encoder.file is None or (encoder.file.startswith("model.") and "config.json" in encoder.files):
        if "config.json" not in encoder.files:
            raise CheckpointError(f"The image encoder {encoder.name} has no config.json. {_NAME_IT}")
        values = encoder.json("config.json")
        # A CLIP that was published with its text encoder has a config for each half.
        if isinstance(vision := values.get("vision_config"), dict):
            values = vision | {"projection_dim": values.get("projection_dim", 512)}
        return parse_config(f"{encoder.name}/config.json", values, ClipVisionConfig)
    summary = open_tensors(encoder.fetch(encoder.file)).tensors.get("vision_model.embeddings.class_embedding")
    if summary is None or (width := summary.shape[-1]) not in _PUBLISHED:
        raise CheckpointError(f"{encoder.name} is not CLIP's ViT-H or bigG. Name a folder that has its config.json.")
    shared = {"hidden_size": width, "num_attention_heads": 16, "patch_size": 14, "hidden_act": "gelu"}
    return parse_config(encoder.name, shared | _PUBLISHED[width], ClipVisionConfig)


def _weights(encoder: Repository, prefer_fp16: bool) -> Weights:
    files = (
        [encoder.fetch(encoder.file)]
        if encoder.file
        else weight_files(Folder(encoder, ""), "an image encoder", weight_variants(prefer_fp16), _NAME_IT)
    )
    weights = Weights("ip_encoder", files, source=f"The image encoder {encoder.name}")
    weights.way_out = _NAME_IT
    return weights
