"""The oracle estimator, which is given the true support."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import linalg

from skcsen._base.arrays import (
    compute_squared_magnitudes,
    get_rounding_tolerance,
    is_complex,
    split_complex_parts,
)
from skcsen._base.threads import limit_blas_threads
from skcsen._base.types import BoolArray
from skcsen._base.validation import (
    check_coef_variance,
    check_real_number,
    convert_container,
    convert_to_numeric,
)
from skcsen.operators._adapter import check_matrix, check_shapes
from skcsen.operators._sensing import MeasurementModel


def oracle_estimate(
    X: ArrayLike,
    supports: ArrayLike,
    sensing_matrix: ArrayLike | None = None,
    dictionary: ArrayLike | None = None,
    *,
    noise_variance: float = 0.0,
    coef_variance: ArrayLike | None = None,
) -> NDArray:
    """Recover signals whose supports are known, as a reference for solvers.

    With ``A = sensing_matrix @ dictionary.T`` and ``v = coef_variance``, the code ``c`` of
    each row ``x`` minimises, on its support::

        norm(x - A @ c)**2 + noise_variance * sum(abs(c)**2 / v)

    This is the posterior mean for Gaussian coefficients. With ``coef_variance=None``, it is
    the least-squares solution. If the minimiser is not unique, the minimum-norm one is
    returned, with the columns of ``A`` scaled to unit norm.

    With a complex ``A``, the codes are constrained to be real if, summed over all rows,
    their imaginary parts would fit more noise than signal. This matches a solver that was
    fitted on real training signals.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_measurements)
        Measurements, or snapshots of shape (n_samples, n_snapshots, n_measurements). NaN
        and masked entries are excluded.
    supports : array-like of shape (n_samples, n_atoms) or (n_atoms,)
        Masks or codes: non-zero means active.
    sensing_matrix : array-like of shape (n_measurements, n_features), default=None
        ``None`` is the identity.
    dictionary : array-like of shape (n_atoms, n_features), default=None
        ``None`` is the identity.
    noise_variance : float, default=0.0
        The noise variance of one measurement. It is used with ``coef_variance``, and to
        select real or complex codes if no support has fewer atoms than measurements.
    coef_variance : float or array-like of shape (n_atoms,), default=None
        The variance of an active coefficient.

    Returns
    -------
    signals : ndarray of shape (n_samples, n_features)
        The estimates, with a snapshot axis if ``X`` has one.

    Examples
    --------
    >>> oracle_estimate([[6.0]], [[0, 1]], [[1.0, 2.0]])
    array([[0., 3.]])
    """
    check_real_number(noise_variance, "noise_variance")
    matrix = check_matrix(sensing_matrix, "sensing_matrix")
    atoms = check_matrix(dictionary, "dictionary")
    if matrix is None and atoms is None:
        raise ValueError(
            "At least one of sensing_matrix and dictionary is required; got "
            "sensing_matrix=None and dictionary=None."
        )
    X = convert_container(X)
    measurements = convert_to_numeric(
        X,
        "X",
        allow_nan=True,
        allow_complex=is_complex(matrix, atoms),
        ensure_2d=np.ndim(X) != 3,
    )
    # Reshape `measurements` to one row per snapshot.
    observed_masks = ~np.isnan(measurements).reshape(-1, measurements.shape[-1])
    rows = np.where(observed_masks, measurements.reshape(observed_masks.shape), 0)
    check_shapes(rows, None, matrix, atoms)
    measurement_model = MeasurementModel.from_operators(matrix, atoms)
    n_atoms = measurement_model.n_atoms
    codes = np.zeros((len(rows), n_atoms), measurement_model.dtype(rows.dtype))

    masks = convert_to_numeric(supports, "supports") != 0
    if measurements.ndim == 3 and masks.ndim > 1 and len(masks) == len(measurements):
        joint_masks = masks.any(axis=1) if masks.ndim == 3 else masks
        masks = joint_masks.repeat(measurements.shape[1], axis=0)
    is_single_mask = masks.shape == (n_atoms,)
    if not is_single_mask and (len(masks) != len(codes) or masks.size != codes.size):
        raise ValueError(f"supports must have shape {codes.shape}; got {masks.shape}.")
    masks = np.broadcast_to(masks.reshape(-1, n_atoms), codes.shape)

    # Scaling the atoms by coef_stds gives a ridge problem with the penalty noise_std**2.
    coef_stds = np.ones(n_atoms)
    noise_std = 0.0
    variances = check_coef_variance(coef_variance, n_atoms)
    if variances is not None:
        coef_stds = np.sqrt(variances) * measurement_model.norms
        noise_std = np.sqrt(noise_variance)
    atoms = measurement_model.atoms * coef_stds[:, None]

    with limit_blas_threads():
        if is_complex(atoms) and _should_use_real_codes(
            atoms,
            rows,
            masks=masks,
            observed_masks=observed_masks,
            noise_variance=noise_variance,
        ):
            atoms = split_complex_parts(atoms)
            rows = split_complex_parts(rows)
            observed_masks = np.tile(observed_masks, 2)
            noise_std /= np.sqrt(2)
        for x, mask, observed, code in zip(rows, masks, observed_masks, codes, strict=True):
            design_matrix = atoms[np.ix_(mask, observed)].T
            target = x[observed]
            if noise_std:
                n_active = design_matrix.shape[1]
                design_matrix = np.vstack([design_matrix, noise_std * np.eye(n_active)])
                target = np.r_[target, np.zeros(n_active)]
            code[mask] = _solve_least_squares(design_matrix, target)[0]
    codes *= coef_stds / measurement_model.norms
    return measurement_model.compute_signals(codes).reshape(*measurements.shape[:-1], -1)


def _solve_least_squares(
    design_matrix: NDArray, target: NDArray
) -> tuple[NDArray, float, int]:
    """Return the coefficients, the residual energy and the residual degrees of freedom."""
    solution = np.zeros(design_matrix.shape[1])
    rank = 0
    if design_matrix.size:
        solution, _, rank, _ = linalg.lstsq(
            design_matrix, target, cond=1e-12, lapack_driver="gelsy"
        )
    return (
        solution,
        compute_squared_magnitudes(target - design_matrix @ solution).sum(),
        len(target) - rank,
    )


def _should_use_real_codes(
    atoms: NDArray,
    rows: NDArray,
    *,
    masks: BoolArray,
    observed_masks: BoolArray,
    noise_variance: float,
) -> bool:
    """Return whether real codes have a lower Mallows's Cp than complex codes.

    ``Cp = residual_energy + 2 * n_parameters * variance``, summed over ``rows``. Parameters
    and degrees of freedom are counted in real dimensions.
    """
    # `real_totals` and `complex_totals` accumulate [residual energy, residual degrees of
    # freedom].
    real_totals = np.zeros(2)
    complex_totals = np.zeros(2)
    for x, mask, observed in zip(rows, masks, observed_masks, strict=True):
        if not mask.any():
            continue
        active_atoms = atoms[np.ix_(mask, observed)]
        target = x[observed]
        _, residual_energy, residual_dof = _solve_least_squares(
            split_complex_parts(active_atoms).T, np.r_[target.real, target.imag]
        )
        real_totals += (residual_energy, residual_dof)
        _, residual_energy, residual_dof = _solve_least_squares(active_atoms.T, target)
        complex_totals += (residual_energy, 2 * residual_dof)
    complex_energy, complex_dof = complex_totals
    # If complex_dof is 0, the residuals cannot estimate the variance: use noise_variance.
    variance = complex_energy / complex_dof if complex_dof else noise_variance / 2
    variance += (
        get_rounding_tolerance(rows.dtype) ** 2
        * compute_squared_magnitudes(rows.astype(complex)).mean()
    )
    energy_reduction, n_extra_parameters = real_totals - complex_totals
    return bool(
        n_extra_parameters > 0 and energy_reduction < 2 * n_extra_parameters * variance
    )
