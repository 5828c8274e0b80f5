"""`fewstep export`: a checkpoint to a bundle."""

import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from fewstep.bundle import Bundle, bundle_root, describe_file
from fewstep.errors import BundleError, CheckpointError, IgnoredSettingWarning, RequestError
from fewstep.io.progress import progress_bar
from fewstep.io.storage import new_directory, require_disk_space
from fewstep.manifest import FORMAT_VERSION, FloatPrecision, Graph, Manifest
from fewstep.manifest.adapters import IpAdapter
from fewstep.manifest.model import Defaults, TextEncoder
from fewstep.manifest.stored import check_manifest, write_manifest
from fewstep.manifest.wiring import Wiring
from fewstep.request.settings import resolve_defaults
from fewstep.version import __version__
from fewstep_export.adapters import Adapters
from fewstep_export.checkpoint import INDEX, Checkpoint, Location
from fewstep_export.families import FAMILIES
from fewstep_export.families.parts import Encoder, ExportJob
from fewstep_export.graph import DTYPES, GraphBuilder
from fewstep_export.lora.branches import add_lora_branches
from fewstep_export.lora.distilled import add_guidance_input, student_defaults, student_schedule
from fewstep_export.lora.embeddings import bundled_embeddings
from fewstep_export.lora.merge import merge_loras, read_loras
from fewstep_export.provenance import provenance_of
from fewstep_export.saving import describe_graph, save_graph, weight_bytes
from fewstep_export.schedulers import with_prediction


def export(
    model: str | os.PathLike[str],
    bundle: str | os.PathLike[str],
    *,
    precision: FloatPrecision = "fp16",
    t5: bool = True,
    variant: str | None = None,
    prediction_type: str | None = None,
    config: Location | None = None,
    components: Mapping[str, Location] | None = None,
    loras: Mapping[Any, float] | None = None,
    lora_rank: int | None = None,
    controlnets: Mapping[str, Location] | None = None,
    ip_adapter: Location | None = None,
    ip_encoder: Location | None = None,
    defaults: Mapping[str, Any] | None = None,
    check: Callable[[Manifest], object] | None = None,
    progress: bool = False,
) -> Bundle:
    """Write a new bundle from a diffusers folder, a single file or a Hub id.

    `config` and `components` are as for `Checkpoint`. `loras` gives the strength of each LoRA to merge, and
    `lora_rank` is the highest total rank of those that a request may choose. `controlnets` gives each by the name that
    requests will use, and `ip_encoder` is an IP-Adapter's image encoder. `defaults` replaces the family's default
    settings, and `prediction_type` the scheduler's. `check` sees the manifest before any weight is copied, and may
    raise.
    """
    if precision not in DTYPES:
        raise RequestError(
            f"precision is {precision!r}; export writes {', '.join(DTYPES)}, and calibrate adds 8 bits.",
            param="precision",
        )
    overrides = {name: value for name, value in (defaults or {}).items() if value is not None}
    merged = read_loras(loras or {})
    overrides = student_defaults(merged) | overrides
    if unknown := overrides.keys() - set(Defaults.__struct_fields__):
        raise RequestError(f"{min(unknown)} is not a default; a bundle has {', '.join(Defaults.__struct_fields__)}.")

    with new_directory(bundle_root(bundle)) as root:
        provenance = provenance_of(
            model,
            config=config,
            components=components,
            loras=loras,
            controlnets=controlnets,
            ip_adapter=ip_adapter,
            ip_encoder=ip_encoder,
            t5=t5,
            variant=variant,
            prediction_type=prediction_type,
            lora_rank=lora_rank,
            defaults=defaults,
        )
        checkpoint = Checkpoint(
            os.fspath(model),
            prefer_fp16=precision == "fp16",
            variant=variant,
            config=config,
            components=components,
            embeddings=bundled_embeddings(merged),
        )
        pipeline = str(checkpoint.json(INDEX).get("_class_name", "pipeline with no _class_name"))
        if pipeline not in FAMILIES:
            raise CheckpointError(f"{checkpoint.name} is a {pipeline}; fewstep implements {', '.join(FAMILIES)}.")
        add_guidance_input(checkpoint, merged)
        adapters = Adapters(controlnets or {}, ip_adapter, ip_encoder, precision)
        job = ExportJob(
            checkpoint, DTYPES[precision], t5, overrides.get("sampler"), adapters.controlnets, adapters.ip_adapter
        )
        parts = FAMILIES[pipeline](job)
        for weights in job.opened:
            weights.require_all_claimed()
        checkpoint.report_unread()
        if not t5 and "text_encoder_3" not in checkpoint.json(INDEX):
            warnings.warn(IgnoredSettingWarning("--no-t5 has no effect: this model has no T5."), stacklevel=2)

        builders = [*(encoder.graph for encoder in parts.encoders), *parts.graphs]
        merge_loras(merged, job.opened)
        layout = None if lora_rank is None else add_lora_branches(lora_rank, parts, job.opened)
        roles: dict[str, Any] = {encoder.graph.name: "text_encoder" for encoder in parts.encoders}
        wiring = {each.name: Wiring(roles.get(each.name, each.name), each.origins) for each in builders}
        added, added_wiring = adapters.graphs(parts)
        graphs = {each.name: each for each in builders} | added
        draft = Manifest(
            format_version=FORMAT_VERSION,
            exported_by=f"fewstep {__version__}",
            family=parts.family,
            precision=precision,
            encoders=tuple(_save_tokenizer(root, encoder) for encoder in parts.encoders),
            latent=parts.latent,
            schedule=student_schedule(with_prediction(parts.schedule, prediction_type), merged),
            guidance=parts.guidance,
            editing=parts.editing,
            defaults=parts.defaults,
            graphs={name: describe_graph(each.model(), each.ranges) for name, each in graphs.items()},
            wiring=wiring | added_wiring,
            lora=layout,
            guidance_offset=parts.guidance_offset,
            emphasis=parts.emphasis,
            classes=parts.classes,
            controlnets={name: each.record for name, each in parts.controlnets.items()},
            ip_adapter=IpAdapter(encodes_blank=adapters.ip_adapter.plus) if adapters.ip_adapter else None,
        )
        try:
            check_manifest(draft)  # before the weights are copied, which takes minutes
        except BundleError as error:
            raise CheckpointError(f"{error} Correct the configs of {checkpoint.name}.") from error
        chosen = resolve_defaults(draft, overrides)
        if check:
            check(replace(draft, defaults=chosen))
        saved = _save_graphs(root, graphs, progress)
        write_manifest(root, replace(draft, defaults=chosen, graphs=saved, provenance=provenance))
    return Bundle(bundle)


def _save_graphs(root: Path, builders: Mapping[str, GraphBuilder], progress: bool) -> dict[str, Graph]:
    total = sum(weight_bytes(builder.model()) for builder in builders.values())
    require_disk_space(root, total)
    with progress_bar("Exporting", total, show=progress, unit="B") as bar:
        return {
            name: save_graph(each.model(), each.ranges, root, root / "graphs" / f"{name}.onnx", bar.update)
            for name, each in builders.items()
        }


def _save_tokenizer(root: Path, encoder: Encoder) -> TextEncoder:
    path = root / "tokenizers" / f"{encoder.graph.name}.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(encoder.tokenizer.json, encoding="utf-8")
    name, file, tokenizer = encoder.graph.name, describe_file(root, path), encoder.tokenizer
    return TextEncoder(
        name, encoder.prompt, file, tokenizer.pad_id, encoder.length, encoder.layers, tokenizer.template, encoder.padded
    )
