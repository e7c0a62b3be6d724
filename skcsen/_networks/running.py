"""Run networks whose weights are stored outside Keras, as NumPy arrays.

Compilation takes seconds for each model and batch shape. All estimators therefore share a
small pool of compiled models, and inputs are padded to a few batch shapes.
"""

import importlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from skcsen._base.arrays import get_array_module
from skcsen._base.progress import print_compile_notice
from skcsen._base.threads import count_threads, is_worker, map_on_threads
from skcsen._base.types import Shape
from skcsen._networks.architectures import build_model
from skcsen._networks.backend import (
    check_not_forked,
    is_jax_on_cpu,
    keras,
    use_full_precision,
)
from skcsen._networks.network import NetworkState, compute_batch_size

Weights = list[NDArray]

#: The maximum number of input values per batch on an accelerator: about 0.4 GiB of image
#: denoiser activations, at 200 bytes per pixel.
MAX_DEVICE_BATCH_VALUES = 2**21
#: The maximum number of rows in one batch on a device.
MAX_DEVICE_BATCH_SIZE = 64


@dataclass(eq=False)
class ModelRunner:
    """A pooled model, with the loss that it is compiled for and its current weights."""

    cache_key: tuple  # the task, the architecture and its settings
    model: keras.Model
    loss: Callable | None = None
    loaded_weights: Weights = field(default_factory=list)
    #: The ``IterationLoop`` models that call ``model``, keyed by ``anneals``.
    loops: dict[bool, keras.Model] = field(default_factory=dict)
    compiled_functions: dict[Shape, Callable] = field(default_factory=dict)

    def call(self, input_shape: Shape) -> Callable[[NDArray], NDArray]:
        """Return the model as a thread-safe JAX function, compiled for ``input_shape``."""
        weights = [variable.value for variable in self.model.trainable_variables]
        if input_shape not in self.compiled_functions:
            jitted = importlib.import_module("jax").jit(self.model.stateless_call)
            lowered = jitted.lower(weights, [], np.empty(input_shape, np.float32))
            self.compiled_functions[input_shape] = lowered.compile()
        compiled_function = self.compiled_functions[input_shape]
        return lambda inputs: compiled_function(weights, [], inputs)[0]

    def load_weights(self, weights: Weights) -> None:
        """Copy ``weights`` into the model, unless they equal ``loaded_weights``."""
        if self.loaded_weights and all(map(np.array_equal, self.loaded_weights, weights)):
            return
        self.loaded_weights = []
        copies = [np.array(array) for array in weights]
        self.model.set_weights(copies)
        self.loaded_weights = copies


_idle_runners: deque[ModelRunner] = deque(maxlen=8)
_pool_lock = threading.Lock()


@contextmanager
def acquire_runner(
    network: NetworkState, fresh: "keras.Model | None" = None
) -> Iterator[ModelRunner]:
    """Take a runner from the pool for one thread's exclusive use, and return it on exit.

    ``fresh`` is a newly built model, which is used if the pool has no match. With a user's
    architecture it is always used: that function may build a different model at each call,
    and its model may hold random state in addition to its weights.
    """
    check_not_forked()
    cache_key = (network.task, network.architecture, tuple(network.settings))
    with _pool_lock:
        matches = [runner for runner in _idle_runners if runner.cache_key == cache_key]
        if matches:
            _idle_runners.remove(matches[-1])
    has_custom_model = fresh is not None and callable(network.architecture)
    if matches and not has_custom_model:
        runner = matches[-1]
    else:
        model = build_model(network, np.random.default_rng(0)) if fresh is None else fresh
        runner = ModelRunner(cache_key, model)
    with use_full_precision():
        yield runner
    # An exception skips the return of `runner` to the pool, since the model may be
    # partially updated. A FunctionModel (task "formula") holds the data of one fit, and is
    # never pooled.
    if network.task != "formula":
        with _pool_lock:
            _idle_runners.append(runner)


def map_batches(
    function: Callable[..., NDArray], *arrays: NDArray, row_cost: int | None = None
) -> NDArray:
    """Apply ``function`` to float32 batches of ``arrays``, padded to one of two sizes.

    ``row_cost`` is the work per row, as a number of atoms, which sets the batch sizes. The
    default is the number of columns of the first array.
    """
    n_rows = len(arrays[0])
    row_cost = row_cost or arrays[0].shape[1]
    # `small_size` is the batch size whose compute time roughly equals the per-call
    # overhead.
    small_size = compute_batch_size(row_cost, 2**10, 64)
    large_size = compute_batch_size(row_cost, 2**17 if is_jax_on_cpu() else 2**18, 512)
    outputs = []
    start = 0
    while start < n_rows:
        batch_size = small_size if n_rows - start <= 4 * small_size else large_size
        row_count = min(batch_size, n_rows - start)
        batches = [np.zeros((batch_size, *array.shape[1:]), np.float32) for array in arrays]
        for batch, array in zip(batches, arrays, strict=True):
            batch[:row_count] = array[start : start + row_count]
        outputs.append(function(*batches)[:row_count])
        start += batch_size
    return np.concatenate(outputs)


def run_on_device(runner: ModelRunner, rows: NDArray) -> NDArray:
    """Apply a model to a JAX array, in bounded batches whose size is a power of two."""
    xp = get_array_module(rows)
    row_count, width = rows.shape
    max_batch_size = compute_batch_size(
        width, MAX_DEVICE_BATCH_VALUES, MAX_DEVICE_BATCH_SIZE
    )
    batch_size = min(max_batch_size, 1 << (row_count - 1).bit_length())
    run_model = runner.call((batch_size, width))
    padded = xp.pad(rows, [(0, -row_count % batch_size), (0, 0)])
    outputs = [run_model(batch) for batch in xp.split(padded, len(padded) // batch_size)]
    return xp.concatenate(outputs)[:row_count]


def run_network(network: NetworkState, inputs: NDArray) -> NDArray:
    """Return the outputs of ``network`` for ``inputs``, (n_samples, n_inputs).

    If ``inputs`` is a JAX array, the outputs stay on its device.
    """
    print_compile_notice()  # Prints a message only on the first call in a process.
    with acquire_runner(network) as runner:
        runner.load_weights(network.weights)
        if get_array_module(inputs) is not np:
            return run_on_device(runner, inputs)
        if network.task == "imaging" and is_jax_on_cpu():
            # XLA runs one image's convolutions on one core, so parallelise over images.
            run_model = runner.call((1, inputs.shape[1]))
            planes = inputs.astype(np.float32)
            n_threads = 1 if is_worker() else count_threads(-1)
            outputs = map_on_threads(
                lambda plane: np.array(run_model(plane[None])), planes, n_threads
            )
            return np.concatenate(list(outputs))
        return map_batches(runner.model.predict_on_batch, inputs)
