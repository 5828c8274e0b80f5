"""ControlNets: each picture is embedded once, and each network runs only at the steps in its range."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fewstep.backends.base import Tensor
from fewstep.manifest import Manifest
from fewstep.manifest.adapters import control_graph
from fewstep.manifest.wiring import FromControlNets
from fewstep.request.latents import Floats
from fewstep.request.settings import Settings
from fewstep.stages.autoencoder import Autoencoder, padded
from fewstep.stages.conditioning import Conditioning
from fewstep.stages.executor import Checksum, Executor

# People try many prompts and seeds on one map. SDXL's embedding of it takes 10 MB.
CACHED_PICTURES = 8


class Hints:
    """Control pictures as their ControlNets read them. It outlives a request."""

    def __init__(self, manifest: Manifest, executor: Executor, autoencoder: Autoencoder) -> None:
        self._manifest, self._executor, self._autoencoder = manifest, executor, autoencoder
        self._cache: dict[tuple[object, ...], Tensor | Floats] = {}
        self.keeps_all = False  # for a tool that comes back to a fixed set of pictures
        # The residuals of a step with no ControlNet. Two are cached, since a plan may mix guided and unguided steps.
        self.zeros = functools.lru_cache(2)(lambda shape, dtype: executor.backend.upload(np.zeros(shape, dtype)))

    def of(self, pictures: Sequence[Settings], noise: Mapping[str, Floats]) -> dict[str, Tensor]:
        """Return a row for each picture, by ControlNet. `noise` is for those that sample the VAE's distribution."""
        backend, hints = self._executor.backend, {}
        for name in pictures[0].control_image:
            if self._manifest.controlnets[name].hint == "embedded":
                hints[name] = backend.concat([self._cached(self._embed, name, picture) for picture in pictures])
            else:
                moments = np.concatenate([self._cached(self._encode, name, picture) for picture in pictures])
                hints[name] = self._autoencoder.sampled(moments, noise.get(name))
        return hints

    def clear(self) -> None:
        self._cache.clear()
        self.zeros.cache_clear()

    def _cached(self, make: Callable[[str, Settings, Tensor], Any], name: str, picture: Settings) -> Any:
        key = name, picture.control_image[name], picture.vae_tiling
        if key not in self._cache:
            scale, pixels = self._manifest.latent.scale, padded(picture.control_image[name].array, picture)
            cells = pixels.reshape(1, picture.height // scale, scale, picture.width // scale, scale * 3)
            self._cache[key] = make(name, picture, self._executor.backend.upload(cells))
        self._cache[key] = made = self._cache.pop(key)
        if len(self._cache) > CACHED_PICTURES and not self.keeps_all:
            del self._cache[next(iter(self._cache))]
        return made

    def _embed(self, name: str, _: Settings, cells: Tensor) -> Tensor:
        graph = control_graph(name, "control_embedder")
        outputs = self._executor.run(graph, {"cells": cells})
        self._executor.require_finite([(graph, outputs["checksum"])])
        return outputs["hint"]

    def _encode(self, _: str, picture: Settings, cells: Tensor) -> Floats:
        return self._autoencoder.moments(cells, picture)


class _Control(NamedTuple):
    conditioning: Conditioning
    hint: Tensor  # the pictures' rows, and the same again for the unconditional branch
    scales: list[float]  # for the same rows
    steps: set[int]


class Steering:
    """What a batch's ControlNets give its denoiser. See `networks/residuals.py` in the exporter for the form."""

    def __init__(
        self,
        manifest: Manifest,
        executor: Executor,
        pictures: Sequence[Settings],
        hints: Mapping[str, Tensor],
        zeros: Callable[[tuple[int, ...], np.dtype[Any]], Tensor],
        condition: Callable[[str], Conditioning],
        evaluations: int,
    ) -> None:
        self._manifest, self._executor, self._zeros = manifest, executor, zeros
        self._inputs = {
            origin.part: name for name, origin in manifest.wiring["denoiser"].inputs_from(FromControlNets).items()
        }
        self._controls = {
            name: _Control(
                condition(control_graph(name, "conditioning")),
                executor.backend.concat([hint] * 2),
                scales * 2,
                set(pictures[0].controlled_steps(name, evaluations)),
            )
            for name, hint in hints.items()
            if any(scales := [picture.controlnet_conditioning_scale[name] for picture in pictures])
        }
        self._mixes: dict[tuple[tuple[str, ...], range], dict[str, Tensor]] = {}
        self._checksums = [each for control in self._controls.values() for each in control.conditioning.checksums]

    @property
    def graphs(self) -> list[str]:
        """The ControlNets' graphs that run beside the denoiser."""
        return [control_graph(name, "controlnet") for name in self._controls]

    def feeds(self, evaluation: int, rows: range, latents: Tensor) -> dict[str, Tensor]:
        """Run the ControlNets on these rows' latents, and return the denoiser's inputs that come from them."""
        if not self._inputs:
            return {}
        names = tuple(name for name, control in self._controls.items() if evaluation in control.steps)
        if (names, rows) not in self._mixes:
            self._mixes[names, rows] = self._mix(names, rows)
        if names:
            residuals = self._executor.backend.concat([self._run(name, evaluation, rows, latents) for name in names])
        else:
            spec = self._executor.graphs["denoiser"].inputs[self._inputs["residuals"]]
            residuals = self._zeros((1, len(rows), int(spec.shape[2]), *latents.shape[2:]), spec.numpy_dtype)
        return self._mixes[names, rows] | {self._inputs["residuals"]: residuals}

    def take_checksums(self) -> list[Checksum]:
        """Return the checksums of the graphs that have run since this was last called."""
        taken, self._checksums = self._checksums, []
        return taken

    def _run(self, name: str, evaluation: int, rows: range, latents: Tensor) -> Tensor:
        graph, control = control_graph(name, "controlnet"), self._controls[name]
        own = {"latents": latents, "hint": self._executor.backend.rows(control.hint, rows.start, rows.stop)}
        outputs = self._executor.run(graph, control.conditioning.feeds(graph, evaluation, rows) | own)
        self._checksums.append((graph, outputs["checksum"]))
        return outputs["residuals"]

    def _mix(self, names: Sequence[str], rows: range) -> dict[str, Tensor]:
        """Say which entry of the joined tables each ControlNet has for each site, and how much of it each row takes."""
        graphs, upload = self._executor.graphs, self._executor.backend.upload
        shape = max(1, len(names)), int(graphs["denoiser"].inputs[self._inputs["picks"]].shape[1])
        picks, scales, first = np.zeros(shape, np.int32), np.zeros((*shape, len(rows)), np.float32), 0
        for at, name in enumerate(names):
            for site, pick in enumerate(self._manifest.controlnets[name].picks):
                if pick is not None:
                    picks[at, site], scales[at, site] = (
                        first + pick,
                        self._controls[name].scales[rows.start : rows.stop],
                    )
            first += int(graphs[control_graph(name, "controlnet")].outputs["residuals"].shape[0])
        return {self._inputs["picks"]: upload(picks), self._inputs["scales"]: upload(scales)}
