"""The fitted state of the prior with no scale, and of the check that it makes on others."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from skcsen._base.arrays import compute_row_energies, generate_row_slices, subsample_rows
from skcsen._base.holdout import sort_nonzero_rows_first
from skcsen._base.rows import BatchSolver
from skcsen._solvers.basis import SingularBasis
from skcsen._solvers.habits import learn_from_pairs, refit
from skcsen._solvers.safeguard import Safeguard, Trust
from skcsen._solvers.scale_free import Habits, ScaleFree
from skcsen._solvers.unlabelled import learn_from_measurements
from skcsen.operators._noise import NoiseModel
from skcsen.operators._sensing import MeasurementModel

#: Trust is set on as many rows as take these multiplications, if that is enough rows.
BUDGET, FEWEST_ROWS, MOST_ROWS = 1e10, 24, 96


class ScaleFreeMixin:
    """Holds ``habits_``, and derives the posterior with no scale from them."""

    noise_: NoiseModel
    sensing_: MeasurementModel
    habits_: Habits

    def _learn_habits(self, X: np.ndarray, y: np.ndarray | None, groups: Any) -> None:
        """Learn them and, without signals, what measurements alone show of the noise."""
        if y is None:
            solver = learn_from_measurements(self.sensing_, self.noise_, X)
        else:
            basis = SingularBasis(self.sensing_)
            solver = ScaleFree(
                basis, self.noise_, learn_from_pairs(basis, self.noise_, X, y, groups)
            )
        self.sensing_, self.noise_, self.habits_ = (
            solver.sensing,
            solver.noise,
            solver.habits,
        )
        self._scale_free = solver

    @cached_property
    def _scale_free(self) -> ScaleFree:
        return ScaleFree(SingularBasis(self.sensing_), self.noise_, self.habits_)


class SafeguardMixin(ScaleFreeMixin):
    """Holds ``trust_`` too, which is ``None`` where rows are not checked."""

    trust_: Trust | None

    def _learn_trust(self, X: np.ndarray, y: np.ndarray | None, groups: Any) -> None:
        self._learn_habits(X, y, groups)
        self.trust_ = Trust()
        if y is not None:
            free, centre = self._scale_free, self.habits_.centre
            centre = (
                0
                if centre is None
                else self.sensing_.coordinates.linear.transform(centre[None])
            )
            clean = (
                self.sensing_.measure(y[rows]) - centre
                for rows in generate_row_slices(*y.shape)
            )
            powers = np.concatenate(
                [compute_row_energies(rows) for rows in clean], dtype=float
            )
            powers /= len(free.basis.spectrum)
            # A few rows show only a part of the range.
            margin = 1 + 10 / len(y)
            self.trust_ = Trust(float(powers.min() / margin), float(powers.max() * margin))

    def _calibrate(
        self,
        plan: BatchSolver,
        usual: float,
        X: np.ndarray,
        y: np.ndarray,
        held: np.ndarray,
        is_cheap: bool = False,
        is_preferred: bool = False,
    ) -> None:
        """Set the trust in a plan, with variances, by rows that are ``held`` out of it."""
        assert self.trust_ is not None
        free, others = self._scale_free, np.delete(np.arange(len(y)), held)
        count = min(MOST_ROWS, int(BUDGET / (free.cost + plan.cost)))
        rows = sort_nonzero_rows_first(held, y)[:count]
        if len(rows) >= min(len(held), FEWEST_ROWS):
            free = refit(free, y[subsample_rows(others, 4000)])
            check = Safeguard(free, self.trust_, usual, getattr(self, "positive", False))
            self.trust_ = check.calibrate(plan, X[rows], y[rows], is_cheap, is_preferred)

    def _distrust(self) -> None:
        """Prefer the second answer, where no held-out row can vouch for the first."""
        assert self.trust_ is not None
        self.trust_ = replace(self.trust_, caution=1.0, blend=1.0)

    def _guarded(
        self, plan: BatchSolver, wanted: Collection[str], usual: float, caution: float = 0.0
    ) -> BatchSolver:
        """Return a plan, which expects some ``usual`` noise, with its rows checked."""
        if self.trust_ is None or set(wanted) == {"iterations"}:
            return plan
        trust = replace(self.trust_, caution=max(caution, self.trust_.caution))
        check = Safeguard(self._scale_free, trust, usual, getattr(self, "positive", False))
        return check.guard(plan, wanted)
