"""Estimate the measurement model from training data, and select a proxy by validation."""

import warnings
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import (
    add_random_noise,
    cast_to_precision,
    compute_rms,
    is_complex,
    mask_largest_coefficients,
    subsample_rows,
)
from skcsen._base.fitting import draw_seed
from skcsen._base.holdout import MIN_SELECTION_ROWS, compute_log_errors, has_lower_loss
from skcsen._base.linear import normalize_columns
from skcsen._base.supports import is_mask
from skcsen._base.types import BoolArray, FloatArray, IntArray
from skcsen._mixture.learning import MixtureLearner
from skcsen._solvers.codes import is_sparse
from skcsen.metrics import oracle_estimate, support_f1_score
from skcsen.operators._imputation import impute_from_signals
from skcsen.operators._learning import fit_measurement_model
from skcsen.operators._noise import NoiseModel
from skcsen.priors import RBMSupportPrior
from skcsen.proxy._amplitudes import MAX_ESTIMATION_ROWS, fit_amplitudes
from skcsen.proxy._vamp import VAMPProxy

#: The maximum number of validation rows on which proxies are compared.
MAX_VALIDATION_SAMPLES = 400
#: The maximum number of masks on which a candidate RBM prior is trained.
MAX_RBM_TRAINING_ROWS = 20_000
#: The minimum F1 gain over the mixture proxy required to select the slower VAMP proxy.
MIN_F1_GAIN = 0.02
#: An RBM prior is trained only if the F1 of the mixture minus the F1 of VAMP with an
#: independent prior is below this value.
MAX_F1_DEFICIT = 0.1


class InlierPairs(NamedTuple):
    """The indices of the inlier training pairs, and their sensing matrix and noise."""

    indices: IntArray
    matrix: NDArray | None
    noise: NoiseModel


