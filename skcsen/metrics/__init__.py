"""Metrics for supports and reconstructions, and reference baselines for solvers.

A metric is computed per row and then averaged; ``average=False`` returns the per-row
values. Rows may be images, and a 1-D argument is a single row. For supports, any non-zero
value means active. An entry that is masked in either argument is excluded. A fully masked
row is excluded from the mean, and its per-row value is NaN. A snapshot set is one row, and
its signals, (n_snapshots, n_features), may be passed in place of its support.

The ``*_scorer`` objects are values for the ``scoring`` parameter of scikit-learn's model
selection, where greater is better. They accept ``sample_weight``, also through metadata
routing. Scorers in dB clip each row to [-80, 80], so all exact rows score equally.
"""

from skcsen.metrics._oracle import oracle_estimate
from skcsen.metrics._phase import phase_transition
from skcsen.metrics._reconstruction import prd, psnr, reconstruction_snr, ssim
from skcsen.metrics._scorer import Scorer
from skcsen.metrics._support import (
    detection_curve,
    equal_error_rate,
    support_calibration_error,
    support_classification_error,
    support_f1_score,
    support_precision_score,
    support_recall_score,
)

__all__ = [
    "detection_curve",
    "equal_error_rate",
    "neg_prd_scorer",
    "neg_support_error_scorer",
    "oracle_estimate",
    "phase_transition",
    "prd",
    "psnr",
    "psnr_scorer",
    "reconstruction_snr",
    "snr_scorer",
    "ssim",
    "support_calibration_error",
    "support_classification_error",
    "support_f1_score",
    "support_f1_scorer",
    "support_precision_score",
    "support_precision_scorer",
    "support_recall_score",
    "support_recall_scorer",
]

support_precision_scorer = Scorer(support_precision_score)
support_recall_scorer = Scorer(support_recall_score)
support_f1_scorer = Scorer(support_f1_score)
neg_support_error_scorer = Scorer(support_classification_error, sign=-1)
# Above 80 dB, the SNR reflects only the solver's tolerance and floating-point precision.
snr_scorer = Scorer(reconstruction_snr, takes_supports=False, limit=80)
psnr_scorer = Scorer(psnr, takes_supports=False, limit=80)
neg_prd_scorer = Scorer(prd, sign=-1, takes_supports=False)

# Set `__module__` to the public module path, which pickle stores for Scorer and the metric
# functions.
_functions = [globals()[name] for name in __all__ if "_scorer" not in name]
for _public_object in [Scorer, *_functions]:
    _public_object.__module__ = __name__
