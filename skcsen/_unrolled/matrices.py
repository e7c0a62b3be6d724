"""Trainable sensing matrices, with real, sign (+1 or -1) or binary (0 or 1) entries."""

import math
from types import ModuleType

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from skcsen._base.types import Tensor

ENTRY_KINDS = ("real", "signs", "binary")
#: The fraction of the rows that are initialised as the leading principal axes.
PRINCIPAL_ROW_FRACTION = 0.6
#: The number of non-leading principal axes per remaining row; those rows are initialised as
#: random combinations of the axes.
AXES_PER_MIXED_ROW = 3


def make_initial_matrix(
    covariance: NDArray, m: int, entries: str, rng: np.random.Generator
) -> NDArray:
    """Return the initial latent matrix, (m, n), whose rows are orthonormal.

    Principal axes are optimal for a linear decoder. A decoder with a non-Gaussian prior can
    separate combinations of axes, and so recovers more than ``m`` of them (Chang, Weiss and
    Freeman, 2009, "Informative sensing").
    """
    n = len(covariance)
    n_principal = math.ceil(PRINCIPAL_ROW_FRACTION * m)
    n_mixed = m - n_principal
    n_axes = min(n, n_principal + AXES_PER_MIXED_ROW * n_mixed)
    # Use driver="evx", because the default LAPACK driver can fail on the repeated
    # eigenvalues of a low-rank `covariance`.
    _, vectors = linalg.eigh(covariance, subset_by_index=(n - n_axes, n - 1), driver="evx")
    axes = vectors.T[::-1]
    # Fix the sign of each eigenvector, which depends on the LAPACK implementation.
    axes = axes * np.sign(axes @ np.linspace(1, 2, n))[:, None]
    mixing = np.linalg.qr(rng.standard_normal((n_axes - n_principal, n_mixed)))[0]
    rows = np.vstack([axes[:n_principal], mixing.T @ axes[n_principal:]])
    if entries == "real":
        return rows
    # Gong and Lazebnik's iterative quantisation: rotate `rows` to minimise the distance to
    # their signs.
    rotation = np.linalg.qr(rng.standard_normal((m, m)))[0]
    for _ in range(50):
        rotation = linalg.polar(np.sign(rotation @ rows) @ rows.T)[0]
    return rotation @ rows


def realize_matrix[Array: Tensor](
    latent: Array, entries: str, xp: ModuleType = np
) -> Array:
    """Convert ``latent``, (m, n), to a sensing matrix with the given kind of ``entries``.

    A real matrix is scaled to a squared Frobenius norm of ``n``. Quantisation has the
    gradient of the straight-through estimator.
    """
    n = latent.shape[1]
    if entries == "real":
        return latent * xp.sqrt(n / xp.sum(latent * latent))
    signs = xp.where(latent < 0, -1.0, 1.0)
    if xp is not np:
        signs = signs + (latent - xp.stop_gradient(latent)) * math.sqrt(n)
    return signs if entries == "signs" else (signs + 1) / 2
