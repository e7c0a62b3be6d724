"""Support detection with a bounded expected loss, by conformal risk control."""

from dataclasses import KW_ONLY
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit
from sklearn.base import BaseEstimator, MetaEstimatorMixin
from sklearn.utils.validation import check_is_fitted

from skcsen._base.arrays import generate_row_slices
from skcsen._base.fitting import Seed, draw_seed, make_fit_atomic, make_rng
from skcsen._base.holdout import split_validation_rows
from skcsen._base.saving import define_estimator
from skcsen._base.snapshots import group_snapshot_samples
from skcsen._base.supports import compute_support_masks
from skcsen._base.types import BoolArray, FloatArray, IntArray
from skcsen._base.validation import check_batch, check_real_number
from skcsen.priors._protocol import compute_prior_probabilities, fit_prior
from skcsen.support._base import SupportEstimator
from skcsen.support._csen import CSENSupportEstimator
from skcsen.support._threshold import count_above_thresholds

#: The candidate thresholds, which the risk bound requires to be independent of the data.
#: A threshold of -1 predicts all atoms as active, and a threshold of 1 predicts none.
THRESHOLD_GRID = np.r_[-1, 0, expit(np.linspace(-20, 16, 1500)), 1]


@define_estimator
class ConformalSupportEstimator(MetaEstimatorMixin, SupportEstimator):
    """Estimate supports with a guaranteed false discovery rate or recall.

    The loss of a row is its false discovery proportion (the fraction of predicted atoms
    that are inactive) or its miss rate (the fraction of active atoms not predicted). With
    ``n`` validation rows, the threshold is the least conservative one that satisfies::

        (sum of the validation losses + 1) / (n + 1) <= max_loss

    where ``max_loss`` is ``false_discovery_rate`` or ``1 - recall``. For any estimator, the
    expected loss of a new row from the same distribution is then at most ``max_loss``. The
    expectation is over rows and over the validation set, so the loss of a single row is not
    bounded. With fewer than ``1 / max_loss - 1`` validation rows, the bound requires
    predicting no atom (for ``false_discovery_rate``) or all atoms (for ``recall``).

    Parameters
    ----------
    estimator : estimator, default=None
        An estimator whose ``predict_proba`` returns one probability per atom. It is cloned
        and fitted. A ``FrozenEstimator`` is not refitted; all rows then calibrate the
        threshold, so they must be disjoint from its training data. ``None`` uses a
        :class:`CSENSupportEstimator`.
    false_discovery_rate : float, default=None
        The maximum expected fraction of predicted atoms that are inactive. If ``recall`` is
        also ``None``, it is 0.1.
    recall : float, default=None
        The minimum expected fraction of active atoms that are predicted. It cannot be
        combined with ``false_discovery_rate``.
    n_nonzero_coefs : int, default=None
        If set, only this many of the largest coefficients in each row of ``y`` are active.
    validation_fraction : float, default=0.25
        The fraction of rows held out to calibrate the threshold.
    random_state : int, RandomState, Generator or None, default=None
        The seed of the validation split and of the default estimator.

    Attributes
    ----------
    estimator_ : estimator
        The fitted estimator.
    threshold_ : float
        An atom is predicted as active if its probability exceeds this value.

    References
    ----------
    Angelopoulos, Bates, Fisch, Lei and Schuster (2024), "Conformal risk control".

    Examples
    --------
    >>> from skcsen import CompressiveSensor, ConformalSupportEstimator
    >>> from skcsen.datasets import make_block_sparse
    >>> from skcsen.metrics import support_recall_score
    >>> y = make_block_sparse(1500, 64, random_state=0)
    >>> X = CompressiveSensor(measurement_rate=0.4, random_state=0).fit_transform(y)
    >>> detector = ConformalSupportEstimator(recall=0.95, random_state=0)
    >>> masks = detector.fit(X[:1000], y[:1000]).predict(X[1000:])
    >>> support_recall_score(y[1000:], masks) > 0.93
    True
    """

    estimator: BaseEstimator | None = None
    _: KW_ONLY
    false_discovery_rate: float | None = None
    recall: float | None = None
    n_nonzero_coefs: int | None = None
    validation_fraction: float = 0.25
    random_state: Seed = None

    @make_fit_atomic
    def fit(
        self, X: ArrayLike, y: ArrayLike, *, sample_groups: ArrayLike | None = None
    ) -> Self:
        """Fit the estimator on training rows, and calibrate the threshold on the others.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_measurements)
            The input of ``estimator``. It may have missing values or a snapshot axis.
        y : array-like of shape (n_samples, n_atoms) or (n_samples, height, width)
            Sparse signals, codes or masks: non-zero means active. For snapshots, ``y`` may
            also have a snapshot axis.
        sample_groups : array-like of shape (n_samples,), default=None
            Group labels, such as patient identifiers. The validation split does not
            separate rows of one group, or rows that measure the same signal.
        """
        if self.recall is not None and self.false_discovery_rate is not None:
            raise ValueError(
                "Either false_discovery_rate or recall may be set, not both; got "
                f"false_discovery_rate={self.false_discovery_rate} and "
                f"recall={self.recall}."
            )
        for name in ("false_discovery_rate", "recall"):
            if getattr(self, name) is not None:
                check_real_number(getattr(self, name), name, 0, 1, closed="neither")
        check_real_number(
            self.validation_fraction, "validation_fraction", 0, 1, closed="neither"
        )
        allow_complex = self.estimator is not None
        batch = check_batch(
            self, X, reset=True, allow_complex=allow_complex, allow_snapshots=True
        )
        codes, row_shape, targets = self._check_targets(y, batch.values)
        self.flat_output_ = not row_shape
        rng = make_rng(self.random_state)
        masks = compute_support_masks(codes, self.n_nonzero_coefs)
        self.n_atoms_ = codes.shape[1]
        estimator = self.estimator
        if estimator is None:
            estimator = CSENSupportEstimator(
                n_nonzero_coefs=self.n_nonzero_coefs, random_state=draw_seed(rng)
            )
        X = batch.values_with_nan
        # The conformal risk bound assumes exchangeable groups, so a single group is not
        # split for calibration.
        groups = group_snapshot_samples(
            batch.values, targets, sample_groups, keep_single_group=True
        )
        validation_indices, train_indices = split_validation_rows(
            groups, rng, self.validation_fraction
        )

        def get_training_codes() -> NDArray:
            if getattr(estimator, "dictionary", None) is not None:
                raise ValueError(
                    "estimator must be frozen when estimator.dictionary is not None, "
                    "because training requires signals as y and calibration requires "
                    f"coefficients; got an unfrozen {type(estimator).__name__}. Fit "
                    "estimator, wrap it in FrozenEstimator, and pass the coefficients of "
                    "new rows as y."
                )
            train_targets = targets[train_indices]
            return train_targets.reshape(*train_targets.shape[:-1], *(row_shape or (1,)))

        self.estimator_ = fit_prior(
            estimator, X[train_indices], get_training_codes, groups[train_indices]
        )
        if self.estimator_ is estimator:
            # fit_prior returns a frozen estimator unchanged, so no row was used to train.
            validation_indices = np.arange(len(X))

        risks = self._compute_risk_bounds(
            X, masks=masks, groups=groups, validation_indices=validation_indices
        )
        if self.recall is None:
            is_feasible = risks <= (self.false_discovery_rate or 0.1)
            self.threshold_ = float(THRESHOLD_GRID[is_feasible].min(initial=1))
        else:
            is_feasible = risks <= 1 - self.recall
            self.threshold_ = float(THRESHOLD_GRID[is_feasible].max(initial=-1))
        return self

    def _compute_risk_bounds(
        self,
        X: NDArray,
        *,
        masks: BoolArray,
        groups: IntArray,
        validation_indices: IntArray,
    ) -> FloatArray:
        """Return ``(sum of losses + 1) / (n + 1)`` at each value of ``THRESHOLD_GRID``.

        Rows of one group are not independent, so ``n`` is the number of validation groups,
        and each group contributes the mean loss of its rows.
        """
        _, group_indices, group_sizes = np.unique(
            groups[validation_indices], return_inverse=True, return_counts=True
        )
        weights = 1 / group_sizes[group_indices]
        # Initialize `loss_sums` to 1, the upper bound on the unknown loss of the test row.
        loss_sums = np.ones(len(THRESHOLD_GRID))
        row_width = self.n_atoms_ + len(THRESHOLD_GRID)
        for chunk in generate_row_slices(len(validation_indices), row_width):
            chunk_masks = masks[validation_indices[chunk]]
            probabilities = self._compute_probabilities(X[validation_indices[chunk]])
            predicted_counts, true_positives = count_above_thresholds(
                probabilities, chunk_masks, THRESHOLD_GRID
            )
            if self.recall is None:
                losses = (predicted_counts - true_positives) / predicted_counts.clip(1)
                # The bound requires a loss that is non-increasing in the threshold, so use
                # the cumulative maximum from the highest threshold downwards.
                reversed_losses = np.maximum.accumulate(losses[:, ::-1], axis=1)
                loss_sums += (weights[chunk] @ reversed_losses)[::-1]
            else:
                active_counts = chunk_masks.sum(axis=1, keepdims=True)
                losses = (active_counts - true_positives) / active_counts.clip(1)
                loss_sums += weights[chunk] @ losses
        return loss_sums / (len(group_sizes) + 1)

    def _compute_probabilities(self, X: NDArray) -> FloatArray:
        return compute_prior_probabilities(self.estimator_, X, self.n_atoms_).clip(0, 1)

    def _predict_atom_probabilities(self, X: ArrayLike) -> FloatArray:
        check_is_fitted(self)
        allow_complex = self.estimator is not None
        batch = check_batch(
            self, X, reset=False, allow_complex=allow_complex, allow_snapshots=True
        )
        return self._compute_probabilities(batch.values_with_nan)
