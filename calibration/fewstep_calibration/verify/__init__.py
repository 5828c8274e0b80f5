"""`fewstep verify`: variants, engines and plans against the exported graphs, and those against diffusers."""

from fewstep_calibration.verify.report import Verification
from fewstep_calibration.verify.verification import verify

__all__ = ["Verification", "verify"]
