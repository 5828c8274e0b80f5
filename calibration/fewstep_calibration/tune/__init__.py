"""Fitted plans: the pictures of a sampler from fewer evaluations of the denoiser."""

from fewstep_calibration.tune.report import Report
from fewstep_calibration.tune.tuning import tune

__all__ = ["Report", "tune"]
