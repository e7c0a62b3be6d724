"""Express proxies, networks and solvers with Keras's built-in layers, for export.

``is_split`` means that a row holds the real parts of complex values, then the imaginary
parts.
"""

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skcsen._base.arrays import (
    CoordinateTransform,
    convert_to_real_matrix,
    is_complex,
    split_complex_parts,
)
from skcsen._base.types import Shape, Tensor
from skcsen._mixture.decoder import MixtureDecoder
from skcsen._mixture.regression import MIN_WEIGHT, ComponentRegressions
from skcsen._networks.architectures import build_model
from skcsen._networks.backend import keras, ops
from skcsen._networks.iterations import (
    N_ANNEALING_STEPS,
    IterationSettings,
    IterationState,
    NetworkVAMP,
)
from skcsen._networks.layers import PointwiseLogOdds, SubpixelShift
from skcsen._networks.network import NetworkState
from skcsen._solvers.problem import WhitenedProblem
from skcsen._solvers.unrolled import N_ITERATIONS, UnrolledVAMP

if TYPE_CHECKING:
    from skcsen.priors._denoiser import NetworkDenoiser


def _apply_einsum(
    equation: str, rows: Tensor, kernel: NDArray, output_shape: Shape
) -> Tensor:
    """Contract ``rows`` with a constant ``kernel``, which is saved as a weight."""
    layer = keras.layers.EinsumDense(equation, output_shape, kernel_initializer="zeros")
    outputs = layer(rows)
    layer.set_weights([kernel])
    return outputs


def make_shared_product(kernel: NDArray) -> Callable[[Tensor], Tensor]:
    """Return a layer that multiplies by ``kernel``. All its calls share one weight."""
    layer = keras.layers.Dense(kernel.shape[1], use_bias=False, kernel_initializer="zeros")
    layer.build((None, len(kernel)))
    layer.set_weights([kernel])
    return layer


def build_stock_model(network: NetworkState) -> keras.Model:
    """Build a trained ``network`` with Keras's built-in convolution and pooling layers."""
    model = build_model(network, np.random.default_rng(0), stock=True)
    model.set_weights(network.weights)
    for layer in model.layers:
        # LayerFactory's initializers are closures, which Keras cannot serialise.
        if hasattr(layer, "kernel_initializer"):
            layer.kernel_initializer = keras.initializers.Zeros()
    return model


def _apply_matrix(rows: Tensor, kernel: NDArray) -> Tensor:
    return make_shared_product(kernel)(rows)


def _apply_affine(rows: Tensor, function: Callable, is_split: bool) -> Tensor:
    """Apply an affine NumPy ``function``, from its values at 0 and at the basis vectors."""
    n = rows.shape[1] // (1 + is_split)
    imaginary_basis = [1j * np.eye(n)] if is_split else []
    values = function(np.vstack([np.zeros(n), np.eye(n), *imaginary_basis]))
    values = split_complex_parts(values) if is_complex(values) else values
    return _apply_matrix(rows, values[1:] - values[0]) + _cast_to_float32(values[0])


def _cast_to_float32(values: ArrayLike) -> NDArray:
    return np.asarray(values, np.float32)


def _compute_nonzero_indicator(rows: Tensor) -> Tensor:
    """Return a column that is 0 for a row of zeros, and otherwise 1."""
    return ops.sign(ops.max(ops.abs(rows), axis=1, keepdims=True))


def normalize_rows(rows: Tensor) -> Tensor:
    """Scale each row to unit norm."""
    norms = ops.sqrt(ops.sum(rows * rows, axis=1, keepdims=True))
    return rows / ops.maximum(norms, 1e-30)


def _compute_magnitudes(rows: Tensor) -> Tensor:
    """Return the magnitudes of split complex ``rows``."""
    real, imaginary = ops.split(rows, 2, axis=1)
    return ops.sqrt(real * real + imaginary * imaginary)


