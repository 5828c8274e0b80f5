"""Keeping a bundle's presets true as other commands change it."""

import logging

from msgspec.structs import replace

from fewstep.manifest import Manifest
from fewstep.manifest.presets import Preset


def without_stale_presets(earlier: Manifest, manifest: Manifest) -> Manifest:
    """A preset stands for the graphs and the plan that were judged. With others it could miss its budget unseen."""
    unchanged = (preset for preset in manifest.presets if preset in earlier.presets)
    stale = [preset for preset in unchanged if _judged(earlier, preset) != _judged(manifest, preset)]
    for preset in stale:
        logging.getLogger(__name__).warning(
            "This changes %s, so that is no longer a default. Name it, or run `fewstep optimize` again.", preset
        )
    if not stale:
        return manifest
    return replace(manifest, presets=tuple(each for each in manifest.presets if each not in stale), finished=())


def _judged(manifest: Manifest, preset: Preset) -> object:
    graphs = variant.graphs if (variant := manifest.variants.get(preset.precision)) else {}
    return {name: graph.digest for name, graph in graphs.items()}, manifest.plans.get(preset.plan or "")
