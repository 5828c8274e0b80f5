"""The LoRAs that a pipeline's requests may name, and the graph inputs that apply them."""

import functools
import os
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from fewstep.backends.base import Backend, Tensor
from fewstep.errors import RequestError, brief, invalid
from fewstep.lora import MAX_RANK
from fewstep.lora.files import read_lora
from fewstep.lora.layers import Factors
from fewstep.lora.matching import DENOISER, read_branches
from fewstep.manifest import Graph
from fewstep.manifest.lora import SCALES, LoraLayout

# How many combinations of LoRAs stay on the device, for each graph. A change of strength alone uploads only the scales.
CACHED_COMBINATIONS = 2


@dataclass(frozen=True, eq=False)
class _Lora:
    layers: dict[str, dict[str, Factors]]  # by graph and module; only the graphs that it changes
    key: object = field(default_factory=object)  # stands for it in caches, which must not keep its factors alive

    @functools.cached_property
    def digest(self) -> str:
        hasher = xxhash.xxh3_128()
        for graph, layers in sorted(self.layers.items()):
            for module, (down, up, scale) in sorted(layers.items()):
                hasher.update(f"{graph} {module} {scale:.6g}".encode() + down.tobytes() + up.tobytes("F"))
        return hasher.hexdigest()


class Applied(NamedTuple):
    """A request's LoRAs, by graph."""

    inputs: dict[str, dict[str, Tensor]]
    keys: dict[str, Hashable]  # equal where a graph is changed in the same way


