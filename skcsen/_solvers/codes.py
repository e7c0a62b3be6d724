"""Encode training signals, so that priors can be fitted to their coefficients."""

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import (
    cast_to_precision,
    get_nonzero_row_mask,
    is_complex,
    mask_largest_coefficients,
    subsample_rows,
)
from skcsen._base.linear import compute_ridge_inverse
from skcsen._solvers.pursuit import compute_sparse_codes
from skcsen.operators._sensing import MeasurementModel

#: Maximum fraction of non-zero entries in signals that count as exactly sparse.
MAX_DENSITY = 0.75


def is_sparse(signals: NDArray) -> bool:
    """Return whether the non-zero rows of ``signals`` have at most ``MAX_DENSITY``."""
    nonzero_counts = np.count_nonzero(signals, axis=1)
    n_nonzero_rows = np.count_nonzero(nonzero_counts)
    return bool(nonzero_counts.sum() <= MAX_DENSITY * signals.shape[1] * n_nonzero_rows)


def compute_training_codes(
    measurement_model: MeasurementModel,
    signals: NDArray | None,
    positive: bool,
    n_nonzero_coefs: int | None = None,
    share: float = 0.5,
) -> NDArray | None:
    """Return sparse codes, (n_samples, n_atoms), of ``signals``; ``None`` without signals.

    An orthonormal dictionary gives the best k-term approximation, and any other is coded by
    OMP. If ``n_nonzero_coefs`` is ``None``, exactly sparse signals keep all their non-zero
    coefficients, and others keep ``share * min(n_measurements, n_atoms, n_features)``.
    """
    if signals is None:
        return None
    n, m = measurement_model.atoms.shape
    n_features = measurement_model.n_features
    max_rank = min(m, n, n_features)
    default_sparsity = max(1, int(share * max_rank))
    coefficients = signals
    dictionary = measurement_model.synthesis
    if dictionary is not None:
        dictionary = dictionary + 0j if is_complex(signals) else dictionary
        coding_model = MeasurementModel.from_operators(
            None, dictionary, measurement_model.coordinates.is_split
        )
        if not is_orthonormal(coding_model.atoms):
            if n_nonzero_coefs is None:
                # Signals count as exactly sparse if OMP selects fewer than ``max_sparsity``
                # atoms on a subsample.
                max_sparsity = max(1, min(max_rank, int(MAX_DENSITY * n_features)))
                sample = subsample_rows(signals[get_nonzero_row_mask(signals)], 32)
                sample_codes = compute_sparse_codes(
                    coding_model, sample, n_nonzero_coefs=max_sparsity, positive=positive
                )
                support_sizes = np.count_nonzero(sample_codes, axis=1)
                is_exact = np.mean(support_sizes < max_sparsity) > 0.75
                n_nonzero_coefs = max_sparsity if is_exact else default_sparsity
            return compute_sparse_codes(
                coding_model, signals, n_nonzero_coefs=n_nonzero_coefs, positive=positive
            )
        coefficients = (
            coding_model.prepare_rows(signals)
            @ cast_to_precision(coding_model.atoms, signals.dtype).conj().T
        )
        magnitudes = np.abs(coefficients)
        coefficients[magnitudes < 1e-6 * magnitudes.max(axis=1, keepdims=True)] = 0
        coefficients /= cast_to_precision(coding_model.norms, coefficients.dtype)
    if positive:
        coefficients = coefficients.real.clip(0)
    if n_nonzero_coefs is None and is_sparse(coefficients):
        return coefficients
    sparsity = n_nonzero_coefs or default_sparsity
    return coefficients * mask_largest_coefficients(coefficients, sparsity)


def compute_dense_codes(measurement_model: MeasurementModel, signals: NDArray) -> NDArray:
    """Return least-squares codes of ``signals``, of minimum norm for normalized atoms."""
    has_complex_atoms = is_complex(measurement_model.atoms)
    if measurement_model.dictionary is None:
        return signals if has_complex_atoms else signals.real
    dictionary = measurement_model.synthesis
    if is_complex(signals):
        dictionary = dictionary + 0j
    coding_model = MeasurementModel.from_operators(None, dictionary, not has_complex_atoms)
    rows = coding_model.prepare_rows(signals)
    atoms = coding_model.atoms
    if is_orthonormal(atoms):
        return rows @ atoms.conj().T / coding_model.norms
    # The ridge penalty limits the amplification of rounding error by ill-conditioned atoms.
    return rows @ compute_ridge_inverse(atoms.T, 1e-10).T / coding_model.norms


def is_orthonormal(atoms: NDArray) -> bool:
    """Test on two random vectors whether the Gram matrix is the identity.

    The Gram matrix itself may be too large to form.
    """
    probes = np.random.default_rng(0).standard_normal((2, len(atoms)))
    return bool(np.abs(probes @ atoms @ atoms.conj().T - probes).max() < 1e-5)
