"""Build the Keras models. A scoring model maps proxies, (batch, n_atoms), to scores.

CSEN1 and CSEN2 are the networks of Yamac, Ahishali, Kiranyaz and Gabbouj (2023).
"""

import importlib
import math
import random
from collections.abc import Callable
from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import apply_leaky_relu
from skcsen._base.fitting import draw_seed
from skcsen._base.supports import estimate_active_rate
from skcsen._base.types import Shape, Tensor
from skcsen._networks import denoiser, images
from skcsen._networks.backend import is_jax_on_cpu, keras, ops, use_build_defaults
from skcsen._networks.layers import (
    LAMPLayer,
    PointwiseLogOdds,
    SubpixelShift,
    compress_range,
)
from skcsen._networks.network import NetworkState
from skcsen._networks.posterior import DenoiserLayout

#: An alias for type annotations in the packages that must not import Keras.
type Model = keras.Model
#: A callable ``architecture``, which maps an input shape to a Keras model.
type ModelBuilder = Callable[[Shape], keras.Model]


def build_model(
    network: NetworkState, rng: np.random.Generator, *, stock: bool = False
) -> keras.Model:
    """Build the model of ``network``, with initial weights drawn from ``rng``.

    With ``stock=True``, the model uses Keras's built-in convolution and pooling layers even
    for JAX on a CPU, where those of ``xla_layers`` are the default.
    """
    architecture = network.architecture
    settings = network.settings
    with use_build_defaults():
        if architecture == "lamp":
            X = keras.Input(settings[1:2])
            return keras.Model(X, LAMPLayer(*settings)(X))
        layer_module = keras.layers
        if is_jax_on_cpu() and not stock:
            layer_module = importlib.import_module("skcsen._networks.xla_layers")
        if network.task == "denoising":
            layout = DenoiserLayout(*settings)
            factory = LayerFactory(layout.n_rows == 1, rng, layer_module)
            return _build_denoiser(architecture, layout, factory)
        inputs = keras.Input((math.prod(settings),))
        if network.task == "imaging":
            maps = keras.layers.Reshape((*settings, 1))(inputs)
            outputs = images.apply_unet(maps, LayerFactory(False, rng, layer_module))
            return keras.Model(inputs, keras.layers.Flatten()(outputs))
        if callable(architecture):
            maps = keras.layers.Reshape((*settings, 1))(inputs)
            scores = _compute_custom_log_odds(architecture, maps, draw_seed(rng))
        else:
            height, width = (1, *settings)[-2:]
            maps = keras.layers.Reshape((height, width, 1))(inputs)
            factory = LayerFactory(height == 1, rng, layer_module)
            scores = ARCHITECTURES[architecture](maps, factory)
        return keras.Model(inputs, keras.layers.Reshape(inputs.shape[1:])(scores))


def _build_denoiser(
    architecture: str | ModelBuilder, layout: DenoiserLayout, factory: "LayerFactory"
) -> keras.Model:
    """Build a denoising model whose backbone is the U-Net, or the user's model."""

    def apply_backbone(maps: Tensor) -> Tensor:
        if not callable(architecture):
            return denoiser.apply_unet(maps, factory, layout)
        maps = maps[:, 0] if factory.is_1d else maps
        _, features = _build_custom_model(architecture, maps, draw_seed(factory.rng))
        if features.shape[:-1] != maps.shape[:-1]:
            raise ValueError(
                f"architecture must keep the grid shape {maps.shape[1:-1]} on all but the "
                f"channel axis; got output shape {features.shape[1:]} for input shape "
                f"{maps.shape[1:]}."
            )
        return factory.apply_dense(features, layout.n_outputs, gain=0)

    inputs = keras.Input((layout.n_atoms * (layout.n_parts + 1),))
    outputs = denoiser.predict_prior_parameters(inputs, layout, apply_backbone)
    return keras.Model(inputs, outputs)