def is_proxy_input(X: NDArray, masks: BoolArray) -> bool:
    """Return whether column ``j`` of ``X`` is an estimate of atom ``j`` of ``masks``.

    The test is that ``X`` or ``abs(X)`` correlates significantly more with the matching
    columns of ``masks`` than with randomly permuted ones.
    """
    n_atoms = masks.shape[1]
    if X.shape[1] != n_atoms:
        return False
    if n_atoms < 8 or len(X) < max(100, n_atoms):  # too few atoms or rows to test
        return True
    indices = subsample_rows(np.arange(len(X)), max(MIN_SELECTION_ROWS, 2**20 // n_atoms))
    X = cast_to_precision(X[indices], float) / compute_rms(X)
    targets = _standardize_columns(masks[indices])
    if not targets.any():
        return True
    permutation = np.random.default_rng(0).permutation(n_atoms)
    for features in map(_standardize_columns, (X, np.abs(X))):
        permuted_correlations = np.abs((features * targets[:, permutation]).sum(axis=0))
        matched_correlations = np.abs((features * targets).sum(axis=0))
        if has_lower_loss(permuted_correlations, matched_correlations, 3):
            return True
    return False


def _standardize_columns(values: NDArray) -> NDArray:
    """Center each column, and scale it to unit norm."""
    return normalize_columns(values - values.mean(axis=0))


def analyze_training_data(X: NDArray, y: NDArray, matrix: NDArray | None) -> InlierPairs:
    """Fit ``X = y @ matrix.T + noise``, and find the pairs that are not outliers.

    A given ``matrix`` that does not fit the data is replaced by an estimate without a
    warning, since ``y`` may hold codes. If estimation fails too, the result has no matrix.
    """
    all_indices = np.arange(len(X))
    for candidate in [None] if matrix is None else [matrix, None]:
        sample_indices = all_indices
        if candidate is None:
            # Estimate the sensing matrix from a subsample of rows, to reduce the run time.
            max_row_count = max(MAX_ESTIMATION_ROWS, 8 * y.shape[1])
            sample_indices = subsample_rows(all_indices, max_row_count)
        with suppress(ValueError, MemoryError), warnings.catch_warnings(action="ignore"):
            inliers, fitted_matrix, noise = fit_measurement_model(
                X[sample_indices], y[sample_indices], candidate, NoiseModel()
            )
            outlier_indices = np.setdiff1d(sample_indices, sample_indices[inliers])
            inlier_indices = np.setdiff1d(all_indices, outlier_indices)
            return InlierPairs(inlier_indices, fitted_matrix, noise)
    return InlierPairs(all_indices, None, NoiseModel())


def impute_measurements(
    X: NDArray, missing_mask: BoolArray | None, y: NDArray, matrix: NDArray | None
) -> NDArray:
    """Impute the entries ``missing_mask`` of ``X`` from ``y``: signals, codes or masks."""
    if missing_mask is None:
        return X
    if matrix is not None and matrix.shape[1] != y.shape[1]:
        matrix = None
    if matrix is not None and is_mask(y):
        # Estimate the amplitudes from the observed measurements.
        y = oracle_estimate(np.ma.array(X, mask=missing_mask), y, matrix)
    return impute_from_signals(X, missing_mask, y, matrix)


def fit_vamp_proxy(
    X: NDArray,
    y: NDArray,
    *,
    inliers: InlierPairs,
    initial_matrix: NDArray | None,
    is_matrix_fixed: bool,
) -> VAMPProxy | None:
    """Fit a VAMP proxy, or return None if there is no sensing matrix.

    If ``y`` holds masks that do not fit ``X`` exactly, their amplitudes are estimated
    with ``initial_matrix``, which is refined unless ``is_matrix_fixed``.
    """
    if is_mask(y) and inliers.noise.variance and initial_matrix is not None:
        indices = subsample_rows(np.arange(len(X)), MAX_ESTIMATION_ROWS)
        X = X[indices]
        y, matrix = fit_amplitudes(
            X, y[indices] != 0, initial_matrix, is_matrix_fixed=is_matrix_fixed
        )
        inliers = analyze_training_data(X, y, matrix)
    if inliers.matrix is None:
        return None
    return VAMPProxy.fit(X, y, matrix=inliers.matrix, noise=inliers.noise)


def select_vamp_proxy(
    vamp_proxy: VAMPProxy, learner: MixtureLearner, y: NDArray, rng: np.random.Generator
) -> VAMPProxy | None:
    """Return ``vamp_proxy`` if its validation loss is below the mixture's, and else None.

    The loss is ``1 - F1`` for sparse ``y``, and otherwise the log squared error of the
    magnitudes. For sparse ``y``, a proxy without a prior gets an RBM if that lowers it.
    """
    indices = _select_validation_indices(learner, y)
    decoder = learner.validation_decoder
    if decoder is None or len(indices) < 4:
        return None
    X = learner.X[indices]
    if not is_sparse(y[indices]):
        magnitudes = np.abs(y[indices])
        vamp_losses, mixture_losses = (
            compute_log_errors(np.abs(estimates), magnitudes, learner.outputs.scale)
            for estimates in (vamp_proxy.predict(X), decoder.predict(X).signals)
        )
        return vamp_proxy if has_lower_loss(vamp_losses, mixture_losses, 2) else None

    masks = y[indices] != 0
    mixture_losses = _compute_f1_losses(masks, decoder.predict(X).signals)
    vamp_losses = _compute_f1_losses(masks, vamp_proxy.predict(X))
    max_loss = mixture_losses.mean() + MAX_F1_DEFICIT
    if vamp_proxy.prior is None and MIN_F1_GAIN / 2 < vamp_losses.mean() < max_loss:
        prior = RBMSupportPrior(random_state=draw_seed(rng), verbose=False)
        prior.fit(y[learner.train_indices[:MAX_RBM_TRAINING_ROWS]] != 0)
        candidate = replace(vamp_proxy, prior=prior)
        candidate_losses = _compute_f1_losses(masks, candidate.predict(X))
        if has_lower_loss(candidate_losses, vamp_losses):
            vamp_proxy = candidate
            vamp_losses = candidate_losses
    is_vamp_better = has_lower_loss(vamp_losses + MIN_F1_GAIN, mixture_losses, 0)
    return vamp_proxy if is_vamp_better else None


def needs_mixture_fallback(
    vamp_proxy: VAMPProxy, learner: MixtureLearner, y: NDArray, rng: np.random.Generator
) -> bool:
    """Return whether blending in the mixture raises the F1 of noisy validation rows."""
    indices = _select_validation_indices(learner, y)
    decoder = learner.validation_decoder
    if decoder is None or len(indices) < 4 or not is_sparse(y[indices]):
        return False
    X = add_random_noise(learner.X[indices], rng)
    masks = y[indices] != 0
    mixture_proxies = convert_to_real_proxies(decoder.predict(X).signals)
    vamp_losses = _compute_f1_losses(masks, vamp_proxy.predict(X))
    blended_losses = _compute_f1_losses(masks, vamp_proxy.predict(X, mixture_proxies))
    return has_lower_loss(blended_losses, vamp_losses, 2)


def convert_to_real_proxies(estimates: NDArray) -> FloatArray:
    """Return the magnitudes of complex ``estimates``, and real ones unchanged."""
    return np.abs(estimates) if is_complex(estimates) else estimates


def _select_validation_indices(learner: MixtureLearner, y: NDArray) -> IntArray:
    """Return up to ``MAX_VALIDATION_SAMPLES`` validation rows whose ``y`` is nonzero."""
    indices = learner.validation_indices
    return indices[y[indices].any(axis=1)][:MAX_VALIDATION_SAMPLES]


def _compute_f1_losses(masks: BoolArray, proxies: NDArray) -> FloatArray:
    """Return ``1 - F1`` per row, for the ``masks.sum()`` largest entries of all rows."""
    flat_masks = mask_largest_coefficients(proxies.reshape(1, -1), int(masks.sum()))
    predicted_masks = flat_masks.reshape(masks.shape)
    return 1 - np.asarray(support_f1_score(masks, predicted_masks, average=False))
