"""The per-request stage: everything the denoiser needs that does not depend on the latent."""

from collections.abc import Sequence

import numpy as np

from fewstep.backends.base import Tensor
from fewstep.networks import Networks
from fewstep.prompts import Encoded
from fewstep.settings import Settings


class Conditioning:
    """The conditioning graph's outputs for a batch, at each of a plan's timesteps.

    `prompts` has a row for each picture and then, with guidance, a row for each negative prompt.
    """

    def __init__(
        self, networks: Networks, pictures: Sequence[Settings], prompts: Sequence[Encoded], timesteps: Sequence[float]
    ) -> None:
        backend, graph = networks.backend, networks.graphs["conditioning"]
        self._backend, self._rows = backend, len(prompts)
        self._specs = {name: spec for name, spec in graph.outputs.items() if name in networks.graphs["denoiser"].inputs}
        self._per_call = graph.ranges["evaluations"][1]
        inputs = {
            f"{encoder}_{output}": backend.concat([row[encoder].outputs[output] for row in prompts])
            for encoder, encoding in prompts[0].items()
            for output in encoding.outputs
            if f"{encoder}_{output}" in graph.inputs
        }
        if "blank_tokens" in graph.inputs:
            inputs["blank_tokens"] = backend.upload(np.zeros(pictures[0].max_sequence_length, np.int32))
        self._calls = [
            networks.run(
                "conditioning",
                inputs | {"timesteps": backend.upload(np.array(timesteps[at : at + self._per_call], np.float32))},
            )
            for at in range(0, len(timesteps), self._per_call)
        ]
        self.checksums = [("conditioning", call["checksum"]) for call in self._calls]

    def feeds(self, evaluation: int, rows: int) -> dict[str, Tensor]:
        """Return the denoiser's inputs for the first `rows` rows of an evaluation."""
        call, within = divmod(evaluation, self._per_call)
        feeds = {}
        for name, spec in self._specs.items():
            tensor = self._calls[call][name]
            if spec.shape[0] == "evaluation_rows":
                tensor = self._backend.rows(tensor, within * self._rows, within * self._rows + rows)
            elif spec.shape[0] == "rows":
                tensor = self._backend.rows(tensor, 0, rows)
            feeds[name] = tensor
        return feeds
