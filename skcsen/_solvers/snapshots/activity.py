"""The prior of a snapshot set: each atom is inactive, or Gaussian with one power.

An active atom's power is its nominal power times a value of ``VARIANCE_GRID``, drawn with
the probabilities ``weights``. Weights concentrated on one value model transmitters under
power control, and spread weights model the near-far effect.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import digamma, logit

from skcsen._base.arrays import compute_sigmoid, subsample_rows
from skcsen._base.saving import SavedRecord
from skcsen._base.supports import estimate_atom_frequencies
from skcsen._base.types import FloatArray, IntArray
from skcsen._solvers.snapshots.batch import SnapshotBatch

GRID_EXPONENTS = np.r_[-22, -18, -14, -11, -8, -6, -4:5, 6, 8, 11, 14]
#: The ratios, (n_grid,), of an active atom's power to its nominal power.
VARIANCE_GRID = 2.0**GRID_EXPONENTS
#: Added to every grid weight, so that powers absent from the training data have nonzero
#: probability.
MIN_GRID_WEIGHT = 1e-4
#: The grid weights without training data.
DEFAULT_GRID_WEIGHTS = (
    np.exp(-np.abs(GRID_EXPONENTS)) / np.exp(-np.abs(GRID_EXPONENTS)).sum()
    + MIN_GRID_WEIGHT
)


class VarianceGridPrior(NamedTuple):
    """The prior of each sample of a :class:`SnapshotBatch`, in its normalised scale."""

    nominal_powers: FloatArray  # (n_rows, n_atoms)
    weights: FloatArray  # (n_rows, n_grid)
    log_odds: FloatArray  # (n_rows, n_atoms): the log-odds that an atom is active

    def select_rows(self, rows: IntArray) -> "VarianceGridPrior":
        """Return the prior of the samples at ``rows``."""
        return VarianceGridPrior(*(array[rows] for array in self))

    def apply_probabilities(self, probabilities: FloatArray | None) -> "VarianceGridPrior":
        """Return a copy with the finite ``log_odds`` of ``probabilities``, unless None."""
        if probabilities is None:
            return self
        clipped = probabilities.astype(float).clip(1e-6, 1 - 1e-6)
        return self._replace(log_odds=logit(clipped))

    @property
    def typical_powers(self) -> FloatArray:
        """The geometric mean of each active atom's power, (n_rows, n_atoms)."""
        return self.nominal_powers * np.exp(self.weights @ np.log(VARIANCE_GRID))[:, None]


class ActivityPrior(SavedRecord, kind="activity"):
    """The fitted marginal distribution of each atom's coefficients, in the input scale."""

    frequencies: FloatArray  # (n_atoms,): the probability of being active
    variances: FloatArray  # (n_atoms,): the nominal power when active
    weights: FloatArray  # (n_grid,): the probabilities of the values of VARIANCE_GRID

    @classmethod
    def from_powers(cls, powers: FloatArray, gamma_shapes: FloatArray) -> "ActivityPrior":
        """Fit to ``powers``, (n_rows, n_atoms): mean squared coefficients, 0 if inactive.

        Each is gamma-distributed around the true power. ``gamma_shapes``, (n_rows,), is the
        shape parameter: half the number of real values in the mean.
        """
        masks = powers > 0
        frequencies = estimate_atom_frequencies(
            masks[masks.any(axis=1)] if masks.any() else masks
        )
        row_indices, atom_indices = np.nonzero(masks)
        n_atoms = masks.shape[1]
        if not len(row_indices):
            return cls(frequencies, np.ones(n_atoms), DEFAULT_GRID_WEIGHTS)
        # The log of a gamma variable of shape k has the bias digamma(k) - log(k).
        gamma_shapes = gamma_shapes[row_indices]
        log_powers = np.log(powers[masks]) + np.log(gamma_shapes) - digamma(gamma_shapes)
        variances = np.exp(_estimate_shrunk_means(log_powers, atom_indices, n_atoms))

        # Fit the grid weights by EM, with the default weights as one pseudo-observation.
        subset = subsample_rows(np.arange(len(row_indices)), 4000)
        ratios = (powers[masks] / variances[atom_indices])[subset, None] / VARIANCE_GRID
        likelihoods, _ = _normalize_likelihoods(
            gamma_shapes[subset, None] * (np.log(ratios) - ratios)
        )
        weights = DEFAULT_GRID_WEIGHTS
        for _ in range(100):
            counts = weights * ((1 / (likelihoods @ weights)) @ likelihoods)
            weights = (counts + DEFAULT_GRID_WEIGHTS) / (len(subset) + 1)
        return cls(frequencies, variances, weights + MIN_GRID_WEIGHT)

    @classmethod
    def from_variances(
        cls, variances: FloatArray, learned: "ActivityPrior | None", n_measurements: int
    ) -> "ActivityPrior":
        """Return the activity of atoms with known ``variances``.

        The frequencies are those of ``learned`` or, without it, give an expected support
        size of ``min(n_measurements, n_atoms) / 4``.
        """
        n_atoms = len(variances)
        default_frequencies = np.full(n_atoms, min(n_measurements / n_atoms, 1) / 4)
        min_variance = 1e-30 * variances.max() or 1
        return cls(
            frequencies=learned.frequencies if learned else default_frequencies,
            variances=variances.clip(min_variance),
            weights=(GRID_EXPONENTS == 0) + MIN_GRID_WEIGHT,
        )

    def make_prior(self, snapshots: SnapshotBatch, norms: FloatArray) -> VarianceGridPrior:
        """Return the prior of ``snapshots``, given the ``norms`` of the sensed atoms."""
        nominal_powers = self.variances * norms**2 / snapshots.mean_powers[:, None]
        # Scale ``nominal_powers`` up if a sample's energy exceeds ``total_powers``, which
        # indicates a higher gain than in training.
        total_powers = nominal_powers.sum(axis=1, keepdims=True)
        nominal_powers *= np.maximum(1, snapshots.atoms.shape[2] / total_powers)
        n_rows = len(nominal_powers)
        return VarianceGridPrior(
            nominal_powers=nominal_powers,
            weights=np.tile(self.weights, (n_rows, 1)),
            log_odds=np.tile(logit(self.frequencies), (n_rows, 1)),
        )


