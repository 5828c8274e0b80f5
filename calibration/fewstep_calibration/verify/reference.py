"""diffusers in fp32 as the reference. This is the only part of verification that needs PyTorch."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import diffusers
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from fewstep import Settings
from fewstep.errors import CheckpointError, RequestError
from fewstep.manifest import Manifest
from fewstep_calibration.diffusers_pipeline import load_pipeline
from fewstep_calibration.verify.schedulers import scheduler_for
from fewstep_calibration.verify.tracing import Trace, error_of
from fewstep_export.checkpoint import Checkpoint

_ENCODERS = ("text_encoder", "text_encoder_2", "text_encoder_3")
# The settings that are keywords of a diffusers pipeline. The others act through its scheduler.
_PIPELINE_OPTIONS = (
    "prompt",
    "class_labels",
    "width",
    "height",
    "num_inference_steps",
    "guidance_scale",
    "guidance_rescale",
    "max_sequence_length",
)


class Reference:
    """Runs on the CPU, and keeps the first output of each of its networks."""

    def __init__(self, checkpoint: Checkpoint, manifest: Manifest) -> None:
        self._manifest, self._first = manifest, dict[str, Any]()
        has_third = any(encoder.prompt == 2 for encoder in manifest.encoders)
        self._pipeline = pipeline = load_pipeline(checkpoint, torch.float32, t5=has_third)
        pipeline.set_progress_bar_config(disable=True)
        self._scheduler = pipeline.scheduler
        modules = {encoder.name: pipeline.components.get(_ENCODERS[encoder.prompt]) for encoder in manifest.encoders}
        modules["denoiser"] = pipeline.components.get("transformer") or pipeline.components.get("unet")
        if missing := [name for name, module in modules.items() if module is None]:
            raise CheckpointError(f"{checkpoint.name} has no {missing[0]}. Give the bundle's own model.")
        tokenizers = [each for name, each in pipeline.components.items() if "tokenizer" in name and each is not None]
        theirs = {bool(each.chat_template) for each in tokenizers}
        if theirs != {any(encoder.template) for encoder in manifest.encoders}:  # no text, plain text, or a chat's
            raise CheckpointError(f"{checkpoint.name} is not a {manifest.family} model. Give the bundle's own.")
        for name, module in modules.items():
            module.register_forward_hook(functools.partial(self._keep_first, name), with_kwargs=True)

    def render(self, pictures: Sequence[Settings], on_made: Callable[[], object]) -> list[NDArray[np.uint8]]:
        made = []
        for picture in pictures:
            made.append(self._picture(picture))
            on_made()
        return made

    def errors(self, trace: Trace, latents: NDArray[np.float32]) -> dict[str, float]:
        """Compare a trace of the first picture rendered. The decoders are both given `latents`, its final ones."""
        pairs: dict[str, list[tuple[NDArray[Any], NDArray[Any]]]] = {}
        for encoder in self._manifest.encoders:
            ours, theirs = trace[encoder.name][0], self._first[encoder.name]
            expected = {
                "hidden": theirs["hidden_states"][-2] if "hidden_states" in theirs else theirs["last_hidden_state"],
                "pooled": theirs.get("text_embeds", theirs.get("pooler_output")),
            }
            if any(encoder.template):  # pipelines choose among a language model's layers, and may drop its padding
                expected["hidden"] = (states := self._first["context"][0][None])
                ours = {"hidden": ours["hidden"][:, : states.shape[1]]}
            pairs[encoder.name] = [(ours[key], one.numpy()) for key, one in expected.items() if key in ours]
        try:
            pairs["denoiser"] = [(trace["denoiser"][0]["prediction"][:1], self._prediction(latents.shape))]
            if "vae" in self._pipeline.components:
                pairs["decoder"] = [(trace["decoder"][0]["pixels"], self._decode(latents))]
        except RuntimeError as error:
            raise CheckpointError("The reference has other latents than the bundle. Give its own model.") from error
        for name, compared in pairs.items():
            if any(ours.shape != theirs.shape for ours, theirs in compared):
                raise CheckpointError(f"The reference's {name} has other sizes than the bundle's. Give its own model.")
        return {name: max(error_of(*pair) for pair in compared) for name, compared in pairs.items()}

    def _picture(self, picture: Settings) -> NDArray[np.uint8]:
        generator = torch.Generator().manual_seed(picture.seed)
        scheduler = scheduler_for(self._scheduler, self._manifest.schedule, picture, generator)
        if not self._manifest.encoders:
            # The consistency models' pipeline runs any scheduler and has classes, but makes only squares.
            plain = picture.class_labels is None and picture.sampler in ("ddpm", "ddim")
            kind = diffusers.DDPMPipeline if plain else diffusers.ConsistencyModelPipeline
            self._pipeline = kind(self._pipeline.unet, scheduler)
            self._pipeline.set_progress_bar_config(disable=True)
        self._pipeline.scheduler, accepted = scheduler, inspect.signature(self._pipeline.__call__).parameters
        options = {name: getattr(picture, name) for name in _PIPELINE_OPTIONS if name in accepted}
        if self._manifest.inpaints:  # with no mask, it repaints everything
            white = Image.new("RGB", (picture.width, picture.height), "white")
            options |= {"image": white, "mask_image": white, "strength": 1.0}
        options |= {"max_area": picture.width * picture.height} if "max_area" in accepted else {}  # or Kontext resizes
        try:
            result = self._pipeline(generator=generator, **options)
        except (ValueError, RuntimeError) as error:
            raise RequestError(f"diffusers cannot make these pictures: {error} Try other settings.") from error
        return np.asarray(result.images[0])

    def _keep_first(self, name: str, _module: Any, inputs: Any, keywords: Any, output: Any) -> None:
        self._first.setdefault(name, output)
        if name == "denoiser":
            self._first.setdefault("context", keywords.get("encoder_hidden_states", inputs[-1:] and inputs[-1]))

    def _prediction(self, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """Return the conditional branch, which most pipelines put last."""
        prediction, patch = self._first["denoiser"][0], self._manifest.latent.patch
        if isinstance(prediction, list):  # Z-Image's has it first, as a video of one frame, and points the other way
            return -prediction[0].transpose(0, 1).numpy()
        if prediction.ndim == 3:  # as tokens
            prediction = torch.nn.functional.fold(prediction.transpose(1, 2), shape[2:], patch, stride=patch)
        return prediction[-1:].numpy()

    def _decode(self, latents: NDArray[np.float32]) -> NDArray[np.uint8]:
        vae, x = self._pipeline.vae, torch.from_numpy(latents)
        if norm := getattr(vae, "bn", None):  # FLUX.2's
            deviation = (norm.running_var + norm.eps).sqrt().view(-1, 1, 1)
            x = torch.nn.functional.pixel_shuffle(x * deviation + norm.running_mean.view(-1, 1, 1), 2)
        else:
            mean = torch.tensor(vae.config.get("latents_mean") or vae.config.shift_factor or 0.0).view(-1, 1, 1)
            x = x * torch.tensor(vae.config.get("latents_std") or 1.0).view(-1, 1, 1) / vae.config.scaling_factor + mean
        with torch.no_grad():
            return np.asarray(self._pipeline.image_processor.postprocess(vae.decode(x).sample)[0])[None]
