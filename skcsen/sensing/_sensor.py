"""The estimator that simulates a compressive sensor."""

import hashlib
from collections import Counter
from dataclasses import KW_ONLY
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from skcsen._base.arrays import subsample_rows
from skcsen._base.fitting import Seed, draw_seed, make_fit_atomic, make_rng
from skcsen._base.saving import BaseTransformer, SerializableEstimator, define_estimator
from skcsen._base.types import BoolArray, MatrixLike
from skcsen._base.validation import (
    MAX_MODEL_BYTES,
    check_integer_range,
    check_memory_limit,
    check_option,
    check_optional_parameters,
    check_real_number,
    check_rows,
    convert_to_array,
    flatten_rows,
)
from skcsen.operators._adapter import check_matrix, check_shapes, convert_to_operator
from skcsen.operators._learning import learn_dictionary
from skcsen.sensing._matrices import (
    RANDOM_KINDS,
    compute_principal_axes,
    make_random_operator,
    optimize_duarte_matrix,
)
from skcsen.sensing._placement import place_sensors


def count_measurements(sensor: BaseEstimator, n: int) -> int:
    """Return ``sensor.n_measurements``, or else ``measurement_rate`` times ``n``."""
    check_real_number(sensor.measurement_rate, "measurement_rate", 0, 1, closed="right")
    m = sensor.n_measurements
    if m is None:
        # Add 1e-9 before truncation, since 0.29 * 100 evaluates to 28.999...
        m = max(1, int(sensor.measurement_rate * n + 1e-9))
    check_integer_range(m, "n_measurements", 1, n)
    return int(m)


