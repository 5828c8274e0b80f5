"""The bundle that `optimize` works on: a new export, or the one that an earlier run left."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import asdict

from fewstep import BundleError
from fewstep.bundle import Bundle, bundle_root
from fewstep.manifest import Manifest
from fewstep.manifest.stored import MANIFEST
from fewstep.request.settings import resolve_defaults
from fewstep_calibration.optimize.request import Location, Request
from fewstep_export.export import export
from fewstep_export.provenance import provenance_of

# optimize moves these defaults into the recipe's ranges, so they may differ from the export's.
_RANGED = ("width", "height", "num_inference_steps", "guidance_scale")


def exported_bundle(
    request: Request, location: Location, check: Callable[[Manifest], object], *, progress: bool
) -> Bundle:
    """`check` is as for `export`."""
    root = bundle_root(location)
    if not (root / MANIFEST).exists():
        keywords: dict[str, Any] = {"precision": "fp16" if request.gpu else "fp32", **request.exporting}
        return export(request.model, root, check=check, progress=progress, **keywords)
    bundle = Bundle(root)
    bundle.require_graphs()
    bundle.require_writable()
    if difference := _difference(bundle, request.model, request.exporting):
        raise BundleError(
            f"{root} already exists, and nothing is overwritten: {difference}. To resume, repeat the command that "
            "began it. Otherwise name a new folder, with --like to start from this one's recipe."
        )
    return bundle


def _difference(bundle: Bundle, model: Location, exporting: Mapping[str, Any]) -> str | None:
    """Say how a bundle differs from the one that these arguments would export. Its weights may have changed since."""
    manifest, keywords = bundle.manifest, dict(exporting)
    if (made := manifest.provenance) is None:
        return f"{manifest.exported_by} did not record what it was made from"
    if keywords.pop("precision", manifest.precision) != manifest.precision:
        return f"it was exported in {manifest.precision}"
    defaults = {name: value for name, value in keywords.pop("defaults", {}).items() if name not in _RANGED}
    asked = provenance_of(model, **keywords)
    if asked.model != made.model:
        return f"it was exported from {made.model}, and this is {asked.model}"
    differing = [name for name, value in asdict(asked).items() if name != "defaults" and value != getattr(made, name)]
    given = resolve_defaults(manifest, defaults)
    differing += [name for name in defaults if getattr(given, name) != getattr(manifest.defaults, name)]
    return f"it differs in its {', '.join(differing)}" if differing else None
