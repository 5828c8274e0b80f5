"""What the pipeline takes for granted of a manifest, so that one that was edited fails as it is read."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from fewstep.manifest import Graph, Manifest, TensorSpec
from fewstep.manifest.adapters import control_graph
from fewstep.manifest.lora import SCALES
from fewstep.manifest.wiring import FromControlNets, FromGraph, FromLoras, Role


class _Interface(NamedTuple):
    """What the stage that runs a role reads by name."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    ranges: tuple[str, ...] = ()
    sources: tuple[Role, ...] = ()  # the roles that its wired inputs may come from
    required: bool = True


_SIDES = ("latent_height", "latent_width")
_INTERFACES: dict[Role, _Interface] = {
    "text_encoder": _Interface(("ids",), ("checksum",), required=False),
    "conditioning": _Interface(("timesteps",), ("checksum",), ("evaluations",), ("text_encoder", "ip_encoder")),
    "denoiser": _Interface(("latents",), ("prediction",), ("rows", *_SIDES), ("conditioning",)),
    "step": _Interface(("stacked", "weights"), ("latents", "checksum")),
    "clip": _Interface(("latents",), ("result",), required=False),
    "rescale": _Interface(("guided", "conditional"), ("result",), required=False),
    "blend": _Interface(("latents", "kept", "mask"), ("blended",), required=False),
    "skip_layers": _Interface(("kept",), ("gated",), sources=("conditioning",), required=False),
    "decoder": _Interface(("latents",), ("pixels", "image", "checksum"), ("batch", *_SIDES)),
    "image_encoder": _Interface(("cells",), ("moments", "checksum"), ("batch", *_SIDES)),
    "controlnet": _Interface(("latents", "hint"), ("residuals", "checksum"), _SIDES, ("conditioning",), required=False),
    "control_embedder": _Interface(("cells",), ("hint", "checksum"), required=False),
    "ip_encoder": _Interface(("image",), ("features", "checksum"), required=False),
}
# Inputs that a stage supplies where a graph has them.
_OPTIONAL_INPUTS = {"text_encoder": ("clip_skip", "mask"), "image_encoder": ("noise", "visible")}


def require_consistent(manifest: Manifest) -> None:
    if fault := next(_faults(manifest), None):
        raise ValueError(fault)


def _faults(manifest: Manifest) -> Iterator[str]:
    """Take only the first fault, since each check assumes that those before it passed."""
    if manifest.packed not in (None, manifest.precision, *manifest.variants):
        yield f"it is packed for {manifest.packed!r}, a precision that it does not have"
    for preset in manifest.presets:
        precisions = [manifest.packed] if manifest.packed else [manifest.precision, *manifest.variants]
        if preset.precision not in precisions or preset.plan not in (None, *manifest.plans):
            yield f"its default is {preset}, which it does not have"
    digests = {name: graph.digest for name, graph in manifest.graphs.items()}
    for graphs in (manifest.graphs, *(manifest.graphs | variant.graphs for variant in manifest.variants.values())):
        yield from _interface_faults(manifest, graphs)
        yield from _shape_faults(manifest, graphs)
        yield from _wiring_faults(manifest, graphs)
        yield from _adapter_faults(manifest, graphs)
    for name, variant in manifest.variants.items():
        if variant.sources.items() - {(graph, digests.get(graph)) for graph in variant.graphs}:
            yield f"its {name} variant was not made from these graphs"


def _interface_faults(manifest: Manifest, graphs: Mapping[str, Graph]) -> Iterator[str]:
    roles: dict[str, Role] = {
        role: role for role, interface in _INTERFACES.items() if interface.required or role in graphs
    }
    roles |= {encoder.name: "text_encoder" for encoder in manifest.encoders}
    roles |= {control_graph(name, role): role for name, each in manifest.controlnets.items() for role in each.roles}
    yield from _missing("it lists no graph", [*roles, *manifest.wiring], graphs)
    yield from _missing("it has no wiring for", graphs, manifest.wiring)
    for name, wiring in manifest.wiring.items():
        interface = _INTERFACES[wiring.role]
        if roles.get(name) != wiring.role:
            yield f"it has no use for {name} as a {wiring.role}"
        yield from _missing(f"its {name} graph has no input", [*interface.inputs, *wiring.inputs], graphs[name].inputs)
        yield from _missing(f"its {name} graph has no output", interface.outputs, graphs[name].outputs)
        yield from _missing(f"its {name} graph has no range for", interface.ranges, graphs[name].ranges)
        supplied = [*interface.inputs, *_OPTIONAL_INPUTS.get(wiring.role, ()), *wiring.inputs]
        yield from _missing(f"nothing gives its {name} graph the input", graphs[name].inputs, supplied)


