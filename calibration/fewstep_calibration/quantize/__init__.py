"""`fewstep calibrate`: statistics, a scheme for each layer, and a rewrite of the graphs."""

from fewstep_calibration.quantize.calibration import Calibration, calibrate

__all__ = ["Calibration", "calibrate"]
