"""Displays with scikit-learn's plotting API. They require matplotlib (the ``plot`` extra).

Create a display with ``from_estimator``, or construct it from arrays and call ``plot``.
Both accept an ``ax`` to plot on, and set the attributes ``figure_`` and ``ax_``.
"""

from skcsen.plotting._curves import PhaseTransitionDisplay, TrainingHistoryDisplay
from skcsen.plotting._detection import DetectionCurveDisplay
from skcsen.plotting._prior import PriorDisplay
from skcsen.plotting._reconstruction import ReconstructionDisplay
from skcsen.plotting._sensor import SensorDisplay
from skcsen.plotting._support import SupportDisplay

__all__ = [
    "DetectionCurveDisplay",
    "PhaseTransitionDisplay",
    "PriorDisplay",
    "ReconstructionDisplay",
    "SensorDisplay",
    "SupportDisplay",
    "TrainingHistoryDisplay",
]
