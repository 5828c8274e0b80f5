"""From a bundle and a budget to a stored variant."""

import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import get_args

import msgspec

from fewstep import Settings, checks
from fewstep.backends import resolve_device
from fewstep.bundle import Bundle, describe_file
from fewstep.errors import BundleError, IgnoredSettingWarning, RequestError
from fewstep.manifest import Graph, Manifest
from fewstep.manifest.adapters import control_graph
from fewstep.manifest.variants import Score, Variant
from fewstep.metrics import MAX_PSNR
from fewstep.request.keywords import Options
from fewstep.request.settings import MAX_PICTURES
from fewstep_calibration.graph_cache import cached_graph
from fewstep_calibration.quantize.attention import attention_nodes
from fewstep_calibration.quantize.candidates import Candidate, Candidates, save_graphs
from fewstep_calibration.quantize.formats import FORMATS
from fewstep_calibration.quantize.graphs import Recipe, with_8_bit_weights
from fewstep_calibration.quantize.network import Network, PerStep, Site
from fewstep_calibration.quantize.overflow import summarize_ranges
from fewstep_calibration.quantize.probes import output_name
from fewstep_calibration.quantize.report import Calibration, LayerReport
from fewstep_calibration.quantize.schemes import Activations, Scheme, choose_scheme, with_rounded_outputs
from fewstep_calibration.quantize.statistics import Statistics, gather_statistics
from fewstep_calibration.runner import Runner, pictures_of, prompts_for

# Small errors move details in a real model's picture: the best published 8-bit result is 27 dB.
MIN_PSNR = 22.0
PICTURES = 32
FITTING_SEED, HELD_OUT_SEED = 1_000_000, 2_000_000


