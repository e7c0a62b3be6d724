"""A network as plain data, and its training settings. This module imports no Keras."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils import gen_batches

from skcsen._base.fitting import draw_seed, make_rng
from skcsen._base.saving import SavedRecord
from skcsen._base.validation import (
    check_integer_range,
    check_option,
    check_optional_parameters,
    check_real_number,
)

PAPER_ARCHITECTURES = ("csen1", "csen2", "reconnet")
ARCHITECTURE_NAMES = ("compact", "slim", *PAPER_ARCHITECTURES, "osen1", "osen2")
#: The maximum number of validation rows, used to select the best epoch and the threshold.
MAX_VALIDATION_ROWS = 4000
#: The number of batches per ``Model.fit`` call; Keras prefetches only within a call.
BATCHES_PER_CALL = 128
#: The maximum number of validations during training with a :class:`TrainingConfig`.
MAX_VALIDATION_COUNT = 10

#: A tuple ``(inputs, targets)`` of training arrays.
TrainingPairs = tuple[NDArray, NDArray]
History = dict[str, NDArray]


class NetworkState(SavedRecord, kind="network"):
    """An architecture, its sizes and its weights."""

    #: A built-in architecture name, or a callable that builds a Keras model.
    architecture: str | Callable
    #: The grid shape of the atoms; for LAMP, the arguments of ``LAMPLayer``.
    settings: tuple
    #: The result of Keras's ``get_weights``, or ``None`` before training.
    weights: Any = None
    #: The task name. If ``"denoising"``, ``settings`` holds the fields of a
    #: ``DenoiserLayout``.
    task: str = "scoring"

    def run(self, inputs: NDArray) -> NDArray:
        """Return the network's outputs for ``inputs``, (n_samples, n_inputs)."""
        from skcsen._networks.running import run_network

        return run_network(self, inputs)


class TrainingResult(NamedTuple):
    """The network of the best epoch, that epoch (0: the initial weights), and losses."""

    network: NetworkState
    best_epoch: int
    history: History


class BatchSource(NamedTuple):
    """A source of training batches."""

    batch_size: int
    batches_per_epoch: int
    #: Yields one epoch's inputs and targets, in chunks of whole batches.
    generate_epoch: Callable[[], Iterator[TrainingPairs]]

    @classmethod
    def from_arrays(
        cls, pairs: TrainingPairs, batch_size: int | None, rng: np.random.Generator
    ) -> "BatchSource":
        """Return a source that reshuffles ``pairs`` in each epoch."""
        inputs, targets = pairs
        n_rows, n_columns = inputs.shape
        batch_size = batch_size or compute_batch_size(n_columns, 2**15, 32)
        n_batches = math.ceil(n_rows / batch_size)

        def generate_epoch() -> Iterator[TrainingPairs]:
            # Pad the last batch with rows of the first, so that all batches have the same
            # shape.
            batch_indices = np.resize(rng.permutation(n_rows), (n_batches, batch_size))
            for chunk in gen_batches(n_batches, BATCHES_PER_CALL):
                row_indices = batch_indices[chunk].ravel()
                yield inputs[row_indices], targets[row_indices].astype(np.float32)

        return cls(batch_size, n_batches, generate_epoch)


class TrainingSchedule(NamedTuple):
    """The number of epochs, the optimiser's settings and the stopping criteria."""

    n_epochs: int
    learning_rate: float
    #: Whether the learning rate follows a cosine schedule, or is constant.
    anneal: bool
    n_iter_no_change: int | None
    #: Whether the updates of the hidden layers' kernels are orthogonalised.
    is_orthogonal: bool = False
    #: The deadline, as a ``time.monotonic`` timestamp. If not ``None``, training catches
    #: ``KeyboardInterrupt``, and the history records step counts.
    deadline: float | None = None


