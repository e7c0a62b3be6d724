"""Kernel ridge coding, with the training samples as atoms."""

from typing import NamedTuple

import numpy as np
from scipy import linalg
from sklearn.preprocessing import normalize

from skcsen._base.arrays import (
    apply_leaky_relu,
    compute_rms,
    compute_row_energies,
    generate_row_slices,
    get_real_dtype,
)
from skcsen._base.holdout import has_lower_loss
from skcsen._base.saving import SavedRecord
from skcsen._base.types import FloatArray, IntArray
from skcsen._base.validation import check_memory_limit
from skcsen.proxy._classes import fit_inverse_temperature, fit_readout, sum_by_class

#: The maximum number of atoms in the hyperparameter search, which inverts their kernel
#: matrix for each candidate.
MAX_SEARCH_ATOMS = 2000
#: The ridge penalty of the CSEN paper, for the linear kernel.
LINEAR_RIDGE = 1e-5


class KernelSettings(NamedTuple):
    """The preprocessing and the hyperparameters of kernel ridge coding."""

    #: The mode of ``_compute_whitener``: "none", "features", "half" or "full".
    whitening: str = "none"
    is_unit: bool = True  # whether samples are scaled to unit norm, after whitening
    #: The RBF coefficient times the mean squared distance; None is the linear kernel.
    gamma: float | None = 1.0
    ridge: float = 1e-2


class SampleCoder(SavedRecord, kind="sample_coder"):
    """Encodes a row ``x`` as ``k(x, atoms) @ inv(k(atoms, atoms) + ridge * I)``.

    The kernel ``k(a, b)`` is ``exp(-gamma * norm(a - b)**2)``, or ``a @ b`` if ``gamma``
    is None.
    """

    scale: float
    whitener: FloatArray  # shape (n_features,) if diagonal, else (n_features, rank)
    is_unit: bool
    centre: FloatArray
    gamma: float | None
    atoms: FloatArray  # the preprocessed training samples
    inverse: FloatArray  # the regularised kernel matrix inverse, (n_atoms, n_atoms)

    @classmethod
    def fit(
        cls,
        samples: FloatArray,
        settings: KernelSettings,
        whitener: FloatArray | None = None,
    ) -> "SampleCoder":
        """Return a coder whose atoms are ``samples``. ``whitener`` may be precomputed."""
        check_memory_limit("The atoms' kernel matrix", (3, len(samples), len(samples)))
        scale = compute_rms(samples)
        if whitener is None:
            whitener = _compute_whitener(samples.astype(float) / scale, settings.whitening)
        coder = cls(
            scale=scale,
            whitener=whitener,
            is_unit=settings.is_unit,
            centre=np.zeros(1),
            gamma=None,
            atoms=np.zeros(0),
            inverse=np.zeros(0),
        )
        coder.atoms = coder._preprocess_rows(samples)
        if settings.gamma is not None:
            coder.centre = coder.atoms.mean(axis=0)
            coder.atoms -= coder.centre
            mean_squared_distance = 2 * compute_row_energies(coder.atoms).mean() + 1e-20
            coder.gamma = settings.gamma / mean_squared_distance
        gram = coder._compute_kernel(coder.atoms)
        gram[np.diag_indices_from(gram)] += settings.ridge
        factor = linalg.cholesky(gram.T, overwrite_a=True, check_finite=False)
        upper_inverse = linalg.lapack.dpotri(factor, overwrite_c=True)[0]
        coder.inverse = upper_inverse + np.triu(upper_inverse, 1).T
        return coder

    def transform(self, X: FloatArray) -> FloatArray:
        """Return the code, (n_samples, n_atoms), of each row."""
        codes = np.empty((len(X), len(self.atoms)), get_real_dtype(X))
        for rows in generate_row_slices(len(X), max(len(self.atoms), X.shape[1])):
            codes[rows] = (
                self._compute_kernel(self._preprocess_rows(X[rows])) @ self.inverse
            )
        return codes

    def _preprocess_rows(self, X: FloatArray) -> FloatArray:
        """Scale, whiten, optionally normalize, and center the rows of ``X``."""
        rows = X.astype(float) / self.scale
        rows = rows * self.whitener if self.whitener.ndim == 1 else rows @ self.whitener
        return (normalize(rows) if self.is_unit else rows) - self.centre

    def _compute_kernel(self, rows: FloatArray) -> FloatArray:
        """Return ``k(rows, atoms)``, of shape (n_rows, n_atoms), for preprocessed rows."""
        products = rows @ self.atoms.T
        if self.gamma is None:
            return products
        products -= compute_row_energies(rows)[:, None] / 2
        products -= compute_row_energies(self.atoms) / 2
        products *= 2 * self.gamma
        return np.exp(products.clip(-60, 0, out=products), out=products)