def apply_linear_proxy(rows: Tensor, components: NDArray) -> Tensor:
    """Return ``rows @ components.T``, or its magnitudes if ``components`` is complex."""
    if is_complex(components):
        return _compute_magnitudes(
            _apply_matrix(rows, convert_to_real_matrix(components).T)
        )
    return _apply_matrix(rows, components.T)


def apply_learned_proxy(rows: Tensor, decoder: MixtureDecoder) -> Tensor:
    """Return the posterior means of a Gaussian mixture ``decoder``, or their magnitudes."""
    rows = rows / decoder.inputs.scale
    means = _compute_mixture_means(rows, decoder.regressions)
    means = _compute_magnitudes(means) if decoder.outputs.is_split else means
    return means * decoder.outputs.scale * _compute_nonzero_indicator(rows)


def apply_vamp_proxy(
    rows: Tensor,
    coordinates: CoordinateTransform,
    make_vamp: Callable[[ModuleType], UnrolledVAMP],
    is_split: bool,
    mixture: MixtureDecoder | None,
) -> Tensor:
    """Apply unrolled VAMP, and blend uncertain rows with the estimate of ``mixture``."""
    vamp = make_vamp(ops)
    state, excess_gains = vamp.start(_apply_affine(rows, coordinates.transform, is_split))
    # Reuse `step_model` for all iterations, so that the VAMP constants are stored only
    # once.
    step_inputs = [keras.Input(tensor.shape[1:]) for tensor in state]
    step_outputs = [ops.copy(tensor) for tensor in vamp.step(step_inputs)]
    step_model = keras.Model(step_inputs, step_outputs)
    for _ in range(N_ITERATIONS):
        state = step_model(state)
    mixture_estimate = apply_learned_proxy(rows, mixture) if mixture else None
    proxies = vamp.compute_outputs(state, excess_gains, mixture_estimate)
    return proxies * _compute_nonzero_indicator(rows)


