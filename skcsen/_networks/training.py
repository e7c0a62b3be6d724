"""The training loop: Adam, a learning-rate schedule and early stopping."""

import math
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from skcsen._base.callbacks import AttributeGetter, EpochTracker, track_epochs
from skcsen._base.progress import make_progress_bar, print_compile_notice
from skcsen._base.types import Shape, Tensor
from skcsen._networks.backend import keras, ops, seed_backend, use_build_defaults
from skcsen._networks.network import (
    BatchSource,
    NetworkState,
    TrainingPairs,
    TrainingResult,
    TrainingSchedule,
)
from skcsen._networks.running import ModelRunner, Weights, acquire_runner, map_batches

#: The momentum and the weight decay of orthogonalised updates.
MOMENTUM = 0.9
WEIGHT_DECAY = 0.05
#: The maximum number of multiplications in the Gram matrix of an orthogonalised kernel.
MAX_GRAM_COST = 1e7
#: The learning rate multiplier for Adam-updated variables when ``is_orthogonal`` is true.
ADAM_RATE_FACTOR = 0.5


class AnnealedAdam(keras.optimizers.Adam):
    """Adam with a linear warm-up and a cosine decay, over ``1 / progress_per_step`` steps.

    ``progress_per_step = 0`` gives a constant learning rate. It is a variable, whereas a
    Keras schedule is a compile-time constant, so all fits can share one compiled step.
    ``skipped_fraction`` is the part of the schedule that is skipped to meet a deadline.

    With ``is_orthogonal``, the update of a hidden kernel is its momentum with all singular
    values made equal, as in Muon (Jordan et al., 2024).
    """

    def __init__(self, is_orthogonal: bool) -> None:
        super().__init__()
        self.progress_per_step = self.add_variable((), dtype="float32", name="pace")
        self.skipped_fraction = self.add_variable((), dtype="float32", name="skipped")
        self.is_orthogonal = is_orthogonal

    def build(self, variables: list[keras.Variable]) -> None:
        """Create the optimiser's variables."""
        if not self.built:
            super().build(variables)
            self.momentum_buffers = [
                self.add_variable_from_reference(variable, "drift")
                if self.is_orthogonal and _can_orthogonalize(variable.shape)
                else None
                for variable in variables
            ]

    def update_step(
        self, gradient: Tensor, variable: keras.Variable, learning_rate: Tensor
    ) -> None:
        """Update one variable."""
        progress = (ops.cast(self.iterations, "float32") + 0.5) * self.progress_per_step
        progress = ops.minimum(1, progress + self.skipped_fraction)
        rate_factor = ops.minimum(1, progress / 0.05) * (1 + ops.cos(np.pi * progress)) / 2
        rate = learning_rate * ops.where(self.progress_per_step > 0, rate_factor, 1)
        buffer = self.momentum_buffers[self._get_variable_index(variable)]
        if buffer is None:
            rate = rate * (ADAM_RATE_FACTOR if self.is_orthogonal else 1)
            super().update_step(gradient, variable, rate)
        else:
            self.assign(buffer, MOMENTUM * buffer + gradient)
            direction = _orthogonalize_update(MOMENTUM * buffer + gradient)
            update = direction + WEIGHT_DECAY * variable
            self.assign_sub(variable, rate * update)


def _can_orthogonalize(shape: Shape) -> bool:
    """Return whether a variable of ``shape`` is a hidden kernel within the cost limit."""
    short_length, long_length = sorted([math.prod(shape[:-1]), shape[-1]])
    is_hidden_kernel = len(shape) > 1 and min(shape[-2:]) >= 8
    return is_hidden_kernel and short_length**2 * long_length <= MAX_GRAM_COST


