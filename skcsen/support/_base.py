"""Base class of the support estimators: thresholding of probabilities, and the F1 score."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import ClassifierTags, Tags

from skcsen._base.arrays import mask_largest_coefficients
from skcsen._base.saving import SerializableEstimator
from skcsen._base.snapshots import (
    check_snapshot_signals,
    compute_snapshot_rms,
    match_estimate_shape,
)
from skcsen._base.supports import compute_support_masks
from skcsen._base.types import BoolArray, FloatArray, Shape
from skcsen._base.validation import check_sample_weight, check_signals
from skcsen.metrics import support_f1_score
from skcsen.proxy._selection import is_proxy_input


class SupportEstimator(SerializableEstimator):
    """Predicts an atom as active if its probability exceeds ``threshold_``."""

    n_nonzero_coefs: int | None
    flat_output_: bool
    threshold_: float

    def _predict_atom_probabilities(self, X: ArrayLike) -> FloatArray:
        """Validate ``X`` and return probabilities of shape (n_samples, n_atoms)."""
        raise NotImplementedError

    def predict_proba(self, X: ArrayLike) -> FloatArray:
        """Return the probability, (n_samples, n_features), that each atom is active.

        If ``y`` was 1-D in ``fit``, the result has the two columns of a binary classifier:
        inactive and active.
        """
        probabilities = self._predict_atom_probabilities(X)
        if self.flat_output_:
            return np.hstack([1 - probabilities, probabilities])
        return probabilities

    def predict(self, X: ArrayLike) -> BoolArray:
        """Return the estimated supports, as masks of shape (n_samples, n_features)."""
        masks = self._apply_threshold(self._predict_atom_probabilities(X), self.threshold_)
        return masks[:, 0] if self.flat_output_ else masks

    def score(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> float:
        """Return the mean per-row F1 score against ``y``: signals, codes or masks."""
        predicted_masks = self._apply_threshold(
            self._predict_atom_probabilities(X), self.threshold_
        )
        n_samples = len(predicted_masks)
        y_true, row_shape = check_signals(self, y, n_samples)
        y_true = match_estimate_shape(y_true.reshape(-1, *row_shape), predicted_masks)
        y_true = y_true.reshape(n_samples, -1)
        if self.n_nonzero_coefs is not None:
            y_true = compute_support_masks(y_true, self.n_nonzero_coefs)
        scores = support_f1_score(y_true, predicted_masks, average=False)
        weights = check_sample_weight(sample_weight, n_samples)
        return float(np.average(np.asarray(scores), weights=weights))

    def _check_targets(self, y: ArrayLike, X: NDArray) -> tuple[NDArray, Shape, NDArray]:
        """Validate ``y`` and return ``(codes, row_shape, targets)``.

        ``codes``, (n_samples, n_atoms), is the RMS over snapshots if ``y`` has that axis.
        ``row_shape`` is the shape of one code before flattening. ``targets`` is the ``y``
        of an inner estimator, which keeps the snapshot axis only if ``X`` has one.
        """
        if X.ndim == 3:
            targets, row_shape = check_snapshot_signals(self, y, X)
            return compute_snapshot_rms(targets), row_shape, targets
        codes, row_shape = check_signals(self, y, len(X))
        # After a ProxyTransformer in a pipeline, X has one proxy for each snapshot set,
        # but y still has its snapshot axis.
        if len(row_shape) > 1 and np.prod(row_shape[1:]) == X.shape[1]:
            snapshots = codes.reshape(len(X), row_shape[0], -1)
            has_first_support = ((snapshots != 0) == (snapshots[:, :1] != 0)).all(axis=2)
            has_joint_support = (has_first_support | ~snapshots.any(axis=2)).all()
            rms_codes = compute_snapshot_rms(snapshots)
            masks = mask_largest_coefficients(rms_codes, self.n_nonzero_coefs or X.shape[1])
            if has_joint_support and not masks.all() and is_proxy_input(X, masks):
                return rms_codes, row_shape[1:], rms_codes
        return codes, row_shape, codes

    def _apply_threshold(self, probabilities: FloatArray, threshold: float) -> BoolArray:
        return probabilities > np.float64(threshold)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.target_tags.multi_output = True
        tags.input_tags.allow_nan = True
        tags.classifier_tags = ClassifierTags(multi_class=False, multi_label=True)
        return tags
