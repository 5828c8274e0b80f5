"""`fewstep build`: an engine for each of a bundle's graphs."""

import copy
import os
import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from fewstep import checks
from fewstep.backends import gpus, resolve_device
from fewstep.bundle import Bundle, describe_file
from fewstep.errors import BackendError, RequestError
from fewstep.io.build_cache import Made, forget, made_once
from fewstep.io.progress import progress_bar
from fewstep.manifest import Graph, Manifest
from fewstep.manifest.engines import (
    Cost,
    Engine,
    Size,
    SizeRange,
    Target,
    covered,
    engines_by_target,
    format_sizes,
    in_order,
)
from fewstep.request.canvas import checked_side
from fewstep_export.engines.check import TOLERANCES, NoReference, compare_engines
from fewstep_export.engines.compiler import compile_graph
from fewstep_export.engines.kernels import profile_costs
from fewstep_export.engines.profiles import Shapes, shapes_for
from fewstep_export.engines.targets import Toolchain, capability_of, choose_toolchain, runs_on

# Each is compiled separately.
MAX_SIZES = 16


class BuildReport(msgspec.Struct, frozen=True):
    precision: str
    target: Target
    engines: dict[str, Engine]
    seconds: dict[str, float]  # for those that were built
    cached: list[str]  # those that the cache had; the others were current
    errors: dict[str, float]  # the relative error of each engine against its graph, where they were compared
    unchecked: str | None  # or why they were not

    @property
    def faults(self) -> Iterator[str]:
        """Where TensorRT has made the denoiser slower than it should be."""
        denoiser = self.engines["denoiser"]
        each = [cost.kernels for cost in denoiser.costs] or [denoiser.kernels]
        if any(self.precision not in kernels.products for kernels in each):
            yield f"none of the denoiser's products runs in {self.precision}."
        unfused = [sizes for sizes, kernels in zip(denoiser.sizes, each, strict=False) if not kernels.attention]
        if unfused and self.precision != "fp32":
            yield f"at {format_sizes(unfused)}, the denoiser's attention is not fused, so it is slow and takes memory."


