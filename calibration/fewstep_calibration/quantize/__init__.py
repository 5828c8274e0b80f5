"""`fewstep calibrate`: statistics, a scheme for each layer, and a rewrite of the graphs."""

from fewstep_calibration.quantize.calibration import calibrate
from fewstep_calibration.quantize.report import Calibration

__all__ = ["Calibration", "calibrate"]
