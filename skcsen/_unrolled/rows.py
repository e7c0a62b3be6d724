"""A dense network that decodes short signals, and is trained with its sensing matrix."""

import math
from dataclasses import replace
from types import ModuleType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import (
    compute_excess_gains,
    compute_rms,
    compute_row_energies,
    generate_row_slices,
    subsample_rows,
)
from skcsen._base.missing import MissingIndices, project_out_directions
from skcsen._base.saving import SavedRecord
from skcsen._base.types import Shape, Tensor
from skcsen._networks.network import History, TrainingConfig, TrainingPairs
from skcsen._unrolled.cells import CellGrid
from skcsen._unrolled.learning import TrainingBudget
from skcsen._unrolled.matrices import realize_matrix

N_RESIDUAL_BLOCKS = 3
#: The number of ``CellGrid`` networks that follow the dense network.
N_CELL_CORRECTIONS = 2
BATCH_SIZE = 128
LEARNING_RATE = 3e-3
#: Upper bounds that determine the default ``n_steps``: the total number of multiplications,
#: and the number of epochs.
MAX_MULTIPLICATIONS = 1.5e13
MAX_PASSES = 100
#: The fraction of training values equal to the minimum (or maximum) above which outputs are
#: clipped at that bound.
MIN_SATURATED_FRACTION = 0.01


class SignalMoments(NamedTuple):
    """The first and second moments of the signals."""

    mean: NDArray
    scale: float  # the RMS of the centred signals
    covariance: NDArray  # the covariance of the signals divided by `scale`

    @classmethod
    def from_rows(cls, signals: NDArray) -> "SignalMoments":
        """Estimate the moments, with a diagonal loading of ``0.01 / n_rows``."""
        sample = subsample_rows(signals, 20_000)
        n = signals.shape[1]
        mean = sample.mean(axis=0, dtype=float)
        scale = compute_rms(sample - mean)
        rows = (sample - mean) / scale
        return cls(mean, scale, (rows.T @ rows + 0.01 * np.eye(n)) / len(rows))