def build(
    bundle: str | os.PathLike[str],
    *,
    precision: str | None = None,
    sizes: Sequence[Size | SizeRange] = (),
    batch: int | None = None,
    gpu: str | None = None,
    replace: bool = False,
    check: bool = True,
    progress: bool = False,
) -> BuildReport:
    """Build the engines that are missing. They keep the sizes and batch of earlier builds, unless `replace`.

    Each of `sizes` is a width and a height, or a `SizeRange`. `gpu` is a compute capability, such as "sm89".
    """
    opened = Bundle(bundle)
    opened.require_local()
    opened.require_graphs()
    opened.graphs(precision)
    asked = SizeRange.each_of(sizes)
    _check_request(opened.manifest, asked, batch)
    precision = precision or _default_precision(opened.manifest, capability_of(gpu))
    graphs, toolchain = opened.graphs(precision), choose_toolchain(gpu, {opened.manifest.precision, precision})
    target = toolchain.target

    # Those for another version of TensorRT count too, so that after an upgrade a plain build restores them.
    earlier = [] if replace else [e for e in opened.manifest.engines if e.target.capability == target.capability]
    default = SizeRange.of((opened.manifest.defaults.width, opened.manifest.defaults.height))
    sizes = in_order([*asked, *(size for engine in earlier for size in engine.sizes)]) or [default]
    batch = max([batch or 1, *(engine.batch or 1 for engine in earlier)])
    if len(sizes) > MAX_SIZES:
        raise RequestError(f"That makes {len(sizes)} sizes, and engines take {MAX_SIZES}. Name fewer, with --replace.")

    engines = engines_by_target(opened.manifest.engines, graphs).get(target, {})
    shapes = {name: shapes_for(opened.manifest, name, graph, sizes, batch) for name, graph in graphs.items()}
    missing = [name for name in graphs if not _is_current(opened, engines.get(name), shapes[name])]
    keys = {name: _cache_key(opened.manifest, graph, target, shapes[name]) for name, graph in graphs.items()}
    seconds, cached = {}, []
    with _building(opened, toolchain, [graphs[name] for name in missing], progress) as make_engine:
        for name in missing:
            started = time.perf_counter()
            if _has_shapes(engines.get(name), shapes[name]):
                forget(keys[name])  # its file is gone or damaged; deleting one is how a user asks for a fresh engine
            with opened.new_folder(f"sm{target.capability}") as folder:
                engines[name], was_cached = make_engine(name, graphs[name], shapes[name], folder / _file_name(name))
                _record(opened, engines[name])  # at once, so that a build that is stopped goes on from here
            if was_cached:
                cached.append(name)
            else:
                seconds[name] = time.perf_counter() - started
    if replace:
        _keep(opened, lambda engine: engine.target == target or engine.target.capability != target.capability)

    errors: dict[str, float] = {}
    unchecked: str | None = "this machine has no such GPU" if check else "that was turned off"
    if check and toolchain.device is not None:
        try:
            errors, unchecked = compare_engines(opened, precision, toolchain, progress=progress), None
        except NoReference as reason:
            unchecked = str(reason)
    if wrong := [name for name, error in errors.items() if not error <= TOLERANCES[precision]]:
        _keep(opened, lambda engine: engine not in [engines[name] for name in wrong])
        for name in wrong:
            forget(keys[name])
        raise BackendError(
            f"The engines of {', '.join(f'{name} (by {errors[name]:.2g})' for name in wrong)} differ from their graphs "
            f"by more than {TOLERANCES[precision]}, so they were deleted. Use another version of TensorRT or another "
            "back end, or keep them with `--no-check`."
        )
    return BuildReport(precision, target, {name: engines[name] for name in graphs}, seconds, cached, errors, unchecked)


def with_engines(
    bundle: Bundle,
    graphs: Mapping[str, Graph],
    folder: Path,
    *,
    size: Size,
    batch: int,
    device: str = "cuda:0",
    progress: bool = False,
) -> Bundle:
    """Return a view of a bundle in which the tensorrt back end runs `graphs`, which need not be in its manifest.

    The engines that they lack go into `folder`, from `Bundle.new_folder`. The manifest on disk is left alone.
    """
    index = gpus.device_index(resolve_device(device, bundle.manifest.precision))
    toolchain = choose_toolchain(None, {bundle.manifest.precision}, index)
    engines = engines_by_target(bundle.manifest.engines, graphs).get(toolchain.target, {})
    missing = {name: graph for name, graph in graphs.items() if not _takes(engines.get(name), size, batch)}
    # A back end takes the sizes that all its engines list, so the new ones list those of the others.
    reused = [engine for name, engine in engines.items() if name not in missing]
    listed = [sizes for sizes in covered(reused)[0] if size in sizes]
    with _building(bundle, toolchain, missing.values(), progress) as make_engine:
        for name, graph in missing.items():
            shapes = shapes_for(bundle.manifest, name, graph, listed[:1] or [size], batch)
            engines[name], _ = make_engine(name, graph, shapes, folder / _file_name(f"{name}-{secrets.token_hex(4)}"))
    view = copy.copy(bundle)
    view.manifest = msgspec.structs.replace(
        bundle.manifest, graphs=dict(graphs), variants={}, presets=(), engines=tuple(engines.values())
    )
    return view


def _default_precision(manifest: Manifest, capability: int) -> str:
    """Return the one that `load` would choose on such a GPU."""
    suited = (preset.precision for preset in manifest.presets if preset.device != "cpu")
    return next((precision for precision in suited if runs_on(precision, capability)), manifest.precision)


def _file_name(name: str) -> str:
    return re.sub(r"[^\w-]", "_", name) + ".engine"  # the name comes from a manifest


