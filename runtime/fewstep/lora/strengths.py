"""How strongly each LoRA applies."""

import reprlib
from collections.abc import Mapping

from fewstep import checks
from fewstep.errors import RequestError

MAX_STRENGTH = 100


def checked_strengths(loras: object) -> dict[str, float]:
    if not isinstance(loras, Mapping) or not all(isinstance(name, str) for name in loras):
        raise RequestError(f"loras is {reprlib.repr(loras)}; give each LoRA's strength, as in {{'name': 0.8}}.")
    return {
        name: checks.number(f"The strength of {reprlib.repr(name)}", strength, -MAX_STRENGTH, MAX_STRENGTH)
        for name, strength in loras.items()
    }
