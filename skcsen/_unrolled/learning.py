"""Train the denoiser and the parameters of the unrolled layers, end to end."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skcsen._base.types import Tensor
from skcsen._networks.network import History, TrainingConfig
from skcsen._networks.tiles import compute_padded_shape
from skcsen._unrolled.layers import N_SHIFTS, apply_layers
from skcsen._unrolled.model import UnrolledNetwork
from skcsen._unrolled.tasks import TrainingTask

#: The target number of pixels in a batch.
BATCH_PIXELS = 20_000
#: The maximum number of validation pixels, before rounding up to whole examples.
MAX_VALIDATION_PIXELS = 2**18
#: Upper bounds that determine the default ``n_steps``: the total number of training pixels,
#: and the number of epochs.
MAX_TRAINING_PIXELS = 1.5e7
MAX_PASSES = 30
LEARNING_RATE = 1.5e-3
#: Layer parameters are stored divided by ``PARAMETER_SCALE``, which multiplies their
#: effective learning rate by the same factor.
PARAMETER_SCALE = 20.0


class TrainingBudget(NamedTuple):
    """The step and time limits of training, its random generators and its verbosity."""

    n_steps: int | None
    deadline: float
    #: The generator for the validation split, seeded identically on a warm start.
    split: np.random.Generator
    rng: np.random.Generator
    verbose: bool | None


def train_layers(
    unrolled: UnrolledNetwork,
    extra_arrays: list[NDArray],
    task: TrainingTask,
    n_training_values: int,
    budget: TrainingBudget,
) -> tuple[UnrolledNetwork, list[NDArray], History]:
    """Train ``unrolled`` jointly with ``extra_arrays``, such as a latent sensing matrix.

    The loss is each example's root mean squared error. ``n_training_values`` is the size of
    the training set. Return the network and the arrays of the best epoch, and the history.
    """
    from skcsen._networks.backend import ops
    from skcsen._networks.function_model import train_function_model

    n = math.prod(task.image_shape)
    parameter_shape = unrolled.settings.shape
    batch_size = max(1, round(BATCH_PIXELS / n))
    total_pixels = min(MAX_TRAINING_PIXELS, MAX_PASSES * n_training_values)
    n_steps = budget.n_steps or math.ceil(total_pixels / (batch_size * n))

    def predict_images(batch: Tensor, variables: list[Tensor], run: Callable) -> Tensor:
        settings = ops.unstack(ops.reshape(variables[0] * PARAMETER_SCALE, parameter_shape))
        inputs = task.make_layer_inputs(batch, variables[1:], ops)
        return ops.reshape(apply_layers(inputs, settings, run=run, xp=ops), (-1, n))

    def compute_loss(targets: Tensor, images: Tensor) -> Tensor:
        # Use the RMSE instead of the log MSE, to weight smooth windows less than textured
        # windows, consistent with whole-image PSNR.
        return ops.sqrt(ops.mean(ops.square(images - targets), axis=1) + 1e-8)

    validation_count = 8 * math.ceil(min(MAX_VALIDATION_PIXELS, n_training_values) / n / 8)
    config = TrainingConfig(
        draw=lambda count: task.draw_training_pairs(count, budget.rng),
        validation=task.draw_validation_pairs(validation_count, np.random.default_rng(0)),
        batch_size=batch_size,
        n_steps=n_steps,
        learning_rate=LEARNING_RATE,
        deadline=budget.deadline,
        steps_per_call=4 * BATCH_PIXELS // (batch_size * n),
        steps_per_validation=25,
    )
    padded_shape = compute_padded_shape(task.image_shape[:2], N_SHIFTS)
    (parameters, *trained_arrays), weights, history = train_function_model(
        predict_images,
        arrays=[unrolled.settings.ravel() / PARAMETER_SCALE, *extra_arrays],
        network=replace(unrolled.network, settings=padded_shape),
        loss=compute_loss,
        config=config,
        rng=budget.rng,
        verbose=budget.verbose,
    )
    trained = replace(
        unrolled,
        network=replace(unrolled.network, weights=weights),
        settings=parameters.reshape(parameter_shape) * PARAMETER_SCALE,
    )
    return trained, trained_arrays, history
