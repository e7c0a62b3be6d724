"""Base classes of the classifiers, whose atoms are training samples sorted by class."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.preprocessing import normalize
from sklearn.utils.validation import check_is_fitted

from skcsen._base.arrays import compute_rms, compute_row_energies, generate_row_slices
from skcsen._base.fitting import make_fit_atomic
from skcsen._base.saving import BaseTransformer, SerializableEstimator
from skcsen._base.types import FloatArray, IntArray, Shape
from skcsen._base.validation import (
    check_memory_limit,
    check_option,
    check_rows,
    check_sample_weight,
    flatten_rows,
)
from skcsen.proxy._classes import (
    check_labels,
    compute_log_class_sizes,
    select_atom_indices,
    sum_by_class,
)

#: If n_features is below this value, a constant feature is appended before normalisation,
#: so that the unit-norm rows still depend on the norm of the samples.
MIN_FEATURES_WITHOUT_CONSTANT = 5


class SampleClassifier(ClassifierMixin, BaseTransformer, SerializableEstimator):
    """A classifier whose atoms are training rows. ``transform`` has one column per atom."""

    n_atoms_per_class: int | None

    def _select_atoms(self, X: ArrayLike, y: ArrayLike) -> tuple[FloatArray, IntArray]:
        """Validate ``X`` and ``y``, select the atoms, and return rows and class indices."""
        rows = check_rows(self, flatten_rows(X), reset=True)
        self.classes_, labels = check_labels(self, y, len(rows))
        self.atom_indices_ = select_atom_indices(labels, self.n_atoms_per_class)
        self.atom_classes_ = labels[self.atom_indices_]
        return rows, labels

    def score(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> float:
        """Return the accuracy of ``predict(X)`` against the labels ``y``."""
        y_pred = self.predict(X)
        weights = check_sample_weight(sample_weight, len(y_pred))
        return float(accuracy_score(y, y_pred, sample_weight=weights))

    def _check_atom_memory(self, description: str, shape: Shape) -> None:
        """Raise a ``MemoryError`` if ``shape``, which depends on n_atoms, is too large."""
        largest_class_size = np.bincount(self.atom_classes_).max()
        if largest_class_size > 1:
            suggestion = f"Set n_atoms_per_class below {largest_class_size}."
        else:
            suggestion = "Each class needs one atom, so y must have fewer classes."
        advice = (
            f"n_atoms_per_class={self.n_atoms_per_class} gives {len(self.atom_classes_)} "
            f"atoms in {len(self.classes_)} classes. {suggestion}"
        )
        check_memory_limit(description, shape, advice=advice)

    def _check_queries(self, X: ArrayLike) -> FloatArray:
        check_is_fitted(self)
        return check_rows(self, flatten_rows(X), reset=False)

    def _compute_class_scores(self, X: FloatArray) -> FloatArray:
        """Return scores, (n_samples, n_classes), whose argmax is the predicted class."""
        raise NotImplementedError

    def _predict_class_scores(self, X: ArrayLike) -> FloatArray:
        """Validate ``X``, and compute its class scores in chunks of rows."""
        rows = self._check_queries(X)
        chunks = generate_row_slices(len(rows), self._n_features_out, 2**22)
        scores = [self._compute_class_scores(rows[chunk]) for chunk in chunks]
        return np.vstack(scores, dtype=rows.dtype)

    def predict(self, X: ArrayLike) -> NDArray:
        """Return the class label, (n_samples,), of each query."""
        class_indices = self._predict_class_scores(X).argmax(axis=1)
        return self.classes_[class_indices]

    @property
    def _n_features_out(self) -> int:
        return len(self.atom_indices_)


class ResidualClassifier(SampleClassifier):
    """Encodes a unit-norm query, and predicts the class with the smallest residual."""

    rule: str

    def _fit_encoder(self, atom_gains: FloatArray) -> None:
        """Fit the encoder, which penalises ``code / atom_gains`` in place of ``code``."""
        raise NotImplementedError

    def _encode_queries(self, queries: FloatArray) -> FloatArray:
        """Return the codes, (n_samples, n_atoms), of unit-norm ``queries``."""
        raise NotImplementedError

    def _get_energy_factors(self) -> FloatArray | float:
        """Return the factor on each class's code energy, for ``rule="regularised"``."""
        return 1.0

    @make_fit_atomic
    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Build the dictionary from ``X``, (n_samples, n_features) or images, and ``y``."""
        check_option(self.rule, "rule", ("residual", "regularised"))
        rows, _ = self._select_atoms(X, y)
        self._check_atom_memory("The dictionary", (len(self.atom_indices_), rows.shape[1]))
        self.unit_ = compute_rms(rows)
        self.dictionary_ = self._normalize_rows(rows[self.atom_indices_].astype(float))
        # `class_gains` is class_size**-0.25, the geometric mean of 1, which biases
        # predictions towards large classes, and class_size**-0.5, which equalises the total
        # energy per class but biases predictions towards small classes.
        class_gains = np.exp(-compute_log_class_sizes(self.atom_classes_) / 4)
        self._fit_encoder(class_gains[self.atom_classes_])
        return self

    def transform(self, X: ArrayLike) -> FloatArray:
        """Return the code, (n_samples, n_atoms), of each query scaled to unit norm.

        Column ``j`` corresponds to training row ``atom_indices_[j]``.
        """
        rows = self._check_queries(X)
        codes = self._encode_queries(self._normalize_rows(rows))
        return codes.astype(rows.dtype, copy=False)

    def decision_function(self, X: ArrayLike) -> FloatArray:
        """Return the negative squared residuals under ``rule``, (n_samples, n_classes).

        With two classes, return the score of ``classes_[1]`` minus that of ``classes_[0]``,
        of shape (n_samples,).
        """
        scores = self._predict_class_scores(X)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def _normalize_rows(self, rows: FloatArray) -> FloatArray:
        rows = rows.astype(float) / self.unit_
        if rows.shape[1] < MIN_FEATURES_WITHOUT_CONSTANT:
            rows = np.c_[rows, np.ones(len(rows))]
        return normalize(rows)

    def _compute_class_scores(self, X: FloatArray) -> FloatArray:
        queries = self._normalize_rows(X)
        codes = self._encode_queries(queries)
        class_boundaries = np.cumsum(np.bincount(self.atom_classes_))[:-1]
        codes_by_class = np.split(codes, class_boundaries, axis=1)
        atoms_by_class = np.split(self.dictionary_, class_boundaries)
        residual_energies = np.column_stack(
            [
                compute_row_energies(queries - class_codes @ atoms)
                for class_codes, atoms in zip(codes_by_class, atoms_by_class, strict=True)
            ]
        )
        if self.rule == "regularised":
            code_energies = sum_by_class(codes**2, self.atom_classes_)
            residual_energies /= self._get_energy_factors() * code_energies + 1e-12
        return -residual_energies