def recover_signals(
    rows: Tensor,
    is_split: bool,
    problem: WhitenedProblem,
    denoiser: "NetworkDenoiser",
    settings: IterationSettings,
) -> Tensor:
    """Apply a fixed number of ``NetworkVAMP`` steps, and return the signals."""
    statistics = problem.statistics
    left_vectors, constants = denoiser.constants_getter(settings.anneals)
    model = build_stock_model(denoiser.network)
    iterations = NetworkVAMP(model, denoiser.layout, constants, ops)

    whitened = _apply_affine(rows, statistics.coordinates.transform, is_split)
    energy = ops.sum(whitened * whitened, axis=1, keepdims=True)
    # Scale rows down so that `energy` is at most 2 * statistics.max_energy.
    excess_energy = ops.maximum(energy / (2 * statistics.max_energy), 1.0)
    min_noise = statistics.min_noise / denoiser.noise_scale / excess_energy
    power = energy / excess_energy / (whitened.shape[1] * denoiser.scale**2)
    max_noise = min_noise if statistics.is_noise_known else power
    measurement_offset = denoiser.split(denoiser.centres[None] @ denoiser.atoms)[0]
    centred = whitened / ops.sqrt(excess_energy) - _cast_to_float32(measurement_offset)
    X = _apply_matrix(centred, left_vectors)

    state = iterations.start(X, min_noise=min_noise, max_noise=max_noise, settings=settings)
    step_inputs = IterationState(*(keras.Input(tensor.shape[1:]) for tensor in state))
    step_outputs = iterations.step(step_inputs, settings.anneals)
    step_model = keras.Model(list(step_inputs), list(step_outputs))
    for _ in range(N_ANNEALING_STEPS if settings.anneals else settings.n_steps):
        state = IterationState(*step_model(list(state)))

    n_parts = denoiser.layout.n_parts
    gains = problem.gains
    code_scales = _cast_to_float32(np.tile(denoiser.scale / gains, n_parts))
    code_offsets = _cast_to_float32(denoiser.split(denoiser.centres[None] / gains)[0])
    codes = (state.means * code_scales + code_offsets) * ops.sqrt(excess_energy)
    codes = ops.relu(codes) if statistics.positive else codes
    if problem.whitened_model.dictionary is None and statistics.error_estimator is None:
        return codes

    # `compute_signals` is linear in the codes, and affine in the measurements.
    zero_measurements = np.zeros((1, rows.shape[1] // (1 + is_split)))
    zero_codes = np.zeros((1, len(gains)))
    signal_offset = problem.compute_signals(zero_measurements, zero_codes)

    def compute_code_term(codes: NDArray) -> NDArray:
        return problem.compute_signals(zero_measurements, codes) - signal_offset

    def compute_measurement_term(measurements: NDArray) -> NDArray:
        return problem.compute_signals(measurements, zero_codes)

    signals = _apply_affine(codes, compute_code_term, is_split=n_parts == 2)
    if statistics.error_estimator is None:
        return signals
    return signals + _apply_affine(rows, compute_measurement_term, is_split)


def keep_top_values(values: Tensor, count: int) -> Tensor:
    """Zero all but the top ``count`` values of each row. Ties go to the lowest index."""
    top_indices = ops.cast(ops.top_k(values, count)[1], "float32")
    column_indices = _cast_to_float32(np.arange(values.shape[1]))
    index_differences = ops.expand_dims(top_indices, 2) - column_indices
    mask = ops.sum(1.0 - ops.sign(ops.abs(index_differences)), axis=1)
    return values * mask


def _compute_mixture_means(rows: Tensor, mixture: ComponentRegressions) -> Tensor:
    """Return the posterior means of ``ComponentRegressions``, using all components."""
    n_components, n_levels, m = mixture.precisions.shape
    rotated_means = np.einsum("km,kmj->kj", mixture.means_x.astype(float), mixture.axes)
    rotated = _apply_matrix(rows, mixture.axes.transpose(1, 0, 2).reshape(m, -1))
    rotated = ops.reshape(rotated, (-1, n_components, m)) - _cast_to_float32(rotated_means)
    distances = _apply_einsum(
        "bkm,klm->bkl", rotated * rotated, mixture.precisions, (n_components, n_levels)
    )
    slope, offsets = mixture.compute_score_terms()
    log_distances = ops.log(distances + mixture.degrees_of_freedom)
    log_weights = log_distances * slope + _cast_to_float32(offsets)
    log_weights = log_weights - ops.max(log_weights, axis=(1, 2), keepdims=True)
    weights = ops.exp(ops.maximum(log_weights, -50.0))

    component_weights = ops.sum(weights, axis=2)
    threshold = MIN_WEIGHT * ops.max(component_weights, axis=1, keepdims=True)
    responsibilities = ops.relu(component_weights - threshold)
    responsibilities = responsibilities / ops.sum(responsibilities, axis=1, keepdims=True)
    weights = weights * ops.expand_dims(responsibilities / component_weights, 2)

    gains = _apply_einsum("bkl,klm->bkm", weights, mixture.precisions, (n_components, m))
    weighted_residuals = ops.reshape(rotated * gains, (-1, n_components * m))
    loadings = mixture.loadings.reshape(n_components * m, -1)
    corrections = _apply_matrix(weighted_residuals, loadings)
    return corrections + _apply_matrix(responsibilities, mixture.means_y)


def predict_probabilities(proxies: Tensor, model: keras.Model, rectified: bool) -> Tensor:
    """Apply a scoring ``model``, with its custom layers inlined as Keras operations."""

    def call_layer(layer: keras.Layer, *inputs: Tensor, **options: object) -> Tensor:
        if isinstance(layer, PointwiseLogOdds):
            slopes, offsets = layer.get_weights()
            return layer.compute_log_odds(inputs[0], slopes, offsets)
        if isinstance(layer, SubpixelShift):
            return layer.shift_maps(inputs[0], layer.get_weights()[0], np)
        return layer(*inputs, **options)

    inlined_model = keras.models.clone_model(
        model, clone_function=lambda layer: layer, call_function=call_layer
    )
    scores = inlined_model(proxies)
    outputs = ops.clip(scores, 0.0, 1.0) if rectified else ops.sigmoid(scores)
    return outputs * _compute_nonzero_indicator(proxies)