def _compute_whitener(samples: FloatArray, whitening: str) -> FloatArray:
    """Return the per-feature factors or the matrix that whitens ``samples``.

    ``"features"`` divides each feature by its standard deviation. ``"full"`` divides each
    principal component by its singular value, and ``"half"`` by the square root of that.
    """
    if whitening == "none":
        return np.ones(samples.shape[1])
    if whitening == "features":
        stds = samples.std(axis=0)
        max_magnitudes = np.abs(samples).max(axis=0)
        return 1 / np.where(stds > 1e-6 * max_magnitudes, stds, np.inf)
    _, singular_values, axes = np.linalg.svd(samples, full_matrices=False)
    # `floor` limits the gain of components that contain only noise or rounding error.
    trailing_values = singular_values[1:] if len(singular_values) > 1 else singular_values
    floor = 1e-3 * np.mean(trailing_values**2)
    powers = singular_values**2 + floor + 1e-12
    return axes.T * powers ** (-0.25 if whitening == "half" else -0.5)


def select_kernel_settings(
    samples: FloatArray, labels: IntArray, ridge: float | None
) -> KernelSettings:
    """Select the settings by coordinate search on the leave-one-out log loss.

    The score of a class is the sum of the rectified coefficients of its atoms. ``samples``
    must be sorted by ``labels``. ``ridge`` is searched only if it is None.
    """
    if len(samples) > MAX_SEARCH_ATOMS:
        # If `has_small_classes`, subsample the classes, which preserves the sample density
        # within each class. Otherwise subsample the rows.
        has_small_classes = np.bincount(labels).max() <= MAX_SEARCH_ATOMS // 20
        stride = -(-len(samples) // MAX_SEARCH_ATOMS)
        is_kept = (labels if has_small_classes else np.arange(len(labels))) % stride == 0
        samples = samples[is_kept]
        _, labels = np.unique(labels[is_kept], return_inverse=True)
    best_settings = KernelSettings() if ridge is None else KernelSettings(ridge=ridge)
    # Leave-one-out cannot classify the only sample of a class.
    is_scored = np.bincount(labels)[labels] > 1
    if not is_scored.any():
        return best_settings._replace(is_unit=False)
    scaled_samples = samples.astype(float) / compute_rms(samples)
    whiteners: dict[str, FloatArray] = {}

    def compute_leave_one_out_codes(settings: KernelSettings) -> FloatArray:
        whitening = settings.whitening
        if whitening not in whiteners:
            whiteners[whitening] = _compute_whitener(scaled_samples, whitening)
        inverse = SampleCoder.fit(samples, settings, whiteners[whitening]).inverse
        # Row i of `codes` is the ridge regression of atom i on the other atoms.
        codes = inverse / -inverse.diagonal()[:, None]
        np.fill_diagonal(codes, 0)
        return codes[is_scored]

    def compute_losses(settings: KernelSettings) -> FloatArray:
        scores = sum_by_class(
            apply_leaky_relu(compute_leave_one_out_codes(settings)), labels
        )
        return fit_inverse_temperature(scores, labels[is_scored])[1]

    def compute_readout_loss(settings: KernelSettings) -> float:
        codes = compute_leave_one_out_codes(settings)
        return fit_readout(codes, labels, labels[is_scored])[1]

    best_losses = compute_losses(best_settings)

    def evaluate_settings(**changes: object) -> bool:
        """Apply ``changes`` to ``best_settings`` and return True if they lower the loss."""
        nonlocal best_settings, best_losses
        candidate = best_settings._replace(**changes)  # type: ignore[arg-type]
        losses = compute_losses(candidate)
        if not has_lower_loss(losses, best_losses):
            return False
        best_settings = candidate
        best_losses = losses
        return True

    def search_parameter(name: str, factor: float, bounds: tuple[float, float]) -> None:
        """Multiply, or else divide, a parameter by ``factor`` while the loss decreases."""
        lower_bound, upper_bound = bounds
        initial_settings = best_settings
        for multiplier in (factor, 1 / factor):
            value = getattr(best_settings, name) * multiplier
            while lower_bound < value < upper_bound and evaluate_settings(**{name: value}):
                value *= multiplier
            if best_settings != initial_settings:
                break

    evaluate_settings(is_unit=False)
    evaluate_settings(whitening="features", is_unit=False)
    # A whitening matrix that is estimated from few samples does not generalize.
    if len(samples) >= 3 * samples.shape[1]:
        evaluate_settings(whitening="half", is_unit=True)
        if best_settings.whitening != "features":
            evaluate_settings(whitening="full", is_unit=True)
    for _ in range(2):
        search_parameter("gamma", factor=2, bounds=(0.03, 64))
        if ridge is None:
            search_parameter("ridge", factor=5, bounds=(3e-4, 10))
    if ridge is not None:
        return best_settings
    # Compare the candidates by `compute_readout_loss`, since the linear kernel is accurate
    # for classes that are linear subspaces only with a fitted readout.
    linear_candidates = [KernelSettings(gamma=None, ridge=value) for value in (1e-2, 2e-3)]
    return min([best_settings, *linear_candidates], key=compute_readout_loss)
