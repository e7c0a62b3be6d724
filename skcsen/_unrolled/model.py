"""The trained unrolled network, and prediction with it."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import cast_to_precision, is_complex
from skcsen._base.saving import SavedRecord
from skcsen._base.types import Shape
from skcsen._networks.network import NetworkState
from skcsen._networks.tiles import run_tiles
from skcsen._solvers.plug_and_play import StandardizedProblem
from skcsen._unrolled.blocks import BlockEstimators, make_matrix_product, recover_blocks
from skcsen._unrolled.layers import LayerInputs, apply_layers
from skcsen.operators import BlockOperator, Operator

#: The number of conjugate gradient iterations in one data correction.
N_CG_ITERATIONS = 6


class UnrolledNetwork(SavedRecord, kind="unrolled"):
    """The denoiser, the layers' parameters, and the constants of the data correction."""

    network: NetworkState
    settings: NDArray  # (n_layers, 9): the fields of LayerParameters
    blocks: BlockEstimators | None
    penalty: float = 0.0  # the ridge penalty of the correction, if `blocks` is None

    def accepts_operator(self, operator: object) -> bool:
        """Return whether ``operator`` applies the training matrix, at any image size."""
        if not (self.blocks and isinstance(operator, BlockOperator)):
            return False
        has_same_blocks = operator.block_shape[:2] == self.blocks.shape
        matrix = operator.matrix.astype(np.complex64)
        training_matrix = self.blocks.matrix.astype(np.complex64)
        return has_same_blocks and np.array_equal(matrix, training_matrix)

    def recover(
        self,
        A: Operator,
        X: NDArray,
        noise_variance: float | NDArray,
        grid: Shape,
        support: NDArray | None,
        update_progress: Callable[[int], object],
    ) -> NDArray:
        """Return flat images, which are zero outside ``support``.

        Each layer calls ``update_progress`` with the number of images.
        """

        def run_denoiser(planes: NDArray) -> NDArray:
            update_progress(len(X))
            return run_tiles(self.network, planes)

        settings = self.settings.tolist()
        run_layers = partial(apply_layers, settings=settings, run=run_denoiser, xp=np)
        if self.blocks:
            signals = recover_blocks(
                self.blocks,
                X.astype(float),
                noise_variance=noise_variance,
                grid=grid,
                run_layers=run_layers,
                make_product=make_matrix_product(np),
                xp=np,
            )
            return cast_to_precision(signals, X.dtype)

        problem = StandardizedProblem.from_measurements(A, X, grid)
        zero_levels = cast_to_precision(-problem.offsets / problem.row_scales, np.float32)
        scaled_variance = noise_variance / (problem.row_scales * A._gain) ** 2

        def compute_correction(images: NDArray) -> NDArray:
            correction = compute_data_correction(
                problem.A,
                convert_from_float_rows(images, problem.start),
                X=problem.X,
                penalty=self.penalty,
                support=support,
                zero_levels=zero_levels,
            )
            return _convert_to_float_images(correction, grid)

        inputs = LayerInputs(
            start=_convert_to_float_images(problem.start, grid),
            compute_correction=compute_correction,
            noise_variance=scaled_variance.astype(np.float32),
            is_complex=is_complex(problem.start),
        )
        rows = convert_from_float_rows(np.asarray(run_layers(inputs)), problem.start)
        signals = problem.compute_signals(rows, X.dtype)
        return signals if support is None else signals * support


def compute_data_correction(
    A: Operator,
    rows: NDArray,
    *,
    X: NDArray | int,
    penalty: float,
    support: NDArray | None,
    zero_levels: NDArray | int,
) -> NDArray:
    """Return the ``d`` that minimises ``norm(A(rows + d) - X)**2 + penalty * norm(d)**2``.

    Outside ``support``, ``d`` instead sets ``rows`` to ``zero_levels``, the standardised
    value of a zero in the input scale.
    """
    correction = A.ridge(X - A.apply(rows), penalty, N_CG_ITERATIONS)
    if support is None:
        return correction
    return np.where(support, correction, zero_levels - rows)


def convert_to_float_rows(rows: NDArray) -> NDArray:
    """Return flat float32 rows, with real and imaginary parts interleaved."""
    contiguous = np.ascontiguousarray(cast_to_precision(rows, np.float32))
    return contiguous.reshape(len(rows), -1).view(np.float32)


def _convert_to_float_images(rows: NDArray, grid: Shape) -> NDArray:
    """Return real or complex ``rows`` as float32 (n_images, height, width, n_channels)."""
    return convert_to_float_rows(rows).reshape(len(rows), *grid[:2], -1)


def convert_from_float_rows(values: NDArray, reference: NDArray) -> NDArray:
    """Convert float32 rows or images to flat rows, complex if ``reference`` is complex."""
    dtype = np.complex64 if is_complex(reference) else np.float32
    return convert_to_float_rows(values).view(dtype)