def _estimate_shrunk_means(
    values: FloatArray, labels: IntArray, n_labels: int
) -> FloatArray:
    """Return each label's mean, shrunk to the grand mean by a random-effects model."""
    counts = np.bincount(labels, minlength=n_labels)
    grand_mean = values.mean()
    effects = np.bincount(labels, values - grand_mean, n_labels) / counts.clip(1)
    residual_dof = len(values) - np.count_nonzero(counts)
    residual_energy = np.square(values - grand_mean - effects[labels]).sum()
    within_variance = residual_energy / max(1, residual_dof)
    between_variance = max(0, values.var() - within_variance) if residual_dof else 0.0
    denominators = counts * between_variance + within_variance + 1e-12
    return grand_mean + effects * counts * between_variance / denominators


def _normalize_likelihoods(log_likelihoods: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the likelihoods divided by their maximum over the last axis, and its log."""
    log_maxima = log_likelihoods.max(axis=-1, keepdims=True)
    return np.exp((log_likelihoods - log_maxima).clip(-60)), log_maxima[..., 0]


class GridLikelihoods(NamedTuple):
    """The likelihood of each atom's power on the grid, given a Gaussian message."""

    #: (n_rows, n_atoms, n_grid), normalised to a maximum of 1 over the grid.
    likelihoods: FloatArray
    #: (n_rows, n_atoms): the log ratio of the maximum likelihood over the grid to the
    #: likelihood of an inactive atom.
    max_log_ratios: FloatArray
    #: (n_rows, n_blocks, n_atoms, n_grid): ``power / (power + message_variance)``.
    wiener_gains: FloatArray

    @classmethod
    def from_message(
        cls,
        snapshots: SnapshotBatch,
        *,
        energies: FloatArray,
        variances: FloatArray,
        nominal_powers: FloatArray,
    ) -> "GridLikelihoods":
        """Evaluate a message whose arrays have shape (n_rows, n_blocks, n_atoms).

        ``energies`` are its squared means, summed over the snapshots of each block.
        """
        snrs = (nominal_powers[:, None] / variances)[..., None] * VARIANCE_GRID
        wiener_gains = snrs / (1 + snrs)
        log_ratios = (energies / variances)[..., None] * wiener_gains
        log_ratios = log_ratios - snapshots.block_size * np.log(1 + snrs)
        likelihoods, max_log_ratios = _normalize_likelihoods(
            snapshots.half_dof * log_ratios.sum(axis=1)
        )
        return cls(likelihoods, max_log_ratios, wiener_gains)

    def _compute_marginals(self, weights: FloatArray) -> FloatArray:
        """Average ``likelihoods`` over the grid, with ``weights``, (n_rows, n_grid)."""
        return (self.likelihoods @ weights[:, :, None])[:, :, 0] + 1e-300

    def compute_log_ratios(self, weights: FloatArray) -> FloatArray:
        """Return each atom's log-likelihood ratio of being active to being inactive."""
        return self.max_log_ratios + np.log(self._compute_marginals(weights))

    def compute_gain_moments(self, weights: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the posterior mean and mean square of an active atom's Wiener gain."""
        responsibilities = self.likelihoods * weights[:, None]
        responsibilities /= responsibilities.sum(axis=2, keepdims=True)
        weighted_gains = responsibilities[:, None] * self.wiener_gains
        mean_squares = np.einsum("rpij,rpij->rpi", weighted_gains, self.wiener_gains)
        return weighted_gains.sum(axis=3), mean_squares

    def fit_prior(
        self, initial_weights: FloatArray, active_rates: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Fit each sample's grid weights and log-odds by EM, from the given initial values.

        ``initial_weights`` count as one pseudo-observation, and their zeros stay zero.
        """
        weights = initial_weights
        n_atoms = self.max_log_ratios.shape[1]
        for _ in range(8):
            log_odds = self.compute_log_ratios(weights) + logit(active_rates)[:, None]
            probabilities = compute_sigmoid(log_odds)
            ratios = probabilities / self._compute_marginals(weights)
            counts = weights * (ratios[:, None] @ self.likelihoods)[:, 0] + initial_weights
            weights = counts / counts.sum(axis=1, keepdims=True)
            active_rates = (probabilities.sum(axis=1) + 0.2) / (n_atoms + 1)
        return weights, np.repeat(logit(active_rates)[:, None], n_atoms, axis=1)
