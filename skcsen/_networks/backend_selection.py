"""Select the Keras backend, without importing it."""

import json
import os
from importlib.util import find_spec
from pathlib import Path

BACKENDS = ("jax", "torch", "tensorflow")


def choose_backend() -> str:
    """Return ``KERAS_BACKEND`` if it is set, and otherwise an installed backend.

    The backend in ``keras.json`` has priority, followed by ``BACKENDS`` in order.
    """
    if os.environ.get("KERAS_BACKEND"):
        return os.environ["KERAS_BACKEND"]
    keras_directory = Path(os.environ.get("KERAS_HOME", "~/.keras")).expanduser()
    try:
        config = json.loads((keras_directory / "keras.json").read_text())
        configured_backend = config["backend"]
    except (OSError, ValueError, KeyError):
        # Default to "tensorflow", which Keras writes to keras.json on import, so that later
        # processes select the same backend.
        configured_backend = "tensorflow"
    for name in (configured_backend, *BACKENDS):
        if name in BACKENDS and find_spec(name) is not None:
            return name
    raise ImportError(
        f"skcsen's networks require one of the Keras backends {BACKENDS}; none is "
        "installed. Install a backend, for example with 'pip install jax'."
    )