def _orthogonalize_update(update: Tensor) -> Tensor:
    """Approximate the nearest orthogonal matrix, scaled to an RMS of 0.2 as for Adam."""
    matrix = ops.reshape(update, (-1, update.shape[-1]))
    is_tall = matrix.shape[0] > matrix.shape[1]
    matrix = ops.transpose(matrix) if is_tall else matrix
    matrix = matrix / (ops.sqrt(ops.sum(matrix * matrix)) + 1e-12)

    def apply_newton_schulz_step(_index: Tensor, matrix: Tensor) -> Tensor:
        """Apply Muon's quintic polynomial to the singular values of ``matrix``."""
        gram = matrix @ ops.transpose(matrix)
        return 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix

    matrix = ops.fori_loop(0, 5, apply_newton_schulz_step, matrix)
    matrix = matrix * 0.2 * math.sqrt(matrix.shape[1])
    return ops.reshape(ops.transpose(matrix) if is_tall else matrix, update.shape)


class TrainingState:
    """The weights of the best epoch so far, and the history of the losses."""

    def __init__(self, initial_weights: Weights, schedule: TrainingSchedule) -> None:
        self.best_weights = initial_weights
        self.best_epoch = 0
        self.schedule = schedule
        self.history: dict[str, list[float]] = {"loss": [], "val_loss": [], "step": []}

    def train_model(
        self,
        model: keras.Model,
        *,
        loss: Callable,
        batches: BatchSource,
        validation: TrainingPairs,
        progress_bar: tqdm,
        tracker: EpochTracker,
        get_attributes: AttributeGetter,
    ) -> None:
        """Train a compiled ``model``. Without validation rows, the last epoch is best."""
        schedule = self.schedule
        has_validation = len(validation[0]) > 0
        min_loss = _compute_mean_loss(model, loss, validation) if has_validation else np.inf
        epochs = _run_epochs(
            model, batches, schedule, progress_bar=progress_bar, tracker=tracker
        )
        for epoch, (step, train_loss) in enumerate(epochs, 1):
            if not np.isfinite(train_loss):
                raise FloatingPointError(
                    f"Training diverged in epoch {epoch}: expected a finite loss; got "
                    f"{train_loss} with learning_rate={schedule.learning_rate:g}. "
                    "Decrease learning_rate."
                )
            if has_validation:
                validation_loss = _compute_mean_loss(model, loss, validation)
                self.history["val_loss"].append(validation_loss)
                progress_bar.set_postfix(val_loss=f"{validation_loss:.4g}", refresh=False)
            self.history["loss"].append(train_loss)
            self.history["step"].append(step)
            if not has_validation or validation_loss < min_loss:
                self.best_weights = model.get_weights()
                self.best_epoch = epoch
                min_loss = min([min_loss, *self.history["val_loss"]])
            if tracker.end_epoch(get_attributes):
                break
            n_iter_no_change = schedule.n_iter_no_change
            if n_iter_no_change and epoch - self.best_epoch >= n_iter_no_change:
                break

    def get_result(self, network: NetworkState) -> TrainingResult:
        """Return a copy of ``network`` with the best weights so far, and the history."""
        is_resumable = self.schedule.deadline is not None
        history = {
            name: np.array(values)
            for name, values in self.history.items()
            if is_resumable or name != "step"
        }
        best_network = replace(network, weights=list(map(np.array, self.best_weights)))
        return TrainingResult(best_network, self.best_epoch, history)


