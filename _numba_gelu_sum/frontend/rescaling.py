"""Exists only for models that release 0.3.0 stored. Rescaling itself is in `ops.rescale`.

Their FX graphs import these functions by this path, so the file and both must keep their names.
"""

from ..ops.rescale import rescaled_alone, statistic_alone

__all__ = ["rescaled_alone", "statistic_alone"]
