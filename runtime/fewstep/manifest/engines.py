"""TensorRT engines built from a bundle's graphs."""

from fewstep.manifest.graphs import File, Ranges, Record


class Engine(Record, frozen=True):
    file: File
    graph_digest: str
    profiles: tuple[Ranges, ...]
