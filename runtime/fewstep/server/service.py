"""From a request to encoded pictures. HTTP, Ray and Triton all use this."""

import io
import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from PIL import Image

from fewstep.bundle import Bundle
from fewstep.errors import RequestError
from fewstep.io.images import flattened
from fewstep.manifest.engines import Size
from fewstep.manifest.model import References
from fewstep.pipeline import Pipeline, load
from fewstep.presets import presets_for
from fewstep.request.adapters import STEERING_OPTIONS, require_adapters
from fewstep.request.edit import Edit
from fewstep.request.keywords import Options
from fewstep.request.options import Ignored
from fewstep.request.references import reference_size, require_readable
from fewstep.request.settings import Settings, ignored, resolve
from fewstep.result import Truncation
from fewstep.sampling.catalog import samplers_for
from fewstep.server.batcher import Batcher, Job, Rendered
from fewstep.server.config import Config
from fewstep.server.errors import ApiError, invalid
from fewstep.server.lanes import Lanes
from fewstep.server.logs import log
from fewstep.server.metrics import Metrics
from fewstep.server.request import ImageRequest
from fewstep.server.safety import Safety
from fewstep.server.uploads import Files, by_option, images_in, picture_options, upload_sizes
from fewstep.server.usage import Meter, Usage
from fewstep.server.warmup import warm_up

# The options that cannot be checked until the files have been decoded.
_NEED_PICTURES = {*Edit.options(), *STEERING_OPTIONS}
# The files that never set the size of the result.
_NO_SIZE = ("mask", "ip_adapter_image")


class Picture(NamedTuple):
    """A picture or preview that has passed the safety check, as a file."""

    picture: int  # its place in the request
    seed: int
    size: tuple[int, int]
    file: bytes
    preview: int | None
    truncated: Sequence[Truncation]
    usage: Usage
    plan: str | None
    ignored: Sequence[Ignored]
    transparent: bool


