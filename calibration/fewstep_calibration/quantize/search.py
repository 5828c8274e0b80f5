"""Which layers to leave unquantized. One graph, with a switch for each layer, scores every candidate."""

import bisect
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fewstep import Pipeline, Settings
from fewstep.backends.base import Tensor
from fewstep.io.progress import progress_bar
from fewstep.manifest.wiring import FromControlNets
from fewstep.metrics import relative_error
from fewstep.stages.executor import Executor, RunGraph, Tensors
from fewstep_calibration.quantize.formats import Floats

# Where along a trajectory sensitivity is measured. Early errors move shapes; late ones only add grain.
MOMENTS = (0.0, 0.1, 0.3, 0.6)


class Switches:
    """The hook that feeds switchable graphs."""

    def __init__(self, executor: Executor, units: Sequence[str]) -> None:
        self._executor, self.units = executor, units
        self.exclude(units)

    def exclude(self, excluded: Collection[str]) -> None:
        """Run these units as exported, and the others in 8 bits."""
        switches = np.array([unit not in excluded for unit in self.units], np.float32)
        self._switches = self._executor.backend.upload(switches)

    def __call__(self, name: str, inputs: Tensors, run: RunGraph) -> dict[str, Tensor]:
        switchable = "switches" in self._executor.graphs[name].inputs
        return run({**inputs, "switches": self._switches} if switchable else inputs)


class _Moment(NamedTuple):
    """The inputs of one evaluation. The ControlNets' residuals are large, and are left to be made again."""

    controlnets: dict[str, Tensors]
    denoiser: Tensors


def measure_sensitivity(
    pipeline: Pipeline,
    switches: Switches,
    pictures: Sequence[Settings],
    in_denoiser: Collection[str],
    *,
    progress: bool,
) -> dict[str, float]:
    """Return the relative error of the guided prediction when each unit alone runs in 8 bits."""
    switches.exclude(switches.units)
    executor, wiring, trajectory = pipeline.executor, pipeline.bundle.manifest.wiring, [_Moment({}, {})]
    wired = wiring["denoiser"].inputs_from(FromControlNets)
    residuals_input = next((name for name, origin in wired.items() if origin.part == "residuals"), "")

    def record(name: str, inputs: Tensors, run: RunGraph) -> dict[str, Tensor]:
        controlnets = trajectory[-1].controlnets
        if wiring[name].role == "controlnet":
            controlnets[name] = inputs
        elif name == "denoiser":
            others = {key: tensor for key, tensor in inputs.items() if not (controlnets and key == residuals_input)}
            trajectory[-1:] = _Moment(controlnets, others), _Moment({}, {})
        return switches(name, inputs, run)

    with executor.hooked(record):
        pipeline.render(pictures)
    moments = [trajectory[at] for at in sorted({int(moment * (len(trajectory) - 1)) for moment in MOMENTS})]

    def denoiser_inputs(moment: _Moment) -> Tensors:
        residuals = [executor.run(name, inputs)["residuals"] for name, inputs in moment.controlnets.items()]
        return {**moment.denoiser, **({residuals_input: executor.backend.concat(residuals)} if residuals else {})}

    def predictions(feeds: Iterable[Tensors]) -> Floats:
        outputs = [executor.backend.download(executor.run("denoiser", inputs)["prediction"]) for inputs in feeds]
        return np.concatenate([_guided(output, pictures) for output in outputs])

    exact_inputs = list(map(denoiser_inputs, moments))
    exact, errors = predictions(exact_inputs), {}
    with progress_bar("Measuring sensitivity", len(switches.units), show=progress, unit="layer") as bar:
        for unit in switches.units:
            switches.exclude(set(switches.units) - {unit})
            feeds = exact_inputs if unit in in_denoiser else map(denoiser_inputs, moments)
            errors[unit] = relative_error(predictions(feeds), exact)
            bar.update()
    return errors


def fewest_excluded(most: int, psnr_excluding: Callable[[int], float], min_psnr: float) -> int:
    """Return the least number of units to exclude, from 1 to `most`, that meets the budget; failing that, `most`."""
    if psnr_excluding(most) < min_psnr:
        return most
    return 1 + bisect.bisect_left(range(1, most), True, key=lambda count: psnr_excluding(count) >= min_psnr)


def _guided(prediction: Floats, pictures: Sequence[Settings]) -> Floats:
    if len(prediction) == len(pictures):
        return prediction
    conditional, unconditional = np.split(prediction, 2)
    return unconditional + pictures[0].guidance_scale * (conditional - unconditional)