class TrainingConfig(NamedTuple):
    """The settings of resumable training, on examples that are generated on demand."""

    #: Maps ``count`` to that number of new ``(inputs, targets)`` examples.
    draw: Callable[[int], TrainingPairs]
    validation: TrainingPairs
    batch_size: int
    n_steps: int
    learning_rate: float
    deadline: float
    #: The number of steps between checks of ``deadline``; at most a few seconds of
    #: training.
    steps_per_call: int
    #: The nominal number of steps between validations.
    steps_per_validation: int = 50

    def make_training_inputs(self) -> tuple[BatchSource, TrainingPairs, TrainingSchedule]:
        """Return the batches, the validation pairs and the schedule."""
        n_validations = math.ceil(self.n_steps / self.steps_per_validation)
        n_epochs = min(MAX_VALIDATION_COUNT, n_validations)
        steps_per_epoch = math.ceil(self.n_steps / n_epochs)

        def generate_epoch() -> Iterator[TrainingPairs]:
            for chunk in gen_batches(steps_per_epoch, max(1, self.steps_per_call)):
                yield self.draw(self.batch_size * (chunk.stop - chunk.start))

        schedule = TrainingSchedule(
            n_epochs=n_epochs,
            learning_rate=self.learning_rate,
            anneal=True,
            n_iter_no_change=None,
            is_orthogonal=True,
            deadline=self.deadline,
        )
        batches = BatchSource(self.batch_size, steps_per_epoch, generate_epoch)
        return batches, self.validation, schedule


def check_deadline(estimator: BaseEstimator) -> float:
    """Validate ``estimator.max_time``, and return the deadline, counted from now."""
    if estimator.max_time is None:
        return math.inf
    check_real_number(estimator.max_time, "max_time", closed="neither")
    return time.monotonic() + estimator.max_time


def concatenate_histories(
    previous: History | None, history: History | None = None
) -> History:
    """Append ``history`` to ``previous``, continuing its step count. ``None`` is empty."""
    empty = {"loss": np.empty(0), "val_loss": np.empty(0), "step": np.empty(0, int)}
    previous = previous or empty
    history = history or empty
    history = history | {"step": history["step"] + count_training_steps(previous)}
    return {name: np.r_[previous[name], history[name]] for name in empty}


def initialize_training_state(
    estimator: BaseEstimator,
) -> tuple[np.random.Generator, np.random.Generator]:
    """Set ``seed_`` and ``history_``, unless ``estimator`` has them from a previous fit.

    Return two generators: one for the validation split, which is the same on a warm start,
    and one for the training examples, which depends on the number of completed steps.
    """
    if not hasattr(estimator, "seed_"):
        estimator.seed_ = draw_seed(make_rng(estimator.random_state))
        estimator.history_ = concatenate_histories(None)
    seed = estimator.seed_
    n_steps = count_training_steps(estimator.history_)
    return np.random.default_rng(seed), np.random.default_rng([seed, n_steps])


def count_training_steps(history: History) -> int:
    """Return the number of training steps up to the last validation in ``history``."""
    return int(history["step"].max(initial=0))


def compute_batch_size(n_columns: int, max_values: int, max_batch_size: int) -> int:
    """Return the largest power of two of rows with at most ``max_values`` values.

    The result is at least 1 and at most ``max_batch_size``.
    """
    return min(max_batch_size, 1 << max(0, (max_values // n_columns).bit_length() - 1))


def check_schedule(estimator: BaseEstimator, default_n_epochs: float) -> TrainingSchedule:
    """Validate the training parameters. ``max_iter=None`` selects the default epochs."""
    check_optional_parameters(
        estimator, check_integer_range, "max_iter", "batch_size", "n_iter_no_change"
    )
    check_real_number(estimator.learning_rate, "learning_rate", closed="neither")
    schedule_name = estimator.learning_rate_schedule
    check_option(schedule_name, "learning_rate_schedule", ("cosine", "constant"))
    return TrainingSchedule(
        n_epochs=estimator.max_iter or max(1, int(default_n_epochs)),
        learning_rate=float(estimator.learning_rate),
        anneal=schedule_name == "cosine",
        n_iter_no_change=estimator.n_iter_no_change,
    )


def check_architecture(
    architecture: object, names: tuple[str, ...] = ARCHITECTURE_NAMES
) -> None:
    """Check that ``architecture`` is one of ``names``, or a function."""
    if hasattr(architecture, "get_weights"):
        raise TypeError(
            "architecture must be a function that builds a model, not a model; got an "
            f"instance of {type(architecture).__name__}."
        )
    if not callable(architecture):
        check_option(architecture, "architecture", names)
