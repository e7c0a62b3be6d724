"""Bounds on the noise in measurements, from where the signal is absent."""

from typing import Any

import numpy as np
from scipy import fft

from skcsen._base.arrays import (
    cast_to_precision,
    compute_row_energies,
    compute_squared_magnitudes,
    get_array_module,
    is_complex,
)
from skcsen._base.fitting import make_probe_rng
from skcsen._base.grid import has_channels
from skcsen.operators import Operator

#: A patch's side on grids of one, two and three axes; and the patches that count, at least.
SIDES, N_QUIET = (32, 8, 4), 20
#: The edges of the bands, as shares of a patch's highest frequency.
BANDS = (0.2, 0.45, 0.8, 2.0)


def spare_noise(A: Operator, residuals: np.ndarray, power: float) -> np.ndarray | None:
    """Return a column of the variances in what no signal could explain, if any is so.

    Several coils, a blur, or both frequencies of a real image's pair leave that room.
    ``power`` is a column's typical energy. A variance is of one part of a complex number.
    """
    return _leftover(A, residuals, 1e-7 * power, 0.05 * residuals.shape[1])


def weak_noise(A: Operator, residuals: np.ndarray) -> Any:
    """Return a bound on those variances, from the weakest directions of a unit operator."""
    return np.inf if (bound := _leftover(A, residuals, 1e-3, 0)) is None else bound


def _leftover(A: Operator, residuals: np.ndarray, penalty: float, least: float) -> Any:
    """Compare what a ridge estimate leaves of rows with what it leaves of white noise."""
    rows = get_array_module(residuals).vstack([white_noise(residuals)[0], residuals])
    rest = np.asarray(rows - A.apply(A.ridge(rows, penalty, 16)))
    left = compute_row_energies(cast_to_precision(rest, float))
    return left[1:, None] / left[0] if left[0] > max(20, least) else None


def put_back(
    A: Operator, X: np.ndarray, signals: np.ndarray, noise: Any, power: float
) -> Any:
    """Return signals with what their residuals show beyond noise of some variances."""
    residuals = X - A.apply(signals)
    m, n = (rows.shape[1] * (1 + is_complex(rows)) for rows in (X, signals))
    excess = compute_row_energies(cast_to_precision(residuals, float))[:, None] - m * noise
    errors = np.maximum(excess / n, 1e-6 * noise + 1e-300)
    return signals + A.ridge(residuals, (power * noise / errors).astype(X.real.dtype), 16)


def white_noise(like: np.ndarray) -> np.ndarray:
    """Return two rows of noise, (2, 1, m), of unit variance in each part."""
    real, imaginary = make_probe_rng().standard_normal((2, 2, 1, like.shape[1]), "f")
    return real + 1j * imaginary if is_complex(like) else real


def noise_floor(images: np.ndarray, probes: np.ndarray) -> np.ndarray:
    """Return a column of variances: how many times a probe each image is, at its least.

    Images fit their measurements. Each has two ``probes``, (2, n_images, *grid), which
    the same linear step made of white noise. No band of any region can have less than the
    noise's energy, and pictures have next to nothing in some.
    """
    own, guide, probe = (_band_energies(grids) for grids in (images, *probes))
    # Where little was measured, a picture is quiet for want of noise.
    is_seen = guide >= np.minimum(np.median(guide, axis=1), guide.mean(axis=1))[:, None] / 2
    share = np.clip(N_QUIET / own.shape[1], 0.03, 0.25)
    own, probe = (
        np.nanquantile(np.where(is_seen, energies, np.nan), share, axis=1)
        for energies in (own, probe)
    )
    ratios = np.where(probe > 1e-8 * probe.max(), own / probe.clip(1e-300), np.inf)
    # Among a few patches there need be no quiet one.
    doubt = min(1, len(guide[0]) / N_QUIET) ** 2
    return doubt * np.nan_to_num(ratios.min(axis=1, keepdims=True), posinf=0)


def _band_energies(grids: np.ndarray) -> np.ndarray:
    """Return the energies, (n_grids, n_patches, n_bands), in the patches' DCTs."""
    sides = grids.shape[1:]
    k = len(sides) - has_channels(sides)
    sizes = [min(side, SIDES[k - 1]) for side in sides[:k]] + [1] * (len(sides) - k)
    counts = np.floor_divide(sides, sizes)
    patches = grids[:, *map(slice, counts * sizes)].reshape(-1, *np.c_[counts, sizes].flat)
    patches = np.moveaxis(patches, range(2, patches.ndim, 2), range(-len(sides), 0))
    spectra = fft.dctn(patches, axes=range(-len(sides), 0))
    radii = np.linalg.norm(np.indices(sizes).T / sizes, axis=-1).T.ravel()
    labels = np.digitize(radii * (1.5 if k == 1 else 1), BANDS)
    members = labels[:, None] == np.arange(1, len(BANDS))
    return compute_squared_magnitudes(spectra).reshape(
        len(grids), counts.prod(), -1
    ) @ members.astype(float)
