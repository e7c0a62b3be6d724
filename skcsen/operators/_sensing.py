"""The linear map from codes to measurements, in the forms that the sparse solvers use."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from skcsen._base.arrays import (
    CoordinateTransform,
    cast_to_precision,
    compute_row_energies,
    compute_squared_magnitudes,
    is_complex,
)
from skcsen._base.fitting import make_probe_rng
from skcsen._base.linear import normalize_columns
from skcsen._base.missing import compute_observed_basis, restrict_to_subspace
from skcsen._base.saving import SavedRecord
from skcsen._base.threads import limit_blas_threads
from skcsen._base.types import BoolArray, FloatArray, MatrixLike
from skcsen._base.validation import check_memory_limit
from skcsen._kernels.simd import round_up_to_vectors
from skcsen.operators._adapter import OperatorAdapter, convert_to_dense, convert_to_operator
from skcsen.operators._base import Operator
from skcsen.operators._composed import (
    IdentityOperator,
    SensedDictionary,
    WeightedOperator,
    WhitenedOperator,
    synthesize_signals,
)
from skcsen.operators._lmmse import DiagonalVarianceLMMSE, ScalarVarianceLMMSE
from skcsen.operators._noise import NoiseModel

#: The maximum size in bytes of a cached Gram matrix. Entries of larger Gram matrices are
#: computed on demand.
MAX_GRAM_BYTES = 2**28
#: The maximum number of measurements that are tested for linear dependence.
MAX_RANK_TEST_SIZE = 4096
#: The maximum entry count for converting an operator to a dense array, which is faster and
#: has an exact SVD. Operators with ``is_portable`` or ``is_tight`` are not converted.
MAX_DENSE_OPERATOR_SIZE = 2**20


class KernelAtoms(NamedTuple):
    """The sensed atoms in one precision, in the layout of the compiled kernels."""

    rows: NDArray  # (n_atoms, m), each of unit norm or zero
    gram: NDArray  # (n_atoms, padded n_atoms), or empty
    scales: FloatArray  # (n_atoms,): converts coefficients of `rows` to the input scale


class MeasurementModel(SavedRecord, kind="sensing"):
    """The model ``X = codes @ dictionary @ sensor.T + noise``; ``None`` is the identity.

    Solvers work on measurements transformed by ``coordinates``, which whiten coloured noise
    and, for real codes, split complex measurements into real and imaginary parts. Derived
    arrays and operators are computed on first access, and cached.
    """

    # `sensor` and `dictionary` are arrays, sparse matrices, linear operators or None.
    sensor: Any
    dictionary: Any
    coordinates: CoordinateTransform
    #: Whether solvers use ``operator`` instead of ``atoms``. If true, complex rows are not
    #: split into real and imaginary parts.
    is_matrix_free: bool = False

    @classmethod
    def from_operators(
        cls,
        sensor: MatrixLike | None,
        dictionary: MatrixLike | None,
        real_codes: bool = False,
        noise: NoiseModel | None = None,
    ) -> "MeasurementModel":
        """Combine a validated ``sensor`` and ``dictionary``; at most one may be None."""
        coordinates = noise.make_coordinates() if noise else CoordinateTransform()
        model = cls(sensor, dictionary, coordinates)
        model.coordinates.is_split = real_codes and model.supports_complex
        return model

    @property
    def _factors(self) -> list[Any]:
        """Those of ``sensor`` and ``dictionary`` that are not ``None``, in that order."""
        return [factor for factor in (self.sensor, self.dictionary) if factor is not None]

    @property
    def dense_size(self) -> int:
        """The size of the largest dense matrix to build; 0 if all factors are arrays."""
        factors = self._factors
        if all(isinstance(factor, np.ndarray) for factor in factors):
            return 0
        sizes = [n_rows * n_columns for n_rows, n_columns in map(np.shape, factors)]
        return max(self.n_atoms * factors[0].shape[0], *sizes)

    @cached_property
    def signal_operator(self) -> Operator:
        """The map from signals to whitened measurements."""
        whitener = self.coordinates.whitener
        sensor: Operator
        if self.sensor is None:
            sensor = IdentityOperator(self.n_features)
        else:
            sensor = convert_to_operator(self.sensor)
        is_fast = sensor.is_portable or sensor.is_tight
        if not is_fast and sensor.shape[0] * self.n_features <= MAX_DENSE_OPERATOR_SIZE:
            whitening = CoordinateTransform(whitener=whitener)
            sensor = OperatorAdapter(whitening.transform(self.matrix.T).T)
            whitener = None
        elif whitener is not None and whitener.ndim == 2:
            sensor = WhitenedOperator(sensor, whitener)
            whitener = None
        return WeightedOperator(sensor, rows=whitener, is_real=self.coordinates.is_split)

    @cached_property
    def operator(self) -> Operator:
        """The map from codes to whitened measurements."""
        if self.dictionary is None:
            return self.signal_operator
        sensed_dictionary = SensedDictionary(
            self.signal_operator, convert_to_operator(self.dictionary)
        )
        return WeightedOperator(sensed_dictionary, is_real=self.coordinates.is_split)

    def drop_redundant_measurements(self) -> "MeasurementModel":
        """Return the model without measurements that are zero or linearly dependent.

        They would inflate the residual degrees of freedom in goodness-of-fit tests.
        """
        is_dense = self.sensor is not None and not self.is_matrix_free
        basis = _compute_range_basis(self.atoms) if is_dense else None
        if basis is None:
            return self
        return replace(self, coordinates=restrict_to_subspace(self.coordinates, basis))

    def drop_measurements(self, missing: BoolArray) -> "MeasurementModel":
        """Return the model without the measurements in the mask ``missing``, (m,)."""
        if self.is_matrix_free:
            whitener = self.coordinates.whitener
            if whitener is not None and whitener.ndim == 2:
                raise ValueError(
                    "noise_variance must be a number or a vector when X has missing values "
                    "and the solver is matrix-free; got a covariance of shape "
                    f"{whitener.shape}."
                )
            gains = ~missing * (1.0 if whitener is None else whitener)
            return replace(self, coordinates=replace(self.coordinates, whitener=gains))
        # Reset `rotation`, since a linearly dependent measurement can become independent
        # when other measurements are missing.
        coordinates = replace(self.coordinates, rotation=None)
        observed_basis = compute_observed_basis(coordinates, missing)
        model = replace(self, coordinates=restrict_to_subspace(coordinates, observed_basis))
        if self.dictionary is not None:
            model.synthesis = self.synthesis
        if self.coordinates.rotation is None:
            return model
        return model.drop_redundant_measurements()

    @property
    def supports_complex(self) -> bool:
        """Whether ``sensor`` or ``dictionary`` is complex, and so measurements may be."""
        return is_complex(*map(convert_to_operator, self._factors))

    @property
    def n_features(self) -> int:
        """The length of a signal."""
        return (self.dictionary if self.sensor is None else self.sensor).shape[1]

    @property
    def n_atoms(self) -> int:
        """The length of a code."""
        return self.n_features if self.dictionary is None else self.dictionary.shape[0]

    @property
    def matrix(self) -> NDArray:
        """The dense sensing matrix, which is the identity if ``sensor`` is ``None``."""
        if self.sensor is None:
            check_memory_limit("The identity", (self.n_features,) * 2)
            return np.eye(self.n_features)
        return convert_to_dense(self.sensor, "sensing_matrix")

    @cached_property
    def synthesis(self) -> Any:
        """The dense dictionary, (n_atoms, n_features), or ``None``."""
        if self.dictionary is None:
            return None
        return convert_to_dense(self.dictionary, "dictionary")

    @property
    def atoms(self) -> NDArray:
        """The sensed atoms in ``coordinates``, (n_atoms, m), each of unit norm or zero."""
        return self._atoms_and_norms[0]

    @property
    def norms(self) -> FloatArray:
        """The norms of the sensed atoms, (n_atoms,), with zeros set to the maximum."""
        return self._estimated_norms if self.is_matrix_free else self._atoms_and_norms[1]

    @cached_property
    def _estimated_norms(self) -> FloatArray:
        """The ``norms`` of a matrix-free model."""
        # With a dictionary, use the relative norms of its atoms before sensing. Normalising
        # by the sensed norms would favour the atoms that a frequency mask attenuates most.
        if self.dictionary is None:
            energies = self.operator._column_energies
        else:
            dictionary = convert_to_operator(self.dictionary)
            if dictionary.is_tight:
                energies = np.ones(self.n_atoms)
            else:
                synthesis = SensedDictionary(IdentityOperator(self.n_features), dictionary)
                energies = synthesis._column_energies
        energies = energies * self.operator._column_energies.mean() / (energies.mean() or 1)
        return np.sqrt(np.where(energies > 0, energies, energies.max() or 1))

    @cached_property
    def svd(self) -> tuple[NDArray, ...]:
        """The thin singular value decomposition of ``atoms.T``."""
        shape = self.atoms.shape
        check_memory_limit("The sensed dictionary's SVD", (3 * min(shape), max(shape)))
        return tuple(np.linalg.svd(self.atoms.T, full_matrices=False))

    def make_lmmse(
        self, precision: DTypeLike, uses_scalar_variance: bool
    ) -> ScalarVarianceLMMSE | DiagonalVarianceLMMSE:
        """Return the LMMSE step of message passing for ``atoms``."""
        if uses_scalar_variance:
            return ScalarVarianceLMMSE(self.svd, precision)
        return DiagonalVarianceLMMSE(self.atoms)

    def dtype(self, precision: DTypeLike) -> np.dtype:
        """Return the real or complex dtype of ``atoms`` in the given ``precision``."""
        return cast_to_precision(self.atoms[:0], precision).dtype

    def get_kernel_arrays(self, precision: DTypeLike) -> KernelAtoms:
        """Return ``atoms`` and their Gram matrix in the given ``precision``, cached."""
        dtype = self.dtype(precision)
        if dtype not in self._kernel_array_cache:
            gram = compute_padded_gram(self.atoms)
            self._kernel_array_cache[dtype] = KernelAtoms(
                rows=self.atoms.astype(dtype, copy=False),
                gram=gram.astype(dtype, copy=False),
                scales=1 / self.norms,
            )
        return self._kernel_array_cache[dtype]

    def prepare_rows(self, X: NDArray, precision: DTypeLike | None = None) -> NDArray:
        """Transform ``X`` to ``coordinates``, in the dtype and layout that kernels need."""
        if self.is_matrix_free:
            rows = replace(self.coordinates, is_split=False).transform(X)
            return rows + 0j if self.supports_complex else rows
        dtype = self.dtype(precision or X.dtype)
        return np.require(self.coordinates.transform(X), dtype, ["C", "W", "E"])

    def convert_noise_variance(self, noise_variance: float | None) -> float:
        """Return the variance per entry in ``coordinates``: half, if rows are split."""
        return (noise_variance or 0.0) / (1 + self.coordinates.is_split)

    def compute_signals(self, codes: NDArray) -> NDArray:
        """Return ``codes @ dictionary``."""
        if self.dictionary is None:
            return codes
        if self.is_matrix_free:
            return synthesize_signals(convert_to_operator(self.dictionary), codes)
        return codes @ cast_to_precision(self.synthesis, codes.dtype)

    def compute_signal_variances(self, code_variances: NDArray) -> NDArray:
        """Return ``code_variances @ abs(dictionary)**2``, for independent coefficients."""
        if self.dictionary is None:
            return code_variances
        if self.is_matrix_free:
            # 16 Rademacher probes estimate the standard deviations to about 20%.
            probes = make_probe_rng().choice([-1, 1], (16, self.n_atoms))
            samples = (
                self.compute_signals(np.sqrt(code_variances) * signs) for signs in probes
            )
            return np.asarray(sum(map(compute_squared_magnitudes, samples))) / len(probes)
        return code_variances @ compute_squared_magnitudes(self.synthesis)

    def measure(self, signals: NDArray) -> NDArray:
        """Return the noiseless measurements of ``signals``, in ``coordinates``."""
        if self.sensor is not None:
            signals = signals @ cast_to_precision(self._cached_matrix, signals.dtype).T
        return self.coordinates.linear.transform(signals)

    @cached_property
    def _cached_matrix(self) -> NDArray:
        return self.matrix

    @cached_property
    def _kernel_array_cache(self) -> dict[np.dtype, KernelAtoms]:
        return {}

    @cached_property
    def _atoms_and_norms(self) -> tuple[NDArray, FloatArray]:
        atoms = self.matrix.T if self.dictionary is None else self.synthesis
        if self.sensor is not None and self.dictionary is not None:
            check_memory_limit(
                "The sensed dictionary", (self.n_atoms, self.sensor.shape[0])
            )
            matrix = self.matrix
            rounding_energies = (
                1e-28 * compute_row_energies(matrix).sum() * compute_row_energies(atoms)
            )
            with limit_blas_threads():
                atoms = atoms @ matrix.T
            # An atom in the null space of `matrix` maps to rounding error; set it to zero.
            atoms[compute_row_energies(atoms) <= rounding_energies] = 0
        elif self.sensor is not None:
            energies = compute_row_energies(atoms)
            atoms = atoms * (energies > 1e-28 * energies.sum())[:, None]
        atoms = self.coordinates.linear.transform(atoms)
        norms = np.sqrt(compute_row_energies(atoms))
        if self.coordinates.rotation is not None:
            # Zero the `norms` of atoms that are numerically orthogonal to `rotation`.
            norms[norms < 1e-14 * norms.max()] = 0
        atoms = np.divide(atoms, np.where(norms > 0, norms, np.inf)[:, None], order="C")
        return atoms, np.where(norms > 0, norms, norms.max() or 1)


def compute_padded_gram(atoms: NDArray) -> NDArray:
    """Return ``atoms @ atoms.conj().T``, with rows zero-padded to whole SIMD vectors.

    The result is empty if it would exceed ``MAX_GRAM_BYTES``.
    """
    if len(atoms) ** 2 * atoms.itemsize > MAX_GRAM_BYTES:
        return np.empty((0, 0))
    # BLAS threads busy-wait after a call, which would slow the solver's threads.
    with limit_blas_threads():
        gram = atoms @ atoms.conj().T
    padding = round_up_to_vectors(len(gram)) - len(gram)
    return np.pad(gram, [(0, 0), (0, padding)]) if padding else gram


def _compute_range_basis(atoms: NDArray) -> NDArray | None:
    """Return an orthonormal basis, (m, rank), of the measurements; None at full rank."""
    n_atoms, n_measurements = atoms.shape
    is_nonzero = atoms.any(axis=0)
    if n_measurements > MAX_RANK_TEST_SIZE or not is_nonzero.any():
        return None
    # Skip the rank test if there are more non-zero measurements than `n_atoms`.
    if is_nonzero.sum() <= n_atoms:
        columns = normalize_columns(atoms[:, is_nonzero])
        with limit_blas_threads():
            gram = columns.conj().T @ columns
            eigenvalues = np.linalg.eigvalsh(gram) if _is_singular(gram) else np.ones(1)
        # Exact dependence leaves no eigenvalue between 1e-12 and 1e-6, whereas the spectrum
        # of an ill-conditioned matrix, such as a blur, decays gradually.
        rank = (eigenvalues > 1e-6).sum()
        if rank == (eigenvalues > 1e-12).sum() < len(eigenvalues):
            return np.linalg.svd(atoms, full_matrices=False)[2][:rank].conj().T
    return None if is_nonzero.all() else np.eye(n_measurements)[:, is_nonzero]


def _is_singular(gram: NDArray) -> bool:
    """Return whether the Cholesky factorisation fails or has a pivot below 1e-5."""
    with suppress(np.linalg.LinAlgError):
        return bool(np.linalg.cholesky(gram).diagonal().real.min() < 1e-5)
    return True
