"""Custom Keras layers."""

from itertools import pairwise
from types import ModuleType
from typing import cast

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit, logit

from skcsen._base.supports import estimate_active_rate
from skcsen._base.types import Shape, Tensor
from skcsen._networks.backend import keras, ops
from skcsen._solvers.lamp import apply_lamp_layers

#: The knots of the piecewise linear log-odds, on the scale of :func:`compress_range`.
KNOTS = (0.0, 0.2, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 4.0, 40.0)


def compress_range(proxies: Tensor, xp: ModuleType = ops) -> Tensor:
    """Compand ``proxies``: linearly near zero, and logarithmically at large magnitudes."""
    return xp.sign(proxies) * xp.log(1 + 8 * xp.abs(proxies))


def _compute_ramp_features(proxies: Tensor, xp: ModuleType) -> list:
    """Return one ramp of the magnitude for each knot interval, then the negative part."""
    values = compress_range(proxies, xp)
    ramps = [xp.clip(xp.abs(values), low, high) - low for low, high in pairwise(KNOTS)]
    return [*ramps, xp.maximum(-values, 0)]


class _ShapePreservingLayer(keras.layers.Layer):
    def compute_output_shape(self, input_shape: Shape) -> Shape:
        """Return ``input_shape``. Keras would otherwise add a trace to JAX's cache."""
        return input_shape


class PointwiseLogOdds(_ShapePreservingLayer):
    """Each atom's log-odds, as a piecewise linear function of its proxy plus an offset.

    The weights are not trainable: :meth:`calibrate_log_odds` fits them once. The following
    layers learn the dependence on neighbouring atoms.
    """

    def build(self, input_shape: Shape) -> None:
        """Create the weights."""
        self.slopes = self.add_weight((len(KNOTS),), "zeros", trainable=False)
        self.offsets = self.add_weight(input_shape[1:], "zeros", trainable=False)

    def call(self, proxies: Tensor) -> Tensor:
        """Return the log-odds, in the shape of ``proxies``."""
        return self.compute_log_odds(proxies, self.slopes, self.offsets)

    @staticmethod
    def compute_log_odds(proxies: Tensor, slopes: Tensor, offsets: Tensor) -> Tensor:
        """Compute :meth:`call` with explicit weights."""
        ramps = _compute_ramp_features(proxies, ops)
        return sum(ramp * slopes[index] for index, ramp in enumerate(ramps)) + offsets

    def calibrate_log_odds(
        self, proxies: NDArray, masks: NDArray, rng: np.random.Generator
    ) -> None:
        """Fit the weights by a logistic regression that increases with ``abs(proxies)``."""
        atom_log_odds = _estimate_atom_log_odds(masks)
        sample_indices = rng.choice(masks.size, min(masks.size, 2**18), replace=False)
        row_indices, atom_indices = np.unravel_index(sample_indices, masks.shape)
        is_active = masks[row_indices, atom_indices]
        ramps = _compute_ramp_features(proxies[row_indices, atom_indices].astype(float), np)
        intercept = np.ones(len(sample_indices))
        features = np.column_stack([*ramps, atom_log_odds[atom_indices], intercept])

        def compute_loss_and_gradient(weights: NDArray) -> tuple[float, NDArray]:
            scores = features @ weights
            loss = np.logaddexp(0, scores).sum() - scores[is_active].sum()
            gradient = (expit(scores) - is_active) @ features
            # The ridge penalty keeps `weights` finite if the classes are separable.
            return loss + 0.01 * weights @ weights, gradient + 0.02 * weights

        # `bounds` order: the ramp weights, the negative-part weight, the `atom_log_odds`
        # weight and the intercept.
        bounds = [(0.05, None)] * (len(KNOTS) - 1) + [(None, None), (0, None), (None, None)]
        weights = minimize(
            compute_loss_and_gradient, np.ones(len(bounds)), jac=True, bounds=bounds
        ).x
        offsets = weights[-2] * atom_log_odds + weights[-1]
        self.set_weights([weights[:-2], offsets.reshape(self.offsets.shape)])


def _estimate_atom_log_odds(masks: NDArray) -> NDArray:
    """Return each atom's log-odds relative to the mean rate, by empirical Bayes."""
    frequencies = masks.mean(axis=0)
    mean_rate = estimate_active_rate(masks)
    sampling_variance = mean_rate * (1 - mean_rate) / len(masks)
    # Increase `sampling_variance` by two standard errors, so that atoms with equal
    # activation rates get equal log-odds.
    sampling_variance *= 1 + 2 * np.sqrt(2 / len(frequencies))
    weight = 1 - sampling_variance / max(frequencies.var(), sampling_variance)
    return logit(mean_rate + weight * (frequencies - mean_rate)) - logit(mean_rate)


class SubpixelShift(_ShapePreservingLayer):
    """Shift each channel by a learned offset of up to one pixel along each axis."""

    def build(self, input_shape: Shape) -> None:
        """Create the weights."""
        self.shifts = self.add_weight(shape=(2, input_shape[-1]), initializer="zeros")

    def call(self, maps: Tensor) -> Tensor:
        """Interpolate linearly between each pixel and its neighbour."""
        return self.shift_maps(maps, self.shifts)

    @staticmethod
    def shift_maps(maps: Tensor, shifts: Tensor, xp: ModuleType = ops) -> Tensor:
        """Compute :meth:`call` with explicit ``shifts``, an array of the module ``xp``."""
        for axis in (1, 2):
            length = maps.shape[axis]
            if length == 1:
                continue
            shift = xp.tanh(shifts[axis - 1])
            padded = ops.pad(maps, [(1, 1) if i == axis else (0, 0) for i in range(4)])
            leading_slices = (slice(None),) * axis
            preceding = padded[(*leading_slices, slice(0, length))]
            following = padded[(*leading_slices, slice(2, 2 + length))]
            maps = maps + ops.where(shift >= 0, following - maps, maps - preceding) * shift
        return maps


class LAMPLayer(keras.layers.Layer):
    """All layers of learned AMP, for ``m`` measurements and ``n`` atoms.

    The output is the sum of the layers' codes, weighted by ``layer_weights``. A one-hot
    vector selects the depth, so that one compiled training step works for all depths.
    """

    def __init__(self, n_layers: int, m: int, n: int, n_parts: int, positive: bool) -> None:
        super().__init__()
        self.n_parts = n_parts
        self.positive = bool(positive)
        self.filters = self.add_weight((n_layers, m, n), "zeros")
        self.shrinkage_parameters = self.add_weight((n_layers, 2), "zeros")
        self.atoms = self.add_weight((n, m), "zeros", trainable=False)
        self.layer_weights = self.add_weight((n_layers,), "zeros", trainable=False)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        """Return the shape of the codes."""
        return input_shape[0], self.atoms.shape[0]

    def call(self, X: Tensor) -> Tensor:
        """Return the codes of the selected layer."""
        variables = (self.atoms, self.filters, self.shrinkage_parameters)
        weights = map(ops.convert_to_tensor, variables)
        layer_codes = apply_lamp_layers(
            X, weights, n_parts=self.n_parts, positive=self.positive, xp=ops
        )
        terms = (self.layer_weights[i] * codes for i, codes in enumerate(layer_codes))
        return cast(Tensor, sum(terms))