def train_network(
    network: NetworkState,
    initial_model: keras.Model,
    loss: Callable,
    batches: BatchSource,
    validation: TrainingPairs,
    schedule: TrainingSchedule,
    rng: np.random.Generator,
    verbose: bool | None,
    *,
    get_attributes: Callable[..., Mapping[str, object]] | None = None,
) -> TrainingResult:
    """Train ``network``, starting from the weights of ``initial_model``.

    Each epoch is a callback task of the running ``fit``. ``get_attributes(outcome=result)``
    returns the fitted attributes that the estimator would have if training ended with
    ``result``. If ``schedule`` has a deadline, the history includes the step counts.
    """
    state = TrainingState(initial_model.get_weights(), schedule)
    is_resumable = schedule.deadline is not None
    n_steps = schedule.n_epochs * batches.batches_per_epoch

    def get_current_attributes() -> Mapping[str, object] | None:
        if get_attributes is None:
            return None
        return get_attributes(outcome=state.get_result(network))

    with track_epochs(schedule.n_epochs) as tracker:
        try:
            with (
                acquire_runner(network, initial_model) as runner,
                seed_backend(rng),
                make_progress_bar(n_steps, "Training", verbose, "batch") as progress_bar,
            ):
                if runner.loss != loss and not progress_bar.disable:
                    print_compile_notice()
                _reset_runner(runner, state.best_weights, loss, schedule.is_orthogonal)
                state.train_model(
                    runner.model,
                    loss=loss,
                    batches=batches,
                    validation=validation,
                    progress_bar=progress_bar,
                    tracker=tracker,
                    get_attributes=get_current_attributes,
                )
        except KeyboardInterrupt:
            if not is_resumable:
                raise
            warnings.warn(
                "Training was interrupted by KeyboardInterrupt. The estimator retains the "
                "weights with the lowest validation loss; set warm_start=True and call fit "
                "to resume training.",
                stacklevel=2,
            )
    return state.get_result(network)


def _run_epochs(
    model: keras.Model,
    batches: BatchSource,
    schedule: TrainingSchedule,
    *,
    progress_bar: tqdm,
    tracker: EpochTracker,
) -> Iterator[tuple[int, float]]:
    """Train, and after each epoch yield the total step count and the epoch's mean loss.

    If the elapsed fraction of the time limit exceeds the completed fraction of the steps,
    the learning-rate schedule follows the time, and epochs are truncated or skipped.
    """
    n_steps = schedule.n_epochs * batches.batches_per_epoch
    deadline = schedule.deadline or np.inf
    model.optimizer.learning_rate.assign(schedule.learning_rate)
    model.optimizer.progress_per_step.assign(schedule.anneal / n_steps)
    step = 0
    start_time = 0.0
    time_fraction = 0.0
    for epoch in range(1, schedule.n_epochs + 1):
        if time_fraction * schedule.n_epochs >= epoch:
            continue
        tracker.begin_epoch()
        losses: list[float] = []
        for inputs, targets in batches.generate_epoch():
            fit_log = model.fit(
                inputs, targets, batch_size=batches.batch_size, shuffle=False, verbose=0
            )
            batch_count = len(inputs) // batches.batch_size
            losses += fit_log.history["loss"] * batch_count
            step += batch_count
            now = time.monotonic()
            # Set `start_time` after the first call, to exclude the compilation time.
            start_time = start_time or now
            if now >= deadline:
                time_fraction = 1
            else:
                time_fraction = (now - start_time) / (deadline - start_time)
            model.optimizer.skipped_fraction.assign(max(0, time_fraction - step / n_steps))
            progress_bar.update(max(step, int(time_fraction * n_steps)) - progress_bar.n)
            if time_fraction * schedule.n_epochs >= epoch:
                break
        yield step, float(np.mean(losses))


def _reset_runner(
    runner: ModelRunner, weights: Weights, loss: Callable, is_orthogonal: bool
) -> None:
    """Load ``weights`` and zero the optimiser. Recompile only if ``loss`` has changed."""
    runner.load_weights(weights)
    # Invalidate `loaded_weights`, because training modifies the model's weights.
    runner.loaded_weights = []
    if runner.loss != loss:
        with use_build_defaults():
            runner.model.compile(optimizer=AnnealedAdam(is_orthogonal), loss=loss)
        runner.loss = loss
    for variable in runner.model.optimizer.variables:
        variable.assign(np.zeros(variable.shape, variable.dtype))


def _compute_mean_loss(model: keras.Model, loss: Callable, pairs: TrainingPairs) -> float:
    def compute_row_losses(inputs: NDArray, targets: NDArray) -> NDArray:
        outputs = ops.convert_to_tensor(model.predict_on_batch(inputs))
        return ops.convert_to_numpy(loss(ops.convert_to_tensor(targets), outputs))

    return float(map_batches(compute_row_losses, *pairs).mean(dtype=float))
