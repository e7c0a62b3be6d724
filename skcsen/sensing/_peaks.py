"""Locate the peaks of a spectrum, with interpolation between grid points."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

from skcsen._base.validation import check_integer_range, convert_to_numeric


def spectrum_peaks(
    spectra: ArrayLike,
    grid: ArrayLike | tuple[ArrayLike, ...],
    n_peaks: int | None = None,
    *,
    period: float | None = None,
) -> tuple[NDArray, NDArray]:
    """Return the locations and powers of each spectrum's strongest peaks.

    Locations are interpolated between grid points. In a sparse spectrum, an off-grid source
    leaks into the adjacent points, so a peak is at their centroid and has their total
    power. If the spectrum has no zero near a peak, the peak is at the vertex of a parabola
    through three log-powers.

    Parameters
    ----------
    spectra : array-like of shape (n_samples, n_atoms) or (n_atoms,)
        Powers, as from :meth:`SBLRecovery.predict_power`.
    grid : array-like of shape (n_atoms,), or tuple of array-like
        Each atom's angle or frequency, in any order. For atoms on a product of axes, in
        row-major order, a tuple of those axes.
    n_peaks : int, default=None
        The number of peaks. ``None`` returns those within 20 dB of a spectrum's strongest.
    period : float, default=None
        The period of the first axis: 360 for a full circle of azimuths, and 1 for
        the frequencies of :func:`dft_dictionary`.

    Returns
    -------
    locations : ndarray of shape (n_samples, n_peaks) or (n_samples, n_peaks, n_axes)
        By decreasing power, padded with NaN. For a 1-D ``spectra`` the first axis is
        omitted.
    powers : ndarray of shape (n_samples, n_peaks)
        The power of each peak, padded with zeros.

    Examples
    --------
    >>> spectrum_peaks([0, 3, 1, 0, 0, 2], [0, 10, 20, 30, 40, 50])
    (array([12.5, 50. ]), array([4., 2.]))
    """
    values = convert_to_numeric(
        spectra, "spectra", allow_complex=False, hint=" Pass powers."
    )
    is_product = isinstance(grid, tuple) and np.ndim(grid[0]) > 0
    grid_axes = grid if isinstance(grid, tuple) and is_product else [grid]
    axes = [convert_to_numeric(axis, "grid", allow_complex=False) for axis in grid_axes]
    grid_shape = tuple(len(axis) for axis in axes)
    if (
        values.ndim > 2
        or values.shape[-1] != np.prod(grid_shape)
        or max(map(np.ndim, axes)) > 1
    ):
        raise ValueError(
            f"spectra must have one column for each point of the grid; got the shape "
            f"{values.shape} for axes of {[axis.shape for axis in axes]}."
        )
    if values.min() < 0:
        raise ValueError(
            f"spectra must be non-negative power values; got {values.min()}. Convert "
            "values in dB with 10 ** (spectra / 10)."
        )
    if n_peaks is not None:
        check_integer_range(n_peaks, "n_peaks")
    if period is not None and not period > np.ptp(axes[0]):
        raise ValueError(
            f"period must exceed the range of the grid, {np.ptp(axes[0])}; got {period}."
        )
    orders = [np.argsort(axis, kind="stable") for axis in axes]
    axes = [axis[order].astype(float) for axis, order in zip(axes, orders, strict=True)]
    sorted_spectra = (
        row.reshape(grid_shape)[np.ix_(*orders)].astype(float)
        for row in np.atleast_2d(values)
    )
    peaks = [_find_peaks(spectrum, axes, period, n_peaks) for spectrum in sorted_spectra]
    peak_count = n_peaks or max(len(row_powers) for _, row_powers in peaks)
    locations = np.full((len(peaks), peak_count, len(axes)), np.nan)
    powers = np.zeros((len(peaks), peak_count))
    for row, (row_locations, row_powers) in enumerate(peaks):
        locations[row, : len(row_powers)] = row_locations
        powers[row, : len(row_powers)] = row_powers
    locations = locations if is_product else locations[..., 0]
    return (locations[0], powers[0]) if values.ndim == 1 else (locations, powers)


def _find_peaks(
    spectrum: NDArray, axes: list[NDArray], period: float | None, n_peaks: int | None
) -> tuple[NDArray, NDArray]:
    """Return the locations and powers of one spectrum's peaks, on sorted ``axes``."""
    n_axes = len(axes)
    padded = np.pad(spectrum, 1)
    axes = [np.pad(axis, 1, "edge") for axis in axes]
    # Compare `ranks` instead of values, so that equal adjacent maxima count as one peak.
    flat_ranks = np.argsort(np.argsort(spectrum, None, "stable"))
    ranks = np.pad(flat_ranks.reshape(spectrum.shape), 1)
    if period is not None:
        padded[[0, -1]] = padded[[-2, 1]]
        ranks[[0, -1]] = ranks[[-2, 1]]
        axes[0][[0, -1]] = axes[0][[-2, 1]] + [-period, period]
    interior = (slice(1, -1),) * n_axes
    is_peak = (ranks == ndimage.maximum_filter(ranks, 3))[interior] & (spectrum > 0)
    is_interior = np.pad(np.ones(spectrum.shape, bool), 1)
    locations = np.empty((is_peak.sum(), n_axes))
    powers = np.empty(is_peak.sum())
    for peak, corner in enumerate(np.argwhere(is_peak)):
        window = tuple(slice(start, start + 3) for start in corner)
        wide_window = tuple(slice(max(0, start - 1), start + 4) for start in corner)
        block = padded[window]
        is_smooth = padded[wide_window][is_interior[wide_window]].all()
        powers[peak] = block[(1,) * n_axes] if is_smooth else block.sum()
        for k, axis in enumerate(axes):
            points = axis[window[k]]
            profiles = np.moveaxis(block, k, 0).reshape(3, -1)
            if is_smooth:
                central_profile = profiles[:, profiles.shape[1] // 2]
                locations[peak, k] = _interpolate_vertex(points, central_profile)
            else:
                masses = profiles.sum(axis=1)
                locations[peak, k] = points @ masses / masses.sum()
    order = np.argsort(-powers, kind="stable")[:n_peaks]
    if not n_peaks:
        order = order[powers[order] >= powers.max(initial=0) / 100]
    return locations[order], powers[order]


def _interpolate_vertex(points: NDArray, powers: NDArray) -> float:
    """Return the vertex of the parabola through three log-powers, or the middle point."""
    if not (powers.all() and np.diff(points).all()):  # at an edge of the grid
        return float(points[1])
    slopes = np.diff(np.log(powers)) / np.diff(points)
    midpoints = (points[1:] + points[:-1]) / 2
    fraction = slopes[0] / (slopes[0] - slopes[1]) if slopes[0] > slopes[1] else 0.5
    return float(midpoints[0] + fraction * (midpoints[1] - midpoints[0]))