class Loras(Collection[str]):
    """The names that requests may use. Graphs hold no LoRA: each run is given those of its own request."""

    def __init__(self, layout: LoraLayout | None, backend: Backend, graphs: Mapping[str, Graph]) -> None:
        self._layout, self._backend, self._graphs = layout, backend, graphs
        self._loras: dict[str, _Lora] = {}
        self._uploaded: defaultdict[str, OrderedDict[Hashable, dict[str, Tensor]]] = defaultdict(OrderedDict)
        self._slots = {graph: layout.slots(graph) for graph in layout.layers} if layout else {}

    def __contains__(self, name: object) -> bool:
        return name in self._loras

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._loras))

    def __len__(self) -> int:
        return len(self._loras)

    def add(self, name: str, location: str | os.PathLike[str]) -> None:
        """Read a LoRA from a file, a folder or the Hub into host memory. It replaces any of the same name."""
        if not isinstance(name, str) or not name or not isinstance(location, str | os.PathLike):
            raise RequestError(f"A LoRA is {brief({name: location})}; give a name and a path or Hub id.")
        layout, lora = self._require_layout(), _Lora({})
        components = dict.fromkeys(layout.layers, DENOISER) | {g: each.component for g, each in layout.encoders.items()}
        model = {each.component: dict(each.unused) for each in layout.encoders.values()}
        for graph, shapes in layout.layers.items():
            model.setdefault(components[graph], {}).update(shapes)
        way_out = "Merge it with `fewstep export --lora`."
        if not layout.encoders:
            way_out += " To change a text encoder at run time, export a bundle from fewstep 0.2.0 again."
        branches = read_branches(read_lora(location), model, way_out)
        for graph, shapes in layout.layers.items():
            dtype = self._graphs[graph].inputs[SCALES].numpy_dtype
            for module in branches[components[graph]].keys() & shapes:
                down, up, scale = branches[components[graph]][module]
                # Stored as `inputs` lays them out, so that a swap only copies.
                factors = Factors(down.astype(dtype, copy=False), np.asfortranarray(up, dtype), scale)
                lora.layers.setdefault(graph, {})[module] = factors
        self._require_fit({name: lora})
        self._loras[name] = lora

    def remove(self, name: str) -> None:
        self._named(name)
        del self._loras[name]

    def clear(self) -> None:
        self._loras.clear()
        self._uploaded.clear()

    def digest(self, name: str) -> str:
        """Identify a LoRA by its weights, whatever its name and file format."""
        return self._named(name).digest

    def check(self, strengths: Mapping[str, float]) -> None:
        """Raise unless these LoRAs are known and fit together. It does not touch the device."""
        if strengths:
            self._require_fit(self._chosen(strengths))

    def inputs(self, strengths: Mapping[str, float]) -> Applied:
        """Return the inputs that apply LoRAs at these strengths."""
        applied, chosen = Applied({}, {}), self._chosen(strengths)
        for graph in self._slots:
            acting = {name: lora for name, lora in chosen.items() if graph in lora.layers}
            uploaded, key = self._uploaded[graph], tuple(lora.key for lora in acting.values())
            if key not in uploaded:
                self._require_fit(acting)
                if len(uploaded) == CACHED_COMBINATIONS:
                    uploaded.popitem(last=False)
                uploaded[key] = self._upload_factors(graph, acting)
            uploaded.move_to_end(key)
            scales = self._backend.upload(self._scales(graph, acting, strengths))
            applied.inputs[graph] = uploaded[key] | {SCALES: scales}
            applied.keys[graph] = key, tuple(strengths[name] for name in acting)
        return applied

    def _upload_factors(self, graph: str, chosen: Mapping[str, _Lora]) -> dict[str, Tensor]:
        stacks = {name: self._zeros(graph, name) for name in self._require_layout().stacks(graph)}
        for module, (_row, down, up) in self._slots[graph].items():
            for _, ranks, factors in _stacked(chosen, graph, module):
                stacks[down.input][down.entry, ranks] = factors.down
                stacks[up.input][up.entry, ranks] = factors.up.T
        return {name: self._backend.upload(stack) for name, stack in stacks.items()}

    def _scales(self, graph: str, chosen: Mapping[str, _Lora], strengths: Mapping[str, float]) -> NDArray[Any]:
        scales = self._zeros(graph, SCALES)
        for module, slot in self._slots[graph].items():
            for name, ranks, factors in _stacked(chosen, graph, module):
                scales[slot.row, ranks] = strengths[name] * factors.scale
        return scales

    def _zeros(self, graph: str, name: str) -> NDArray[Any]:
        spec = self._graphs[graph].inputs[name]
        return np.zeros([int(size) for size in spec.shape], spec.numpy_dtype)

    def _chosen(self, strengths: Mapping[str, float]) -> dict[str, _Lora]:
        named = {name: self._named(name) for name in sorted(strengths)}
        return {name: lora for name, lora in named.items() if strengths[name]}

    def _named(self, name: str) -> _Lora:
        self._require_layout()
        if (lora := self._loras.get(name)) is None:
            known = f"the loaded ones are {', '.join(self)}" if self else "none is loaded"
            raise RequestError(f"No LoRA is named {brief(name)}; {known}. Load it by that name first.")
        return lora

    def _require_fit(self, chosen: Mapping[str, _Lora]) -> None:
        ranks = Counter[tuple[str, str]]()
        for lora in chosen.values():
            for graph, layers in lora.layers.items():
                ranks.update({(graph, module): len(factors.down) for module, factors in layers.items()})
        if (needed := max(ranks.values(), default=0)) > (rank := self._require_layout().rank):
            more = f"Export it with `--lora-rank {needed}`, or merge" if needed <= MAX_RANK else "Merge"
            raise RequestError(
                f"The rank of {' plus '.join(chosen)} is {needed}, and this bundle takes up to {rank}. "
                f"{more} a LoRA with `fewstep export --lora`."
            )

    def _require_layout(self) -> LoraLayout:
        if self._layout is None:
            raise RequestError(
                "This bundle takes no LoRAs at run time. "
                "Export it with `--lora-rank`, or merge the LoRA with `fewstep export --lora`."
            )
        return self._layout


def checked_locations(loras: Mapping[str, str | os.PathLike[str]] | None) -> Mapping[str, str | os.PathLike[str]]:
    if not isinstance(loras, Mapping | None):
        raise invalid("loras", loras, "give each a name, as in {'ink': 'ink.safetensors'}")
    return loras or {}


def _stacked(chosen: Mapping[str, _Lora], graph: str, module: str) -> Iterator[tuple[str, slice, Factors]]:
    """Side by side along the rank, several LoRAs are one whose change is their sum."""
    start = 0
    for name, lora in chosen.items():
        if factors := lora.layers[graph].get(module):
            yield name, slice(start, start := start + len(factors.down)), factors