@define_estimator
class CompressiveSensor(BaseTransformer, SerializableEstimator):
    """Measure signals: ``X = signals @ components_.T + noise``.

    Parameters
    ----------
    kind : str, default="gaussian"
        The rows of the matrix. The random kinds give columns of about unit norm.

        - ``"gaussian"``: independent N(0, 1 / n_measurements) entries.
        - ``"bernoulli"``: independent signs.
        - ``"sparse_binary"``: up to eight equal entries in each column.
        - ``"hadamard"``: the constant row and random others of a Hadamard matrix.
        - ``"fourier"``: the constant row and random others of the discrete Fourier
          transform. Measurements are complex, and signals may be.
        - ``"pca"``: the first principal axes of the fitted signals, without centring.
        - ``"duarte"``: the design of Duarte-Carvajalino and Sapiro (2009), which makes
          the sensed atoms of an overcomplete ``dictionary`` most nearly orthogonal.
        - ``"pixels"``: single features, for point sensors. They are chosen greedily, to
          minimise the posterior variance under a Gaussian model of the signals.
    dictionary : array-like of shape (n_atoms, n_features) or estimator, default=None
        For ``"duarte"``: real atoms, or an estimator that learns them from the signals.
    forbidden : array-like, default=None
        For ``"pixels"``: the features that may not be measured, as a boolean mask or
        as flat indices.
    measurement_rate : float, default=0.25
        Measurements per feature, in (0, 1]. The number of measurements is rounded down,
        and is at least 1.
    n_measurements : int, default=None
        The number of measurements. It overrides ``measurement_rate``.
    noise_variance : float, default=None
        The variance of white Gaussian noise on each measurement.
    snr : float, default=None
        Each row's signal-to-noise ratio in dB, as an alternative to ``noise_variance``.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the matrix and the noise.

    Attributes
    ----------
    components_ : ndarray of shape (n_measurements, n_features)
        The sensing matrix. If it would take over 2 GiB, it is a sparse matrix for
        ``"sparse_binary"`` and ``"pixels"``, and an operator for the other random kinds.
        ``"gaussian"`` and ``"bernoulli"`` are then rows of a Hadamard matrix, with a random
        sign on each column.
    indices_ : ndarray of shape (n_measurements,)
        For ``"pixels"``, the flat feature indices in the order of selection. The first
        ``k`` are the selection for ``k`` sensors.
    dictionary_ : ndarray of shape (n_atoms, n_features)
        For ``"duarte"``, the atoms that it is designed for.
    n_features_in_ : int
        The length of a signal. Images are flattened.

    Notes
    -----
    A row's noise is seeded by the row itself, so that it does not depend on the batch.
    Repeats of a signal within one batch get independent noise; a second call gives the
    same noise again.

    Examples
    --------
    >>> import numpy as np
    >>> from skcsen import CompressiveSensor
    >>> sensor = CompressiveSensor(measurement_rate=0.25, snr=20, random_state=0)
    >>> sensor.fit_transform(np.eye(64)).shape
    (64, 16)
    """

    kind: str = "gaussian"
    _: KW_ONLY
    dictionary: MatrixLike | BaseEstimator | None = None
    forbidden: ArrayLike | None = None
    measurement_rate: float = 0.25
    n_measurements: int | None = None
    noise_variance: float | None = None
    snr: float | None = None
    random_state: Seed = None

    @make_fit_atomic
    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Make the matrix for signals, (n_samples, n_features), or for images.

        Only ``"pca"``, ``"pixels"`` and a learned dictionary depend on the values in ``X``.
        """
        check_option(self.kind, "kind", (*RANDOM_KINDS, "pca", "duarte", "pixels"))
        self._check_noise()
        signals = check_rows(
            self, flatten_rows(X), reset=True, allow_complex=self.kind == "fourier"
        )
        n = signals.shape[1]
        m = count_measurements(self, n)
        rng = make_rng(self.random_state)
        check_memory_limit(
            "The sensing matrix", (m if self.kind in ("pca", "duarte") else 1, n)
        )
        is_large = 8 * m * n > MAX_MODEL_BYTES
        if self.forbidden is not None and self.kind != "pixels":
            raise ValueError(f"forbidden requires kind='pixels'; got kind={self.kind!r}.")
        if self.kind == "pixels":
            self.indices_ = place_sensors(
                signals,
                n_sensors=m,
                noise_variance=self._compute_noise_variance(subsample_rows(signals, 1000)),
                allowed_mask=self._get_allowed_mask(m, n),
                rng=rng,
            )
            selector = sparse.csr_array((np.ones(m), (np.arange(m), self.indices_)), (m, n))
            self.components_ = selector if is_large else selector.toarray()
        elif is_large:
            grid = convert_to_array(X).shape[1:] if np.ndim(X) in (3, 4) else (n,)
            self.components_ = make_random_operator(self.kind, m, grid, rng)
        elif self.kind == "pca":
            self.components_ = compute_principal_axes(m, signals.astype(float, copy=False))
        elif self.kind == "duarte":
            self.dictionary_ = self._resolve_dictionary(signals)
            self.components_ = optimize_duarte_matrix(m, self.dictionary_, rng)
        else:
            self.components_ = RANDOM_KINDS[self.kind](m, n, rng)
        self.noise_seed_ = draw_seed(rng)
        return self

    def transform(self, X: ArrayLike) -> NDArray:
        """Return the measurements, (n_samples, n_measurements), of signals or images."""
        check_is_fitted(self)
        self._check_noise()
        is_complex = self.components_.dtype.kind == "c"
        signals = check_rows(self, flatten_rows(X), reset=False, allow_complex=is_complex)
        measurements = convert_to_operator(self.components_).apply(signals)
        if self.snr is None and not self.noise_variance:
            return measurements
        repeat_counts = Counter[bytes]()
        for signal, row in zip(signals, measurements, strict=True):
            # Add 0 to normalise -0.0 to 0.0 before hashing `signal`.
            key = hashlib.blake2b(signal.astype(np.complex64) + 0, digest_size=16).digest()
            repeat_counts[key] += 1
            rng = np.random.default_rng(
                [self.noise_seed_, repeat_counts[key], int.from_bytes(key)]
            )
            real, imaginary = rng.standard_normal((2, len(row)))
            noise = (real + 1j * imaginary) / np.sqrt(2) if is_complex else real
            row += np.sqrt(self._compute_noise_variance(row)) * noise
        return measurements

    def _get_allowed_mask(self, m: int, n: int) -> BoolArray:
        forbidden = np.asarray([] if self.forbidden is None else self.forbidden).ravel()
        # Interpret `forbidden` as a mask if it has `n` values that are all 0 or 1.
        if forbidden.size == n and np.isin(forbidden, (0, 1)).all():
            forbidden = np.flatnonzero(forbidden)
        if forbidden.dtype == bool or not np.isin(forbidden, np.arange(n)).all():
            raise ValueError(
                f"forbidden must be a mask of {n} features, or their indices; got "
                f"{forbidden.size} values of type {forbidden.dtype}."
            )
        allowed_mask = ~np.isin(np.arange(n), forbidden)
        if allowed_mask.sum() < m:
            raise ValueError(
                f"forbidden must leave at least n_measurements={m} allowed features; got "
                f"{allowed_mask.sum()}."
            )
        return allowed_mask

    def _resolve_dictionary(self, signals: NDArray) -> NDArray:
        dictionary = self.dictionary
        if hasattr(dictionary, "fit"):
            dictionary = learn_dictionary(dictionary, signals)
        atoms = check_matrix(dictionary, "dictionary")
        if atoms is None or np.iscomplexobj(atoms):
            description = "dictionary=None" if atoms is None else f"dtype {atoms.dtype}"
            raise ValueError(
                f"kind='duarte' requires a real-valued dictionary; got {description}."
            )
        check_shapes(signals, None, None, atoms)
        check_memory_limit("The Gram matrix of dictionary", (atoms.shape[1],) * 2)
        return atoms

    def _compute_noise_variance(self, measurement: NDArray) -> float:
        if self.snr is None:
            return self.noise_variance or 0.0
        return np.square(np.abs(measurement), dtype=float).mean() / 10 ** (self.snr / 10)

    def _check_noise(self) -> None:
        if self.noise_variance is not None and self.snr is not None:
            raise ValueError(
                "Set noise_variance or snr, not both; got "
                f"noise_variance={self.noise_variance} and snr={self.snr}."
            )
        check_optional_parameters(self, check_real_number, "noise_variance")
        if self.snr is not None:
            check_real_number(self.snr, "snr", None)

    @property
    def _n_features_out(self) -> int:
        return self.components_.shape[0]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if self.kind == "fourier":
            tags.transformer_tags.preserves_dtype = []
        return tags
