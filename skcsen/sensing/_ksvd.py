"""Dictionary learning by K-SVD."""

from dataclasses import KW_ONLY
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from sklearn.utils.validation import check_is_fitted

from skcsen._base.arrays import compute_rms, generate_row_slices, get_real_dtype
from skcsen._base.callbacks import track_epochs
from skcsen._base.fitting import Seed, make_fit_atomic, make_rng
from skcsen._base.linear import normalize_columns
from skcsen._base.progress import make_progress_bar
from skcsen._base.saving import BaseTransformer, SerializableEstimator, define_estimator
from skcsen._base.threads import limit_blas_threads
from skcsen._base.validation import (
    check_integer_range,
    check_memory_limit,
    check_real_number,
    check_rows,
    convert_to_numeric,
    flatten_rows,
)
from skcsen._kernels.ksvd import update_atoms
from skcsen._solvers.pursuit import compute_sparse_codes
from skcsen.operators._sensing import MeasurementModel

#: The correlation between two atoms above which the later atom is replaced as a duplicate.
MAX_COHERENCE = 0.99
#: The number of mini-batch warm-up steps, as a multiple of ``max_iter``.
WARMUP_STEPS_PER_PASS = 4
#: The mini-batch size, as a multiple of the atom count.
ROWS_PER_ATOM = 32


