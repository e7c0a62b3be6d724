"""Base classes of the priors over supports."""

from collections.abc import Callable
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from scipy.special import logit
from sklearn.base import DensityMixin
from sklearn.utils.validation import check_is_fitted

from skcsen._base.arrays import (
    compute_sigmoid,
    generate_row_slices,
    get_real_dtype,
    mask_largest_coefficients,
)
from skcsen._base.fitting import Seed, make_fit_atomic, make_rng
from skcsen._base.saving import BaseTransformer, SerializableEstimator
from skcsen._base.supports import compute_support_masks, estimate_atom_frequencies
from skcsen._base.types import BoolArray, FloatArray
from skcsen._base.validation import (
    check_integer_range,
    check_rows,
    convert_to_numeric,
    flatten_rows,
)
from skcsen._mixture.disclosure import select_typical_rows
from skcsen.priors._machine import RestrictedBoltzmannMachine
from skcsen.priors._messages import Messages, make_layered_messages

#: Maps masks, (n_samples, n_atoms), to each atom's log-odds given the other atoms.
Conditionals = Callable[[NDArray], FloatArray]


class SupportPrior(DensityMixin, SerializableEstimator):
    """A probability distribution over support masks.

    Subclasses implement ``_fit_masks``, ``_compute_log_probabilities`` and
    ``_sample_masks``.
    """

    n_nonzero_coefs: int | None
    random_state: Seed

    def _fit_masks(self, masks: BoolArray, rng: np.random.Generator) -> None:
        """Fit the model to ``masks``, (n_samples, n_atoms). ``marginals_`` is set."""
        raise NotImplementedError

    def _compute_log_probabilities(self, masks: FloatArray) -> FloatArray:
        """Return the log probability of each row of ``masks``, whose entries are 0 or 1."""
        raise NotImplementedError

    def _sample_masks(self, n_samples: int, rng: np.random.Generator) -> FloatArray:
        """Return samples of shape (n_samples, n_atoms), whose entries are 0 or 1."""
        raise NotImplementedError

    @make_fit_atomic
    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Fit the prior to codes or masks, (n_samples, n_atoms), or to images."""
        masks = compute_support_masks(
            check_rows(self, flatten_rows(X), reset=True), self.n_nonzero_coefs
        )
        masks = self._select_training_masks(masks)
        self.marginals_ = estimate_atom_frequencies(masks)
        self._fit_masks(masks, make_rng(self.random_state))
        return self

    def _select_training_masks(self, masks: BoolArray) -> BoolArray:
        """Return ``masks`` without the outliers, which the couplings would memorize."""
        # Give each mask a unique label, so that duplicates keep their empirical frequency.
        return masks[select_typical_rows(masks, signal_labels=np.arange(len(masks)))]

    def score_samples(self, X: ArrayLike) -> FloatArray:
        """Return the natural log probability, (n_samples,), of the support of each code."""
        masks, _ = self._convert_to_masks(X)
        row_slices = generate_row_slices(*masks.shape)
        return np.concatenate(
            [self._compute_log_probabilities(masks[rows] * 1.0) for rows in row_slices]
        )

    def score(self, X: ArrayLike, y: object = None) -> float:
        """Return the mean of :meth:`score_samples`, which is comparable across priors."""
        return float(self.score_samples(X).mean())

    def sample(self, n_samples: int = 1, random_state: Seed = None) -> BoolArray:
        """Sample supports from the prior.

        Parameters
        ----------
        n_samples : int, default=1
            The number of samples.
        random_state : int, RandomState, Generator or None, default=None
            The seed. ``None`` uses the prior's ``random_state``.

        Returns
        -------
        masks : boolean ndarray of shape (n_samples, n_atoms)
        """
        check_is_fitted(self)
        check_integer_range(n_samples, "n_samples")
        rng = make_rng(self.random_state if random_state is None else random_state)
        row_slices = generate_row_slices(n_samples, len(self.marginals_))
        return np.vstack(
            [self._sample_masks(rows.stop - rows.start, rng) != 0 for rows in row_slices]
        )

    def make_conditionals(self) -> Conditionals:
        """Return a function that computes each atom's log-odds given all other atoms.

        Returns
        -------
        conditionals : callable
            Maps boolean masks, (n_samples, n_atoms), to log-odds of the same shape.
        """
        return lambda masks: np.broadcast_to(logit(self.marginals_), masks.shape)

    def make_messages(self, dtype: DTypeLike) -> Messages:
        """Return a function that computes each atom's log-odds given soft evidence.

        Parameters
        ----------
        dtype : dtype
            The floating-point precision. A large RBM or DBN always uses float32.

        Returns
        -------
        messages : callable
            ``log_odds, state = messages(evidence, state)`` runs one sweep. ``evidence``
            holds each atom's log-likelihood ratio, (n_samples, n_atoms). ``log_odds`` is
            extrinsic: it excludes the evidence of the atom itself. ``state`` is ``None``
            in the first call.
        """
        log_odds = logit(self.marginals_).astype(dtype)
        return lambda evidence, state: (log_odds, evidence[:, :0])

    def _convert_to_masks(self, X: ArrayLike) -> tuple[BoolArray, np.dtype]:
        """Validate ``X``, and return its support masks and its real dtype."""
        check_is_fitted(self)
        codes = check_rows(self, flatten_rows(X), reset=False)
        if self.n_nonzero_coefs is None:
            masks = codes != 0
        else:
            masks = mask_largest_coefficients(codes, self.n_nonzero_coefs)
        return masks, get_real_dtype(codes)


class LayeredPrior(BaseTransformer, SupportPrior):
    """A support prior that is a stack of restricted Boltzmann machines."""

    chains_: BoolArray
    seed_: int

    @property
    def _rbm_layers(self) -> list[RestrictedBoltzmannMachine]:
        """The machines, from the bottom layer to the top layer."""
        raise NotImplementedError

    def transform(self, X: ArrayLike) -> FloatArray:
        """Return the top layer's activation probabilities, (n_samples, n_units)."""
        masks, dtype = self._convert_to_masks(X)
        activations = masks.astype(dtype)
        for machine in self._rbm_layers:
            activations = compute_sigmoid(
                machine.astype(dtype).compute_hidden_log_odds(activations)
            )
        return activations

    def make_messages(self, dtype: DTypeLike) -> Messages:
        """Return a function that runs one mean-field sweep through all layers."""
        return make_layered_messages(self._rbm_layers, logit(self.marginals_), dtype)

    @cached_property
    def log_partition_(self) -> float:
        """The log partition function of the top machine.

        It is exact if one of its layers has at most 14 units, and is otherwise estimated
        by annealed importance sampling.
        """
        return self._rbm_layers[-1].compute_log_partition(
            self.chains_, make_rng(self.seed_)
        )

    @property
    def _n_features_out(self) -> int:
        return len(self._rbm_layers[-1].hidden_bias)


def check_parameter(
    values: ArrayLike, name: str, shape: tuple[int | None, ...]
) -> FloatArray:
    """Return a float64 copy of ``values``. ``None`` in ``shape`` matches any length."""
    array = convert_to_numeric(values, name, allow_complex=False).astype(float)
    if array.ndim != len(shape) or any(
        expected_length not in (None, length)
        for expected_length, length in zip(shape, array.shape, strict=True)
    ):
        raise ValueError(f"{name} must have shape {shape}; got {array.shape}.")
    return array
