"""The slab of a spike-and-slab prior: the distribution of non-zero coefficients."""

import numpy as np
from numpy.typing import NDArray
from sklearn.cluster import kmeans_plusplus

from skcsen._base.arrays import (
    cast_to_precision,
    compute_row_energies,
    generate_row_slices,
    is_complex,
    split_complex_parts,
)
from skcsen._base.saving import SavedRecord
from skcsen._base.supports import estimate_atom_frequencies
from skcsen._base.types import FloatArray
from skcsen._kernels.slab import compute_slab_posteriors

#: The maximum number of coefficients to which a slab is fitted.
MAX_SAMPLE_SIZE = 4000
N_EM_ITERATIONS = 60
#: The candidate numbers of components. Each component adds to the denoiser's cost.
COMPONENT_COUNTS = (1, 2, 4)
#: The minimum variance of a component, relative to the slab's power. The bound prevents
#: zero variance at a repeated value, such as a saturated pixel value.
MIN_COMPONENT_VARIANCE = 2e-5
#: The weight and variance of an extra component for values outside the training range.
OUTLIER_WEIGHT = 2e-3
OUTLIER_VARIANCE = 9.0


class SlabDistribution(SavedRecord, kind="slab"):
    """A scalar Gaussian mixture of about unit power; circular if ``centres`` is complex."""

    weights: FloatArray
    centres: NDArray
    component_variances: FloatArray

    @classmethod
    def make_default_slab(cls, is_circular: bool, positive: bool) -> "SlabDistribution":
        """Return a standard normal or, if ``positive``, an approximate half-normal."""
        if positive:
            return cls(
                weights=np.array([0.26, 0.42, 0.32]),
                centres=np.array([0.2, 0.66, 1.4]),
                component_variances=np.array([0.016, 0.08, 0.36]),
            )
        return cls(np.ones(1), np.zeros(1, complex if is_circular else float), np.ones(1))

    @property
    def mean(self) -> complex:
        """The mean amplitude."""
        return (self.weights @ self.centres).item()

    @property
    def power(self) -> float:
        """The mean squared amplitude."""
        return float(self.weights @ (np.abs(self.centres) ** 2 + self.component_variances))

    def compute_posterior(
        self, r: NDArray, noise_variances: FloatArray, scales: FloatArray
    ) -> tuple[FloatArray, NDArray, FloatArray]:
        """Return log-likelihood ratios of slab to spike, and the slab's posterior moments.

        The model is ``r = scales * slab + N(0, noise_variances)``. The ratios, means and
        variances have the shape of ``r``.
        """
        real_dtype = np.finfo(r.dtype).dtype

        def broadcast_array(array: FloatArray) -> FloatArray:
            return np.require(np.broadcast_to(array, r.shape), real_dtype, ["C", "W"])

        exponents, factors, variances = np.empty((3, *r.shape), real_dtype)
        means = np.empty(r.shape, r.dtype)
        compute_slab_posteriors(
            r,
            broadcast_array(noise_variances),
            broadcast_array(scales),
            cast_to_precision(self.weights, real_dtype).copy(),
            cast_to_precision(self.centres, real_dtype).copy(),
            cast_to_precision(self.component_variances, real_dtype).copy(),
            exponents,
            factors,
            means,
            variances,
        )
        return exponents + np.log(factors), means, variances

    def compute_log_densities(self, values: NDArray) -> FloatArray:
        """Return weighted log densities, (n_values, n_components), up to a constant."""
        half_dof = 1 if is_complex(self.centres) else 0.5
        distances = np.abs(values[:, None] - self.centres) ** 2 / self.component_variances
        deviances = distances + np.log(self.component_variances)
        return np.log(self.weights) - half_dof * deviances


class AmplitudePrior(SavedRecord, kind="amplitudes"):
    """The marginal spike-and-slab prior of each of n atoms, in the input scale."""

    slab: SlabDistribution
    scales: FloatArray  # (n,): each atom's scale factor for ``slab``
    variances: FloatArray  # (n,): the mean square of an active coefficient
    frequencies: FloatArray  # (n,): the activation probability
    max_energy: float = 0.0  # the maximum energy of a training code

    @classmethod
    def from_codes(cls, codes: NDArray, gains: FloatArray) -> "AmplitudePrior":
        """Fit to ``codes``, (n_samples, n), whose sensed atoms have the norms ``gains``."""
        max_energy = max(
            float(compute_row_energies(cast_to_precision(codes[chunk], float)).max())
            for chunk in generate_row_slices(*codes.shape)
        )
        variances = estimate_coefficient_variances(codes, pseudo_count=0)
        masks = codes != 0
        # Exclude all-zero rows, which any prior recovers and which would lower
        # ``frequencies``.
        frequencies = estimate_atom_frequencies(
            masks[masks.any(axis=1)] if masks.any() else masks
        )
        slab, scales = fit_slab(codes, gains)
        return cls(
            slab=slab,
            scales=scales,
            variances=variances,
            frequencies=frequencies,
            max_energy=max_energy,
        )


