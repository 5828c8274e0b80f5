"""Quantized variants of a bundle's graphs."""

from fewstep.manifest.graphs import Graph, Record


class Variant(Record, frozen=True):
    graphs: dict[str, Graph]  # these replace the bundle's graphs of the same names