class LayerFactory:
    """Creates and applies layers on a 1-D or 2-D grid, with weights drawn from ``rng``.

    A 1-D grid is a 2-D grid of height 1, whose kernels have height 1. ``layer_module``
    provides the classes of the convolution and pooling layers.
    """

    def __init__(
        self, is_1d: bool, rng: np.random.Generator, layer_module: ModuleType
    ) -> None:
        self.is_1d = is_1d
        self.rng = rng
        self.layer_module = layer_module

    def apply_conv(
        self,
        x: Tensor,
        n_filters: int,
        kernel_size: int,
        activation: str | None = "relu",
        *,
        stride: int = 1,
        transposed: bool = False,
        gain: float = 1.0,
        bias_initializer: str | keras.initializers.Initializer = "zeros",
        name: str | None = None,
    ) -> Tensor:
        """Apply a new convolution, with a Glorot-uniform kernel scaled by ``gain``."""
        module = self.layer_module
        layer_class = module.Conv2DTranspose if transposed else module.Conv2D
        layer = layer_class(
            n_filters,
            self._expand_size(kernel_size),
            strides=self._expand_size(stride),
            padding="same",
            data_format="channels_last",
            activation=activation,
            kernel_initializer=self._make_glorot_initializer(gain),
            bias_initializer=bias_initializer,
            name=name,
        )
        return layer(x)

    def apply_dense(
        self, x: Tensor, n_units: int, activation: str | None = None, gain: float = 1.0
    ) -> Tensor:
        """Apply a new dense layer, with a Glorot-uniform kernel scaled by ``gain``."""
        initializer = self._make_glorot_initializer(gain)
        return keras.layers.Dense(n_units, activation, kernel_initializer=initializer)(x)

    def apply_max_pool(self, x: Tensor) -> Tensor:
        """Downsample ``x`` by a factor of 2, with max-pooling."""
        pool_size = self._expand_size(2)
        return self.layer_module.MaxPooling2D(pool_size, data_format="channels_last")(x)

    def pad_to_multiple(self, x: Tensor, multiple: int) -> Tensor:
        """Append zeros to each grid axis until ``multiple`` divides its length."""
        row_multiple, column_multiple = self._expand_size(multiple)
        row_padding = -x.shape[1] % row_multiple
        column_padding = -x.shape[2] % column_multiple
        return ops.pad(x, [(0, 0), (0, row_padding), (0, column_padding), (0, 0)])

    def _make_glorot_initializer(self, gain: float) -> Callable[[Shape, str], NDArray]:
        def draw_kernel(shape: Shape, dtype: str) -> NDArray:
            limit = np.sqrt(6 / (math.prod(shape[:-2]) * (shape[-2] + shape[-1])))
            return (gain * self.rng.uniform(-limit, limit, shape)).astype(dtype)

        return draw_kernel

    def _expand_size(self, size: int) -> tuple[int, int]:
        """Return the height and width of a kernel or stride of ``size`` on this grid."""
        return (1 if self.is_1d else size, size)


def _crop_to_match(x: Tensor, reference: Tensor) -> Tensor:
    return x[:, : reference.shape[1], : reference.shape[2]]


def apply_compact_architecture(x: Tensor, factory: LayerFactory) -> Tensor:
    """Return the pointwise log-odds plus a small U-Net's output, which is initially 0."""
    log_odds = PointwiseLogOdds(name="pointwise")(x)
    features = ops.concatenate([compress_range(x) / 2, log_odds / 4], axis=-1)
    features = factory.pad_to_multiple(features, 4)
    fine_maps = factory.apply_conv(features, 24, 6, stride=2, gain=2)
    coarse_maps = factory.apply_conv(factory.apply_max_pool(fine_maps), 24, 3)
    coarse_maps += factory.apply_conv(coarse_maps, 24, 3)
    fine_maps += factory.apply_conv(coarse_maps, 24, 2, stride=2, transposed=True)
    correction = factory.apply_conv(
        fine_maps, 1, 6, activation=None, stride=2, transposed=True, gain=0
    )
    return log_odds + _crop_to_match(correction, x)


def apply_slim_architecture(x: Tensor, factory: LayerFactory) -> Tensor:
    """Return the rectified proxy plus two convolutions' output, which is initially 0."""
    rectified = apply_leaky_relu(x, ops)
    maps = factory.apply_conv(x, 8, 3)
    return rectified + factory.apply_conv(maps, 1, 3, activation=None, gain=0)


def apply_csen1(x: Tensor, factory: LayerFactory) -> Tensor:
    """Apply CSEN1: three 3x3 convolutions."""
    maps = factory.apply_conv(x, 48, 3)
    maps = factory.apply_conv(maps, 24, 3)
    return factory.apply_conv(maps, 1, 3, activation=None, name="scores")


def apply_csen2(x: Tensor, factory: LayerFactory) -> Tensor:
    """Apply CSEN2: CSEN1 with max-pooling and a transposed convolution."""
    maps = factory.apply_conv(factory.pad_to_multiple(x, 2), 48, 3)
    maps = factory.apply_max_pool(maps)
    maps = factory.apply_conv(maps, 24, 3, stride=2, transposed=True)
    maps = factory.apply_conv(maps, 24, 3)
    scores = factory.apply_conv(maps, 1, 3, activation=None, name="scores")
    return _crop_to_match(scores, x)