@define_estimator
class KSVD(BaseTransformer, SerializableEstimator):
    """Learn a dictionary in which signals are sparse.

    The objective, over unit-norm atoms and codes with ``n_nonzero_coefs`` non-zeros, is::

        minimise norm(X - codes @ components_)

    Each pass codes all rows with OMP, and then updates each atom together with its
    coefficients. Unused and duplicate atoms are replaced by the largest residuals. With
    many rows, steps on random mini-batches precede the full passes.

    Parameters
    ----------
    n_components : int, default=None
        The number of atoms. ``None`` is ``min(2 * n_features, n_samples)``.
    n_nonzero_coefs : int, default=None
        The maximum number of non-zeros in a code. ``None`` is ``n_features // 8``.
    max_iter : int, default=40
        The maximum number of passes over the data.
    tol : float, default=1e-3
        Stop when three passes reduce the lowest error by less than this fraction.
    n_jobs : int, default=None
        The number of threads that code the rows; -1 is all processors.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the choice of the initial atoms.
    verbose : bool, default=None
        Whether to show progress. ``None`` shows it on long work in a terminal or notebook.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The atoms of the pass with the lowest error.
    n_nonzero_coefs_ : int
        The sparsity in use.
    error_ : ndarray of shape (n_passes,)
        The norm of the residuals after each pass, relative to the norm of ``X``.
    n_iter_ : int
        The number of passes.

    References
    ----------
    Aharon, Elad and Bruckstein (2006), "K-SVD: an algorithm for designing overcomplete
    dictionaries for sparse representation".

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from skcsen import KSVD
    >>> digits = load_digits().data
    >>> ksvd = KSVD(100, n_nonzero_coefs=5, max_iter=5, random_state=0).fit(digits)
    >>> int((ksvd.transform(digits) != 0).sum(axis=1).max())
    5
    """

    n_components: int | None = None
    _: KW_ONLY
    n_nonzero_coefs: int | None = None
    max_iter: int = 40
    tol: float = 1e-3
    n_jobs: int | None = None
    random_state: Seed = None
    verbose: bool | None = None

    @make_fit_atomic
    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Learn the atoms from real signals, (n_samples, n_features), or from images."""
        check_integer_range(self.max_iter, "max_iter")
        check_real_number(self.tol, "tol", 0, 1)
        signals = check_rows(self, flatten_rows(X), reset=True)
        n_rows, n = signals.shape
        n_atoms = min(2 * n, n_rows) if self.n_components is None else self.n_components
        check_integer_range(n_atoms, "n_components")
        check_memory_limit("The dictionary", (n_atoms, n))
        sparsity = self.n_nonzero_coefs
        default_sparsity = max(1, min(n // 8, n_atoms))
        self.n_nonzero_coefs_ = default_sparsity if sparsity is None else sparsity
        check_integer_range(self.n_nonzero_coefs_, "n_nonzero_coefs", 1, n_atoms)

        rng = make_rng(self.random_state)
        signals = signals / compute_rms(signals)
        atoms = _make_atoms(signals[rng.permutation(n_rows)[:n_atoms]], n_atoms, rng)
        errors: list[float] = []
        with (
            make_progress_bar(self.max_iter, "K-SVD", self.verbose, "pass") as bar,
            limit_blas_threads(),
            track_epochs(self.max_iter) as tracker,
        ):
            # Warm up with mini-batch updates, which avoid local minima of full-batch
            # updates.
            batch_size = ROWS_PER_ATOM * n_atoms
            if n_rows >= 2 * batch_size:
                for _ in range(WARMUP_STEPS_PER_PASS * self.max_iter):
                    indices = rng.choice(n_rows, batch_size, replace=False)
                    self._update_dictionary(atoms, signals[indices])
            for _ in range(self.max_iter):
                tracker.begin_epoch()
                codes, residuals = self._update_dictionary(atoms, signals)
                energies = np.einsum("ij,ij->i", residuals, residuals).astype(float)
                errors.append(float(np.sqrt(energies.mean() / n)))
                is_unused = np.diff(codes.indptr) == 0
                replaced_indices = np.flatnonzero(is_unused | _find_duplicate_atoms(atoms))
                worst_rows = np.argsort(-energies, kind="stable")[: len(replaced_indices)]
                refitted = atoms.copy()
                atoms[replaced_indices] = _make_atoms(
                    residuals[worst_rows], len(replaced_indices), rng
                )
                if errors[-1] == min(errors):
                    # Replace only unused atoms, since `errors[-1]` depends on every used
                    # atom.
                    self.components_ = np.where(is_unused[:, None], atoms, refitted)
                self.error_ = np.array(errors)
                self.n_iter_ = len(errors)
                bar.update()
                if tracker.end_epoch(get_attributes=dict):  # attributes are already set
                    break
                earlier_error = min(errors[:-3], default=None)
                if earlier_error is None:
                    continue
                if min(errors[-3:]) >= (1 - self.tol) * earlier_error:
                    break
        return self

    def transform(self, X: ArrayLike) -> NDArray:
        """Return the sparse codes, (n_samples, n_components), of signals."""
        check_is_fitted(self)
        signals = check_rows(self, flatten_rows(X), reset=False)
        measurement_model = MeasurementModel.from_operators(None, self.components_)
        return self._compute_codes(measurement_model, signals, self.verbose)

    def inverse_transform(self, X: ArrayLike) -> NDArray:
        """Return the signals, (n_samples, n_features), synthesised from codes."""
        check_is_fitted(self)
        codes = convert_to_numeric(X, "X", ensure_2d=True)
        if codes.shape[1] != len(self.components_):
            raise ValueError(
                f"X must have {len(self.components_)} columns, one for each of the "
                f"dictionary's atoms; got {codes.shape[1]}."
            )
        return codes @ self.components_.astype(get_real_dtype(codes))

    def _update_dictionary(
        self, atoms: NDArray, signals: NDArray
    ) -> tuple[sparse.csc_array, NDArray]:
        """Code the signals and update the atoms in place; return codes and residuals."""
        measurement_model = MeasurementModel.from_operators(None, atoms)
        blocks = generate_row_slices(len(signals), len(atoms), 2**22)
        codes = sparse.vstack(
            [
                _convert_to_csr(
                    self._compute_codes(measurement_model, signals[rows], False)
                )
                for rows in blocks
            ]
        ).tocsc()
        residuals = signals - codes @ atoms
        update_atoms(atoms, codes.indptr, codes.indices, codes.data, residuals)
        return codes, residuals

    def _compute_codes(
        self, measurement_model: MeasurementModel, signals: NDArray, verbose: bool | None
    ) -> NDArray:
        return compute_sparse_codes(
            measurement_model,
            signals,
            self.n_nonzero_coefs_,
            n_jobs=self.n_jobs,
            verbose=verbose,
        )

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)


def _convert_to_csr(codes: NDArray) -> sparse.csr_array:
    # Indexing a boolean mask is several times faster than sparse.csr_array(codes).
    indices = np.flatnonzero(codes != 0)
    return sparse.csr_array(
        (codes.ravel()[indices], np.divmod(indices, codes.shape[1])), codes.shape
    )


def _make_atoms(rows: NDArray, count: int, rng: np.random.Generator) -> NDArray:
    """Return ``count`` unit atoms: the distinct non-zero ``rows``, and random ones."""
    atoms = rng.standard_normal((count, rows.shape[1])).astype(rows.dtype)
    is_new = ~_find_duplicate_atoms(normalize_columns(rows.T).T)
    usable = np.flatnonzero(is_new & (np.linalg.norm(rows, axis=1) > 1e-5))
    atoms[usable] = rows[usable]
    return np.ascontiguousarray(normalize_columns(atoms.T).T)


def _find_duplicate_atoms(atoms: NDArray) -> NDArray:
    """Return the mask of atoms that are nearly parallel to an earlier one."""
    is_duplicate = np.zeros(len(atoms), dtype=bool)
    for rows in generate_row_slices(len(atoms), len(atoms)) if len(atoms) else []:
        correlations = np.tril(np.abs(atoms[rows] @ atoms.T), rows.start - 1)
        is_duplicate[rows] = correlations.max(axis=1) > MAX_COHERENCE
    return is_duplicate
