"""Which plan makes a picture."""

from fewstep.bundle import Bundle
from fewstep.sampling.plan import Plan
from fewstep.sampling.samplers import sampler_plan
from fewstep.settings import Settings


def plan_for(bundle: Bundle, picture: Settings, precision: str) -> Plan:
    return sampler_plan(
        bundle.manifest.schedule,
        picture.sampler,
        picture.schedule,
        picture.num_inference_steps,
        picture.shift,
        picture.sigmas,
        picture.guidance_scale,
    )
