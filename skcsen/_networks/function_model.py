"""Train the parameters of a function, which may call a network and NumPy."""

import importlib
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skcsen._base.types import Tensor
from skcsen._networks.architectures import build_model
from skcsen._networks.backend import is_jax_on_cpu, keras, ops, use_build_defaults
from skcsen._networks.network import History, NetworkState, TrainingConfig
from skcsen._networks.running import Weights
from skcsen._networks.training import train_network


class FunctionModel(keras.Model):
    """A model that computes ``function(inputs, parameters, run_model)``.

    ``parameters`` are trainable tensors with the shapes of ``arrays``, and ``run_model``
    applies ``image_model`` to planes.
    """

    def __init__(
        self, function: Callable, arrays: Weights, image_model: "keras.Model | None"
    ) -> None:
        super().__init__()
        self.function = function
        self.image_model = image_model
        self.arrays = [self.add_weight(array.shape, "zeros") for array in arrays]
        self.built = True
        # TensorFlow's XLA compiler does not support NumPy callbacks.
        self.supports_jit = keras.backend.backend() != "tensorflow"

    def call(self, inputs: Tensor) -> Tensor:
        """Return the function's outputs, (batch, n_outputs)."""
        parameters = [ops.convert_to_tensor(variable) for variable in self.arrays]
        return self.function(inputs, parameters, wrap_image_model(self.image_model))


def wrap_image_model(model: keras.Model) -> Callable[[Tensor], Tensor]:
    """Wrap a model of flat rows to map (n, height, width) to (n, height, width, 2)."""

    def run_model(planes: Tensor) -> Tensor:
        outputs = model(ops.reshape(planes, (-1, math.prod(planes.shape[1:]))))
        return ops.reshape(outputs, (-1, *planes.shape[1:], 2))

    return run_model


def train_function_model(
    function: Callable,
    arrays: Weights,
    network: NetworkState | None,
    loss: Callable,
    config: TrainingConfig,
    rng: np.random.Generator,
    verbose: bool | None,
) -> tuple[Weights, Weights, History]:
    """Train a :class:`FunctionModel`, starting from ``arrays`` and ``network.weights``.

    Return the arrays and the network's weights at the best epoch, and the history.
    """
    with use_build_defaults():
        image_model = build_model(network, rng) if network else None
        model = FunctionModel(function, arrays, image_model)
    model.set_weights([*arrays, *(network.weights if network else [])])
    batches, validation, schedule = config.make_training_inputs()
    result = train_network(
        NetworkState(function, (), None, "formula"),
        model,
        loss=loss,
        batches=batches,
        validation=validation,
        schedule=schedule,
        rng=rng,
        verbose=verbose,
    )
    weights = result.network.weights
    return weights[: len(arrays)], weights[len(arrays) :], result.history


def apply_host_affine(
    apply_affine: Callable, apply_linear: Callable, rows: Tensor, *constants: Tensor
) -> Tensor:
    """Compute ``apply_affine(rows, *constants)`` in NumPy, differentiably in ``rows``.

    ``apply_linear`` multiplies by the Jacobian, which must be symmetric.
    """

    @ops.custom_gradient
    def attach_gradient(rows: Tensor) -> tuple[Tensor, Callable]:
        """Return zeros, whose gradient is that of the affine map."""

        def compute_gradient(*args: Tensor, upstream: Tensor | None = None) -> Tensor:
            return _call_on_host(apply_linear, args[0] if upstream is None else upstream)

        return ops.zeros_like(rows), compute_gradient

    outputs = _call_on_host(apply_affine, ops.stop_gradient(rows), *constants)
    return outputs + attach_gradient(rows)


def _call_on_host(function: Callable, *tensors: Tensor) -> Tensor:
    """Call a NumPy ``function`` whose result has the shape of its first argument."""
    backend = importlib.import_module(keras.backend.backend())
    output_shape = tensors[0].shape

    def call_function(*arrays: ArrayLike) -> NDArray:
        return function(*map(np.asarray, arrays)).astype(np.float32)

    def write_output(_context: object, output: ArrayLike, *buffers: ArrayLike) -> None:
        np.asarray(output)[...] = call_function(*buffers)

    if backend.__name__ == "jax":
        output_type = backend.ShapeDtypeStruct(output_shape, np.float32)
        if not is_jax_on_cpu():
            return backend.pure_callback(call_function, output_type, *tensors)
        # Use buffer_callback on a CPU, where pure_callback deadlocks by copying large
        # arguments on the thread that waits for the callback.
        module = importlib.import_module("jax.experimental.buffer_callback")
        return module.buffer_callback(write_output, output_type)(*tensors)
    if backend.__name__ == "torch":
        return ops.convert_to_tensor(call_function(*map(ops.convert_to_numpy, tensors)))
    outputs = backend.numpy_function(call_function, tensors, "float32")
    return backend.ensure_shape(outputs, output_shape)
