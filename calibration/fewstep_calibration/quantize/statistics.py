"""Statistics of the activations over whole trajectories, kept in the bundle as they grow."""

import zipfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Self

import msgspec
import numpy as np
import xxhash

from fewstep import Settings, __version__
from fewstep.backends.base import Backend, Tensor
from fewstep.bundle import Bundle, describe_file
from fewstep.errors import BundleError, NonFiniteError
from fewstep.manifest import variants
from fewstep.stages.executor import RunGraph, Tensors
from fewstep_calibration.quantize.attention import attention_nodes
from fewstep_calibration.quantize.formats import Floats
from fewstep_calibration.quantize.network import Network, PerStep
from fewstep_calibration.quantize.probes import (
    HIGH,
    LOW,
    MEAN,
    PICKS,
    TOKENS,
    Probe,
    activations_of,
    at_risk,
    attention_inputs,
)
from fewstep_calibration.runner import Runner
from fewstep_export.graph import DTYPES

# How many tokens of each activation are sampled, to compare schemes on.
SAMPLE = 64


class Statistics(msgspec.Struct):
    pictures: int = 0
    runs: dict[str, int] = {}  # by activation, how often its graph ran
    tokens: dict[str, float] = {}  # by activation, how many were seen
    peaks: dict[str, dict[str, float]] = {}  # by graph and then by label
    tables: dict[str, Floats] = {}  # by activation, with the rows that `probes` names

    def runs_of(self, probe: Probe) -> int:
        return self.runs.get(probe.tabled[0].name, 0)

    def add_run(self, probe: Probe, observed: Floats) -> None:
        # Reservoir sampling: every token picked so far is equally likely to be kept.
        seen = (runs := self.runs_of(probe)) * PICKS + np.arange(PICKS)
        slots = np.where(seen < SAMPLE, seen, np.random.default_rng([1, runs]).integers(seen + 1))
        for name, count, new in probe.tables(observed):
            table = self.tables.setdefault(name, np.resize(new[:TOKENS], (TOKENS + SAMPLE, new.shape[1])))
            self.tokens[name] = self.tokens.get(name, 0) + count
            table[HIGH], table[LOW] = np.maximum(table[HIGH], new[HIGH]), np.minimum(table[LOW], new[LOW])
            table[MEAN] += (new[MEAN] - table[MEAN]) * np.float32(count / self.tokens[name])
            table[TOKENS + slots[slots < SAMPLE]] = new[TOKENS:][slots < SAMPLE]
            self.runs[name] = runs + 1

    def table(self, activation: str) -> Floats:
        return self.tables[activation][: TOKENS + self.runs[activation] * PICKS]

    def save(self, path: Path) -> None:
        header = msgspec.msgpack.encode(msgspec.structs.replace(self, tables={}))
        np.savez(path, np.frombuffer(header, np.uint8), *(self.tables[name] for name in self.tokens))

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as file:
            header, *tables = file.values()
        loaded = msgspec.msgpack.decode(header.tobytes(), type=cls)
        loaded.tables = dict(zip(loaded.tokens, tables, strict=True))
        return loaded


def gather_statistics(
    runner: Runner, networks: Sequence[PerStep], pictures: Sequence[Settings], *, watch: bool
) -> Statistics:
    """Run the pictures that the saved statistics lack. With `watch`, also find every graph's largest values."""
    bundle = runner.bundle
    digests = {name: graph.digest for name, graph in bundle.manifest.graphs.items()}
    names = [activation.name for each in networks for activation in activations_of(each.network)]
    key = xxhash.xxh3_128_hexdigest(msgspec.json.encode([__version__, digests, names, pictures, watch]))
    statistics = _saved(bundle, key)
    if statistics.pictures == len(pictures):
        return statistics

    probes = _probes(bundle, networks, watch=watch)
    with bundle.new_folder("probes") as folder:
        graphs = {name: probe.save(bundle.root, folder) for name, probe in probes.items()}
        with (
            runner.pipeline(graphs, pictures) as pipeline,
            pipeline.executor.hooked(partial(_observe, pipeline.executor.backend, probes, statistics)),
        ):
            for batch in runner.batches(pipeline, pictures[statistics.pictures :], "Gathering statistics"):
                statistics.pictures += len(batch.images)
                _save(bundle, key, statistics)
    return statistics


def _probes(bundle: Bundle, networks: Sequence[PerStep], *, watch: bool) -> dict[str, Probe]:
    manifest = bundle.manifest
    dtype = DTYPES[manifest.precision]
    probes = {}
    for network, _ in networks:
        watched = [pair for node in attention_nodes(network) for pair in attention_inputs(node)]
        watched += at_risk(network, dtype) if watch else []
        probes[network.name] = Probe(network, activations_of(network), watched)
    # An fp16 export widens parts of T5, so what the encoders hold in another precision says nothing about it.
    encoders = [encoder.name for encoder in manifest.encoders if manifest.precision == "fp16"]
    for name in [*encoders, *(each.conditioning.name for each in networks), "decoder"] if watch else []:
        network = Network(bundle, name)
        if watched := at_risk(network, dtype):
            probes[name] = Probe(network, [], watched)
    return probes


def _observe(
    backend: Backend, probes: Mapping[str, Probe], statistics: Statistics, name: str, inputs: Tensors, run: RunGraph
) -> dict[str, Tensor]:
    if tabled := name in probes and probes[name].tabled:
        picks = np.random.default_rng([0, statistics.runs_of(probes[name])]).uniform(0, 0.9999, PICKS)
        inputs = {**inputs, "picks": backend.upload(picks.astype(np.float32))}
    outputs = run(inputs)
    if name in probes:
        observed = backend.download(outputs.pop("observed"))
        peaks = statistics.peaks.setdefault(name, {})
        for label, peak in probes[name].peaks(observed):
            if peak == np.inf:
                raise NonFiniteError(
                    f"The {name} network overflows at {label}. Export it with `--precision bf16` or `fp32`."
                )
            peaks[label] = max(peak, peaks.get(label, 0.0))
        if tabled:
            statistics.add_run(probes[name], observed)
    return outputs


def _saved(bundle: Bundle, key: str) -> Statistics:
    record = bundle.manifest.statistics
    try:
        return Statistics.load(bundle.path(record.file)) if record and record.key == key else Statistics()
    except (BundleError, OSError, ValueError, zipfile.BadZipFile):
        return Statistics()  # they are only a cache


def _save(bundle: Bundle, key: str, statistics: Statistics) -> None:
    with bundle.new_folder("statistics") as folder:
        statistics.save(folder / "statistics.npz")
        record = variants.Statistics(describe_file(bundle.root, folder / "statistics.npz"), key)
        bundle.update(lambda manifest: msgspec.structs.replace(manifest, statistics=record))
