"""`fewstep pack`: the smallest bundle that serves one precision on one kind of GPU."""

import os
import shlex
import shutil
from collections.abc import Sequence

import msgspec

from fewstep.backends import gpus
from fewstep.bundle import Bundle
from fewstep.errors import BundleError
from fewstep.io.files import user_path
from fewstep.io.progress import progress_bar
from fewstep.io.storage import new_directory, require_disk_space
from fewstep.manifest import files_in
from fewstep.manifest.engines import Engine, Target, engines_by_target, parse_gpu
from fewstep.manifest.stored import write_manifest


def pack(
    bundle: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    precision: str | None = None,
    gpu: str | None = None,
    trust: str | None = None,
    progress: bool = False,
) -> Bundle:
    """Write a new bundle that has engines, tokenizers and plans. Its manifest still describes the graphs."""
    source = Bundle(bundle, trust)
    source.require_trust()
    precision = precision or _default_precision(source, gpu)
    variants = {name: variant for name, variant in source.manifest.variants.items() if name == precision}
    engines = _engines(source, precision, gpu)
    # A packed bundle is made to be handed on, and a plan's report shows its owner's prompts and their pictures.
    plans = {name: msgspec.structs.replace(plan, report=None) for name, plan in source.manifest.plans.items()}
    presets = tuple(preset for preset in source.manifest.presets if preset.precision == precision)
    manifest = msgspec.structs.replace(
        source.manifest,
        variants=variants,
        statistics=None,
        engines=engines,
        plans=plans,
        presets=presets,
        packed=precision,
    )
    layers = [variant.layers for variant in variants.values() if source.has(variant.layers)]  # 0.2.0 packed none
    files = set(files_in([manifest.encoders, manifest.plans, engines, layers]))
    total = sum(file.size for file in files)
    with new_directory(user_path(out)) as root, progress_bar("Packing", total, show=progress, unit="B") as bar:
        require_disk_space(root, total)
        for file in files:
            original, copy = source.path(file), (root / file.path).resolve()
            if not copy.is_relative_to(root):
                raise BundleError(f"{file.path!r} is not a path within a bundle. Copy {source.root} again.")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(original, copy)
            bar.update(file.size)
        write_manifest(root, manifest)
    return Bundle(user_path(out))


def _default_precision(bundle: Bundle, gpu: str | None) -> str:
    """Return the first preset's that has engines for the GPU."""
    wanted = None if gpu is None else parse_gpu(gpu)
    for preset in bundle.manifest.presets:
        if preset.device != "cpu" and any(wanted in (None, t.capability) for t in _complete(bundle, preset.precision)):
            return preset.precision
    return bundle.precisions[0]


def _complete(bundle: Bundle, precision: str) -> dict[Target, dict[str, Engine]]:
    graphs = bundle.graphs(precision)
    built = engines_by_target(bundle.manifest.engines, graphs)
    return {target: engines for target, engines in built.items() if len(engines) == len(graphs)}


def _engines(bundle: Bundle, precision: str, gpu: str | None) -> tuple[Engine, ...]:
    complete = _complete(bundle, precision)
    capabilities = sorted({target.capability for target in complete})
    kinds = ", ".join(f"sm{capability}" for capability in capabilities)
    wanted = capabilities if gpu is None else [parse_gpu(gpu)]
    if len(wanted) > 1:
        raise BundleError(f"{bundle.root} has {precision} engines for {kinds}. Name one with --gpu.")
    if not set(wanted) & set(capabilities):
        held = f"{precision} engines only for {kinds}" if kinds else f"no full set of {precision} engines"
        others = [other for other in bundle.precisions if other != precision and _complete(bundle, other)]
        instead = "".join(f", or give --precision {other}" for other in others)
        raise BundleError(f"{bundle.root} has {held}. {_how_to_build(bundle, precision, wanted)}{instead}.")
    return tuple(e for target, engines in complete.items() if target.capability in wanted for e in engines.values())


def _how_to_build(bundle: Bundle, precision: str, wanted: Sequence[int]) -> str:
    """With no GPU named, this advises the kind that has some engines already, or else the one in this machine."""
    if bundle.manifest.packed or bundle.hub:
        return f"Build them in {'the bundle that it was packed from' if bundle.manifest.packed else 'a local copy'}"
    command = f"fewstep build {shlex.quote(str(bundle.root))} --precision {precision}"
    begun = [engine.target.capability for engine in bundle.manifest.engines]
    if kinds := [*wanted, *begun, *(gpu.capability for gpu in gpus.find_gpus())]:
        return f"Run `{command} --gpu sm{kinds[0]}`"
    return f"Run `{command} --gpu sm89`, with your kind of GPU in place of sm89"