def estimate_coefficient_variances(codes: NDArray, pseudo_count: float) -> FloatArray:
    """Return each atom's mean square when active, shrunk towards the median over atoms.

    The median has the weight ``pseudo_count``, and is the value of an unused atom.
    """
    counts = np.count_nonzero(codes, axis=0)
    energies = np.zeros(codes.shape[1])
    for chunk in generate_row_slices(*codes.shape):
        energies += np.square(np.abs(codes[chunk]), dtype=float).sum(axis=0)
    if not counts.any():
        return np.ones(codes.shape[1])
    median_variance = np.median(energies[counts > 0] / counts[counts > 0])
    total_counts = counts + pseudo_count
    variances = (energies + pseudo_count * median_variance) / total_counts.clip(1e-30)
    return np.where(total_counts > 0, variances, median_variance)


def fit_slab(codes: NDArray, gains: FloatArray) -> tuple[SlabDistribution, FloatArray]:
    """Return the slab of the non-zero ``codes``, and each atom's scale, (n_atoms,).

    The BIC selects the number of components, and whether scales are constant, proportional
    to ``1 / gains``, or estimated for each atom.
    """
    rng = np.random.default_rng(0)
    sample = codes[rng.permutation(len(codes))[:4000]]
    row_indices, atom_indices = np.nonzero(sample)
    if not len(row_indices):
        slab = SlabDistribution.make_default_slab(
            is_circular=is_complex(codes), positive=False
        )
        return slab, np.ones(codes.shape[1])
    subset = rng.permutation(len(row_indices))[:MAX_SAMPLE_SIZE]
    atom_indices = atom_indices[subset]
    values = cast_to_precision(sample[row_indices[subset], atom_indices], float)
    n_parts = 1 + is_complex(codes)
    # Each fitted atom scale increases the log-likelihood by about 0.5 nats by overfitting.
    overfitting_bias = (
        0.5 * len(np.unique(atom_indices)) * len(values) / np.count_nonzero(codes)
    )
    atom_rms = np.sqrt(estimate_coefficient_variances(codes, pseudo_count=3.0))
    # Each candidate is (relative atom scales, log-likelihood penalty in nats).
    candidates = [
        (np.ones(len(atom_rms)), 0),
        (1 / gains, 1),
        (atom_rms, 1 + 2 * overfitting_bias),
    ]
    best_score = -np.inf
    for relative_scales, penalty in candidates:
        power = np.mean(np.abs(values / relative_scales[atom_indices]) ** 2)
        scales = relative_scales * np.sqrt(power)
        for n_components in COMPONENT_COUNTS[: 1 + len(values) // 40]:
            slab, score = _fit_scalar_mixture(values / scales[atom_indices], n_components)
            score -= n_parts * np.log(scales[atom_indices]).sum() + penalty
            score -= (1 + n_parts / 2) * n_components * np.log(len(values))
            if score > best_score:
                best_score = score
                best_slab = slab
                best_scales = scales
    slab = SlabDistribution(
        weights=np.r_[(1 - OUTLIER_WEIGHT) * best_slab.weights, OUTLIER_WEIGHT],
        centres=np.r_[best_slab.centres, 0],
        component_variances=np.r_[best_slab.component_variances, OUTLIER_VARIANCE],
    )
    return slab, best_scales


def _fit_scalar_mixture(
    values: NDArray, n_components: int
) -> tuple[SlabDistribution, float]:
    """Fit a mixture by expectation-maximization; return it and its log-likelihood."""
    # Round ``points``, so that floating-point error cannot change the k-means++
    # initialization.
    points = np.round(split_complex_parts(values[:, None]), 3)
    _, initial_indices = kmeans_plusplus(points, n_components, random_state=0)
    slab = SlabDistribution(
        weights=np.full(n_components, 1 / n_components),
        centres=values[initial_indices],
        component_variances=np.full(n_components, 0.2),
    )
    for _ in range(N_EM_ITERATIONS if n_components > 1 else 2):
        log_densities = slab.compute_log_densities(values).T.copy()
        responsibilities = np.exp((log_densities - log_densities.max(axis=0)).clip(-50))
        responsibilities /= responsibilities.sum(axis=0)
        counts = responsibilities.sum(axis=1)
        centres = responsibilities @ values / counts
        squared_distances = np.abs(values - centres[:, None]) ** 2
        # Add a prior scatter of 0.01, so that a component's variance cannot reach zero.
        scatter = (responsibilities * squared_distances).sum(axis=1) + 0.01
        slab = SlabDistribution(
            weights=counts / len(values),
            centres=centres,
            component_variances=scatter / counts.clip(1) + MIN_COMPONENT_VARIANCE,
        )
    log_likelihoods = np.logaddexp.reduce(slab.compute_log_densities(values), axis=1)
    return slab, float(log_likelihoods.sum())
