"""Estimators of a signal's support from its measurements."""

from skcsen.support._conformal import ConformalSupportEstimator
from skcsen.support._csen import CSENSupportEstimator