class DenseDecoder(SavedRecord, kind="dense decoder"):
    """The Wiener estimate plus a dense residual network, followed by cell corrections."""

    mean: NDArray
    scale: float
    bounds: list[float]  # the lower and upper bound of the signals, in the input scale
    grid: Shape
    weights: list[NDArray]  # the kernel and bias of each layer, interleaved
    #: (m, m): the measurement whitening matrix; ``None`` until a sensing matrix is set.
    whitener: NDArray | None = None
    #: (m, n): the Wiener estimator for whitened measurements; ``None`` until a sensing
    #: matrix is set.
    linear: NDArray | None = None
    max_energy: float = 0.0  # the maximum energy of the whitened training measurements

    @classmethod
    def make_untrained_decoder(
        cls,
        signals: NDArray,
        grid: Shape,
        moments: SignalMoments,
        m: int,
        rng: np.random.Generator,
    ) -> "DenseDecoder":
        """Return a decoder whose output layers are zero, so it is the Wiener estimator."""
        n_signals, n = signals.shape
        width = 64 if n_signals < 2000 else 256 if n_signals < 20_000 else 512
        hidden_shapes = [(width, width)] * (2 * N_RESIDUAL_BLOCKS)
        kernel_shapes = [(m, width), *hidden_shapes, (width, n)]
        kernel_shapes += CellGrid.from_grid(grid).layers * N_CELL_CORRECTIONS
        gains = [1, *[1.4, 0.3] * N_RESIDUAL_BLOCKS, 0, *[1, 1.4, 0] * N_CELL_CORRECTIONS]
        weights = []
        for (n_inputs, n_outputs), gain in zip(kernel_shapes, gains, strict=True):
            kernel = rng.normal(0, gain / n_inputs**0.5, (n_inputs, n_outputs))
            weights += [kernel.astype(np.float32), np.zeros(n_outputs, np.float32)]
        bounds = []
        for extreme, no_bound in [(signals.min(), -np.inf), (signals.max(), np.inf)]:
            is_saturated = np.mean(signals == extreme) > MIN_SATURATED_FRACTION
            bounds.append(float(extreme if is_saturated else no_bound))
        return cls(moments.mean, moments.scale, bounds=bounds, grid=grid, weights=weights)

    def adapt_to_matrix(
        self,
        matrix: NDArray,
        moments: SignalMoments,
        noise_variance: float,
        signals: NDArray,
    ) -> "DenseDecoder":
        """Return a copy with ``whitener``, ``linear`` and ``max_energy`` for ``matrix``."""
        covariance = moments.covariance * (moments.scale / self.scale) ** 2
        whitener, linear = _compute_wiener_factors(
            matrix, covariance, noise_variance=noise_variance / self.scale**2, xp=np
        )
        standardized = (subsample_rows(signals, 20_000) - self.mean) / self.scale
        whitened = standardized @ (matrix.T @ whitener)
        max_energy = float(compute_row_energies(whitened).max())
        return replace(self, whitener=whitener, linear=linear, max_energy=max_energy)

    def decode_rows(self, X: NDArray, matrix: NDArray) -> tuple[NDArray, NDArray]:
        """Return the signals, and a column that marks rows within the energy limit.

        A measurement that is NaN is imputed by its conditional mean, given the others.
        """
        whitener = self.whitener
        assert whitener is not None
        assert self.linear is not None
        whitened = np.nan_to_num(X - matrix @ self.mean) / self.scale @ whitener
        for rows in generate_row_slices(len(X), whitener.size):
            missing_mask = np.isnan(X[rows])
            if missing_mask.any():
                missing = MissingIndices.from_mask(missing_mask)
                whitened[rows] = project_out_directions(
                    whitened[rows], missing.select_directions(whitener)
                )
        signals = np.empty((len(X), len(self.mean)))
        excess_gains = compute_excess_gains(whitened, self.max_energy)
        lower, upper = self._compute_standardized_bounds()
        values_per_row = 9 * len(self.mean) + len(self.weights[1])
        for rows in generate_row_slices(len(X), values_per_row):
            inputs = whitened[rows] / excess_gains[rows]
            estimates = self._apply_network(inputs, self.linear, self.weights, np)
            signals[rows] = np.clip(estimates, lower, upper)
        return self.mean + self.scale * excess_gains * signals, excess_gains == 1

    @property
    def cost(self) -> int:
        """The number of multiplications per row."""
        cells = CellGrid.from_grid(self.grid)
        dense_weights = self.weights[: 4 * N_RESIDUAL_BLOCKS + 4]
        cell_cost = math.prod(cells.cell_counts) * sum(map(math.prod, cells.layers))
        return sum(array.size for array in dense_weights) + N_CELL_CORRECTIONS * cell_cost

    def _apply_network[Array: Tensor](
        self, whitened: Array, linear: Array, weights: list[Array], xp: ModuleType
    ) -> Array:
        """Map ``whitened`` measurements to standardised signals, without clipping."""
        layers = iter(zip(weights[::2], weights[1::2], strict=True))

        def apply_next_layer(inputs: Tensor) -> Tensor:
            kernel, bias = next(layers)
            return xp.matmul(inputs, kernel) + bias

        hidden = apply_next_layer(whitened)
        for _ in range(N_RESIDUAL_BLOCKS):
            hidden = hidden + apply_next_layer(xp.maximum(apply_next_layer(hidden), 0))
        rows = xp.matmul(whitened, linear) + 0.3 * apply_next_layer(hidden)
        # Add `mean_pattern`, the mean signal minus its scalar mean, to the inputs of the
        # cell networks.
        mean_pattern = ((self.mean - self.mean.mean()) / self.scale).astype(np.float32)
        # Limit the standard deviation of `mean_pattern` to 1, the scale of `rows`.
        mean_pattern /= max(1, mean_pattern.std())
        cells = CellGrid.from_grid(self.grid)
        for _ in range(N_CELL_CORRECTIONS):
            uncentred = xp.add(rows, mean_pattern)
            rows = rows + cells.compute_correction(uncentred, apply_next_layer, xp)
        return rows

    def _compute_standardized_bounds(self) -> list[NDArray]:
        return [(bound - self.mean) / self.scale for bound in self.bounds]


