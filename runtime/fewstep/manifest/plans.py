"""Plans fitted to a bundle's model."""

from fewstep.manifest.graphs import File, Record


class FittedPlan(Record, frozen=True):
    file: File