def _shape_faults(manifest: Manifest, graphs: Mapping[str, Graph]) -> Iterator[str]:
    latent = manifest.latent
    if manifest.inpaints != ("visible" in graphs["image_encoder"].inputs):
        yield "only one of its denoiser and its image_encoder takes a mask"
    if not manifest.inpaints and "blend" not in graphs:
        yield "it lists no graph blend"
    if graphs["step"].inputs["stacked"].shape[1:2] != (latent.channels,):
        yield f"its graphs do not take latents of {latent.channels} channels"
    if graphs["image_encoder"].inputs["cells"].shape[2:3] != (latent.scale,):
        yield f"its graphs do not have {latent.scale} pixels to a latent cell"
    if "skip_layers" in graphs and [type(size) for size in graphs["skip_layers"].inputs["kept"].shape] != [str, int]:
        yield "its skip_layers graph has no number of layers"
    with_states = [encoder.name for encoder in manifest.encoders if "hidden" in graphs[encoder.name].outputs]
    yield from _missing("it gives weights to the states of", sum(manifest.emphasis, ()), with_states)
    for encoder in manifest.encoders:
        lengths = [size if isinstance(size, int) else None for size in graphs[encoder.name].inputs["ids"].shape[1:]]
        if lengths != [encoder.length]:
            yield f"its {encoder.name} graph does not take {encoder.length or 'any number of'} tokens"


def _wiring_faults(manifest: Manifest, graphs: Mapping[str, Graph]) -> Iterator[str]:
    layout = manifest.lora
    if layout and not (
        layout.layers and layout.layers.keys() <= graphs.keys() and all(all(g.values()) for g in layout.layers.values())
    ):
        yield "its layout for LoRAs lacks a graph or a shape"
    for name, wiring in manifest.wiring.items():
        inputs = graphs[name].inputs
        for key, origin in wiring.inputs_from(FromGraph).items():
            source = manifest.wiring.get(origin.graph)
            allowed = source and source.role in _INTERFACES[wiring.role].sources
            made = graphs[origin.graph].outputs.get(origin.output) if allowed else None
            if not (made and _fits(made, inputs[key])):
                yield f"its {origin.graph} graph does not give the {key} that its {name} graph takes"
        shapes = {}
        if layout and name in layout.layers:
            shapes = {**layout.stacks(name), SCALES: (len(layout.layers[name]), layout.rank)}
        if shapes != {key: inputs[key].shape for key in wiring.inputs_from(FromLoras)}:
            yield f"its layout for LoRAs is not what its {name} graph has"


def _adapter_faults(manifest: Manifest, graphs: Mapping[str, Graph]) -> Iterator[str]:
    if (manifest.ip_adapter is None) == ("ip_encoder" in graphs):
        yield "it has only one of an IP-Adapter and an ip_encoder graph"
    wired = manifest.wiring["denoiser"].inputs_from(FromControlNets)
    taken = {origin.part: graphs["denoiser"].inputs[name] for name, origin in wired.items()}
    if len(taken) not in ((3,) if manifest.controlnets else (0, 3)):
        yield "its denoiser graph lacks the inputs for ControlNets"
    for name, controlnet in manifest.controlnets.items():
        made = graphs[control_graph(name, "controlnet")].outputs["residuals"]
        if not (_fits(made, taken["residuals"]) and taken["picks"].shape[1:] == (len(controlnet.picks),)):
            yield f"its ControlNet {name} does not give the residuals that its denoiser graph takes"
        if not (isinstance(count := made.shape[0], int) and all((pick or 0) < count for pick in controlnet.picks)):
            yield f"its ControlNet {name} picks a residual that it does not give"


def _fits(made: TensorSpec, taken: TensorSpec) -> bool:
    """Stages join and split tensors along the first axis, and any size may stand where an input's is dynamic."""
    if made.dtype != taken.dtype or not 0 < len(made.shape) == len(taken.shape):
        return False
    return all(isinstance(b, str) or a == b for a, b in zip(made.shape[1:], taken.shape[1:], strict=True))


def _missing(fault: str, needed: Iterable[str], present: Iterable[str]) -> Iterator[str]:
    return (f"{fault} {name}" for name in sorted(set(needed) - set(present)))
