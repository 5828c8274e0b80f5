"""What `fewstep optimize` was asked for, and the precisions and plans that it chose."""

from typing import Literal

from msgspec import field

from fewstep.manifest.engines import SizeRange
from fewstep.manifest.graphs import Positive, Record


class Preset(Record, frozen=True):
    """A precision and a plan that together met the budget."""

    precision: str
    plan: str | None
    psnr: float | None  # the mean against the exact picture, on unseen prompts and seeds; None if it is that picture
    device: Literal["cpu", "cuda"] | None = None  # where an 8-bit variant is the faster

    def __str__(self) -> str:
        return self.precision + (f" with plan {self.plan}" if self.plan else "")


class Recipe(Record, frozen=True):
    """Bundles are handed on, so this holds no prompts or pictures. What is empty or None is left to `tune`."""

    min_psnr: float
    gpu: int | None  # its compute capability, or None for the CPU
    sizes: tuple[SizeRange, ...]
    guidance: tuple[float, float] | None
    steps: tuple[Positive, ...]
    prompts: Positive | None  # how many the user gave
    controlnets: dict[str, float] = field(default_factory=dict)  # the scale of each that was given pictures
    ip_adapter_scale: float | None = None
    samples: str = ""  # a digest of the prompts and pictures

    def __str__(self) -> str:
        parts = [
            f"{self.min_psnr:g} dB on {f'sm{self.gpu}' if self.gpu else 'the CPU'}",
            ", ".join(map(str, self.sizes)),
            "guidance " + " to ".join(f"{end:g}" for end in dict.fromkeys(self.guidance)) if self.guidance else "",
            f"{', '.join(map(str, self.steps))} steps" if self.steps else "",
            f"{self.prompts} prompts" if self.prompts else "",
            *(f"ControlNet {name} at {scale:g}" for name, scale in self.controlnets.items()),
            "" if self.ip_adapter_scale is None else f"IP-Adapter at {self.ip_adapter_scale:g}",
        ]
        return "; ".join(filter(None, parts))