def apply_reconnet(x: Tensor, factory: LayerFactory) -> Tensor:
    """Apply the two blocks of ReconNet (Kulkarni et al., 2016), without its denoiser."""
    # Initialise the first block's single ReLU output channel with a positive bias, so that
    # gradients propagate to the earlier layers.
    positive_bias = keras.initializers.Constant(0.5)
    maps = factory.apply_conv(x, 64, 11)
    maps = factory.apply_conv(maps, 32, 1)
    maps = factory.apply_conv(maps, 1, 7, bias_initializer=positive_bias)
    maps = factory.apply_conv(maps, 64, 11)
    maps = factory.apply_conv(maps, 32, 1)
    return factory.apply_conv(maps, 1, 7, activation=None, name="scores")


def _apply_operational_layer(
    x: Tensor,
    factory: LayerFactory,
    n_filters: int,
    *,
    activation: str | None = "tanh",
    stride: int = 1,
    transposed: bool = False,
    name: str | None = None,
) -> Tensor:
    """Convolve the first three powers of ``x``, then shift each output channel."""
    powers = ops.concatenate([x, x * x, x * x * x], axis=-1)
    shift_layer = SubpixelShift()
    maps = factory.apply_conv(
        powers, n_filters, 3, activation, stride=stride, transposed=transposed, name=name
    )
    return shift_layer(maps)


def apply_osen1(x: Tensor, factory: LayerFactory) -> Tensor:
    """Apply CSEN1 with operational layers."""
    # tanh maps `x` to [-1, 1], which bounds the powers of `x` in the operational layer.
    maps = _apply_operational_layer(ops.tanh(x / 3), factory, 48)
    maps = _apply_operational_layer(maps, factory, 24)
    return _apply_operational_layer(maps, factory, 1, activation=None, name="scores")


def apply_osen2(x: Tensor, factory: LayerFactory) -> Tensor:
    """Apply CSEN2 with operational layers."""
    maps = ops.tanh(factory.pad_to_multiple(x, 2) / 3)
    maps = factory.apply_max_pool(_apply_operational_layer(maps, factory, 48))
    maps = _apply_operational_layer(maps, factory, 24, stride=2, transposed=True)
    maps = _apply_operational_layer(maps, factory, 24)
    scores = _apply_operational_layer(maps, factory, 1, activation=None, name="scores")
    return _crop_to_match(scores, x)


ARCHITECTURES = {
    "compact": apply_compact_architecture,
    "slim": apply_slim_architecture,
    "csen1": apply_csen1,
    "csen2": apply_csen2,
    "reconnet": apply_reconnet,
    "osen1": apply_osen1,
    "osen2": apply_osen2,
}


def _build_custom_model(
    builder: ModelBuilder, maps: Tensor, seed: int
) -> tuple[keras.Model, Tensor]:
    """Build the user's model under ``seed``. Return it and its outputs for ``maps``."""
    # Seed the global `random` generator, from which Keras seeds layers with seed=None.
    previous_state = random.getstate()
    random.seed(seed)
    try:
        model = builder(tuple(maps.shape[1:]))
        if not isinstance(model, keras.Model):
            raise TypeError(
                f"architecture must return a Keras model; got {type(model).__name__}."
            )
        return model, model(maps)
    finally:
        random.setstate(previous_state)


def _compute_custom_log_odds(builder: ModelBuilder, maps: Tensor, seed: int) -> Tensor:
    """Apply the user's model to ``maps``, and invert its final sigmoid if it has one."""
    model, scores = _build_custom_model(builder, maps, seed)
    input_shape = tuple(maps.shape[1:])
    if math.prod(scores.shape[1:]) != math.prod(input_shape):
        raise ValueError(
            f"architecture must output one score per atom ({math.prod(input_shape)} "
            f"values for input shape {input_shape}); got output shape "
            f"{tuple(scores.shape[1:])}."
        )
    reshape_classes = (keras.layers.Reshape, keras.layers.Flatten, keras.layers.Cropping2D)
    layers = [layer for layer in model.layers if not isinstance(layer, reshape_classes)]
    if layers and getattr(layers[-1], "activation", None) is keras.activations.sigmoid:
        scores = ops.log(scores + 1e-7) - ops.log(1 - scores + 1e-7)
    return scores


def initialize_from_data(
    model: keras.Model,
    proxies: NDArray,
    masks: NDArray,
    rectified: bool,
    rng: np.random.Generator,
) -> None:
    """Calibrate the pointwise layer, or set the output bias from the masks' active rate."""
    for layer in model.layers:
        if isinstance(layer, PointwiseLogOdds):
            layer.calibrate_log_odds(proxies, masks, rng)
        elif layer.name == "scores":
            rate = estimate_active_rate(masks)
            layer.bias.assign([rate if rectified else np.log(rate / (1 - rate))])


def initialize_positive_scores(model: keras.Model) -> None:
    """Set the output bias to 1, so that a final ReLU has a non-zero gradient."""
    for layer in model.layers:
        if layer.name == "scores":
            layer.bias.assign([1.0])