def train_decoder(
    decoder: DenseDecoder,
    latent: NDArray,
    entries: str,
    moments: SignalMoments,
    noise_variance: float,
    validation_signals: NDArray,
    train_signals: NDArray,
    budget: TrainingBudget,
) -> tuple[DenseDecoder, NDArray, History]:
    """Train ``decoder`` and the ``latent`` matrix, (m, n), on the log mean squared error.

    Return the decoder and the latent matrix of the best epoch, and the history.
    """
    from skcsen._networks.backend import ops
    from skcsen._networks.function_model import train_function_model

    m, n = latent.shape
    scaled_variance = noise_variance / decoder.scale**2
    covariance = moments.covariance * (moments.scale / decoder.scale) ** 2
    covariance = covariance.astype(np.float32)
    step_cost = 3 * (BATCH_SIZE * decoder.cost + m * n * (n + m))
    default_n_steps = min(
        MAX_MULTIPLICATIONS / step_cost, MAX_PASSES * len(train_signals) / BATCH_SIZE
    )

    def make_examples(signals: NDArray, rng: np.random.Generator) -> TrainingPairs:
        """Return the inputs, ``[signal, measurement noise]``, and the targets."""
        targets = ((signals - decoder.mean) / decoder.scale).astype(np.float32)
        noise = rng.normal(0, scaled_variance**0.5, (len(targets), m))
        return np.hstack([targets, noise], dtype=np.float32), targets

    def predict_signals(batch: Tensor, variables: list[Tensor], _run: object) -> Tensor:
        matrix = realize_matrix(ops.reshape(variables[0], (m, n)), entries, ops)
        whitener, linear = _compute_wiener_factors(
            matrix, covariance, noise_variance=scaled_variance, xp=ops
        )
        X = ops.matmul(batch[:, :n], ops.transpose(matrix)) + batch[:, n:]
        whitened = ops.matmul(X, whitener)
        estimates = decoder._apply_network(whitened, linear, variables[1:], ops)
        bounds = decoder._compute_standardized_bounds()
        lower, upper = (bound.astype(np.float32) for bound in bounds)
        # Clip with a straight-through estimator, so that clipped `estimates` have nonzero
        # gradients.
        clipped = ops.minimum(ops.maximum(estimates, lower), upper)
        return estimates + ops.stop_gradient(clipped - estimates)

    def compute_loss(targets: Tensor, estimates: Tensor) -> Tensor:
        return ops.log(ops.mean(ops.square(estimates - targets), axis=1) + 1e-4)

    def draw_training_pairs(count: int) -> TrainingPairs:
        indices = budget.rng.integers(len(train_signals), size=count)
        return make_examples(train_signals[indices], budget.rng)

    config = TrainingConfig(
        draw=draw_training_pairs,
        validation=make_examples(validation_signals, np.random.default_rng(0)),
        batch_size=BATCH_SIZE,
        n_steps=math.ceil(budget.n_steps or default_n_steps),
        learning_rate=LEARNING_RATE,
        deadline=budget.deadline,
        steps_per_call=min(200, int(3e10 // step_cost)),
    )
    (flat_latent, *weights), _, history = train_function_model(
        predict_signals,
        arrays=[latent.ravel(), *decoder.weights],
        network=None,
        loss=compute_loss,
        config=config,
        rng=budget.rng,
        verbose=budget.verbose,
    )
    trained_latent = flat_latent.reshape(m, n).astype(float)
    return replace(decoder, weights=weights), trained_latent, history


def _compute_wiener_factors[Array: Tensor](
    matrix: Array, covariance: NDArray, noise_variance: float, xp: ModuleType
) -> tuple[Array, Array]:
    """Return the measurements' whitener, and the Wiener estimator from whitened rows.

    With ``L L' = A C A' + noise_variance * I`` for ``A = matrix`` and ``C = covariance``,
    they are ``inv(L)'``, (m, m), and ``inv(L) A C``, (m, n).
    """
    cross_covariance = xp.matmul(matrix, covariance)
    signal_covariance = xp.matmul(cross_covariance, xp.transpose(matrix))
    # The relative loading of 1e-6 keeps the Cholesky factorisation stable in float32.
    loading = noise_variance + 1e-6 * xp.diagonal(signal_covariance) + 1e-9
    inverse_factor = xp.linalg.inv(xp.linalg.cholesky(signal_covariance + xp.diag(loading)))
    return xp.transpose(inverse_factor), xp.matmul(inverse_factor, cross_covariance)
