"""Adding LoRAs to a checkpoint's weights, as each weight is read."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewstep.errors import CheckpointError, invalid
from fewstep.io.tensor_files import Stored
from fewstep.lora.files import Lora, read_lora
from fewstep.lora.kinds import Array
from fewstep.lora.layers import Factors
from fewstep.lora.matching import DENOISER, Match, match_layers
from fewstep.lora.strengths import STRENGTHS
from fewstep_export.lora.embeddings import check_embeddings
from fewstep_export.weights import Weights


def by_role(opened: Iterable[Weights]) -> dict[str, Weights]:
    """Key a model's components as `match_layers` does."""
    return {DENOISER if part.component in ("unet", "transformer") else part.component: part for part in opened}


def checked_strengths(loras: Mapping[Any, float]) -> dict[str, float]:
    """`loras` is keyed by file, folder or Hub id."""
    if not isinstance(loras, Mapping):
        raise invalid("loras", loras, "give each its strength, as in {'ink.safetensors': 0.8}")
    return STRENGTHS.check("loras", {os.fspath(location): strength for location, strength in loras.items()})


def read_loras(loras: Mapping[Any, float]) -> list[tuple[Lora, float]]:
    return [(read_lora(location), strength) for location, strength in checked_strengths(loras).items()]


def merge_loras(loras: Iterable[tuple[Lora, float]], opened: Iterable[Weights]) -> None:
    """Each change is worked out from the checkpoint's own weights, so the order of LoRAs does not matter."""
    components = by_role(opened)
    model = {role: weights.layers for role, weights in components.items()}
    originals = {role: weights.snapshot() for role, weights in components.items()}
    # Queries, keys and values are read in a row, and may each need their share of one change.
    latest = lru_cache(maxsize=1)(lambda compute: compute())
    for lora, strength in loras:
        matches = match_layers(lora, model)
        check_embeddings(lora, model)
        for match in matches:
            weights = components[match.component]
            if match.layer.is_low_rank:
                for module, factors in match.factors():
                    _add(weights, f"{module}.weight", partial(_product, factors, strength))
            elif match.layer.kind:
                whole = partial(_whole_change, match, originals[match.component], strength)
                for module, rows in match.parts:
                    compute = partial(latest, whole) if len(match.parts) > 1 else whole
                    _add(weights, f"{module}.weight", partial(_share, compute, rows))
            if match.layer.has_bias:
                _add_bias(match, weights, strength)


def _add(weights: Weights, name: str, change: Callable[[], Array]) -> None:
    # Left in fp32, so that several LoRAs are rounded once.
    weights.change(name, lambda weight: np.add(change().reshape(weight.shape), weight, dtype=np.float32))


def _product(factors: Factors, strength: float) -> Array:
    return (factors.up.astype(np.float32) * (strength * factors.scale)) @ factors.down.astype(np.float32)


def _whole_change(match: Match, originals: Mapping[str, Stored], strength: float) -> Array:
    weight = np.empty(match.shape, np.float32)
    for module, rows in match.parts:
        weight[rows] = originals[f"{module}.weight"].read()
    return match.layer.weight_change(weight, strength)


def _share(whole: Callable[[], Array], rows: NDArray[np.intp]) -> Array:
    return whole()[rows]


def _add_bias(match: Match, weights: Weights, strength: float) -> None:
    change = strength * match.layer.bias_change(match.shape[0])
    for module, rows in match.parts:
        if f"{module}.bias" in weights:
            _add(weights, f"{module}.bias", partial(_share, lambda: change, rows))
        elif change[rows].any():
            raise CheckpointError(
                f"{match.layer.source} adds a bias to {module}, which has none in this model. "
                "That is not implemented; use a LoRA that was trained without one."
            )
