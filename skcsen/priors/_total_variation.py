"""Total variation as a prior over signals."""

import math
from dataclasses import KW_ONLY

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import compute_squared_magnitudes, get_array_module
from skcsen._base.fitting import make_probe_rng
from skcsen._base.grid import has_channels
from skcsen._base.saving import define_estimator
from skcsen._base.types import FloatArray
from skcsen._base.validation import check_integer_range, check_real_number
from skcsen.priors._grids import GridPrior


@define_estimator
class TotalVariationPrior(GridPrior):
    """A prior for piecewise constant signals, which needs no training and no network.

    For noise of standard deviation ``sigma`` in each of the real and imaginary parts, its
    denoiser minimizes::

        0.5 * norm(y - noisy)**2 + weight * sigma * sum(norm(gradient(y), axis=0))

    with forward differences. The norm is taken jointly over color channels, and over real
    and imaginary parts, so that their edges coincide.

    Parameters
    ----------
    weight : float, default=0.7
        The regularization weight, relative to the noise standard deviation.
    signal_shape : int or tuple of int, default=None
        The shape of a signal before flattening. A third axis of length up to 4 holds color
        channels. ``None`` takes the shape from the images, or from the solver.
    max_iter : int, default=20
        The number of iterations on the dual problem in each call of the denoiser.

    Attributes
    ----------
    signal_shape_ : tuple of int
        The shape of a training signal.

    References
    ----------
    Rudin, Osher and Fatemi (1992), "Nonlinear total variation based noise removal
    algorithms". The solver is the fast gradient projection of Beck and Teboulle (2009).

    Examples
    --------
    >>> from skcsen import TotalVariationPrior
    >>> prior = TotalVariationPrior(weight=1, signal_shape=4, max_iter=200)
    >>> prior.denoise([[0.0, 0.2, 5.0, 5.2]], 1.0)[0].round(2)
    array([[0.6, 0.6, 4.6, 4.6]])
    """

    _: KW_ONLY
    weight: float = 0.7
    signal_shape: int | tuple[int, ...] | None = None
    max_iter: int = 20

    def _remove_noise(
        self, noisy: NDArray, iteration: int, return_variances: bool
    ) -> tuple[NDArray, FloatArray]:
        check_real_number(self.weight, "weight", closed="neither")
        check_integer_range(self.max_iter, "max_iter")
        weight = float(self.weight)
        clean = _minimize_total_variation(noisy, weight, self.max_iter)
        if not return_variances:
            return clean, np.empty(0)
        # At unit noise variance, the posterior variance is the mean derivative of the
        # denoiser, which is estimated by a finite difference along the random `probe`.
        probe = make_probe_rng().choice([-0.05, 0.05], noisy.shape[1:])
        derivatives = (
            _minimize_total_variation(noisy + probe, weight, self.max_iter) - clean
        ) / probe
        divergence = derivatives.real.mean(axis=tuple(range(1, noisy.ndim)), keepdims=True)
        return clean, np.broadcast_to(divergence.clip(1 / probe.size, 1), noisy.shape)


def _minimize_total_variation(noisy: NDArray, weight: float, n_steps: int) -> NDArray:
    """Minimize ``0.5 * norm(y - noisy)**2 + weight * TV(y)`` for each row of ``noisy``.

    ``noisy`` is a NumPy or JAX array of shape (n_samples, *grid). The solution is
    ``y = noisy + div(p)``, where the dual field ``p`` has one component per spatial axis,
    and a norm of at most ``weight`` at each position. Each step is::

        p = project(q + gradient(noisy + div(q)) / (4 * n_axes))

    where ``q`` extrapolates the last two values of ``p`` with FISTA's momentum.
    """
    xp = get_array_module(noisy)
    is_multichannel = has_channels(noisy.shape[1:])
    axes = range(1, noisy.ndim - is_multichannel)

    # Zero the forward difference at the last index of each axis, where roll wraps around.
    interior_masks = []
    for axis in axes:
        length = noisy.shape[axis]
        mask = xp.asarray(np.arange(length) < length - 1, noisy.real.dtype)
        interior_masks.append(mask.reshape(length, *[1] * (noisy.ndim - 1 - axis)))

    def compute_primal_solution(dual: list[NDArray]) -> NDArray:
        differences = (p - xp.roll(p, 1, axis) for p, axis in zip(dual, axes, strict=True))
        return sum(differences, noisy)

    dual = [0 * noisy for _ in axes]
    extrapolated = dual
    t = 1.0  # FISTA's momentum sequence
    for _ in range(n_steps):
        scaled_primal = compute_primal_solution(extrapolated) / (4 * len(axes))
        previous_dual = dual
        dual = [
            q + (xp.roll(scaled_primal, -1, axis) - scaled_primal) * mask
            for q, axis, mask in zip(extrapolated, axes, interior_masks, strict=True)
        ]
        squared_norms = sum(
            map(compute_squared_magnitudes, dual[1:]), compute_squared_magnitudes(dual[0])
        )
        if is_multichannel:
            squared_norms = squared_norms.sum(axis=-1, keepdims=True)
        shrinkage = weight / xp.sqrt(xp.maximum(squared_norms, weight**2))
        dual = [p * shrinkage for p in dual]
        next_t = (1 + math.sqrt(1 + 4 * t**2)) / 2
        momentum = (t - 1) / next_t
        t = next_t
        extrapolated = [
            p + momentum * (p - previous)
            for p, previous in zip(dual, previous_dual, strict=True)
        ]
    return compute_primal_solution(dual)
