"""A recipe, and the graphs that follow from it."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from fewstep_calibration.quantize.attention import fp8_attention
from fewstep_calibration.quantize.folding import Folding
from fewstep_calibration.quantize.formats import INT8, Format
from fewstep_calibration.quantize.network import Layer, Network, Site, operands
from fewstep_calibration.quantize.products import RoundedLayer, product, transformed, weight_only
from fewstep_calibration.quantize.rewriter import Rescalings, Rewriter
from fewstep_calibration.quantize.schemes import Scheme
from fewstep_export.graph import FLOAT32, Value


@dataclass(frozen=True)
class Recipe:
    """What runs in 8 bits. A unit is a site or an attention: the search switches each on and off."""

    format: Format
    schemes: Mapping[Site, Scheme]
    attentions: Mapping[str, ir.Node]
    peaks: Mapping[str, float]  # of the attentions' inputs
    # ONNX Runtime has int8 kernels only for fp32 scales. TensorRT takes either, but then writes products in fp32.
    fp32_scales: bool

    @property
    def units(self) -> list[str]:
        return [*(site.name for site in self.schemes), *self.attentions]

    def without(self, units: Collection[str]) -> "Recipe":
        schemes = {site: scheme for site, scheme in self.schemes.items() if site.name not in units}
        attentions = {name: node for name, node in self.attentions.items() if name not in units}
        return replace(self, schemes=schemes, attentions=attentions)

    def within(self, network: Network) -> "Recipe":
        own = {node.name for node in network.graph}
        return self.without(set(self.units) - own)


def variant_graphs(network: Network, conditioning: Network, recipe: Recipe) -> list[Rewriter]:
    folding, recipe = Folding(conditioning), recipe.within(network)
    folded = {site for site, scheme in recipe.schemes.items() if folding.fold(site, scheme)}
    graph = Rewriter(network, folding.rescalings)
    graph.rewrite(_replacements(graph, recipe, folded, lambda _, __, quantized: quantized))
    return [graph, with_8_bit_weights(conditioning, modulation_layers(conditioning), folding.rescalings)]


def switchable_graphs(network: Network, conditioning: Network, recipe: Recipe) -> list[Rewriter]:
    """Return graphs in which the input `switches` picks, for each unit, the exact result (0) or the 8-bit one (1)."""
    graph, units = Rewriter(network), recipe.units
    switches = graph.input("switches", [len(units)], FLOAT32)

    def either(unit: str, node: ir.Node, quantized: Value) -> Value:
        on = switches.slice(0, at := units.index(unit), at + 1).cast(quantized.dtype)
        return quantized * on + graph.copy(node, name=f"{node.name}/exact") * (on.op("Neg") + 1.0)

    graph.rewrite(_replacements(graph, recipe.within(network), set(), either))
    return [graph, with_8_bit_weights(conditioning, modulation_layers(conditioning))]


def with_8_bit_weights(network: Network, layers: Sequence[Layer], rescalings: Rescalings | None = None) -> Rewriter:
    """Store weights as int8, which scaled by channel is more exact than fp8. The arithmetic stays as it was."""
    graph = Rewriter(network, rescalings)
    graph.rewrite({one.node: functools.partial(weight_only, graph, RoundedLayer(graph, one, INT8)) for one in layers})
    return graph


def modulation_layers(conditioning: Network) -> list[Layer]:
    """Return the last layers on the way to the outputs that change with the timestep."""
    layers, specs = {layer.node: layer for layer in conditioning.layers}, conditioning.record.outputs
    reached = {value for value in conditioning.graph.outputs if specs[str(value.name)].shape[0] == "evaluation_rows"}
    for node in reversed(conditioning.graph):
        # A MatMul is a side branch around a layer, and must not lead past it.
        if node.outputs[0] in reached and node not in layers and node.op_type not in ("MatMul", "Shape"):
            reached.update(operands(node))
    return [layer for node, layer in layers.items() if node.outputs[0] in reached and layer.linear]


def _replacements(
    graph: Rewriter, recipe: Recipe, folded: Collection[Site], finish: Callable[[str, ir.Node, Value], Value]
) -> dict[ir.Node, Callable[[], Value]]:
    @functools.cache
    def input_of(site: Site) -> Value:
        return graph.of(site.input) if site in folded else transformed(graph, site, recipe.schemes[site])

    def layer_in_8_bits(site: Site, rounded: RoundedLayer) -> Value:
        y = product(graph, site, rounded, input_of(site), recipe.schemes[site].peak)
        return finish(site.name, rounded.layer.node, y)

    def attention_in_8_bits(name: str, node: ir.Node) -> Value:
        return finish(name, node, fp8_attention(graph, node, recipe.peaks))

    replacements: dict[ir.Node, Callable[[], Value]] = {}
    for site, scheme in recipe.schemes.items():
        for at, layer in enumerate(site.layers):
            output = scheme.outputs[at] if scheme.outputs else None
            rounded = RoundedLayer(graph, layer, recipe.format, scheme, output, fp32_scales=recipe.fp32_scales)
            replacements[layer.node] = functools.partial(layer_in_8_bits, site, rounded)
    for name, node in recipe.attentions.items():
        replacements[node] = functools.partial(attention_in_8_bits, name, node)
    return replacements