def calibrate(
    bundle: str | os.PathLike[str],
    precision: str,
    prompts: Sequence[str] | None = None,
    *,
    min_psnr: float | None = MIN_PSNR,
    pictures: int | None = None,
    settings: Options | None = None,
    activations: Activations = "auto",
    attention: bool = False,
    keep_t5: bool = False,
    for_gpu: bool = False,
    backend: str = "auto",
    device: str | None = None,
    low_memory: bool = False,
    progress: bool = False,
) -> Calibration:
    """Add an int8 or fp8 variant to a bundle, or replace the one that it has.

    Statistics come from `pictures` pictures with `settings`, and half of those decide what meets `min_psnr`. The
    reported quality is measured on as many held-out pictures. With `min_psnr=None` nothing is judged, and every
    eligible layer is quantized. A ControlNet is quantized too if `settings` has a map for it. `for_gpu` makes, on the
    CPU, the variant that a GPU would make.
    """
    _check(precision, min_psnr, pictures, activations, attention)
    opened = Bundle(bundle)
    opened.require_local()
    opened.require_graphs()
    split = prompts_for(opened.manifest, prompts)
    count = pictures or (min(PICTURES, len(split.fitting)) if opened.manifest.encoders else PICTURES)
    fitting = pictures_of(opened.manifest, split.fitting, count, settings or {}, FITTING_SEED)
    held_out = pictures_of(
        opened.manifest, split.held_out, (count + 1) // 2, settings or {}, HELD_OUT_SEED, held_out=True
    )
    runner = Runner(opened, backend, resolve_device(device, precision), low_memory, progress)
    networks = _per_step_networks(opened, fitting[0])
    denoiser = networks[0].network
    if not any(site.eligible for site in denoiser.sites):
        raise BundleError(f"No layer of {opened.root} has widths that are multiples of 16, which 8-bit kernels need.")
    if attention and not attention_nodes(denoiser):
        raise RequestError(
            "This bundle has no attention with an fp8 kernel: that takes an fp16 or bf16 export, and heads whose size "
            "is a multiple of 16 up to 128. Leave that option out."
        )
    # Only T5 and Qwen3 have no fixed length. CLIP is too small to be worth quantizing.
    large_encoders = [encoder.name for encoder in opened.manifest.encoders if encoder.length is None]
    if keep_t5 and not large_encoders:
        warnings.warn(
            IgnoredSettingWarning("keep_t5 has no effect: this bundle has no T5 or Qwen3.", param="keep_t5"),
            stacklevel=2,
        )
    large_encoders = [] if keep_t5 else large_encoders
    rewritten = [*(network.name for pair in networks for network in pair), *large_encoders]
    exported = sum(opened.manifest.graphs[name].size for name in rewritten)
    opened.require_space(exported // (4 if opened.manifest.precision == "fp32" else 2))

    statistics = gather_statistics(runner, networks, fitting, watch=min_psnr is not None)
    recipe = _recipe(
        networks, statistics, precision, activations, attention, on_cpu=runner.device == "cpu" and not for_gpu
    )
    with ExitStack() as stack:
        encoders = {name: _with_8_bit_weights(runner, name, stack) for name in large_encoders}
        candidates = Candidates(runner, networks, encoders, _shares(networks, statistics), stack)
        if min_psnr is None:
            chosen = candidates.write(recipe, precision)
        else:
            chosen = candidates.best(recipe, precision, fitting[: len(held_out)], held_out, min_psnr)
        layers = _layer_reports(candidates, recipe, chosen.recipe)
        variant = _variant(opened, chosen, candidates.share(chosen.recipe), layers, min_psnr)
        earlier = _store(opened, precision, variant)
    stored = opened.manifest.variants[precision] == variant
    return Calibration(
        precision=precision,
        passed=variant.passed,
        stored=stored,
        replaced=stored and earlier is not None and _digests(earlier.graphs) != _digests(variant.graphs),
        share=variant.share,
        min_psnr=min_psnr,
        assured_psnr=chosen.assured_psnr,
        quality=chosen.quality,
        ranges=None if min_psnr is None else summarize_ranges(statistics.peaks),
        sizes={name: (opened.manifest.graphs[name].size, graph.size) for name, graph in variant.graphs.items()},
        layers=layers,
        controlnets={name: control_graph(name, "controlnet") in variant.graphs for name in opened.manifest.controlnets},
    )


def _check(precision: str, min_psnr: float | None, pictures: int | None, activations: str, attention: bool) -> None:
    if precision not in FORMATS:
        raise RequestError(f"precision is {precision!r}; calibration makes {' or '.join(FORMATS)}.", param="precision")
    if activations not in get_args(Activations):
        raise RequestError(
            f"activations is {activations!r}; it must be one of {', '.join(get_args(Activations))}.",
            param="activations",
        )
    if attention and precision != "fp8":
        raise RequestError(f"Attention has a fused 8-bit kernel in fp8, not in {precision}. Leave that option out.")
    if min_psnr is not None:
        checks.number("min_psnr", min_psnr, 0, MAX_PSNR)
    if pictures is not None:
        checks.integer("pictures", pictures, 1, MAX_PICTURES)


def _per_step_networks(bundle: Bundle, picture: Settings) -> list[PerStep]:
    """Return the denoiser, and each ControlNet that runs for this picture."""
    used = [name for name, scale in picture.controlnet_conditioning_scale.items() if scale]
    names = [("denoiser", "conditioning")]
    names += [(control_graph(name, "controlnet"), control_graph(name, "conditioning")) for name in used]
    return [PerStep(Network(bundle, network), Network(bundle, conditioning)) for network, conditioning in names]


def _recipe(
    networks: Sequence[PerStep],
    statistics: Statistics,
    precision: str,
    activations: Activations,
    attention: bool,
    *,
    on_cpu: bool,
) -> Recipe:
    format_, for_onnx_runtime = FORMATS[precision], on_cpu and precision == "int8"

    def choose(site: Site, network: Network) -> Scheme:
        scheme = choose_scheme(network, site, statistics.table(site.name), format_, activations)
        if site.linear or not for_onnx_runtime:
            return scheme
        # ONNX Runtime's only fast int8 convolution writes int8 too. Without that it runs in fp32.
        return with_rounded_outputs(scheme, [statistics.table(output_name(one)) for one in site.layers], format_)

    sites = {site: network for network, _ in networks for site in network.sites if site.eligible}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        schemes = dict(zip(sites, pool.map(choose, sites, sites.values()), strict=True))
    attentions = {str(node.name): node for network, _ in networks for node in attention_nodes(network) if attention}
    peaks = {label: peak for network, _ in networks for label, peak in statistics.peaks[network.name].items()}
    return Recipe(format_, schemes, attentions, peaks, fp32_scales=for_onnx_runtime)


def _shares(networks: Sequence[PerStep], statistics: Statistics) -> dict[str, float]:
    sites = [site for network, _ in networks for site in network.sites]
    work = {site.name: statistics.tokens[site.name] * sum(one.work for one in site.layers) for site in sites}
    return {name: amount / sum(work.values()) for name, amount in work.items()}


def _with_8_bit_weights(runner: Runner, name: str, stack: ExitStack) -> Graph:
    """Quantize a text encoder's weights. That needs no statistics, so every variant shares the result."""
    bundle = runner.bundle
    for variant in bundle.manifest.variants.values():
        if variant.sources.get(name) == bundle.manifest.graphs[name].digest:
            with suppress(BundleError):
                bundle.graph_path(variant.graphs[name])
                return variant.graphs[name]
    network, folder = Network(bundle, name), stack.enter_context(bundle.new_folder("encoder"))
    graph, key = with_8_bit_weights(network, network.layers), ("8-bit weights", network.record.digest)
    return cached_graph(bundle, key, graph.path_in(folder), lambda: save_graphs(runner, [graph], folder)[name])


def _layer_reports(candidates: Candidates, full: Recipe, chosen: Recipe) -> list[LayerReport]:
    sensitivity = candidates.sensitivity.get
    sites = [
        LayerReport(
            names=[layer.name for layer in site.layers],
            scheme=chosen.schemes[site].label if site in chosen.schemes else None,
            share=candidates.shares[site.name],
            error=full.schemes[site].error if site in full.schemes else None,
            sensitivity=sensitivity(site.name),
        )
        for network, _ in candidates.networks
        for site in network.sites
    ]
    return sites + [
        LayerReport([name], "static" if name in chosen.attentions else None, 0.0, None, sensitivity(name))
        for name in full.attentions
    ]


def _variant(
    bundle: Bundle, chosen: Candidate, share: float, layers: Sequence[LayerReport], min_psnr: float | None
) -> Variant:
    path, quality, score = chosen.folder / "layers.json", chosen.quality, None
    if quality and min_psnr is not None and chosen.assured_psnr is not None:
        score = Score(quality.psnr, quality.worst_psnr, min_psnr, met=chosen.assured_psnr >= min_psnr)
    path.write_bytes(msgspec.json.format(msgspec.json.encode(layers)))
    return Variant(
        graphs=chosen.graphs,
        sources={name: bundle.manifest.graphs[name].digest for name in chosen.graphs},
        share=share,
        score=score,
        layers=describe_file(bundle.root, path),
    )


def _store(bundle: Bundle, precision: str, variant: Variant) -> Variant | None:
    """Record a variant, and drop the engines of the one that it replaces. Return the one that was there."""
    earlier: Variant | None = None

    def edit(manifest: Manifest) -> Manifest:
        nonlocal earlier
        earlier = manifest.variants.get(precision)
        if earlier and earlier.passed and not variant.passed:
            return manifest
        for graph in variant.graphs.values():
            if not (bundle.root / graph.model.path).exists():
                raise BundleError(f"Another command has removed {graph.model.path}. Run this one again.")
        variants = manifest.variants | {precision: variant}
        current = _digests(manifest.graphs).union(*(_digests(one.graphs) for one in variants.values()))
        engines = tuple(engine for engine in manifest.engines if engine.graph_digest in current)
        return msgspec.structs.replace(manifest, variants=variants, engines=engines)

    bundle.update(edit)
    return earlier


def _digests(graphs: dict[str, Graph]) -> set[str]:
    return {graph.digest for graph in graphs.values()}
