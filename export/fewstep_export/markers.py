"""What a single file says of how its UNet was trained, by marker tensors and by its metadata."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fewstep.errors import CheckpointError
from fewstep.io.tensor_files import TensorFile


class Marker(NamedTuple):
    key: str
    value: str | None  # a pattern for the metadata under this key, or None if the key is a tensor's
    options: Mapping[str, Any] | None  # of the scheduler; None if such a model cannot be sampled


_V = {"prediction_type": "v_prediction"}
_EPSILON = {"prediction_type": "epsilon"}
_SAMPLE = {"prediction_type": "sample"}
_PLAYGROUND = {"_class_name": "EDMDPMSolverMultistepScheduler", "prediction_type": "epsilon", "sigma_data": 0.5}
_COSXL = {
    "_class_name": "EDMEulerScheduler",
    "prediction_type": "v_prediction",
    "sigma_data": 1.0,
    "sigma_max": 120.0,
    "sigma_schedule": "exponential",
}
# Markers that hold the value of an option.
_VAE_MARKERS = {"edm_mean": "latents_mean", "edm_std": "latents_std"}
_SIGMA_MARKERS = {"edm_vpred.sigma_max": "sigma_max", "edm_vpred.sigma_min": "sigma_min"}
# Stability's model specification has the first key, and ComfyUI writes the second.
_PREDICTION_KEYS = ("modelspec.prediction_type", "modelspec.predict_key")
# Where markers disagree the earlier one counts, since tools write "epsilon" whenever they know no better.
MARKERS = [
    *(Marker(key, None, _PLAYGROUND) for key in _VAE_MARKERS),
    *(Marker(key, None, _COSXL) for key in _SIGMA_MARKERS),
    Marker("v_pred", None, _V),
    Marker("ztsnr", None, {"rescale_betas_zero_snr": True}),
    *(Marker(key, r"v([-_ ]?pred(iction)?)?", _V) for key in _PREDICTION_KEYS),
    *(Marker(key, r"sample|x0", _SAMPLE) for key in _PREDICTION_KEYS),
    Marker("modelspec.architecture", r"stable-diffusion-v2-768-v", _V),
    Marker("ss_v_parameterization", r"true", _V),
    *(Marker(key, r"eps(ilon)?", _EPSILON) for key in _PREDICTION_KEYS),
    Marker("modelspec.architecture", r"stable-diffusion-v2-512", _EPSILON),
    *(Marker(key, r"(?!none$).+", None) for key in _PREDICTION_KEYS),
]
MARKER_TENSORS = {marker.key for marker in MARKERS if marker.value is None}

# SD 2's publishers marked nothing. diffusers knows one epsilon model by its training steps, and ComfyUI tells the
# rest from the v models by how widely one bias is spread.
_EPSILON_STEPS = 875_000
_TELLTALE_BIAS, _V_SPREAD = "output_blocks.11.1.transformer_blocks.0.norm1.bias", 0.09


def marked_options(source: str, file: TensorFile) -> dict[str, Any]:
    """Return the scheduler options that a file's markers set."""
    options: dict[str, Any] = {}
    found: dict[str, Marker] = {}
    for marker in MARKERS:
        if _has(file, marker):
            found.setdefault(marker.key, marker)
    for marker in found.values():
        if marker.options is None:
            raise CheckpointError(
                f"{source} has the marker {marker.key}={file.metadata[marker.key]!r}, which is not implemented. "
                "Use a model that predicts epsilon, v or the clean sample."
            )
        options = {**marker.options, **options}
    return options | {
        option: _values(source, file, key, 1)[0] for key, option in _SIGMA_MARKERS.items() if key in found
    }


def marked_vae(source: str, file: TensorFile) -> dict[str, Any]:
    """Return the VAE options that a file's markers set. The factor is EDM's `sigma_data`."""
    if _VAE_MARKERS.keys().isdisjoint(file.tensors):
        return {}
    return {"scaling_factor": 0.5} | {option: _values(source, file, key, 4) for key, option in _VAE_MARKERS.items()}


def marked_scheduler(source: str, options: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Apply a file's `marked_options` to its base model's scheduler config."""
    if "_class_name" in options:  # of the base model's options, only those of an EDM scheduler still apply
        own = config if "sigma_data" in config else {}
        return {**own, **options, **{key: own[key] for key in ("_class_name", "sigma_schedule") if key in own}}
    way_out = "To settle it, name the right scheduler's folder with --component scheduler=PATH."
    configured, marked = config.get("prediction_type", "epsilon"), {**config, **options}
    if options.get("prediction_type") == "epsilon" != configured:
        raise CheckpointError(f"{source} says that it predicts epsilon, and its config says {configured}. {way_out}")
    if options.get("rescale_betas_zero_snr") and marked.get("prediction_type", "epsilon") == "epsilon":
        raise CheckpointError(f"{source} has the marker ztsnr, which needs v prediction, and no v_pred. {way_out}")
    return marked


def sd2_predicts_epsilon(source: str, file: TensorFile) -> bool:
    if prediction := marked_options(source, file).get("prediction_type"):
        return prediction == "epsilon"
    if "global_step" in file.tensors and np.all(file.tensors["global_step"].read() == _EPSILON_STEPS):
        return True
    biases = (tensor.read() for key, tensor in file.tensors.items() if key.endswith(_TELLTALE_BIAS))
    return any(bias.astype(np.float32).std() <= _V_SPREAD for bias in biases)


def _values(source: str, file: TensorFile, key: str, count: int) -> list[float]:
    values = file.tensors[key].read().astype(float).ravel().tolist() if key in file.tensors else []
    if len(values) != count:
        raise CheckpointError(f"{source} has {len(values)} values in {key}, and EDM needs {count}. Download it again.")
    return values


def _has(file: TensorFile, marker: Marker) -> bool:
    if marker.value is None:
        return marker.key in file.tensors
    return bool(re.fullmatch(marker.value, file.metadata.get(marker.key, "").strip().lower()))
