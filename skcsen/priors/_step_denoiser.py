"""Adapt a prior over signals, or a function, to the denoising step of plug-and-play."""

from collections.abc import Callable
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skcsen._base.arrays import cast_to_precision, get_array_module, is_complex
from skcsen._base.types import BoolArray, DenoisingPrior, FloatArray, Shape
from skcsen._base.wrappers import unwrap_frozen_estimator
from skcsen._networks.tiles import compute_phase_rotation
from skcsen._solvers.plug_and_play import StepDenoiser
from skcsen.priors._grids import GridPrior
from skcsen.priors._image import ImagePrior

#: Maps one real image and its noise standard deviation to the denoised image.
type DenoisingFunction = Callable[[NDArray, float], ArrayLike]


def make_step_denoiser(
    prior: DenoisingPrior | DenoisingFunction,
    grid: Shape,
    support: BoolArray | None,
    positive: bool,
    update_progress: Callable[[int], object],
    offsets: NDArray,
    scales: FloatArray,
) -> StepDenoiser:
    """Return the denoiser of standardized rows, ``(signals - offsets) / scales``.

    Its estimates of the signals are zero outside ``support``, if that is given, and
    nonnegative if ``positive`` is true. Each call passes its row count to
    ``update_progress``.
    """
    prior = unwrap_frozen_estimator(prior)
    standardized_zeros = cast_to_precision(-offsets / scales, np.float32)

    def denoise(rows: NDArray, noise_stds: FloatArray, iteration: int) -> NDArray:
        if isinstance(prior, GridPrior):
            clean = prior._remove_noise(
                (rows / noise_stds).reshape(-1, *grid), iteration, False
            )[0]
            clean = clean.reshape(rows.shape) * noise_stds
        else:
            signals = _denoise_at_input_scale(
                prior,
                offsets + scales * rows,
                noise_stds=scales * noise_stds,
                grid=grid,
                iteration=iteration,
            )
            clean = ((signals - offsets) / scales).astype(rows.dtype)
        update_progress(len(rows))
        xp = get_array_module(clean)
        if support is not None:
            clean = xp.where(support, clean, standardized_zeros)
        return xp.maximum(clean, standardized_zeros) if positive else clean

    return denoise


def select_array_module(prior: object) -> ModuleType:
    """Return the backend's device array module for an ``ImagePrior``, and else NumPy."""
    if not isinstance(unwrap_frozen_estimator(prior), ImagePrior):
        return np
    from skcsen._networks.backend import get_device_array_module

    return get_device_array_module()


def _denoise_at_input_scale(
    prior: DenoisingPrior | DenoisingFunction,
    rows: NDArray,
    *,
    noise_stds: FloatArray,
    grid: Shape,
    iteration: int,
) -> NDArray:
    """Denoise ``rows``. ``noise_stds``, (n_rows, 1), is per real or imaginary part."""
    if hasattr(prior, "denoise"):
        variances = np.broadcast_to(noise_stds**2 * (1 + is_complex(rows)), rows.shape)
        return _check_denoiser_output(prior.denoise(rows, variances)[0], rows.shape)
    if is_complex(rows):
        phase = compute_phase_rotation(iteration)
        rotated = rows / phase
        real, imaginary = (
            _denoise_at_input_scale(
                prior, part, noise_stds=noise_stds, grid=grid, iteration=iteration
            )
            for part in (rotated.real, rotated.imag)
        )
        return (real + 1j * imaginary) * phase
    images = rows.reshape(-1, *grid)
    return np.array(
        [
            _check_denoiser_output(prior(image, noise_std), image.shape).ravel()
            for image, noise_std in zip(images, noise_stds[:, 0].tolist(), strict=True)
        ]
    )


def _check_denoiser_output(output: ArrayLike, expected_shape: Shape) -> NDArray:
    if np.shape(output) != expected_shape:
        problem = f"shape {np.shape(output)}"
    elif not np.isfinite(output).all():
        problem = "NaN or infinity"
    else:
        return np.asarray(output)
    raise ValueError(
        f"prior must return finite values of shape {expected_shape}, the shape of its "
        f"input; got {problem}."
    )