class Service:
    """A model that loads and runs on one thread, while others check and encode its pictures."""

    def __init__(self, config: Config, labels: Mapping[str, str] | None = None) -> None:
        self.config, self._bundle, self._safety = config, Bundle(config.bundle, config.trust), Safety(config.safety)
        # These mistakes are found before the model is loaded, which can take a minute.
        presets_for(self._bundle, config.precision, config.plan, exact=config.exact)
        resolve(self._bundle.manifest, "", {"plan": config.plan})
        self.name, self._created = self._bundle.root.name, int(time.time())
        manifest = self._bundle.manifest
        self._defaults = {"": manifest.defaults} | {name: fitted.defaults for name, fitted in manifest.plans.items()}
        self.takes_pictures = bool(manifest.controlnets or manifest.ip_adapter)
        self.metrics = Metrics({"model": self.name, **(labels or {})})
        self.batcher = Batcher(config.batch_wait / 1000, self.metrics)
        self.lanes = Lanes()
        self._device = ThreadPoolExecutor(1, "fewstep-device")
        self._encoders = ThreadPoolExecutor(thread_name_prefix="fewstep-encoder")
        self.pipeline: Future[Pipeline] = self._device.submit(self._load)
        self._loop = self._device.submit(self._run)

    @property
    def alive(self) -> bool:
        return self.batcher.failure is None and not self._loop.done()

    @property
    def ready(self) -> bool:
        return self.pipeline.done() and not self.pipeline.exception() and self.alive

    @property
    def description(self) -> dict[str, object]:
        """OpenAI's model object, and what a request may choose among."""
        manifest, plan = self._bundle.manifest, self.pipeline.result().plan if self.ready else self.config.plan or None
        return {
            "id": self.name,
            "object": "model",
            "created": self._created,
            "owned_by": "fewstep",
            "defaults": self._defaults[plan or ""],
            "defaults_by_plan": self._defaults,
            "reads_text": bool(manifest.encoders),
            "classes": manifest.classes,
            "default_plan": plan,
            "samplers": samplers_for(manifest.schedule),
            "plans": list(manifest.plans),
            "coverage_by_plan": {name: fitted.covers for name, fitted in manifest.plans.items()},
            "loras": list(self.config.loras),
            "controlnets": list(manifest.controlnets),
            "ip_adapter": manifest.ip_adapter is not None,
        }

    def close(self) -> None:
        """Stop after the current step, and free the model."""
        self.batcher.close()
        self._device.shutdown()
        self._encoders.shutdown()

    def check_headers(self, request: ImageRequest, files: Files) -> int:
        """Refuse a request that cannot be served, without decoding its files. Return its largest picture's pixels."""
        manifest, sizes = self._bundle.manifest, upload_sizes(files)
        require_adapters(manifest, by_option(sizes))
        references = None if "mask" in sizes or "strength" in request.options else manifest.editing.references
        if (count := len(images_in(sizes))) > (most := references.most if references else 1):
            repainted = " with a mask or a strength" * (references != manifest.editing.references)
            raise invalid("image", f"image has {count} pictures; this model takes at most {most}{repainted}.")
        options: Any = {name: value for name, value in request.options.items() if name not in _NEED_PICTURES}
        if request.size == "auto":
            if first := next((name for name in ("image", *sizes) if name in sizes and name not in _NO_SIZE), None):
                options["width"], options["height"] = self._own_size(first, sizes[first], references)
        elif "image" in sizes:
            options["width"], options["height"] = self._in_patches(options["width"], options["height"])
        picture = self._checked(request.prompt, options)[0]
        return max(picture.width * picture.height, *map(math.prod, sizes.values()))

    def settings(self, request: ImageRequest, files: Files) -> list[Settings]:
        """Check a request, decode its files and return the settings of its pictures."""
        pictures = self._checked(request.prompt, request.options | picture_options(files))
        if pictures[0].transparent and (request.output_format, request.background) == ("jpeg", "auto"):
            message = (
                "output_format is jpeg, which cannot keep the image's transparency. Use png, or background opaque."
            )
            raise invalid("output_format", message)
        return pictures

    def job(self, request: ImageRequest, pictures: list[Settings], deliver: Callable[[Future[Picture]], object]) -> Job:
        """Run the safety check, and return a job for the batcher. Its pictures are delivered in order, as futures."""
        pipeline, first = self.pipeline.result(), pictures[0]
        self._safety.check(first)
        usage = self._meter.usage(first, edit=first.image is not None)
        unused = ignored(self._bundle.manifest, first) + request.ignored
        transparent = first.transparent and request.background == "auto"

        def finish(rendered: Rendered | ApiError) -> Picture:
            if isinstance(rendered, ApiError):
                raise rendered
            with self.metrics.stage("output").time():
                settings, file = pictures[rendered.picture], io.BytesIO()
                image = rendered.image if transparent else _opaque(rendered.image)
                self._safety.check(settings, image)
                options = {"compress_level": 1} if request.output_format == "png" else {}
                image.save(file, request.output_format, quality=request.output_compression, **options)
            if rendered.preview is None:
                self.metrics.pictures(settings.plan).inc()
            about = rendered.preview, rendered.truncated, usage, settings.plan, unused, transparent
            return Picture(rendered.picture, settings.seed, image.size, file.getvalue(), *about)

        def encode(rendered: Rendered | ApiError) -> None:
            deliver(self._encoders.submit(finish, rendered))

        batch_size = min(pipeline.batch_size(first), self.config.max_batch)
        return Job(pictures, pipeline.batch_key(first), batch_size, request.partial_images * request.stream, encode)

    def _checked(self, prompt: str | None, options: Options) -> list[Settings]:
        config, pictures = self.config, self.pipeline.result().prepare(prompt, **options)
        first = pictures[0]
        steps, stored = first.num_inference_steps, [each.num_inference_steps for each in self._defaults.values()]
        if steps > config.max_steps and steps not in stored:  # the operator's own defaults may be more
            param = next((name for name in ("timesteps", "sigmas") if name in options), "num_inference_steps")
            asked = f"is {steps}" if param == "num_inference_steps" else f"make {steps} steps"
            raise invalid(param, f"{param} {asked}; this server takes at most {config.max_steps}.")
        if first.width * first.height > config.max_pixels:
            message = f"size is {first.width}x{first.height}; this server makes at most {config.max_pixels:,} pixels."
            raise invalid("size", message)
        return pictures

    def _in_patches(self, width: int, height: int) -> Size:
        multiple = self._bundle.manifest.latent.multiple
        return width + -width % multiple, height + -height % multiple

    def _own_size(self, name: str, own: Size, references: References | None) -> Size:
        """Return the size that a file gives a result, or refuse one that cannot be served at that size."""
        manifest, reasons = self._bundle.manifest, []
        if name != "image":  # a ControlNet's map
            across, down = (side - side % manifest.latent.multiple for side in own)
        elif references:
            across, down = reference_size(references, manifest.latent.multiple, *own)
            require_readable(manifest, name, across, down)
        else:
            across, down = self._in_patches(*own)
        # EXIF may turn the picture, and a PNG may keep its EXIF after the pixels, so either way up will do.
        for size in (across, down), (down, across):
            try:
                self._checked("", Options(width=size[0], height=size[1]))
                return size
            except (ApiError, RequestError) as error:
                reasons.append(str(error))
        raise invalid(name, f"{name} is {own[0]}x{own[1]}, so give a size to resize it. At its own, {reasons[0]}")

    def _load(self) -> Pipeline:
        started, config = time.monotonic(), self.config
        pipeline = load(
            self._bundle,
            backend=config.backend,
            device=config.device,
            precision=config.precision,
            plan=config.plan,
            exact=config.exact,
            loras=config.loras,
            low_memory=config.low_memory,
        )
        self._meter = Meter(self._bundle)
        warm_up(pipeline, config.max_pixels)
        backend, seconds = pipeline.executor.backend, round(time.monotonic() - started, 2)
        chosen = {"precision": pipeline.precision, "plan": pipeline.plan}
        log("ready", model=self.name, backend=backend.name, device=backend.device, **chosen, seconds=seconds)
        return pipeline

    def _run(self) -> None:
        with self.pipeline.result() as pipeline:
            self.batcher.run(pipeline)


def _opaque(image: Image.Image) -> Image.Image:
    if (flat := flattened(image, "white")) is not image:
        flat.info, flat.encoderinfo = image.info, getattr(image, "encoderinfo", {})  # its settings and its profile
    return flat
