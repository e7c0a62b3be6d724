"""Import Keras with an installed backend, and manage the backend's global settings."""

import importlib
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from skcsen._base.fitting import draw_seed
from skcsen._base.progress import exclude_compile_time
from skcsen._networks.backend_selection import choose_backend

if "keras" not in sys.modules:
    os.environ["KERAS_BACKEND"] = choose_backend()
    # Disable XLA preallocation, with which the first worker process of a parallel search
    # would reserve most GPU memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

if TYPE_CHECKING:
    import keras
else:
    keras = importlib.import_module("keras")
ops = keras.ops
if keras.backend.backend() == "jax":
    _monitoring = importlib.import_module("jax.monitoring")
    _monitoring.register_event_duration_secs_listener(exclude_compile_time)

_config_lock = threading.RLock()
_import_pid = os.getpid()


def check_not_forked() -> None:
    """Prevent a deadlock in a forked process, which lacks the backend's threads.

    JAX and TensorFlow raise a ``RuntimeError``. PyTorch is limited to one thread.
    """
    if os.getpid() == _import_pid:
        return
    if keras.backend.backend() != "torch":
        raise RuntimeError(
            f"Keras backend {keras.backend.backend()!r} cannot run in a process forked "
            f"after the backend was imported (imported in PID {_import_pid}; current PID "
            f"{os.getpid()}). Use the multiprocessing start method 'spawn', or joblib's "
            "default 'loky' backend."
        )
    importlib.import_module("torch").set_num_threads(1)


@contextmanager
def use_build_defaults() -> Iterator[None]:
    """Set Keras to float32 and channels last, and restore the user's settings on exit."""
    check_not_forked()
    config = keras.config
    build_settings = {
        "floatx": "float32",
        "dtype_policy": "float32",
        "image_data_format": "channels_last",
    }
    # Hold _config_lock, because keras.config and the `random` state are shared between
    # threads.
    with _config_lock:
        previous_settings = {name: getattr(config, name)() for name in build_settings}
        try:
            for name, value in build_settings.items():
                getattr(config, f"set_{name}")(value)
            yield
        finally:
            for name, value in previous_settings.items():
                getattr(config, f"set_{name}")(value)


def get_device_name() -> str | None:
    """Return the name of the GPU that networks run on, if there is one."""
    backend = importlib.import_module(keras.backend.backend())
    if backend.__name__ == "jax":
        device = backend.devices()[0]
        return None if device.platform == "cpu" else device.device_kind
    if backend.__name__ == "torch":
        device = ops.zeros(1).device  # The default device: CPU, CUDA, MPS or XPU.
        if device.type == "cuda":
            return backend.cuda.get_device_name(device)
        return None if device.type == "cpu" else device.type
    return next((gpu.name for gpu in backend.config.list_physical_devices("GPU")), None)


def get_device_array_module() -> ModuleType:
    """Return ``jax.numpy`` if the backend is JAX on a GPU, and otherwise NumPy."""
    is_on_gpu = keras.backend.backend() == "jax" and get_device_name() is not None
    return importlib.import_module("jax.numpy") if is_on_gpu else np


def is_jax_on_cpu() -> bool:
    """Return whether the backend is JAX on a CPU, where ``xla_layers`` are faster."""
    return keras.backend.backend() == "jax" and get_device_name() is None


@contextmanager
def seed_backend(rng: np.random.Generator) -> Iterator[None]:
    """Seed, and then restore, PyTorch's global generator, which its dropout uses."""
    if keras.backend.backend() != "torch":
        yield
        return
    torch = importlib.import_module("torch")
    with torch.random.fork_rng(range(torch.cuda.device_count())):
        torch.manual_seed(draw_seed(rng))
        yield


@contextmanager
def use_full_precision() -> Iterator[None]:
    """Disable TF32, which rounds the inputs of GPU matrix products to a 10-bit mantissa.

    Cholesky factorisations and linear solves in the models fail at that precision. PyTorch
    multiplies matrices in float32 by default.
    """
    backend = importlib.import_module(keras.backend.backend())
    if backend.__name__ == "torch" or get_device_name() is None:
        yield
    elif backend.__name__ == "jax":
        with backend.default_matmul_precision("float32"):
            yield
    else:
        config = backend.config.experimental
        was_enabled = config.tensor_float_32_execution_enabled()
        config.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            config.enable_tensor_float_32_execution(was_enabled)
