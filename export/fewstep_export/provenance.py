"""Recording where a bundle's weights come from."""

import os
from collections.abc import Mapping
from typing import Any

import xxhash

from fewstep.errors import invalid
from fewstep.io.files import user_path
from fewstep.io.repository import Repository
from fewstep.manifest.provenance import MergedLora, Provenance, Source
from fewstep_export.checkpoint import Location
from fewstep_export.lora.merge import checked_strengths

# The endings of the files that decide a model. Pictures, prompts and bundles may lie beside them.
_MODEL_FILES = (".safetensors", ".gguf", "config.json", "index.json", "tokenizer.json")


def provenance_of(
    model: Location,
    *,
    config: Location | None = None,
    components: Mapping[str, Location] | None = None,
    loras: Mapping[Any, float] | None = None,
    controlnets: Mapping[str, Location] | None = None,
    ip_adapter: Location | None = None,
    ip_encoder: Location | None = None,
    defaults: Mapping[str, Any] | None = None,
    **options: Any,
) -> Provenance:
    """Describe the arguments of `export`. Nothing is downloaded."""
    if not isinstance(controlnets, Mapping | None):
        raise invalid("controlnets", controlnets, "give each a name, as in {'depth': 'depth.safetensors'}")
    if not isinstance(components, Mapping | None):
        raise invalid("components", components, "give each its name, as in {'vae': 'ae.safetensors'}")
    strengths = checked_strengths(loras or {})
    return Provenance(
        model=source_of(model),
        config=None if config is None else source_of(config),
        components={name: source_of(each) for name, each in (components or {}).items()},
        loras=tuple(MergedLora(source_of(location), strength) for location, strength in strengths.items()),
        controlnets={name: source_of(each) for name, each in (controlnets or {}).items()},
        ip_adapter=None if ip_adapter is None else source_of(ip_adapter),
        ip_encoder=None if ip_encoder is None else source_of(ip_encoder),
        defaults=tuple(sorted(name for name, value in (defaults or {}).items() if value is not None)),
        **options,
    )


def source_of(location: Location) -> Source:
    repository = Repository(location)
    if hub := repository.hub:
        return Source(str(hub.id._replace(revision=None)), True, hub.commit)
    names = [repository.file] if repository.file else [name for name in repository.files if name.endswith(_MODEL_FILES)]
    found = {name: path.stat() for name in sorted(names) if (path := repository.fetch(name)).exists()}
    versions = repr([(name, status.st_size, status.st_mtime_ns) for name, status in found.items()])
    name = os.path.basename(os.path.abspath(user_path(location)))  # noqa: PTH100, PTH119 (pathlib keeps "..")
    return Source(name.encode(errors="replace").decode(), False, xxhash.xxh3_128_hexdigest(versions.encode()))
