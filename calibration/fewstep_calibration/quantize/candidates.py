"""Writing candidates for a variant, and choosing the one with the most layers in 8 bits that meets the budget."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from fewstep import Settings
from fewstep.io.progress import progress_bar
from fewstep.io.storage import require_disk_space
from fewstep.manifest import Graph
from fewstep_calibration.quality import Quality, compare
from fewstep_calibration.quantize.graphs import Recipe, switchable_graphs, variant_graphs
from fewstep_calibration.quantize.network import PerStep
from fewstep_calibration.quantize.rewriter import Rewriter
from fewstep_calibration.quantize.search import Switches, fewest_excluded, measure_sensitivity
from fewstep_calibration.runner import Pictures, Runner
from fewstep_export.saving import save_graph, weight_bytes

# With less of the work than this in 8 bits, a variant is not worth having.
MIN_SHARE = 0.5


@dataclass
class Candidate:
    recipe: Recipe
    graphs: dict[str, Graph]
    folder: Path
    cleanup: ExitStack  # closing it deletes the files, unless the manifest has recorded them
    assured_psnr: float | None = None  # on the pictures that candidates are chosen by
    quality: Quality | None = None  # on the held-out ones


@dataclass
class Candidates:
    runner: Runner
    networks: Sequence[PerStep]  # the denoiser first
    encoders: Mapping[str, Graph]  # those with 8-bit weights
    shares: Mapping[str, float]  # of the work, by site
    stack: ExitStack
    sensitivity: dict[str, float] = field(default_factory=dict)

    def share(self, recipe: Recipe) -> float:
        return sum(self.shares[site.name] for site in recipe.schemes)

    def write(self, recipe: Recipe, label: str) -> Candidate:
        cleanup = self.stack.enter_context(ExitStack())
        folder = cleanup.enter_context(self.runner.bundle.new_folder(label))
        graphs = save_graphs(
            self.runner, [graph for each in self.networks for graph in variant_graphs(*each, recipe)], folder
        )
        return Candidate(recipe, graphs | dict(self.encoders), folder, cleanup)

    def best(
        self, recipe: Recipe, label: str, pictures: Sequence[Settings], held_out: Sequence[Settings], min_psnr: float
    ) -> Candidate:
        """Return the first candidate that meets the budget on `pictures`, or else the one that comes closest."""
        with self.runner.pipeline({}, pictures) as pipeline:
            references, unseen = (
                self.runner.render(pipeline, one, "Making references") for one in (pictures, held_out)
            )

        def judged(recipe: Recipe) -> tuple[float, Candidate]:
            candidate = self.write(recipe, label)
            # Both at once, since a second pipeline would build the engines again.
            with self.runner.pipeline(candidate.graphs, pictures) as pipeline:
                tried = compare(self.runner.render(pipeline, pictures, f"Trying {label}"), references)
                candidate.quality = compare(self.runner.render(pipeline, held_out, f"Judging {label}"), unseen)
            candidate.assured_psnr = tried.assured_psnr
            return tried.assured_psnr, candidate

        psnr, best = judged(recipe)
        if psnr >= min_psnr:
            return best
        ranked, count = self._search(recipe, pictures, references, min_psnr)
        # The real kernels round a little differently from the switchable graph, so each choice is tried for real.
        while count:
            new_psnr, new = judged(recipe.without(ranked[:count]))
            (best if new_psnr > psnr else new).cleanup.close()
            psnr, best = (new_psnr, new) if new_psnr > psnr else (psnr, best)
            count = 0 if psnr >= min_psnr or count == len(ranked) else min(len(ranked), count + 1 + count // 4)
        return best

    def _search(
        self, recipe: Recipe, pictures: Sequence[Settings], references: Pictures, min_psnr: float
    ) -> tuple[list[str], int]:
        """Return the units that may be excluded, the most sensitive first, and how many the budget needs."""
        runner = self.runner
        with runner.bundle.new_folder("search") as folder:
            graphs = save_graphs(
                runner, [graph for each in self.networks for graph in switchable_graphs(*each, recipe)], folder
            )
            graphs |= self.encoders
            with (
                runner.pipeline(graphs, pictures) as pipeline,
                pipeline.executor.hooked(switches := Switches(pipeline.executor, recipe.units)),
            ):
                sample = pictures[: min(4, runner.batch_size(pictures))]
                in_denoiser = recipe.within(self.networks[0].network).units
                self.sensitivity = measure_sensitivity(
                    pipeline, switches, sample, in_denoiser, progress=runner.progress
                )
                ranked = self._ranked(recipe)

                def psnr_excluding(count: int) -> float:
                    switches.exclude(ranked[:count])
                    made = runner.render(pipeline, pictures, f"Trying {count} layers as exported")
                    return compare(made, references).assured_psnr

                return ranked, fewest_excluded(len(ranked), psnr_excluding, min_psnr)

    def _ranked(self, recipe: Recipe) -> list[str]:
        layers = {site.name: len(site.layers) for site in recipe.schemes}
        # Independent errors add as squares.
        order = sorted(recipe.units, key=lambda unit: -(self.sensitivity[unit] ** 2) / layers.get(unit, 1))
        return [unit for at, unit in enumerate(order) if self.share(recipe.without(order[: at + 1])) >= MIN_SHARE]


def save_graphs(runner: Runner, graphs: Sequence[Rewriter], folder: Path) -> dict[str, Graph]:
    total = sum(weight_bytes(graph.model()) for graph in graphs)
    require_disk_space(folder, total)
    with progress_bar("Rounding weights", total, show=runner.progress, unit="B") as bar:
        return {
            graph.name: save_graph(graph.model(), graph.ranges, runner.bundle.root, graph.path_in(folder), bar.update)
            for graph in graphs
        }
