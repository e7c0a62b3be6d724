"""Compute posteriors from a denoising network's outputs, in NumPy or Keras.

For each atom, the network predicts a spike-and-slab prior: the mean and variance of a
Gaussian slab, and the log-odds, against a spike at zero, of the slab and of each of the
layout's ``peaks``. Bayes's rule combines that prior with the atom's noisy value ``r``, so
the posterior mean tends to ``r`` as the noise variance ``t`` tends to 0.

Active coefficients have approximately unit power. Complex signals are split into two real
*parts*, and variances are those of one part.
"""

from collections.abc import Iterable
from types import ModuleType
from typing import NamedTuple, cast

from skcsen._base.arrays import compute_sigmoid
from skcsen._base.types import Tensor

#: The range to which the network clips its input noise variances.
MIN_NOISE_VARIANCE = 1e-6
MAX_NOISE_VARIANCE = 1e2


class DenoiserLayout(NamedTuple):
    """The sizes of a denoising network. A 1-D grid has ``n_rows == 1``."""

    n_rows: int
    n_columns: int
    n_parts: int  # 1 for real signals, 2 for complex signals
    is_sparse: bool
    width: int  # the number of channels at the finest resolution
    #: Low-variance mixture components for frequent values, such as saturated pixels. Each
    #: tuple holds the variance, then the means of the real and, if complex, imaginary part.
    peaks: tuple[tuple[float, ...], ...] = ()

    @property
    def n_atoms(self) -> int:
        """The length of a signal."""
        return self.n_rows * self.n_columns

    @property
    def n_outputs(self) -> int:
        """The number of outputs per atom: the slab's variance and mean, then log-odds."""
        return 1 + self.n_parts + self.is_sparse + len(self.peaks)

    def split_parts(self, rows: Tensor) -> list[Tensor]:
        """Split ``rows``, (batch, k * n_atoms), into k tensors of ``n_atoms`` columns."""
        n = self.n_atoms
        return [rows[:, start : start + n] for start in range(0, rows.shape[1], n)]


class AtomPosterior(NamedTuple):
    """Each atom's posterior. All tensors have the shape (batch, n_atoms)."""

    log_odds: Tensor  # the log-odds that the atom is active
    #: The mean of each real or imaginary part, conditional on an active atom.
    means: list[Tensor]
    component_variances: Tensor  # the variance, conditional on an active atom

    def compute_moments(self, xp: ModuleType) -> tuple:
        """Return the posterior means, variances and activation probabilities."""
        p = compute_sigmoid(self.log_odds, xp)
        power = sum(mean * mean for mean in self.means) / len(self.means)
        means = xp.concatenate([p * mean for mean in self.means], axis=1)
        return means, p * (self.component_variances + (1.0 - p) * power), p


def compute_atom_posterior(
    prior_parameters: Tensor,
    noisy: Tensor,
    t: Tensor,
    layout: DenoiserLayout,
    xp: ModuleType,
) -> AtomPosterior:
    """Return the posterior of ``noisy``, (batch, n_parts * n_atoms), in noise ``t``.

    Under a prior component of mean ``mu`` and variance ``v``, a noisy value ``r`` has the
    posterior mean ``r - (r - mu) * t / (t + v)`` and the variance ``t * v / (t + v)``. The
    components are weighted by their responsibilities.
    """
    r_parts = layout.split_parts(noisy)
    n_parts = len(r_parts)
    slab_variance, *other_parameters = layout.split_parts(prior_parameters)
    components: list[tuple] = [(slab_variance, *other_parameters[:n_parts]), *layout.peaks]
    prior_log_odds = other_parameters[n_parts:]

    log_weights = []
    shifts = []  # shifts[component][part] is r minus the posterior mean.
    variances = []
    for index, (prior_variance, *prior_means) in enumerate(components):
        precision = 1.0 / (t + prior_variance)
        residuals = [r - mean for r, mean in zip(r_parts, prior_means, strict=True)]
        shifts.append([residual * t * precision for residual in residuals])
        variances.append(t * precision * prior_variance)
        if layout.is_sparse:
            distance = sum(residual * residual for residual in residuals) * precision
            log_likelihood = (xp.log(t * precision) * n_parts - distance) * 0.5
            log_weights.append(prior_log_odds[index] + log_likelihood)
    if not layout.is_sparse:
        means = [r - shift for r, shift in zip(r_parts, shifts[0], strict=True)]
        # Set log_odds to 30, so that every atom has an activation probability of 1.
        return AtomPosterior(t * 0.0 + 30.0, means, variances[0])

    max_log_weight = log_weights[0]
    for log_weight in log_weights[1:]:
        max_log_weight = xp.maximum(max_log_weight, log_weight)
    weights = [
        xp.exp(xp.maximum(log_weight - max_log_weight, -60.0)) for log_weight in log_weights
    ]
    total_weight = sum(weights)

    def average_components(values: Iterable) -> Tensor:
        terms = (weight * value for weight, value in zip(weights, values, strict=True))
        return cast(Tensor, sum(terms) / total_weight)

    mean_shifts = [average_components(part) for part in zip(*shifts, strict=True)]
    squared_deviations = (
        sum(
            (shift - mean) * (shift - mean)
            for shift, mean in zip(component_shifts, mean_shifts, strict=True)
        )
        for component_shifts in shifts
    )
    log_total_weight = max_log_weight + xp.log(total_weight)
    return AtomPosterior(
        log_odds=log_total_weight + sum(r * r for r in r_parts) / (t * 2.0),
        means=[r - shift for r, shift in zip(r_parts, mean_shifts, strict=True)],
        # Combine the mixture components by the law of total variance.
        component_variances=(
            average_components(variances) + average_components(squared_deviations) / n_parts
        ),
    )