def _check_request(manifest: Manifest, sizes: Sequence[SizeRange], batch: int | None) -> None:
    for width, height in (end for each in sizes for end in each.ends):
        checked_side(manifest, "width", width)
        checked_side(manifest, "height", height)
    low, high = manifest.graphs["decoder"].ranges["batch"]
    if batch is not None:
        checks.integer("batch", batch, low, high)


def _takes(engine: Engine | None, size: Size, batch: int) -> bool:
    if engine is None or (engine.batch or batch) < batch:
        return False
    return not engine.sizes or any(size in sizes for sizes in engine.sizes)


def _has_shapes(engine: Engine | None, shapes: Shapes) -> bool:
    wanted = shapes.sizes, shapes.batch, shapes.ranges
    return engine is not None and (engine.sizes, engine.batch, engine.profiles) == wanted


def _cache_key(manifest: Manifest, graph: Graph, target: Target, shapes: Shapes) -> object:
    """The exported precision is part of it, since the compiler rewrites the graphs of a bf16 bundle."""
    return "engine", graph.digest, manifest.precision, target, shapes.profiles


def _is_current(bundle: Bundle, engine: Engine | None, shapes: Shapes) -> bool:
    return engine is not None and _has_shapes(engine, shapes) and bundle.has(engine.file)


@contextmanager
def _building(
    bundle: Bundle, toolchain: Toolchain, graphs: Iterable[Graph], progress: bool
) -> Iterator[Callable[[str, Graph, Shapes, Path], Made[Engine]]]:
    """Check the disk space for these graphs' engines, and yield a function that builds or finds one."""
    total = sum(graph.size for graph in graphs)
    bundle.require_space(total)

    def make_engine(name: str, graph: Graph, shapes: Shapes, path: Path) -> Made[Engine]:
        def show(status: str) -> None:
            bar.set_postfix_str(f"{name}: {status}"[:60], refresh=False)
            bar.update(0)

        def compiled() -> tuple[Cost, ...]:
            log = compile_graph(toolchain, bundle, graph, shapes.profiles, path, show)
            return profile_costs(log, len(shapes.profiles))

        if graph in _graphs_of(bundle.manifest):
            key = _cache_key(bundle.manifest, graph, toolchain.target, shapes)
            costs, cached = made_once(key, [path], compiled, tuple[Cost, ...], link=True)
        else:  # a probe or a candidate is used once, and would push others out of the cache
            costs, cached = compiled(), False
        bar.update(graph.size)
        engine = Engine(
            file=describe_file(bundle.root, path),
            graph_digest=graph.digest,
            target=toolchain.target,
            sizes=shapes.sizes,
            batch=shapes.batch,
            profiles=shapes.ranges,
            scratch=max(cost.scratch for cost in costs),
            kernels=costs[0].kernels,
            costs=costs,
        )
        return Made(engine, cached)

    with progress_bar("Building", total, show=progress, unit="B") as bar:
        bar.miniters = 0  # redraw while only the clock and the status move
        yield make_engine


def _graphs_of(manifest: Manifest) -> list[Graph]:
    holders = [manifest.graphs, *(variant.graphs for variant in manifest.variants.values())]
    return [graph for graphs in holders for graph in graphs.values()]


def _record(bundle: Bundle, built: Engine) -> None:
    _keep(bundle, lambda other: (other.graph_digest, other.target) != (built.graph_digest, built.target), built)


def _keep(bundle: Bundle, wanted: Callable[[Engine], bool], *added: Engine) -> None:
    """Filter the bundle's engines and add to them. Those whose graph has left the bundle go too."""

    def edit(manifest: Manifest) -> Manifest:
        digests = {graph.digest for graph in _graphs_of(manifest)}
        engines = (*filter(wanted, manifest.engines), *added)
        return msgspec.structs.replace(manifest, engines=tuple(e for e in engines if e.graph_digest in digests))

    bundle.update(edit)
