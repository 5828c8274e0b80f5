"""What a bundle holds, and the device memory that each precision and back end needs, from its manifest alone."""

from collections.abc import Mapping

import msgspec

from fewstep.bundle import Bundle
from fewstep.manifest import Graph, Manifest
from fewstep.manifest.engines import Engine, SizeRange, Target, covered, engines_by_target
from fewstep.manifest.model import Defaults
from fewstep.manifest.plans import FittedPlan
from fewstep.manifest.presets import Preset, Recipe
from fewstep.manifest.provenance import Provenance


class Deployment(msgspec.Struct, frozen=True):
    """One precision, from its graphs or from one target's engines. Memory is in bytes."""

    precision: str
    backends: tuple[str, ...]
    memory: int  # with every network loaded
    low_memory: int  # with one at a time
    target: Target | None = None  # None: graphs, whose memory leaves out activations
    sizes: tuple[SizeRange, ...] = ()
    batch: int | None = None
    missing: tuple[str, ...] = ()  # graphs that have no current engine


class Quantized(msgspec.Struct, frozen=True):
    graphs: tuple[str, ...]
    psnr: float | None
    passed: bool


class Overview(msgspec.Struct, frozen=True):
    family: str
    exported_by: str
    format_version: int
    packed: bool
    provenance: Provenance | None
    recipe: Recipe | None
    presets: tuple[Preset, ...]
    defaults: Defaults
    graphs: dict[str, dict[str, int]]  # bytes, by precision and name
    variants: dict[str, Quantized]
    plans: dict[str, FittedPlan]
    deployments: list[Deployment]


def overview(bundle: Bundle) -> Overview:
    manifest, deployments = bundle.manifest, []
    graphs = {precision: bundle.graphs(precision) for precision in bundle.precisions}
    sizes = {precision: {name: graph.size for name, graph in each.items()} for precision, each in graphs.items()}
    for precision, each in graphs.items():
        if not manifest.packed:
            weights = sizes[precision]
            peak = max(sum(weights[name] for name in group) for group in _loaded_together(manifest))
            backends = ("xla",) if manifest.precision == "bf16" else ("xla", "onnxruntime")
            deployments.append(Deployment(precision, backends, sum(weights.values()), peak))
        # Precisions share most engines, so only the denoiser's shows that this one was built.
        built = engines_by_target(manifest.engines, each)
        deployments += [
            _on_engines(manifest, precision, each, t, engines) for t, engines in built.items() if "denoiser" in engines
        ]
    variants = {
        name: Quantized(tuple(variant.graphs), variant.score.psnr if variant.score else None, variant.passed)
        for name, variant in manifest.variants.items()
    }
    return Overview(
        family=manifest.family,
        exported_by=manifest.exported_by,
        format_version=manifest.format_version,
        packed=bool(manifest.packed),
        provenance=manifest.provenance,
        recipe=manifest.recipe,
        presets=manifest.presets,
        defaults=manifest.defaults,
        graphs=sizes,
        variants=variants,
        plans=manifest.plans,
        deployments=deployments,
    )


def _loaded_together(manifest: Manifest) -> list[list[str]]:
    """Low-memory mode holds one graph at a time, except that the denoiser and its ControlNets stay together."""
    stepping = [name for name, wiring in manifest.wiring.items() if wiring.role in ("denoiser", "controlnet")]
    return [stepping, *([name] for name in manifest.graphs)]


def _on_engines(
    manifest: Manifest, precision: str, graphs: Mapping[str, Graph], target: Target, engines: Mapping[str, Engine]
) -> Deployment:
    sizes, batch = covered(engines.values())
    groups = [[engines[name] for name in group if name in engines] for group in _loaded_together(manifest)]
    return Deployment(
        precision,
        ("tensorrt",),
        memory=sum(engine.file.size for engine in engines.values()) + max(e.scratch for e in engines.values()),
        low_memory=max(sum(e.file.size for e in group) + max(e.scratch for e in group) for group in groups if group),
        target=target,
        sizes=tuple(sizes),
        batch=batch,
        missing=tuple(name for name in graphs if name not in engines),
    )
