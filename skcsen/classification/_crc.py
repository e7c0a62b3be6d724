"""Collaborative representation based classification (CRC)."""

from dataclasses import KW_ONLY

import numpy as np

from skcsen._base.linear import compute_ridge_inverse
from skcsen._base.saving import define_estimator
from skcsen._base.types import FloatArray
from skcsen._base.validation import check_real_number
from skcsen.classification._base import ResidualClassifier
from skcsen.proxy._classes import compute_log_class_sizes, select_atom_indices, sum_by_class


@define_estimator
class CRCClassifier(ResidualClassifier):
    """Classify a query by the class-wise residuals of its ridge regression code.

    The atoms ``D``, (n_atoms, n_features), are training samples. The atoms and the query
    ``x`` are scaled to unit norm. The code ``c`` and then the class ``k`` minimise::

        norm(x - c @ D)**2 + ridge * norm(c)**2   and   norm(x - c[k] @ D[k]) / norm(c[k])

    Two corrections reduce the bias towards large classes. The penalty of each class is
    proportional to the square root of its size. ``norm(c[k])`` is divided by a power of the
    class size, whose exponent is fitted to the codes of the other classes' samples.

    With fewer than five features, a constant feature is appended before normalisation, so
    that the prediction also depends on the norm of the query.

    Parameters
    ----------
    ridge : float, default=1e-3
        The weight of the ridge penalty.
    rule : {"regularised", "residual"}, default="regularised"
        The decision rule. ``"residual"`` omits the division by ``norm(c[k])``.
    n_atoms_per_class : int, default=None
        The maximum number of training samples per class that are used as atoms. ``None``
        uses all, up to 4,096 in total.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels.
    atom_indices_ : ndarray of shape (n_atoms,)
        The training row index of each atom. Atoms are sorted by class.
    atom_classes_ : ndarray of shape (n_atoms,)
        The index in ``classes_`` of each atom.
    components_ : ndarray of shape (n_atoms, n_features)
        The linear map from a unit-norm query to its code.

    References
    ----------
    Zhang, Yang and Feng (2011), "Sparse representation or collaborative representation:
    which helps face recognition?".

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from skcsen import CRCClassifier
    >>> X, labels = load_digits(return_X_y=True)
    >>> CRCClassifier().fit(X[:500], labels[:500]).score(X[500:600], labels[500:600]) > 0.7
    True
    """

    _: KW_ONLY
    ridge: float = 1e-3
    rule: str = "regularised"
    n_atoms_per_class: int | None = None

    def _fit_encoder(self, atom_gains: FloatArray) -> None:
        check_real_number(self.ridge, "ridge")
        inverse = compute_ridge_inverse(self.dictionary_.T * atom_gains, self.ridge)
        self.components_ = atom_gains[:, None] * inverse
        self.energy_factors_ = self._estimate_energy_factors()

    def _get_energy_factors(self) -> FloatArray:
        return self.energy_factors_

    def _estimate_energy_factors(self) -> FloatArray:
        """Return ``relative_class_size ** -exponent``, of shape (n_classes,).

        ``exponent`` is the log-log regression slope, against class size, of a class's mean
        code energy on the other classes' samples. It is positive if the least-squares code
        is unique, and negative if the system is underdetermined.
        """
        labels = self.atom_classes_
        log_sizes = compute_log_class_sizes(labels)
        n_classes = len(log_sizes)
        if np.ptp(log_sizes) == 0:
            return np.ones(n_classes)
        indices = select_atom_indices(labels, max(1, 1024 // n_classes))
        codes = self._encode_queries(self.dictionary_[indices])
        # An atom's leave-one-out ridge code is its full code divided by 1 - leverage.
        leverages = codes[np.arange(len(indices)), indices]
        codes /= np.maximum(1 - leverages, 1e-12)[:, None]
        is_other_class = labels[indices, None] != np.arange(n_classes)
        energies = sum_by_class(codes**2, labels).mean(axis=0, where=is_other_class)
        exponent = log_sizes @ np.log(energies + 1e-12) / (log_sizes @ log_sizes)
        return np.exp(-np.clip(exponent, -1, 1) * log_sizes)

    def _encode_queries(self, queries: FloatArray) -> FloatArray:
        return queries @ self.components_.T
