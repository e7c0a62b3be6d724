"""Learned AMP (Borgerding, Schniter and Rangan, 2017), on NumPy arrays or Keras tensors.

With the residual ``v`` (initially ``x``) and the code ``c`` (initially 0), a layer is::

    c = gain * soft_threshold(c + v @ filter, threshold * norm(v) / sqrt(m))
    v = x - c @ atoms + gain * count_nonzero(c) / m * v
"""

from collections.abc import Iterable
from types import ModuleType

from skcsen._base.types import Tensor


def apply_lamp_layers[TensorT: Tensor](
    X: TensorT, weights: Iterable[Tensor], n_parts: int, positive: bool, xp: ModuleType
) -> list[TensorT]:
    """Return the codes, (n_rows, n), after each layer, for ``X`` of shape (n_rows, m).

    ``weights`` are the atoms, (n, m); the filters, (n_layers, m, n); and the logarithms of
    each layer's threshold and gain, (n_layers, 2). If ``n_parts`` is 2, arrays hold the
    real and imaginary parts, which are thresholded jointly. ``xp`` is the array module.
    """
    atoms, filters, log_parameters = weights
    n, m = atoms.shape
    codes: TensorT | float = 0.0
    residuals: Tensor = X
    outputs: list[TensorT] = []
    for layer in range(filters.shape[0]):
        threshold = xp.exp(log_parameters[layer, 0])
        gain = xp.exp(log_parameters[layer, 1])
        noise_std = xp.sqrt(n_parts * xp.mean(residuals**2, axis=1, keepdims=True) + 1e-20)
        r = codes + xp.matmul(residuals, filters[layer])
        r = xp.maximum(r, 0.0) if positive else r
        energies = xp.sum(xp.reshape(r**2, (-1, n_parts, n // n_parts)), axis=1)
        shrinkage = xp.maximum(1 - threshold * noise_std / xp.sqrt(energies + 1e-20), 0.0)
        codes = gain * r * xp.tile(shrinkage, (1, n_parts))
        # Onsager term: an active coefficient has radial derivative 1 and, if complex,
        # tangential derivative ``shrinkage``.
        divergence = xp.sum(
            xp.sign(shrinkage) + (n_parts - 1) * shrinkage, axis=1, keepdims=True
        )
        residuals = X - xp.matmul(codes, atoms) + gain * divergence / m * residuals
        outputs.append(codes)
    return outputs
