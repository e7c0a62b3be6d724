"""Fit a restricted Boltzmann machine by contrastive divergence."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.special import logit

from skcsen._base.arrays import compute_sigmoid
from skcsen._base.callbacks import compute_fitted_attributes, track_epochs
from skcsen._base.progress import make_progress_bar
from skcsen._base.supports import estimate_atom_frequencies
from skcsen._base.types import BoolArray, FloatArray, IntArray
from skcsen._base.validation import (
    check_integer_range,
    check_memory_limit,
    check_option,
    check_optional_parameters,
    check_real_number,
)
from skcsen._kernels.adam import apply_adam_step
from skcsen.priors._binary import N_BURN_IN_SWEEPS, aggregate_masks
from skcsen.priors._machine import RestrictedBoltzmannMachine

if TYPE_CHECKING:
    from skcsen.priors._dbn import DBNSupportPrior
    from skcsen.priors._rbm import RBMSupportPrior

#: With ``max_iter=None``, training runs about DEFAULT_STEP_COUNT steps, but at most
#: MAX_EPOCHS epochs.
DEFAULT_STEP_COUNT = 6000
MAX_EPOCHS = 100
#: With ``n_hidden=None``, the minimum number of rows per hidden unit, to limit overfitting.
MIN_ROWS_PER_HIDDEN_UNIT = 16
#: A GPU is used if ``n_weights * n_rows`` is at least GPU_STEP_WORK per step and GPU_WORK
#: in total, to amortize the launch latency (about 1 ms) and the compilation time.
GPU_STEP_WORK = 1e7
GPU_WORK = 5e10


class TrainedRBM(NamedTuple):
    """A machine, Gibbs chains near its equilibrium, and the number of epochs run."""

    machine: RestrictedBoltzmannMachine
    chains: BoolArray
    epoch_count: int


def check_training_parameters(estimator: "RBMSupportPrior | DBNSupportPrior") -> None:
    """Validate the training parameters that the RBM and the DBN have in common."""
    check_option(estimator.method, "method", ("pcd", "cd"))
    check_integer_range(estimator.n_gibbs_steps, "n_gibbs_steps")
    check_integer_range(estimator.batch_size, "batch_size")
    if estimator.learning_rate is not None:
        check_real_number(estimator.learning_rate, "learning_rate", closed="neither")
    check_real_number(estimator.weight_decay, "weight_decay")
    check_optional_parameters(estimator, check_integer_range, "max_iter")


def train_boltzmann_machine(
    masks: BoolArray,
    *,
    n_hidden: int | None,
    estimator: "RBMSupportPrior | DBNSupportPrior",
    rng: np.random.Generator,
    finish_fit: Callable[..., None],
) -> TrainedRBM:
    """Fit a machine to ``masks``, (n_rows, n_visible), with ``estimator``'s parameters.

    Both layers are centered on their means, so that a weight update does not also shift
    the effective biases. With ``v`` and ``h`` centered, the log-likelihood gradient of the
    weights is ``mean(outer(h, v))`` over the data minus the same mean over the chains.

    For callbacks, ``finish_fit(estimator, trained=, rng=)`` sets the fitted attributes on
    a copy of the estimator.
    """
    n_rows, n_visible = masks.shape
    n_hidden = n_hidden or max(2, min(n_visible, n_rows // MIN_ROWS_PER_HIDDEN_UNIT))
    check_memory_limit("The RBM weight matrix", (n_hidden, n_visible))
    batch_size = estimator.batch_size
    n_batches = math.ceil(n_rows / batch_size)
    default_epoch_count = min(MAX_EPOCHS, math.ceil(DEFAULT_STEP_COUNT / n_batches))
    n_epochs = estimator.max_iter or default_epoch_count
    n_steps = n_epochs * n_batches
    # Scale the learning rate by the layer sizes: a log-odds sums all weights of a unit.
    default_learning_rate = min(0.025, 3.5 / math.sqrt(n_hidden * n_visible))
    initial_learning_rate = estimator.learning_rate or default_learning_rate
    visible_mean = estimate_atom_frequencies(masks).astype(np.float32)
    # `run_training` updates the arrays of `state` in place.
    state = [
        rng.normal(0, 0.01, (n_hidden, n_visible)).astype(np.float32),  # weights
        logit(visible_mean),  # visible_bias
        np.zeros(n_hidden, np.float32),  # hidden_bias
        visible_mean,
        np.full(n_hidden, 0.5, np.float32),  # hidden_mean
        masks[rng.integers(n_rows, size=batch_size)].astype(np.float32),  # chains
    ]
    run_training: Callable[..., None] = _train_on_cpu
    step_work = batch_size * n_hidden * n_visible
    if step_work >= GPU_STEP_WORK and step_work * n_steps >= GPU_WORK and _has_gpu():
        from skcsen._networks.rbm import train_on_device

        run_training = train_on_device

    epoch_count = 0

    def get_trained_machine(rng: np.random.Generator) -> TrainedRBM:
        machine = _make_uncentered_machine(state)
        chains = state[-1]
        # CD restarts `chains` from training masks
        if estimator.method == "cd":
            means = aggregate_masks(masks, max_group_count=batch_size)
            group_indices = np.arange(batch_size) * len(means) // batch_size
            chains = machine.run_gibbs_sweeps(means[group_indices], rng, N_BURN_IN_SWEEPS)
        return TrainedRBM(machine.astype(float), chains != 0, epoch_count)

    def get_attributes() -> dict[str, object]:
        rng_copy = copy.deepcopy(rng)  # callbacks must not advance the state of `rng`
        trained = get_trained_machine(rng_copy)
        return compute_fitted_attributes(
            estimator, finish_fit, trained=trained, rng=rng_copy
        )

    with (
        make_progress_bar(n_steps, "Training the prior", estimator.verbose, "batch") as bar,
        track_epochs(n_epochs) as tracker,
    ):

        def generate_batch_chunks() -> Iterator[IntArray]:
            """Yield the row indices of up to 256 batches, (n_batches, batch_size)."""
            nonlocal epoch_count
            while epoch_count < n_epochs:
                tracker.begin_epoch()
                batches = np.resize(rng.permutation(n_rows), (n_batches, batch_size))
                for chunk in np.array_split(batches, math.ceil(n_batches / 256)):
                    yield chunk
                    bar.update(len(chunk))
                epoch_count += 1
                if tracker.end_epoch(get_attributes):
                    break

        batch_chunks = generate_batch_chunks()
        run_training(
            state, masks, batch_chunks, n_steps, initial_learning_rate, estimator, rng
        )
    return get_trained_machine(rng)


def _has_gpu() -> bool:
    try:
        from skcsen._networks.backend import get_device_name
    except ImportError:  # a Keras backend is optional for support priors
        return False
    return get_device_name() is not None


def _make_uncentered_machine(state: list[FloatArray]) -> RestrictedBoltzmannMachine:
    """Return the machine of a training ``state``, with the means folded into the biases."""
    weights, visible_bias, hidden_bias, visible_mean, hidden_mean, _ = state
    return RestrictedBoltzmannMachine(
        weights, visible_bias - hidden_mean @ weights, hidden_bias - weights @ visible_mean
    )


def _train_on_cpu(
    state: list[FloatArray],
    masks: BoolArray,
    batch_chunks: Iterable[IntArray],
    n_steps: int,
    initial_learning_rate: float,
    estimator: "RBMSupportPrior | DBNSupportPrior",
    rng: np.random.Generator,
) -> None:
    """Update ``state`` in place, as :func:`skcsen._networks.rbm.train_on_device` does."""
    weights, visible_bias, hidden_bias, visible_mean, hidden_mean, chains = state
    parameters = (weights, visible_bias, hidden_bias)
    weight_decays = (estimator.weight_decay / len(masks), 0.0, 0.0)
    adam_moments = [np.zeros((2, parameter.size), np.float32) for parameter in parameters]
    batch_size = len(chains)
    # `row_weights` is 1 / batch_size in the positive phase and -1 / batch_size in the
    # negative phase.
    row_weights = np.repeat(np.array([1, -1], np.float32) / batch_size, batch_size)[:, None]
    for step, row_indices in enumerate(chain.from_iterable(batch_chunks)):
        batch = masks[row_indices].astype(np.float32)
        machine = _make_uncentered_machine(state)
        initial_states = chains if estimator.method == "pcd" else batch
        chains[:] = machine.run_gibbs_sweeps(initial_states, rng, estimator.n_gibbs_steps)
        v = np.vstack([batch, chains])
        h = compute_sigmoid(machine.compute_hidden_log_odds(v))
        # Update the moving average hidden_mean. visible_bias compensates for the shift,
        # so the distribution is unchanged.
        mean_shift = 0.05 * (h[:batch_size].mean(axis=0) - hidden_mean)
        visible_bias += mean_shift @ weights
        hidden_mean += mean_shift
        v = v - visible_mean
        h = row_weights * (h - hidden_mean)
        gradients = (h.T @ v, row_weights[:, 0] @ v, h.sum(axis=0))
        learning_rate = initial_learning_rate * (1 - step / n_steps)
        for parameter, gradient, moments, weight_decay in zip(
            parameters, gradients, adam_moments, weight_decays, strict=True
        ):
            apply_adam_step(
                parameter.reshape(-1),
                gradient.reshape(-1),
                moments,
                learning_rate,
                weight_decay,
                step + 1,
            )
