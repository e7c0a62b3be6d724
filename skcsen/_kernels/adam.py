"""The Adam update, fused into one pass over the parameters."""

import numpy as np
from numpy.typing import NDArray

from skcsen._kernels.compile import compile_loop


@compile_loop
def apply_adam_step(
    parameters: NDArray,
    gradients: NDArray,
    moments: NDArray,
    learning_rate: float,
    weight_decay: float,
    step: int,
) -> None:
    """Take one Adam ascent step along ``gradients - weight_decay * parameters``, in place.

    Arrays are float32. ``moments``, (2, n_parameters), holds the first and second moment
    estimates, with ``beta1 = 0.5`` and ``beta2 = 0.99``. ``step`` counts from 1.
    """
    step_size = np.float32(learning_rate * np.sqrt(1 - 0.99**step) / (1 - 0.5**step))
    first_moment = moments[0]
    second_moment = moments[1]
    for i in range(len(parameters)):
        # Add 1e-12 to `gradient` to prevent subnormal moments for units that are never
        # active.
        gradient = (
            gradients[i] - np.float32(weight_decay) * parameters[i] + np.float32(1e-12)
        )
        # Use beta1 = 0.5, because persistent Gibbs chains mix too slowly to track the
        # faster parameter changes of a higher momentum.
        first_moment[i] += np.float32(0.5) * (gradient - first_moment[i])
        second_moment[i] += np.float32(0.01) * (gradient * gradient - second_moment[i])
        parameters[i] += (
            step_size * first_moment[i] / (np.sqrt(second_moment[i]) + np.float32(1e-3))
        )
